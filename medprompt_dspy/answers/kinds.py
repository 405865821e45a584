"""Kinds of answer: how each is read, shown, mapped back to the caller's order, and compared."""

import json
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Any, Protocol

import dspy

from medprompt_dspy.answers.identity import as_text, search_text
from medprompt_dspy.answers.options import LETTERS, POSITIONS, is_letter, label_position, options_in, text_positions
from medprompt_dspy.answers.orders import Order
from medprompt_dspy.answers.reading import read_answer, read_answers
from medprompt_dspy.answers.signature import is_multiple_choice, selects_all
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.programs import find
from medprompt_dspy.support.text import one_line

_NUMBER = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?|\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d{1,3})?", re.ASCII)
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
_LONGEST_NUMBER = 400

SEVERAL = list | tuple | set | frozenset
Equal = Callable[[Any, Any], bool]


class AnswerKind(Protocol):
    def read(self, reply: Any, *, truncated: bool = False) -> Any:
        """The answer in a reply or in a program's output, or None."""

    def key(self, label: Any) -> Any:
        """The answer that an example's label stands for."""

    def shown(self, answer: Any) -> str:
        """As the plain prompt writes it."""

    def meaning(self, answer: Any) -> Any:
        """What it says, whatever the order of the options."""

    def mapped(self, answer: Any, order: Order) -> Any:
        """With each option's position looked up in `order`."""

    def same(self, first: Any, second: Any) -> bool: ...


@dataclass(frozen=True)
class OneOption:
    """A letter."""

    options: list[str]
    inputs: Mapping[str, Any]

    def read(self, reply: Any, *, truncated: bool = False) -> Any:
        text = "" if reply is None else str(reply)
        if is_letter(text, len(self.options)) and not truncated:
            return text
        position = read_answer(text, self.options, truncated=truncated, question=stem_of(self.inputs))
        return None if position is None else LETTERS[position]

    def key(self, label: Any) -> Any:
        if isinstance(label, SEVERAL):
            if len(label) != 1:
                raise ValueError(f"The answer {label!r} names several options: use the signature mp.SelectAll.")
            (label,) = label
        return label if is_letter(label, len(self.options)) else LETTERS[label_position(label, self.options)]

    def shown(self, answer: Any) -> str:
        return f"[{answer}]"

    def meaning(self, answer: Any) -> Any:
        return self.options[POSITIONS[answer]]

    def mapped(self, answer: Any, order: Order) -> Any:
        return LETTERS[order[POSITIONS[answer]]]

    def same(self, first: Any, second: Any) -> bool:
        return bool(first == second)


class SeveralOptions(OneOption):
    """A sorted list of letters."""

    def read(self, reply: Any, *, truncated: bool = False) -> Any:
        if isinstance(reply, SEVERAL):
            parts = [self.read(str(part)) for part in reply]
            return self._sorted(letter for part in parts for letter in part) if parts and all(parts) else None
        text = "" if reply is None else str(reply)
        positions = read_answers(text, self.options, truncated=truncated, question=stem_of(self.inputs))
        return positions and [LETTERS[position] for position in positions]

    def key(self, label: Any) -> Any:
        if not isinstance(label, SEVERAL):
            label = self._parts(str(label))
        if not label:
            raise ValueError("The answer names no option.")
        return self._sorted(map(super().key, label))

    def shown(self, answer: Any) -> str:
        return f"[{', '.join(answer)}]"

    def meaning(self, answer: Any) -> Any:
        return list(map(super().meaning, answer))

    def mapped(self, answer: Any, order: Order) -> Any:
        return self._sorted(LETTERS[order[POSITIONS[letter]]] for letter in answer)

    def _parts(self, label: str) -> list[str]:
        """One option's text, or letters as in "A and C" or "AC", or else whatever commas part."""
        if text_positions(label, self.options):
            return [label]
        letters = re.sub(r"\band\b|[\s,;&'\"\[\]]", "", label)
        are_letters = all(is_letter(letter, len(self.options)) for letter in letters)
        if len(self.options) <= 26 and are_letters and len(set(letters)) == len(letters):
            return list(letters)
        return re.split("[,;]", label)

    def _sorted(self, letters: Iterable[str]) -> list[str]:
        return sorted(set(letters), key=POSITIONS.__getitem__)


