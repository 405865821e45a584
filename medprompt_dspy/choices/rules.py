"""Which options may move when a question is shuffled.

Holding an option still costs a little variety, while moving one wrongly changes the question, so doubt holds it.
"""

import re
import unicodedata
from collections.abc import Sequence

from medprompt_dspy.choices.letters import letter_position
from medprompt_dspy.support.text import one_line

_QUANTIFIER = r"(?:all|none|both|neither|either|any|each)"
_OTHERS = r"(?:options?|choices?|answers?|statements?|alternatives?)"
_VERDICT = r"(?:true|false|correct|incorrect|right|wrong)"
_ABOUT_THE_OTHERS = re.compile(
    rf"""\b{_QUANTIFIER}\ (?:(?:of|are|is|the|options?)\ ){{0,3}}
        (?:ab?ove|abve|below|aforementioned|preceding|foregoing)\b
      | \b(?:of|than|listed|mentioned)\ (?:the\w?\ )?above\b(?!\ [\d-]|-)
      | ^(?:not\ )?{_QUANTIFIER}\ (?:of\ )?(?:these|those|them|this|the\ (?:following|listed|mentioned|given|others?))\b
      | ^(?:{_QUANTIFIER}|no)\ (?:of\ )?(?:the\ )?(?:other\ |\w+\ )?{_OTHERS}\b
      | ^{_QUANTIFIER}(?:\ (?:two|three|four|of\ the\ two))?(?:\ (?:are|is|can\ be|may\ be|were))?
        (?:\ {_VERDICT}|\ equally)?\W*$
      | ^(?:all|none|both|neither)\ (?:are|is|can|may|have|has)\b
      | \babove\ (?:all|both|{_OTHERS}|mentioned)\b
      | (?:以上|上述|前述)(?:各项|选项|答案|说法|情况|几项|[二两三四]者|[二两三四]项)?(?:都|均|皆|全|无|没有)
      | ^(?:以上|上述|[二两三]者(?:都|均|皆))
      | ^(?:都|均|全部?|全都)不?(?:是|对|正确|错误?)\W*$""",
    re.VERBOSE,
)
_A_PAIR_ABOVE = re.compile(r"^(?:both|either|neither)\b.{0,12}\babove\b|以上[二两]")

_LETTER = r"[(\['\"]?(?<![a-z0-9])[a-z](?![a-z0-9])[)\]'\"]?"
_NUMBER = r"\(?(?:\d|i{1,3}|iv)\)?"
_JOINT = r" ?(?:,? ?(?:and|or|nor|plus|but not|then|followed by|&)|[,+/、和与及或]) ?"
_LETTER_LIST = rf"{_LETTER}(?:{_JOINT}{_LETTER}){{1,9}}"
_LEAD = rf"(?:(?:both|either|neither|only|all|none|of|except|same as|{_OTHERS}) |仅|只有|选项)"
_TRAIL = rf"(?: ?(?:only|both|above|together|alone|are|is|{_VERDICT}|都|均|皆|不|对|是|正确|错误|项))"
_NAMES_LETTERS = re.compile(
    rf"^{_LEAD}{{0,3}}(?:{_LETTER_LIST}|{_LETTER}){_TRAIL}{{0,4}}[ .。]*$"
    rf"|\b(?:both|either|neither) {_LETTER_LIST}(?![\w-]| (?:cell|lymph|wave|chain|band|antigen|vitamin))"
    rf"|(?:\b(?:options?|choices?|answers?|same as) |选项)(?!a [a-z]{{4}}){_LETTER}"
    r"|\([a-z]\),? (?:and|or|nor|&) \([a-z]\)"
    rf"|^{_LETTER_LIST},? (?:are|but|because|depending|in|if|with|for)\b"
    rf"|\b(?:except|but not) {_LETTER}[ .]*$"
)
_NAMES_PLACES = re.compile(
    rf"^(?:both|either|neither|options?|choices?|answers?) (?:options? )?{_NUMBER}{_JOINT}{_NUMBER}{_TRAIL}{{0,3}}\W*$"
    r"|\b(?:first|second|last|previous|preceding) (?:two |three )?(?:options?|choices?|answers?)\b(?! (?:for|of|in))"
    r"|^前[二两三][者项]|^both [a-e]{2}\W*$"
)
_NUMBER_LIST = re.compile(rf"^{_NUMBER}(?: ?(?:,|and|&|\+) ?{_NUMBER}){{1,3}}{_TRAIL}{{0,3}}\W*$")
_LONE_LETTER = re.compile(r"(?<![a-z0-9])[a-z](?![a-z0-9])")
_RULED_CHARS = 300


def free_positions(options: Sequence[str]) -> list[int]:
    """The positions whose options may trade places: none, if an option names others."""
    texts = [one_line(unicodedata.normalize("NFKC", option[:_RULED_CHARS])).casefold() for option in options]
    if any(_names_others(text, options) for text in texts) or _counts_the_others(texts):
        return []
    free = [position for position, text in enumerate(texts) if not _ABOUT_THE_OTHERS.search(text)]
    # "Both of the above" among more than two others means whichever two stand above it.
    return [] if len(free) > 2 and any(map(_A_PAIR_ABOVE.search, texts)) else free


def _names_others(text: str, options: Sequence[str]) -> bool:
    if match := _LONE_LETTER.search(text) and _NAMES_LETTERS.search(text):
        return all(letter_position(letter, options) is not None for letter in _LONE_LETTER.findall(match[0]))
    return bool(_NAMES_PLACES.search(text))


def _counts_the_others(texts: list[str]) -> bool:
    """After options in words, "1 and 2" means those options. Among other numerals it points into the question."""
    in_words = all(len(text) > 3 and not re.search(r"\d|\b[iv]+\b", text) for text in texts[:2])
    return in_words and any(map(_NUMBER_LIST.search, texts[2:]))
