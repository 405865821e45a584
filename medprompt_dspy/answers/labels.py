"""Outputs that are one of a few labels, and the probabilities that a model gave them."""

import re
from collections.abc import Callable, Sequence
from enum import Enum, EnumMeta
from itertools import accumulate
from typing import Any, Literal, get_args, get_origin

import dspy
from dspy import lm15
from pydantic.fields import FieldInfo

from medprompt_dspy.answers.probabilities import candidates, chance, is_usable, located_reply, spelt_out

LISTED = "one of: "
"""A text field whose description starts like this has labels too, with semicolons between them."""

_QUOTING = " \n\r\t\"'`*"
_OPENERS = (r"<{name}>|\[\[ ## {name} ## \]\]|\"{name}\"\s*:", r"answer is\b:?", r"\A")  # The surest first.
_WORDS = re.compile(r"\w+")


def allowed_values(annotation: Any) -> list[Any]:
    """Those of a `Literal` or an `Enum`. Empty for any other type."""
    if isinstance(annotation, EnumMeta):
        return [member.value for member in annotation]  # type: ignore[var-annotated]
    return list(get_args(annotation)) if get_origin(annotation) is Literal else []


def labels_of(field: FieldInfo) -> list[Any]:
    """The values that an output may have, as a prediction holds them. Empty if it isn't one of a few."""
    annotation: Any = field.annotation
    described = field.json_schema_extra["desc"]  # type: ignore[index]
    if annotation is str and str(described).startswith(LISTED) and "; " in str(described):
        return str(described).removeprefix(LISTED).split("; ")
    if annotation is bool:
        return [True, False]
    labels = list(annotation) if isinstance(annotation, EnumMeta) else allowed_values(annotation)  # type: ignore[var-annotated]
    return labels if all(label is not None and spelling(label).strip() for label in labels) else []


def spellings_in(program: dspy.Module) -> list[str]:
    """Of every label that any of its predictors may give."""
    fields = (field for predictor in program.predictors() for field in predictor.signature.output_fields.values())
    return [spelling(label) for field in fields for label in labels_of(field)]


def spelling(label: Any) -> str:
    return str(label.value if isinstance(label, Enum) else label)


def may_be_part_of(token: str, spellings: str) -> bool:
    """Whether a token could belong to a label. `spellings` has them all, in lower case."""
    return any(word.strip("_Ġ▁Ċ").lower() in spellings for word in _WORDS.findall(token) or [token.strip()])


def label_probabilities(
    tokens: Sequence[lm15.TokenLogprob], reply: str, name: str, spellings: list[str], chosen: int
) -> list[float]:
    """For each label of the output `name`, adding up to one. Empty if the reply has no usable ones.

    Rivals are known only along the tokens that were written. A rival's chance is shared by the labels that it begins,
    and what is left at each token by those that no listed rival begins.
    """
    fold: Callable[[str], str] = _folded if len(set(map(_folded, spellings))) == len(spellings) else str
    labels = list(map(fold, spellings))
    text, start, stop = located_reply([token.token for token in tokens], reply)
    if (at := _place_of(labels[chosen], name, fold(text[start:stop]))) is None:
        return []
    at += start
    ends = list(accumulate(len(token.token) for token in tokens))
    first = next(place for place, end in enumerate(ends) if end > at)
    if not is_usable(tokens[first], tokens):
        return []

    shares, unlisted, reach, running = [0.0] * len(labels), [0.0] * len(labels), 1.0, list(range(len(labels)))
    for token, end in zip(tokens[first:], ends[first:], strict=True):
        if len(running) == 1:
            break
        begin = end - len(token.token)
        written, named, goes_on, left = _continued(text, at, begin, token.token, fold), set[int](), 0.0, 1.0
        for rival in candidates(token):
            so_far = _continued(text, at, begin, rival.token, fold)
            if not (begun := _begun_by(so_far, labels, running)):
                continue
            named.update(begun)
            left -= chance(rival)
            if so_far == written:
                goes_on += chance(rival)
                continue
            for label in begun:
                shares[label] += reach * chance(rival) / len(begun)
        others = [label for label in running if label not in named]
        for label in others:
            unlisted[label] += reach * max(left, 0.0) / len(others)
        reach, running = reach * goes_on, _begun_by(written, labels, running)
        if end > at + len(labels[chosen]):
            break
    shares[chosen] += reach
    # What is left may have gone to words that are no label, so it must not outvote the chosen one.
    shares = [share + min(rest, 0.999 * shares[chosen]) for share, rest in zip(shares, unlisted, strict=True)]
    total = sum(shares)
    return [share / total for share in shares] if total else []


def _folded(text: str) -> str:
    """Of the same length, so that places in it are places in the text."""
    lower = text.lower()
    return (lower if len(lower) == len(text) else text).replace("_", " ")


def _place_of(label: str, name: str, text: str) -> int | None:
    """Where the output's value is last stated."""
    for opener in _OPENERS:
        opening = opener.format(name=re.escape(name).replace("_", "[_ ]"))
        if found := list(re.finditer(rf"(?i:{opening})[{_QUOTING}]*?({re.escape(label)})(?![^\W_])", text)):
            return found[-1].start(1)
    return None


def _continued(text: str, at: int, begin: int, token: str, fold: Callable[[str], str]) -> str:
    """The value, which starts `at`, as it would stand if `token` came at `begin`."""
    token = spelt_out(token)
    return fold(text[at:begin] + token if begin > at else token.removeprefix(text[begin:at]).lstrip(_QUOTING))


def _begun_by(written: str, labels: list[str], among: list[int]) -> list[int]:
    """The labels that start with this text, or else the longest one that it has written out and ended."""
    if begun := [label for label in among if written and labels[label].startswith(written)]:
        return begun
    ended = [label for label in among if written.startswith(labels[label])]
    ended = [label for label in ended if not written[len(labels[label])].isalnum()]
    return [max(ended, key=lambda label: len(labels[label]))] if ended else []
