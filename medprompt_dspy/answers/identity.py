"""A question's text, and when two questions are the same one or nearly so."""

import json
import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from medprompt_dspy.answers.options import options_in
from medprompt_dspy.support.digests import digest, jsonable
from medprompt_dspy.support.pictures import is_picture_field, picture_name, pictures_in
from medprompt_dspy.support.text import one_line

_Inputs = Mapping[str, Any]
_WordPairs = set[tuple[bytes, bytes]]

HAN_OR_KANA = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]")
_OVERLAP = 0.8
_PUNCTUATION_AS_SPACES = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))


def stem_key(inputs: _Inputs) -> str:
    """The same for one question whatever its case, spacing or options."""
    stem = {
        name: fold(as_text(value))
        for name, value in inputs.items()
        if name != "options" and not (name == "images" and value == [])
    }
    stem = {name: text for name, text in stem.items() if text}
    return digest(stem or _option_set(inputs))


def copy_key(inputs: _Inputs) -> str:
    """The same for copies of one question: its text, its context and its set of options."""
    return digest(stem_key(inputs), _option_set(inputs))[:16]


def near_copies(questions: Sequence[_Inputs], others: Iterable[_Inputs]) -> Iterator[tuple[int, int]]:
    """The places of each question and each other one that asks nearly the same.

    They must be alike in each input and as a whole, so sharing a list of options or a passage isn't enough.
    """
    own, holders = [_word_pairs(_asked(question)) for question in questions], defaultdict(list)
    for place, pairs in enumerate(own):
        # A near copy lacks at most a fifth of the pairs, so it has one of these. Long pairs are the rare ones.
        for pair in sorted(pairs, key=lambda pair: len(pair[0] + pair[1]))[int(_OVERLAP * len(pairs)) - 1 :]:
            holders[pair].append(place)
    for number, other in enumerate(others):
        pairs = _word_pairs(_asked(other))
        for place in sorted({place for pair in pairs & holders.keys() for place in holders[pair]}):
            if _overlap(own[place], pairs) and _alike_in_every_part(questions[place], other):
                yield place, number


def search_text(inputs: _Inputs, fields: Sequence[str] | None = None) -> str:
    """What is embedded: the text fields, the same whatever the order of the options or of the arguments."""
    names = sorted(inputs if fields is None else fields, key=lambda name: (name == "options", name))
    parts = (
        "\n".join(sorted(map(one_line, inputs[name]))) if name == "options" else as_text(inputs.get(name))
        for name in names
        if name == "options" or not is_picture_field(name, inputs.get(name))
    )
    return "\n".join(part for part in parts if part)


def headline(inputs: _Inputs) -> str:
    """The text by which a person would know the question."""
    return as_text(inputs.get("question")) or search_text(inputs)


def as_text(value: Any) -> str:
    if pictures := pictures_in(value):
        return " ".join(map(picture_name, pictures))
    if value is None or isinstance(value, str):
        return value or ""
    plain = jsonable(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False, sort_keys=True)


@lru_cache(maxsize=4_096)
def fold(text: str) -> str:
    return "".join(unicodedata.normalize("NFC", text).casefold().split())


def _option_set(inputs: _Inputs) -> list[str]:
    return sorted(map(fold, options_in(inputs) or ()))


def _asked(inputs: _Inputs) -> str:
    """Its text without the options, unless they are all that it has."""
    return search_text(inputs, [name for name in inputs if name != "options"]) or search_text(inputs)


def _alike_in_every_part(first: _Inputs, second: _Inputs) -> bool:
    parts = [None, *([name] for name in first.keys() & second.keys() if name != "options")]
    texts = ((search_text(first, part), search_text(second, part)) for part in parts)
    same_pictures = pictures_in([*first.values()]) == pictures_in([*second.values()])
    return same_pictures and all(_overlap(*map(_word_pairs, both)) for both in texts if all(both))


def _overlap(first: _WordPairs, second: _WordPairs) -> bool:
    shared = len(first & second)
    return shared >= _OVERLAP * (len(first) + len(second) - shared)


def _word_pairs(text: str) -> _WordPairs:
    # In Chinese and Japanese, each character counts as a word.
    spaced = text if text.isascii() else HAN_OR_KANA.sub(r" \g<0> ", text)
    words = spaced.casefold().encode().translate(_PUNCTUATION_AS_SPACES).split()
    return set(zip([b"", *words], words, strict=False))
