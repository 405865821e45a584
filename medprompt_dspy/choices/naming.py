"""Which option the words after "the answer is" name."""

import re
import unicodedata
from collections.abc import Sequence
from enum import Enum, auto

from medprompt_dspy.choices.letters import letter_position

_MARKUP = re.compile(
    r"\\(?:boxed|text(?:bf|it|rm)?|math(?:bf|rm|it))|\\[()\[\]]"
    r"|</?(?:b|i|em|strong)>|[*`${}\\✅✔✓👉➡\ufe0f]"
)
_FRACTION = re.compile(r"\\[dt]?frac\{(\w{1,20})\}\{(\w{1,20})\}")
_LETTER_AFTER = re.compile(r" ?\((?:option )?([A-Z]{1,2})\)", re.IGNORECASE)
_OPENING = re.compile(
    r"(?:[\s:,\"'“”‘’(\[<【「_#>—–]|-\s|(?:option|choice|letter|most likely|likely|probably|clearly|obviously"
    r"|definitely|therefore|thus|then|actually|indeed|still)\b,?|选项|应该是|应为){0,40}",
    re.IGNORECASE,
)
_ARTICLE = re.compile(r"(?:an?|the) ", re.IGNORECASE)
_LETTER = re.compile(r"[A-Za-z]{1,2}(?![A-Za-z0-9]|['’][a-z]|[-.][A-Za-z0-9](?<!\.[A-Z0-9])|\+(?! ?[A-Z]\b))")
_CLOSING = re.compile(r"[ \"'”’)\]>】」_]{0,12}")
_BEFORE_TEXT = re.compile(r"[ \"'“”’()\[\]】_.:,、—–-]{0,12}")
_ENDS = re.compile(r"$|[\n;:!?)\]<>\"'”’(。】」、_—–]|[.,](?!\d)|- |[\u4e00-\u9fff]")
_GOES_ON = re.compile(
    r"(?:because|since|as|which|given|due|based|for"
    r"|with (?:high|some|reasonable)|here|in this|and|or|but|so|is (?:the )?(?:correct|best|right))\b"
    r"|[/&+]",
    re.IGNORECASE,
)
_ALTERNATIVE = re.compile(
    r"[ \"'”’)\]】_]{0,8}[,(]? ?(?:(?P<choice>(?:and/)?or\b|或者?|还是|but (?=maybe|possibly|perhaps))"
    r"|and\b|[,/&+、和与及])"
    r" ?(?:(?:maybe|possibly|perhaps|also|else) ){0,2}",
    re.IGNORECASE,
)
_DECLINES = re.compile(
    r"(?:either|neither|both|none|no (?:option|answer|correct)|n/a|null|un(?:clear|known|certain|determined)|ambiguous"
    r"|impossible|cannot|can't|not (?:clear|known|listed|given|provided|among|available|possible|one of))\b"
    r"|无法|不确定",
    re.IGNORECASE,
)


class Unnamed(Enum):
    NOTHING = auto()  # The words are about something else, so an earlier statement stands.
    SPOILED = auto()  # They hedge, decline or contradict themselves.


def tidy(text: str) -> str:
    """Text without Markdown, LaTeX, wide characters or doubled spaces."""
    return re.sub(r"[^\S\n]+", " ", _MARKUP.sub("", _FRACTION.sub(r"\1/\2", unicodedata.normalize("NFKC", text))))


def skip(pattern: re.Pattern[str], text: str) -> str:
    match = pattern.match(text)
    return text[match.end() :] if match else text