@dataclass(frozen=True)
class Value:
    """Any output of a question that has no options."""

    equal: Equal | None = None

    def read(self, reply: Any, *, truncated: bool = False) -> Any:
        return None if isinstance(reply, str) and not reply.strip() else reply

    def key(self, label: Any) -> Any:
        return label

    def shown(self, answer: Any) -> str:
        return as_text(answer)

    def meaning(self, answer: Any) -> Any:
        return answer

    def mapped(self, answer: Any, order: Order) -> Any:
        return answer

    def same(self, first: Any, second: Any) -> bool:
        return bool((self.equal or same_value)(first, second))


def kind_of(inputs: Mapping[str, Any], *answers: Any, equal: Equal | None = None) -> AnswerKind:
    """The kind for these inputs. With options, it takes several if any of `answers` is a list."""
    if (options := options_in(inputs)) is None:
        return Value(equal)
    several = any(isinstance(answer, SEVERAL) for answer in answers)
    return (SeveralOptions if several else OneOption)(options, inputs)


def kind_for(signature: type[dspy.Signature], inputs: Mapping[str, Any]) -> AnswerKind:
    return kind_of(inputs, [] if selects_all(signature) else None) if is_multiple_choice(signature) else Value()


def kind_in(program: dspy.Module, inputs: Mapping[str, Any], label: Any) -> AnswerKind:
    """The kind by which a program's label is read."""
    several = any(selects_all(predictor.signature) for predictor in find(program, dspy.Predict).values())
    return kind_of(inputs, [] if several else label)


def stem_of(inputs: Mapping[str, Any]) -> str:
    return search_text({**inputs, "options": []})


class Distinct(list[Any]):
    """Answers that differ, in the order first seen."""

    def __init__(self, equal: Equal | None = None) -> None:
        super().__init__()
        self._equal, self._places = equal, dict[Hashable, int]()

    def place(self, answer: Any) -> int:
        """Where `answer` stands. A new one is added at the end."""
        if self._equal:
            place = next((place for place, known in enumerate(self) if self._equal(known, answer)), len(self))
        else:
            place = self._places.setdefault(canonical(answer), len(self))
        if place == len(self):
            self.append(answer)
        return place


def same_value(first: Any, second: Any, *, in_any_order: bool = False) -> bool:
    """Equal but for case, spacing, quotes, a closing full stop, or the way a number is written."""
    return canonical(first, in_any_order) == canonical(second, in_any_order)


def are_labels(value: Any) -> bool:
    """Whether it is a set, or a list of distinct texts. A list of readings has an order and repeats to keep."""
    if isinstance(value, list):
        return all(isinstance(member, str | Enum) for member in value) and len(set(value)) == len(value)
    return isinstance(value, set | frozenset)


def canonical(value: Any, in_any_order: bool = False) -> Hashable:
    """With `in_any_order`, a list of labels counts as a set, wherever it stands."""
    if isinstance(value, set | frozenset) or (in_any_order and are_labels(value)):
        return frozenset(map(canonical, value))
    value = jsonable(value)
    if isinstance(value, dict):
        return frozenset((key, canonical(item, in_any_order)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(canonical(item, in_any_order) for item in value)
    return None if value is None else _canonical_text(str(value), in_any_order)


def _canonical_text(text: str, in_any_order: bool) -> Hashable:
    text = one_line(unicodedata.normalize("NFC", text))
    if text.startswith(("[", "{")):
        try:
            return canonical(json.loads(text), in_any_order)
        except ValueError, RecursionError:
            pass
    text = text.casefold().replace("−", "-").replace("_", " ")
    text = text.rstrip(".。").strip("\"'`*“”‘’ ").rstrip(".。") or text
    number = text.replace("$", "")
    if len(number) <= _LONGEST_NUMBER and _NUMBER.fullmatch(number):
        return Decimal(number.replace(",", ""))
    # Tagged, because Python holds True equal to 1.
    return ("truth", _TRUTH[text]) if text in _TRUTH else text
