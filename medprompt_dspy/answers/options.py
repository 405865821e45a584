"""A question's options: their letters, and any letters in its text that would contradict their order."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from pydantic_core import core_schema

from medprompt_dspy.support.limits import MAX_OPTIONS, MAX_QUESTION_CHARS
from medprompt_dspy.support.text import one_line, shorten, well_formed

LETTERS = tuple(first + second for first in ("", *ascii_uppercase) for second in ascii_uppercase)[:MAX_OPTIONS]
POSITIONS = {letter: position for position, letter in enumerate(LETTERS)}

# As in "A Spleen". One such letter may be an article or a blood group, so only a run of them says anything.
BARE_LABEL = re.compile(r"([A-Za-z])(\s+(?=\S)|(?=[\u4e00-\u9fff]))")

_LABEL = r"[(\[（]?([A-Za-z])([)\]）]\.?|[、．]|[.:：](?=\s|[^\x00-\x7f])|\s[-–](?=\s))\s*"
_PREFIX = re.compile(rf"\s*{_LABEL}(?=\S)")
_ITEM = re.compile(rf"[\s,;.|，；。*•-]{{0,20}}{_LABEL}")
_BARE_ITEM = re.compile(r"(?m)\s*^([A-Za-z])[ \t]+")
_FIRST_ITEM = re.compile(r"(?m)(?:^[-*•] )?[(\[（]?(?<![A-Za-z0-9])[Aa](?:[)\]）、．.:：]| [-–] )|^[Aa][ \t]")
_BULLETS = re.compile(r"(?m)(?:^[-*•] .+\n?){2,200}")
_LIST_END = re.compile(r"[ \t.;。]*(?:[\r\n]|\Z)")
_HEADING = re.compile(
    r"(?:^|(?<=[.?!:。？]))[ \t*#]*(?:(?:answer |possible )?(?:choices|options|answers)|op[cç](?:iones|ões)"
    r"|alternativ[ae]s|optionen|antworten|choix|选项|選択肢)[*]*\s?[:：][*]*\Z",
    re.IGNORECASE | re.MULTILINE,
)
_SPECIES = re.compile(r"\s*[A-Z]\. [a-z]{3,}\b")
_LONE_CAPITAL = re.compile(r"(?<![A-Za-z0-9])[A-Z](?![A-Za-z0-9])")
_LABEL_IN_STEM = re.compile(r"([A-Za-z])(?<![A-Za-z0-9°'’/-].)(?:[)\]）、．.:：]|(?<![^\n].) )\s*")
_SECOND_LABEL = re.compile(r"[Bb](?<![A-Za-z0-9].)(?:[)\]）、．.:：]|(?<=\n.) )")
_OPTION_WORDS = ("option", "choice", "answer", "opción", "opção", "alternativa", "antwort", "réponse", "选项", "選択肢")
_REFERENCE = re.compile(rf"(?i:{'|'.join(_OPTION_WORDS)})s? ?[(\[]?([A-Z])(?![A-Za-z0-9-])")
_LISTS_TRIED = 20


class Lettered(list[str]):
    """Options that are a list to a program, and lines of `A. text` to every DSPy adapter."""

    def __str__(self) -> str:
        return "\n".join(f"{letter}. {one_line(text)}" for letter, text in zip(LETTERS, self, strict=False))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.any_schema(serialization=core_schema.plain_serializer_function_ser_schema(str))


class _List(NamedTuple):
    """Options inside a question's text."""

    start: int
    end: int
    options: list[str]


def options_in(inputs: Mapping[str, Any]) -> list[str] | None:
    """The options among a call's inputs, or None if it isn't multiple choice."""
    options = inputs.get("options")
    return list(options) if isinstance(options, list | tuple) else None


def check_question(inputs: Mapping[str, Any]) -> None:
    """Raise unless these inputs can be put to a model."""
    texts = [value for value in inputs.values() if isinstance(value, str)]
    if "options" in inputs:
        options = options_in(inputs)
        if options is None:
            raise ValueError(f"options must be a list of texts, not {type(inputs['options']).__name__}.")
        if not 2 <= len(options) <= MAX_OPTIONS:
            raise ValueError(f"A question needs 2 to {MAX_OPTIONS} options, and this one has {len(options)}.")
        for letter, option in zip(LETTERS, options, strict=False):
            if not isinstance(option, str) or not option.strip():
                raise ValueError(f"Option {letter} must be some text, not {shorten(repr(option))}.")
        if "question" in inputs and not str(inputs["question"] or "").strip():
            raise ValueError("The question is empty.")
        texts += options
    if well_formed(texts) != texts:
        raise ValueError("The question holds half of an emoji or other character, which no provider accepts.")
    if (size := sum(map(len, texts))) > MAX_QUESTION_CHARS:
        raise ValueError(f"The question has {size:,} characters, over the limit of {MAX_QUESTION_CHARS:,}.")


