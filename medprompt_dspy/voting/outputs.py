"""The winning ballot's outputs, told in the caller's letters."""

import re
from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin

import dspy
from pydantic import BaseModel

from medprompt_dspy.answers.options import LETTERS, POSITIONS, Lettered
from medprompt_dspy.answers.orders import Order
from medprompt_dspy.answers.reading import mentioned_letters
from medprompt_dspy.prompts.predictor import PredictorCall, shows_options, typed_like
from medprompt_dspy.support.text import one_line
from medprompt_dspy.voting.fields import VOTE_FIELDS

_LETTERED_THING = (
    r"(?:vitamin|grade|group|type|class|category|stage|level|tier|rating|score|hepatitis|influenza|protein|factor)"
)
_NAMED_THING = re.compile(rf"(?i:\b{_LETTERED_THING}s?) [A-Z]{{1,2}}\b")
_LETTER = re.compile(r"\b[A-Z]{1,2}\b")
_ONLY_LETTERS = re.compile(
    r"(?i:(?:option|choice|answer)s?:? )?"
    r"[\s(\[*'\"]*[A-Z]{1,2}(?:(?:[\s()\[\]'\",;&/>]|and|or)++[A-Z]{1,2})*+[\s)\]*'\".]*"
)
_LETTER_AND_TEXT = re.compile(r"(?s)\s*[(\[（]?([A-Z]{1,2})(?:[)\]）]\.?|[、．.:：]|\s[-–])\s*(.+)")
_NOTE = "letters the options as:\n"


def in_callers_letters(
    outputs: dict[str, Any], order: Order, options: list[str], steps: list[PredictorCall]
) -> dict[str, Any]:
    if list(order) == sorted(order):
        return outputs
    shown, told = [options[position] for position in order], dict(outputs)
    for name, value in outputs.items():
        if name == "reasoning" and isinstance(value, str | dspy.Reasoning) and str(value):
            told[name] = typed_like(value, noted(str(value), "reasoning", order, options))
        elif name not in ("demos", "choice", *VOTE_FIELDS) and _may_hold_letters(name, value, shown, steps):
            told[name] = relettered(value, order, options)
    return told


def relettered(value: Any, order: Sequence[int], options: Sequence[str]) -> Any:
    """An output with what are unmistakably options' letters mapped back, and a note on text that may hold some.

    Args:
        value: One of a prediction's outputs.
        order: For each position shown, the option's position in the caller's list.
        options: The options in the caller's order.
    """
    if type(value) is str:
        if mapped := _mapped(value, order, options):
            return mapped
        is_prose = len(value.split()) > 2
        return noted(value, "text", order, options) if is_prose and mentions_letters(value, len(order)) else value
    if type(value) is dict:
        keys = [_mapped(key, order, options) for key in value]
        values = [relettered(part, order, options) for part in value.values()]
        return dict(zip(keys if all(keys) else value, values, strict=True))
    if type(value) in (list, tuple, set, frozenset):
        # Among other things, as in ["A", "K"], a bare letter is no option's.
        letters = [_mapped(item, order, options) for item in value]
        if any(letters) and not all(letters):
            return value
        return type(value)(relettered(item, order, options) for item in value)
    if isinstance(value, BaseModel) and not isinstance(value, dspy.Type):
        parts = {
            name: relettered(part, order, options)
            for name, part in vars(value).items()
            if not names_another_thing(name)
        }
        return value.model_copy(update=parts)
    return value


def noted(text: str, what: str, order: Sequence[int], options: Sequence[str]) -> str:
    """The text, opening with the lettering that it means, unless an inner vote has already said so."""
    return text if _NOTE in text else f"This {what} {_NOTE}{Lettered(options[i] for i in order)}\n\n{text}"


def mentions_letters(text: str, count: int) -> bool:
    """Whether free text may speak of one of `count` options by its letter."""
    return bool(mentioned_letters(_NAMED_THING.sub("", text), count))


def names_an_option(label: str) -> bool:
    """Whether an output's name or description says that it is about the options."""
    return bool(re.search(r"(?i)(?<![a-z])(?:option|choice|distractor)", label))


def names_another_thing(label: str) -> bool:
    return bool(re.search(rf"(?i)(?<![a-z]){_LETTERED_THING}(?![a-z])", label)) and not names_an_option(label)


def _mapped(text: Any, order: Sequence[int], options: Sequence[str]) -> str | None:
    """Text that is only letters, or a letter and its option's text, in the caller's letters."""
    if type(text) is not str:
        return None
    if _ONLY_LETTERS.fullmatch(text):
        shown = [POSITIONS.get(letter, len(order)) for letter in _LETTER.findall(text)]
        if shown and max(shown) < len(order):
            return _LETTER.sub(lambda letter: LETTERS[order[POSITIONS[letter[0]]]], text)
    labelled = _LETTER_AND_TEXT.fullmatch(text)
    if labelled and (at := POSITIONS.get(labelled[1], len(order))) < len(order):
        said, own = (one_line(part).rstrip(".").casefold() for part in (labelled[2], options[order[at]]))
        return text.replace(labelled[1], LETTERS[order[at]], 1) if said == own else None
    return None


def _may_hold_letters(name: str, value: Any, shown: list[str], steps: list[PredictorCall]) -> bool:
    """Not if its type, its name or the call that wrote it shows that an "A" there is a grade or a vitamin."""
    number = next((number for number in reversed(range(len(steps))) if name in steps[number].outputs), None)
    label = name
    if number is not None and (field := steps[number].signature.output_fields.get(name)):
        label += f" {field.json_schema_extra['desc']}"
        if (allowed := _allowed(field.annotation)) and not _are_letters(allowed, len(shown), label):
            return False
        # A call made before any had seen the options can't know their letters.
        if number < next((at for at, step in enumerate(steps) if shows_options(step.inputs, shown)), 0):
            return False
    is_prose = isinstance(value, str) and len(value.split()) > 2
    return is_prose or not names_another_thing(label)


def _allowed(annotation: Any) -> set[Any]:
    """The values of every `Literal` in a type."""
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return {value for part in get_args(annotation) for value in _allowed(part)}


def _are_letters(allowed: set[Any], options: int, label: str) -> bool:
    """Blood groups aren't, since they lack C."""
    return set(LETTERS[:options]) <= allowed or names_an_option(label)