class Namer:
    """Matches words to one question's options."""

    def __init__(self, options: Sequence[str]) -> None:
        self.options = options
        self._texts = [" ".join(tidy(option).split()).strip(" \"'").rstrip(".。") for option in options]
        self.reach = max(map(len, options)) * 2 + 200

    def name(self, words: str) -> int | Unnamed:
        words = tidy(words[: self.reach])
        found = self._first(words)
        if found is None:
            return Unnamed.SPOILED if _DECLINES.match(skip(_OPENING, words)) else Unnamed.NOTHING
        position, rest = found
        return Unnamed.SPOILED if re.match(r"\?| ?[/&+]", rest) or self._offers_another(rest, position) else position

    def is_only(self, line: str) -> bool:
        """Whether the line names an option and says nothing more."""
        found = self._first(tidy(line[: self.reach]))
        return found is not None and not any(map(str.isalnum, found[1]))

    def _first(self, words: str) -> tuple[int | Unnamed, str] | None:
        """The option that `words` open with, and what follows it."""
        opened = skip(_OPENING, words)
        by_letter = self._by_letter(opened)
        by_text = self._by_text(opened) or self._by_text(words.lstrip()) or self._by_text(skip(_ARTICLE, opened))
        by_text = by_text or self._by_species(opened)
        if by_text and (tag := _LETTER_AFTER.match(by_text[1])):
            agrees = letter_position(tag[1], self.options) in (by_text[0], None)
            by_text = by_text[0] if agrees else Unnamed.SPOILED, by_text[1][tag.end() :]
        # The reading that explains more wins: "C. difficile" is a text, and a bare "A" is a letter.
        if by_text and (by_letter is None or len(by_text[1]) < len(by_letter[1])):
            return by_text
        return by_letter

    def _by_letter(self, words: str) -> tuple[int | Unnamed, str] | None:
        match = _LETTER.match(words)
        if not match:
            return None
        letter, rest = match[0], words[match.end() :]
        position = letter_position(letter, self.options)
        # A digit after a letter's full stop ("B.4") is its text, not a decimal.
        stands_alone = rest.startswith(".") or self._stops(rest)
        stands_alone &= letter.isupper() or not re.match(r" +[\w\"'(]", rest)
        if position is None:
            return (Unnamed.SPOILED, rest) if stands_alone and len(letter) == 1 and letter.isupper() else None
        if not stands_alone and not letter.isupper():
            return None
        gloss = skip(_BEFORE_TEXT, rest)
        glossed = self._by_text(gloss) or self._by_text(rest.lstrip(" .):]"))
        own = self._texts[position]
        if own and gloss[: len(own)].casefold() == own.casefold() and not (glossed and glossed[0] != position):
            return position, gloss[len(own) :]
        if not stands_alone:
            return None
        if glossed and len(rest) - len(glossed[1]) > 2 and not _GOES_ON.match(skip(_CLOSING, glossed[1])):
            same = glossed[0] == position or gloss[: len(gloss) - len(glossed[1])].casefold() == own.casefold()
            return position if same else Unnamed.SPOILED, glossed[1]
        return position, rest

    def _by_text(self, words: str) -> tuple[int | Unnamed, str] | None:
        matches = [
            (len(text), words.startswith(text), position)
            for position, text in enumerate(self._texts)
            if text and words[: len(text)].casefold() == text.casefold() and self._stops(words[len(text) :])
        ]
        if not matches:
            return None
        length, exact, position = max(matches)
        twins = sum(match[:2] == (length, exact) for match in matches)
        return position if twins == 1 else Unnamed.SPOILED, words[length:]

    def _by_species(self, words: str) -> tuple[int | Unnamed, str] | None:
        """Reads "E. coli" as the option "Escherichia coli", not as option E."""
        short = re.match(r"([A-Z])\. ([a-z]{3,})", words)
        spelt = short and re.compile(rf"{short[1]}[a-z]+ {short[2]}\b")
        matches = [position for position, text in enumerate(self._texts) if spelt and spelt.match(text)]
        return (
            (matches[0] if len(matches) == 1 else Unnamed.SPOILED, words[short.end() :]) if short and matches else None
        )

    @staticmethod
    def _stops(rest: str) -> bool:
        after = rest.lstrip(" ")
        if after[:1].isalnum() and after[:1].isascii() and after == rest:
            return False
        return bool(_ENDS.match(after) or _GOES_ON.match(after))

    def _offers_another(self, rest: str, position: int | Unnamed) -> bool:
        joint = _ALTERNATIVE.match(rest)
        other = self._first(rest[joint.end() :]) if joint else None
        if joint is None or other is None or other[0] == position:
            return False
        # "B, and A is wrong" names one answer; "B or A is right" doesn't.
        return bool(joint["choice"]) or not re.match(
            r"\W{0,3} (?:and \w )?(?:is|are) (?:wrong|not|incorrect)", other[1]
        )