def is_letter(value: Any, count: int) -> bool:
    """Whether `value` is exactly the letter of one of `count` options."""
    return type(value) is str and POSITIONS.get(value, count) < count


def letter_position(text: str, options: Sequence[str]) -> int | None:
    position = POSITIONS.get(text.strip().upper(), MAX_OPTIONS)
    return position if position < len(options) else None


def text_positions(text: str, options: Sequence[str]) -> list[int]:
    """The options that read as `text`. Case counts only where it tells options apart (Aa, AA)."""
    wanted, lines = one_line(text), [one_line(option) for option in options]
    exact = [position for position, line in enumerate(lines) if line == wanted]
    return exact or [position for position, line in enumerate(lines) if line.casefold() == wanted.casefold()]


def label_position(label: Any, options: Sequence[str]) -> int:
    """The option that an example's `answer` names, by its letter or else by its text."""
    text = str(label).strip()
    by_letter, by_text = letter_position(text, options), text_positions(text, options)
    if by_letter is not None and (text.isupper() or not by_text):
        return by_letter
    if len(by_text) != 1:
        problem = "reads the same as several options: give its letter" if by_text else "is no option's letter or text"
        raise ValueError(f"The answer {shorten(repr(label))} {problem}.")
    return by_text[0]


def without_repeated_options(stem: str, options: Sequence[str]) -> str:
    """The stem without a lettered list of these same options, nor its heading. Any other stem is left as it is."""
    if len(options) < 2 or not all(word in stem for option in options for word in option.split()[-1:]):
        return stem
    for first in list(_FIRST_ITEM.finditer(stem))[-_LISTS_TRIED:]:
        if end := _end_of_list(stem, first.start(), options):
            return _without_list(stem, first.start(), end) or stem
    return stem


def split_off_options(text: str) -> tuple[str, list[str]]:
    """A question's stem, and the options that it lists by letter or as bullets under a heading. There may be none."""
    text = re.sub(r"\r\n?", "\n", text)
    lists = [_lettered_list(text, first) for first in list(_FIRST_ITEM.finditer(text))[-_LISTS_TRIED:]]
    for bullets in _BULLETS.finditer(text):
        if _heading_before(text, bullets.start()) and not _FIRST_ITEM.match(text, bullets.start()):
            lists.append(_List(*bullets.span(), [line[2:].strip() for line in bullets[0].splitlines()]))
    # An earlier list is one of statements, and a shorter one is an option's own "(A) and (B)".
    last = max(filter(None, lists), key=lambda found: (found.end, len(found.options), found.start), default=None)
    return (_without_list(text, last.start, last.end), last.options) if last else (text, [])


def without_prefixes(options: Sequence[str]) -> list[str]:
    """The options without "A)" and the like, unless those letters may be part of what the options say."""
    prefixes = _prefixes(options)
    texts = [option[prefixes[at].end() :] if at in prefixes else option for at, option in enumerate(options)]
    return texts if prefixes and _are_labels(prefixes, options, texts) else list(options)


def without_labels(options: Sequence[str]) -> Sequence[str]:
    """As `without_prefixes`, but only if every option has one: a few may be the initials of names."""
    all_labelled = all(map(_PREFIX.match, options)) and len(_prefixes(options)) == len(options)
    return without_prefixes(options) if all_labelled else options


def carries_letters(stem: str, options: Sequence[str]) -> bool:
    """Whether the stem or the options hold letters that are true only of the order given."""
    is_lettered = _has_prefixes(options) or _has_bare_labels(options)
    return is_lettered or _lists_options(stem, options) or _refers_to_an_option(stem, options)


def _heading_before(stem: str, start: int) -> re.Match[str] | None:
    before = stem[:start].rstrip()
    return _HEADING.search(before, max(0, len(before) - 40))


def _without_list(stem: str, start: int, end: int) -> str:
    heading = _heading_before(stem, start)
    return f"{stem[: heading.start() if heading else start].rstrip()}\n{stem[end:].strip()}".strip()


