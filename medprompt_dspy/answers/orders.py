"""The order in which each ballot shows the options, and which of them may move.

Holding an option still costs a little variety, while moving one wrongly changes the question, so doubt holds it.
"""

import math
import random
import re
import threading
import tomllib
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import cache
from importlib.resources import files

from medprompt_dspy.answers.identity import HAN_OR_KANA
from medprompt_dspy.answers.options import carries_letters, letter_position
from medprompt_dspy.support.text import one_line

_KNOWN = tomllib.loads(files(__package__).joinpath("languages.toml").read_text(encoding="utf-8"))
_WORDS = {name: frozenset(language["words"].split()) for name, language in _KNOWN.items()}
# A lone Greek letter is a symbol in any language.
_WORD = re.compile(r"[^\W\d_α-ωµºª]{2,}|[α-ω]{3,}")
_ENGLISH_SPELLING = re.compile(r"[tpw]h|c[olrtu]|ou|ea|tion|[^aeioun ]y|(?:ing|ed|ive|al|ic|ure|ine|ate|[^aiou ]s)\b")
_SAMPLED_CHARS = 160
_WORDS_OF_A_SENTENCE = 4

_A_PAIR_ABOVE = re.compile(r"^(?:both|either|neither)\b.{0,12}\babove\b|以上[二两]|^amb[oa]s\b.{0,12}anteriores")

_LETTER = r"[(\['\"]?(?<![a-z0-9])[a-z](?![a-z0-9])[)\]'\".]?"
_LONE_LETTER = re.compile(r"(?<![a-z0-9à-ž])[a-z](?![a-z0-9à-ž])")
# In any language: two letters with only a sign or a short word or two between them.
_ANY_JOINT = r"[)\]'\"]?(?: ?[,;+/&、・] ?|,? (?:[^\W\d]{1,5} ){1,2}| ?[^\x00-\u2fff]{1,4} ?)[(\['\"]?"
_PAIR = re.compile(rf"(?<![a-z0-9à-ž'’/-])(?=([a-z]){_ANY_JOINT}([a-z])(?![a-z0-9à-ž'’-]))")
# Other alphabets letter their options too, as in "ก และ ข".
_OTHER_LETTER = r"\(?[α-ωа-яא-תء-يक-हก-ฮ가나다라ㄱ-ㅎᄀ-ᄒ][).'׳]?"
_OTHER_LETTER_LIST = re.compile(
    rf"(?:\S+ )?{_OTHER_LETTER}(?:(?: ?[,،+&] ?| \S{{1,4}} | ו-?){_OTHER_LETTER}){{1,3}}(?: \S+){{0,2}}$"
)
_LETTERED_THING = re.compile(r"vitam|h[eé]patit|epatit|gr[ou]+p|\bt[iy]p|influenz|prote[ií]n|维生素|ビタミン|[型群]")
_NUMBER = r"\(?(?:\d|i{1,3}|iv)\)?"
_ANY_NUMBER_LIST = re.compile(rf"^(?:[^\W\d]+ )?{_NUMBER}(?:{_ANY_JOINT}{_NUMBER}){{1,3}}(?: [^\W\d]+){{0,2}}\W*$")

# English letters so many things ("A and B antigens", "a vitamin D") that the shape alone would lock too much.
_JOINT = r" ?(?:,? ?(?:and|or|nor|plus|but not|then|followed by|&)|[,+/]) ?"
_LETTER_LIST = rf"{_LETTER}(?:{_JOINT}{_LETTER}){{1,9}}"
_LEAD = r"(?:(?:both|either|neither|only|all|none|of|except|same as|(?:option|choice|answer|statement|alternative)s?) )"
_TRAIL = r"(?: ?(?:only|both|above|together|alone|are|is|true|false|correct|incorrect|right|wrong))"
_NAMES_LETTERS = re.compile(
    rf"^{_LEAD}{{0,3}}(?:{_LETTER_LIST}|{_LETTER}){_TRAIL}{{0,4}}[ .。]*$"
    rf"|\b(?:both|either|neither) {_LETTER_LIST}(?![\w-]| (?:cell|lymph|wave|chain|band|antigen|vitamin))"
    rf"|\b(?:options?|choices?|answers?|same as) (?!a [a-z]{{4}}){_LETTER}"
    r"|\([a-z]\),? (?:and|or|nor|&) \([a-z]\)"
    rf"|^{_LETTER_LIST},? (?:are|but|because|depending|in|if|with|for)\b"
    rf"|\b(?:except|but not) {_LETTER}[ .]*$"
)
_NAMES_NUMBERS = re.compile(
    rf"(?:both|either|neither|options?|choices?|answers?) (?:options? )?{_NUMBER}{_JOINT}{_NUMBER}{_TRAIL}{{0,3}}\W*$"
)
_NUMBER_LIST = re.compile(rf"^{_NUMBER}(?: ?(?:,|and|&|\+) ?{_NUMBER}){{1,3}}{_TRAIL}{{0,3}}\W*$")
_RULED_CHARS = 300

Order = tuple[int, ...]
"""For each position shown, the option's position in the caller's list."""