def _lettered_list(text: str, first: re.Match[str]) -> _List | None:
    """The list that opens with the label `first`, if the next letters follow in turn and in the same style."""
    alphabet = ascii_uppercase if "A" in first[0] else ascii_uppercase.lower()
    labels = [re.escape(first[0].replace(alphabet[0], letter)) for letter in alphabet]
    is_bare = first[0][1:].isspace()
    # Where each option has a line, a letter inside a line is the option's own, as in "Vitamin C."
    has_lines = is_bare or re.search(rf"\n[ \t]*{labels[1]}", text[first.end() :])
    gap = r"\n[ \t]*" if has_lines else r"(?:[,;，；]?\s|[，；])"
    options, at = [], first.end()
    for label in labels[1:]:
        option = re.compile(rf"(?s)\s*+(.+?){gap}{label}").match(text, at)
        if not option:
            break
        options.append(option[1].strip())
        at = option.end()
    rest = text[at:].lstrip()
    last = rest if any("\n" in option for option in options) else rest.partition("\n")[0]
    end = len(text) - len(rest) + len(last)
    if not (options and last) or _ITEM.match(text, end) or (is_bare and _BARE_ITEM.match(text, end)):
        return None
    options.append(last.strip())
    # A label inside an option means that a letter was left out, or that this isn't where the list starts.
    for position, own in enumerate(options):
        strays = labels if has_lines else labels[position : position + 3]
        if re.search(rf"{gap}(?:{'|'.join(strays)})", own):
            return None
    return _List(first.start(), end, options)


def _end_of_list(stem: str, at: int, options: Sequence[str]) -> int | None:
    """Where a list that letters every option in turn ends, if one starts `at` and nothing follows it on its line."""
    for position, option in enumerate(options):
        item = _ITEM.match(stem, at) or _BARE_ITEM.match(stem, at)
        if not item or letter_position(item[1], options) != position:
            return None
        at = item.end()
        for word in option.split():
            while stem[at : at + 1].isspace():
                at += 1
            if not stem.startswith(word, at):
                return None
            at += len(word)
    end = _LIST_END.match(stem, at)
    return end.end() if end and not _ITEM.match(stem, at) else None


def _prefixes(options: Sequence[str]) -> dict[int, re.Match[str]]:
    """By position, each option's opening letter, where it could be the letter of one of these options."""
    found = enumerate(map(_PREFIX.match, options))
    return {at: prefix for at, prefix in found if prefix and letter_position(prefix[1], options) is not None}


def _are_labels(prefixes: dict[int, re.Match[str]], options: Sequence[str], texts: list[str]) -> bool:
    letters = {prefix[1].upper() for prefix in prefixes.values()}
    in_place = all(letter_position(prefix[1], options) == at for at, prefix in prefixes.items())
    species = sum(bool(_SPECIES.match(options[at])) for at in prefixes)
    # "(A) and (B)" opens with a reference, and so may "(B) only".
    refers = any(re.match(r"(?:and|or|only|is)\b|[&+,]|.*\([A-Za-z]\)\W*$", texts[at][:40]) for at in prefixes)
    if len(letters) < len(prefixes) or len(set(texts)) < len(set(options)):
        return False
    if in_place and len(prefixes) == len(options):
        # A - positive, B - negative.
        return 2 * species < len(options) and (len(options) > 2 or prefixes[0][2].strip() not in "-–")
    # Among labels out of order, "Both A and B" means the labels and not the places.
    if species or refers or (not in_place and any(letters & set(_LONE_CAPITAL.findall(text)) for text in texts)):
        return False
    if "A" in letters and 2 * len(prefixes) > len(options):
        return True
    # Only a bracket tells a stray label from "C. Difficile" or "A: G ratio".
    return all(prefix[2][0] in ")]）、．" for prefix in prefixes.values())


def _has_prefixes(options: Sequence[str]) -> bool:
    prefixes = _prefixes(options)
    if not prefixes or len({prefix[1] for prefix in prefixes.values()}) < len(prefixes):
        return False
    in_place = [at for at, prefix in prefixes.items() if letter_position(prefix[1], options) == at]
    # A species may happen to stand at its initial, but hardly most of a list.
    labelled = any(
        prefixes[at][2].strip() not in "-–" and not _SPECIES.match(options[at].capitalize()) for at in in_place
    )
    most_in_place = 2 * len(in_place) > len(options)
    return labelled or most_in_place or len(prefixes) == len(options) or without_prefixes(options) != list(options)


def _has_bare_labels(options: Sequence[str]) -> bool:
    """Whether most options open with a letter, and those letters run in order from A."""
    letters = [label[1].upper() for label in map(BARE_LABEL.match, options) if label]
    in_order = letters[:2] == ["A", "B"] and letters == sorted(set(letters))
    return in_order and 2 * len(letters) > len(options)


def _lists_options(stem: str, options: Sequence[str]) -> bool:
    if not _SECOND_LABEL.search(stem):
        return False
    labels = (label for label in _LABEL_IN_STEM.finditer(stem) if letter_position(label[1], options) is not None)
    items = {one_line(stem[label.end() : label.end() + 30]).lower() for label in labels}
    openings = {one_line(option[:12]).lower() for option in options}
    return sum(any(item.startswith(opening) for item in items) for opening in openings) > 1


def _refers_to_an_option(stem: str, options: Sequence[str]) -> bool:
    lowered = stem.lower()
    letters = _REFERENCE.findall(stem) if any(word in lowered for word in _OPTION_WORDS) else []
    return any(letter_position(letter, options) is not None for letter in letters)