class Orders:
    """An endless, seeded run of orders.

    With n free options, each block of n orders is a Latin square, so every option takes every position once. The
    blocks are cosets of one cyclic group, which are disjoint, so no order repeats until all are used.
    """

    def __init__(
        self, options: Sequence[str], seed: str, *, first_as_given: bool = True, stem: str = "", shuffle: bool = True
    ) -> None:
        self._size = len(options)
        self._free = free_positions(options, stem=stem) if shuffle else []
        self.distinct = math.factorial(len(self._free))
        self._drawn: list[Order] = []
        self._lock = threading.Lock()
        self._source = self._generate(random.Random(seed), first_as_given)

    def __getitem__(self, number: int) -> Order:
        with self._lock:
            while len(self._drawn) <= number:
                self._drawn.append(next(self._source))
        return self._drawn[number]

    def _generate(self, rng: random.Random, as_given: bool) -> Iterator[Order]:
        count = len(self._free)
        while count < 2:
            yield tuple(range(self._size))
        ring = rng.sample(self._free, count)
        used: set[Order] = set()
        while True:
            seating = ring if as_given else rng.sample(self._free, count)
            start = seating.index(self._free[0])
            block = (*seating[start:], *seating[:start])
            if block in used:
                continue
            used = used | {block} if len(used) + 1 < self.distinct // count else set()
            as_given = False
            for turn in (0, *rng.sample(range(1, count), count - 1)):
                order = list(range(self._size))
                for seat, position in enumerate(ring):
                    order[position] = seating[(seat + turn) % count]
                yield tuple(order)


def free_positions(options: Sequence[str], *, stem: str = "") -> list[int]:
    """The positions whose options may trade places: none, if an option or the stem names options by letter."""
    texts = [one_line(unicodedata.normalize("NFKC", option[:_RULED_CHARS])).casefold() for option in options]
    language = _language_of(stem, texts)
    english = language is _Language.ENGLISH
    names_others = any(_names_others(text, options, english) for text in texts)
    if names_others or _counts_the_others(texts, english) or carries_letters(stem, options):
        return []
    free = [position for position, text in enumerate(texts) if not _phrases("pins")(text)]
    # "Both of the above" among more than two others means whichever two stand above it.
    if 2 < len(free) < len(texts) and any(map(_A_PAIR_ABOVE.search, texts)):
        return []
    # In a language that we don't know, the last option may be "none of the above".
    return [position for position in free if language is not _Language.UNKNOWN or position < len(texts) - 1]


def _names_others(text: str, options: Sequence[str], english: bool) -> bool:
    named: list[Sequence[str]] = []
    if _LONE_LETTER.search(text):
        if match := _NAMES_LETTERS.search(text):
            named.append(_LONE_LETTER.findall(match[0]))
        if not english and not _LETTERED_THING.search(text):
            named += (pair for pair in _PAIR.findall(text) if pair[0] != pair[1])
    if not english and _OTHER_LETTER_LIST.match(text):
        return True
    by_letter = any(all(letter_position(letter, options) is not None for letter in letters) for letters in named)
    return by_letter or bool(_phrases("locks")(text) or _NAMES_NUMBERS.match(text))


def _counts_the_others(texts: list[str], english: bool) -> bool:
    """After options in words, "1 and 2" means those options. Among other numerals it points into the question."""
    counts = any(map((_NUMBER_LIST if english else _ANY_NUMBER_LIST).match, texts[2:]))
    return counts and all(len(text) > 3 and not re.search(r"\d|\b[iv]+\b", text) for text in texts[:2])


@cache
def _phrases(kind: str) -> Callable[[str], object]:
    """A test for every language's `pins` or `locks`. Trying those that open an option only there is much faster."""
    patterns = [pattern for language in _KNOWN.values() for pattern in language[kind]]
    opening = re.compile("|".join(pattern for pattern in patterns if pattern.startswith("^")))
    word = re.compile(r"\b(?:" + "|".join(pattern[2:] for pattern in patterns if pattern.startswith(r"\b")) + ")")
    script = re.compile("|".join(pattern for pattern in patterns if not pattern.startswith(("^", r"\b"))))
    return lambda text: opening.match(text) or word.search(text) or (not text.isascii() and script.search(text))


class _Language(Enum):
    ENGLISH = auto()
    OTHER = auto()  # Another that we know, or too few words to tell.
    UNKNOWN = auto()


def _language_of(stem: str, options: Sequence[str]) -> _Language:
    """Judged by common words against words with foreign letters. The options come in lower case."""
    asked = unicodedata.normalize("NFKC", stem[-_SAMPLED_CHARS:]).lower()
    sample = f"{asked} {' '.join(options)[-_SAMPLED_CHARS:]}"
    if sample.isascii() and len(_WORDS["english"].intersection(asked.split()) - _WORDS["dutch"]) > 1:
        return _Language.ENGLISH
    if HAN_OR_KANA.search(sample):
        return _Language.OTHER
    words = set(_WORD.findall(sample))
    likeliest = max(_WORDS, key=lambda name: len(words & _WORDS[name]))
    common = len(words & _WORDS[likeliest])
    letters = _KNOWN[likeliest]["letters"]
    strange = sum(not all(char.isascii() or char in letters for char in word) for word in words if not word.isascii())
    if likeliest == "english" and common > strange:
        return _Language.ENGLISH
    # Languages share their short words, so one alone proves nothing.
    if common > strange + 1:
        return _Language.OTHER
    # Many an English stem is only a few nouns, which their spelling gives away.
    is_foreign = len(_WORD.findall(asked)) >= _WORDS_OF_A_SENTENCE and len(set(_ENGLISH_SPELLING.findall(sample))) < 2
    return _Language.UNKNOWN if strange or is_foreign else _Language.OTHER
