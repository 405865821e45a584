"""Reading a reply: its thinking, its rationale, and its answer where that is unmistakable.

For any other reply, the caller asks the model for its letter.
"""

import re
from collections import deque
from collections.abc import Sequence
from itertools import islice

from medprompt_dspy.answers.options import LETTERS, POSITIONS, is_letter, letter_position, text_positions

CUE = "Therefore, the answer is"

# gpt-oss's channels arrive as "analysis" and "assistantfinal" from a server that drops special tokens.
_THINK = r"(?i:(?:[a-z]{1,10}:)?(?:think|thinking|thought))"
_THINKING_MARKER = re.compile(
    rf"([<◁]{_THINK}[>▷]|\[THINK\]|<unused94>(?:thought)?|<\|channel>(?:thought)?"
    r"|(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>|\Aanalysis(?=[A-Z]))"
    rf"|([<◁]/{_THINK}[>▷]|\[/THINK\]|<unused95>|<channel\|>|assistantfinal"
    r"|(?:<\|end\|>)?(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>)"
)

_Named = tuple[frozenset[int], int]
"""Options' positions, and where the words that name them end."""

# How words name an option.
_NARROWED = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)} | str.maketrans("【】\r", "[]\n")
_MARKUP = re.compile(r"\\(?:text|math)[a-z]{0,2}|\\[()\[\]]|</?(?:b|strong)>|__|[*`${}\\✅✔✓\ufe0f]")
_OPENING = re.compile(r"(?:[\s:\"'“(\[]|(?i:option|choice|most likely|(?:l?a )?letra) |选项){0,20}")
_LETTER = re.compile(r"(?m)([A-Z]{1,2}(?![A-Za-z0-9])|[a-z](?=[)\].,]|$| and [a-z][.,]))([\"'”)\]]{0,3})")
_BEFORE_TEXT = re.compile(r"[ \"'“(\[.:,、–—]{0,6}(?:- )?")
_JOINT = re.compile(r"[\"'”]? ?(?:,? ?(?:and|&) |[,;、和]|(?<=[\])])(?= ?[(\[]))")
_SMALL_LIST = re.compile(rf"\b[a-z](?:{_JOINT.pattern}) ?[a-z](?![A-Za-z0-9])")
_ENDS = re.compile(r"(?m)[\"'”)\]]{0,3} ?(?:[.!。](?![A-Za-z0-9])|$)")
_PAUSES = re.compile(r"(?<=[)\]])|[,;:]| [-–—(]| (?:because|since|as|which|is (?:the )?(?:correct|best))\b")
_EPITHET = re.compile(r"\. ([A-Za-z]{3,30})")
# A capital on its own, or "b)", but not the article that opens "A patient".
_ARTICLE = r"(?:(?<![^\n])|(?<=[.:] ))[AEIO] (?!is |and |or )[a-z]"
_MENTION = re.compile(rf"(?<![A-Za-z0-9°-])(?:(?!{_ARTICLE})[A-Z]{{1,2}}(?![A-Za-z0-9-])|[a-z](?=\)))")
# A small letter on its own, but not "e.g.", nor a vowel before a word, which is itself a word in many languages.
_SMALL_MENTION = re.compile(
    r"(?<![A-Za-z0-9À-ž'’./-])(?![aeiouy] (?!(?:is|are|and|or|because)\b)[A-Za-z0-9À-ž])"
    r"[a-z](?![A-Za-z0-9À-ž'’/-]|\.[a-z])"
)

# How a reply states its answer.
_ANSWER = r"(?:answers?|respuestas?|respostas?|réponses?|antwort(?:en)?|risposta|答案|正解)"
_PLAINLY = r"(?:(?:the|my|l?a|die|most|likely|final|correct|best|right|bonne|richtige) |正确){0,4}"
_IS = r"(?: (?:final|correct|corret)[ae]?)?(?: (?:is|are|would be|es|son|é|est|ist|è)\b| ?[:\]\n]| -(?= )|[是为は])"
_STATES = rf"(?i:(?:{_ANSWER}|(?:correct|best) (?:option|choice)){_IS}|boxed|故选)"
# Not after any other word, as in "the tempting answer is".
_STATEMENT = re.compile(rf"(?i)(?:(?<![a-z])(?<![a-z] )|\b(?=the |my |la |die |boxed)){_PLAINLY}{_STATES}")
_FIELD = re.compile(
    rf"""(?i)["'](?:final|correct)?[_ ]?{_ANSWER}(?:[_ ]?(?:choice|letter|option))?["'] ?:\s*"""
    r"""(?:"((?:[^"\\]|\\.){0,2000})"|'([^']{0,2000})'|(\[[^\[\]]{0,2000}\]))"""
    r"|<(?:answer|\|begin_of_box\|)>([^<]{0,2000})<|\[\[ ## answer ## \]\]((?s:.){0,2000}?)(?=\[\[ ## |\Z)"
)
_TEMPLATE = re.compile(r"</answer>|<\|end_of_box\|>|\[\[ ## \w+ ## \]\]|</?reasoning>|\"reasoning\"|```json")
_LETTERS = r"[A-Z]{1,2}(?:(?:\"?, ?\"?|,? and |\] ?\[)[A-Z]{1,2}){0,25}"
_BRACKETED = re.compile(rf"(?<![A-Za-z0-9])\[{_LETTERS}\]")
# A formula, or English that doesn't lead up to an answer: "the square of [A]".
_USES_A_QUANTITY = re.compile(
    r"(?i)[=∝]|\b(?:the|of|to|with|and|it|its|this|that|only)\b(?!.*(?:\b(?:is|are|be|so|choose|option|choice)|:) ?$)"
)
_LABEL = re.compile(r"(?:[^\W\d]{1,20}+ ?){1,3}:\s*")
_LIST = r"\s{0,4}[*(-]{0,3}A[.):][^\n]{1,300}?\s{1,4}[*(-]{0,3}B[.):]"
_ASKS = r"(?i:(?:\w{1,12} )?(?:question|q|pregunta|pergunta|questão|frage|问题|問題)) ?\d{0,3}\*{0,2}[:：]"
_NEW_QUESTION = re.compile(rf"\n[ #*]{{0,6}}(?:{_ASKS}|[^\n]{{1,2000}}+(?<=[?？])(?={_LIST}))")
_ANSWERED = re.compile(rf"{_STATES}\W{{0,6}}[A-Z]\b|\[{_LETTERS}\]|\A\W{{0,4}}[A-Z][.)\n]")
_CLOSING = re.compile(
    r"\A\W{0,3}[A-Z]\W{0,2}[.)\]] (?:(?!\. |because)[^\n])*\Z|(?:(?<![^\n。])|(?<=[.!?] )(?<!\b\w\. )|(?=Therefore, t))"
    rf"(?:(?:[^\s.]{{1,20}} ){{0,4}}?(?:[^\s.]{{0,12}}?(?:{_STATES}|[:：])[\s*_:$]{{0,6}}|(?=\[.{{1,80}}\]\W*\Z)))?"
    rf"(?:\\boxed)?[*({{\[\"]{{0,3}}{_LETTERS}(?:\"?\][^\n.]{{0,80}})?[)}}*_.。$]{{0,5}}\Z"
)
# These words only ever stop a reading. A doubt counts before or after an answer, and a denial only before it.
_DOUBT = re.compile(
    r"(?i)\b(?:might|maybe|perhaps|wait|actually|however|but|instead|reconsider|unlikely|wrong|mistake|incorr\w+"
    r"|fals\w+|faux|errad\w|pero|mas|mais|aber|not (?:right|correct|sure)|I (?:can ?not|can't|don't))\b"
    r"|\bno[,.!]|[?错但誤]"
)
_DENIAL = re.compile(
    r"(?i)\b(?:if|whether|unless|were|had|not?|never|neither|n?or|than|except|avoid|other\w*|alternative|exclu\w+|out"
    r"|elimin\w+|says?|think|doubt|si|se|wenn|não|pas|non|nicht|kein\w*|niet|nie|не)\b|n't|[不非]|如果|ない"
)
_MOST_TRIED = 50


def read_answer(reply: str, options: Sequence[str], *, truncated: bool = False, question: str = "") -> int | None:
    """The position of the one option that `reply` unmistakably gives as its answer, or None.

    Args:
        reply: The model's text, or a program's bare answer.
        options: The options in the order shown.
        truncated: Whether the reply was cut off at the token limit.
        question: The rest of the prompt's last turn. Statements copied from it, or from an option, aren't the model's.
    """
    positions = _read(reply, options, truncated, question)
    return min(positions) if positions and len(positions) == 1 else None


def read_answers(
    reply: str, options: Sequence[str], *, truncated: bool = False, question: str = ""
) -> list[int] | None:
    """As `read_answer`, for a question with several answers: their sorted positions, or None."""

    def spaced(run: re.Match[str]) -> str:
        """Spells "AC" as "A, C", unless it could be a word or one option's letter."""
        is_in_order = list(run[0]) == sorted(set(run[0]))
        is_a_word = len(options) > 26 or not is_in_order or any(run[0] in option for option in options)
        return run[0] if is_a_word else ", ".join(run[0])

    reply = re.sub(r"(?:\A|(?<=[\[\"]))[A-Z]{2,26}(?=[\]\"]|\.?\s*\Z)", spaced, reply)
    positions = _read(reply, options, truncated, question)
    if not positions:
        return None
    own = without_thinking(reply)
    text = _tidy(own[: run_on(own, options)])
    for chosen, end in filter(None, (named for _, named in _stated(text, _Namer(options)))):
        # A later statement may add to this one rather than overrule it, and so might the words after a cut.
        if chosen - positions or (truncated and not re.search(r"[.。\n]", text[end:])):
            return None
    return sorted(positions)


def rationale(reply: str, options: Sequence[str] = ()) -> str:
    """A reply without its closing answer, which a demo adds back in one fixed form. Empty if it gives no reason."""
    reply = without_thinking(reply).strip()
    reply = reply[: run_on(reply, options)].rstrip()
    if reply.startswith(("{", "<", "[[", "```")) and not re.search(r"\w", _TEMPLATE.sub("", _FIELD.sub("<", reply))):
        return ""
    unglossed = (reply.rstrip("*.").removesuffix(option.rstrip(".")).rstrip(" ,") for option in options)
    for text in (reply, *unglossed):
        if closing := _CLOSING.search(text, max(0, len(text) - 300)):
            return reply[: closing.start()].rstrip()
    return "" if text_positions(reply.rstrip("."), options) else reply


def split_thinking(reply: str) -> tuple[str, str]:
    """A reply's thinking, and the rest. Either marker is enough: a template may open it, and a cut may end it."""
    if not any(sign in reply for sign in ("<", "◁", "THINK]", "assistantfinal")) and not reply.startswith("analysis"):
        return "", reply
    parts = _THINKING_MARKER.split(reply.removesuffix("<|return|>").removesuffix("<turn|>"))
    thinking: list[str] = []
    rest: list[str] = []
    for opened, text, closed in zip([None, *parts[1::3]], parts[::3], [*parts[2::3], None], strict=True):
        (thinking if opened or closed else rest).append(text)
    return "\n".join(thinking).strip(), "".join(rest)


def without_thinking(reply: str) -> str:
    return split_thinking(reply)[1]


def end_of_thinking(reply: str) -> int:
    return max((marker.end() for marker in _THINKING_MARKER.finditer(reply) if marker[2]), default=0)


def run_on(reply: str, options: Sequence[str] = ()) -> int | None:
    """Where a question of the model's own making starts: one after its answer, or with none of these options."""
    for new in islice(_NEW_QUESTION.finditer(reply), _MOST_TRIED):
        before, after = reply[max(0, new.start() - 5_000) : new.start()], reply[new.start() : new.end() + 5_000]
        if _ANSWERED.search(before) or (options and not _Namer(options).quoted(after)):
            return new.start()
    return None


def mentioned_letters(text: str, count: int) -> set[int]:
    return {at for letter in set(_MENTION.findall(text)) if (at := POSITIONS.get(letter.upper(), count)) < count}


class _Namer:
    """Matches tidied words to one question's options."""

    def __init__(self, options: Sequence[str]) -> None:
        self.texts = [" ".join(_tidy(option).split()).lstrip("\"'“([").rstrip(" \"'”.。") for option in options]

    def at(self, text: str, start: int) -> _Named | None:
        """The option, or the list of options, that stands at `start` as a phrase of its own."""
        positions: frozenset[int] = frozenset()
        while (item := self._item(text, _skip(_OPENING, text, start))) and not item[0] <= positions:
            positions, end, lettered = positions | item[0], item[1], item[2]
            if not (joint := _JOINT.match(text, end)):
                break
            start = joint.end()
            if _SMALL_LIST.match(text, end - 1) and not self._item(text, _skip(_OPENING, text, start)):
                return None  # In "c, a too" the list may go on, though its next letter could be a word.
        if not positions or max(positions) >= len(self.texts):
            return None
        return (positions, end) if _ENDS.match(text, end) or (lettered and _PAUSES.match(text, end)) else None

    def mentioned(self, text: str) -> set[int]:
        """Every option that the text may speak of."""
        small = {POSITIONS[letter.upper()] for letter in _SMALL_MENTION.findall(text)} & set(range(len(self.texts)))
        return mentioned_letters(text, len(self.texts)) | small | self.quoted(text)

    def quoted(self, text: str) -> set[int]:
        text = text.lower()
        held = [(at, own) for at, own in enumerate(map(str.lower, self.texts)) if own and own in text]
        return {at for at, own in held if len(own) > 4 or re.search(rf"(?a)(?<!\w){re.escape(own)}(?!\w)", text)}

    def _item(self, text: str, start: int) -> tuple[frozenset[int], int, bool] | None:
        """One option, where it ends, and whether its letter was given. The longer reading wins: "C. difficile"."""
        spelt, spelt_end = self._spelt(text, start)
        letter = _LETTER.match(text, start)
        if not letter or (len(letter[1]) > 1 and letter_position(letter[1], self.texts) is None):
            return (spelt, spelt_end, False) if len(spelt) == 1 else None
        named = frozenset([POSITIONS[letter[1].upper()]])
        glossed, end = self._spelt(text, _skip(_BEFORE_TEXT, text, letter.end()))
        if named <= glossed and end > spelt_end and any(stop.match(text, end) for stop in (_ENDS, _PAUSES, _JOINT)):
            return named, end, True
        if spelt - named and not letter[2].startswith("]") and spelt_end == letter.end(1):
            return None  # It is one option's letter and another's text.
        if spelt_end > letter.end():
            return (spelt, spelt_end, False) if len(spelt) == 1 else None
        # "C. difficile" and "E. Coli" shorten a name.
        word = _EPITHET.match(text, letter.end(1))
        genera = (own for own in self.texts if own.startswith(letter[1]))
        is_a_name = word and (word[1].islower() or any(f" {word[1].lower()}" in own for own in genera))
        return None if is_a_name else (named, letter.end(), True)

    def _spelt(self, text: str, start: int) -> _Named:
        """The longest of the options' texts at `start`. Case counts only where it tells them apart."""
        fits = {
            position: (len(own), text.startswith(own, start))
            for position, own in enumerate(self.texts)
            if own and text[start : start + len(own)].lower() == own.lower()
            if not re.match("[A-Za-z0-9]", text[start + len(own) : start + len(own) + 1])
        }
        best = max(fits.values(), default=(0, False))
        positions, end = frozenset(position for position, fit in fits.items() if fit == best), start + best[0]
        tag = f" ({LETTERS[min(positions, default=0)]})"
        return positions, end + len(tag) if text.startswith(tag, end) else end


def _read(reply: str, options: Sequence[str], truncated: bool, question: str) -> frozenset[int] | None:
    reply = without_thinking(reply).strip()
    if (end := run_on(reply, options)) is not None:
        # With the same options, it may be a second look at this question.
        if _Namer(options).quoted(reply[end:]):
            return None
        reply, truncated = reply[:end].rstrip(), False
    prompt = "\n".join([question, *options])
    # Nearly every reply ends just as it was asked to.
    opening, cue, ending = f"\n{reply}".rpartition(f"\n{CUE} [")
    position = POSITIONS.get(ending.removesuffix("]."), len(options))
    if cue and position < len(options) and CUE not in prompt and not ("nswer" in opening and "\nB" in opening):
        return frozenset([position])
    bare = [POSITIONS[reply]] if is_letter(reply, len(options)) else text_positions(reply, options)
    if len(bare) == 1 and not truncated:
        return frozenset(bare)
    if "[none]" in reply[-40:].lower():
        return None
    namer = _Namer(options)
    fields = deque(_FIELD.finditer(reply), maxlen=_MOST_TRIED)
    if fields and (reply[0] in "{[<`" or not re.search(r"\w\s+\w", reply[fields[-1].end() :])):
        readings = {None if field[0] in prompt else _field(field, namer) for field in fields}
        return readings.pop() if len(readings) == 1 else None
    return _prose(_tidy(reply), namer, truncated, _tidy(prompt))


def _field(field: re.Match[str], namer: _Namer) -> frozenset[int] | None:
    value = field[field.lastindex or 0].strip()
    value = f"[{value}]" if is_letter(value, len(namer.texts)) else _tidy(value)
    return _prose(value if _STATEMENT.search(value) else f"Answer: {value}", namer, False, "")


def _prose(text: str, namer: _Namer, truncated: bool, prompt: str) -> frozenset[int] | None:
    """The answer that a reply states, closes with or opens with, if nothing else in it says otherwise."""
    cues = _stated(text, namer)
    stated = [(cue, named) for cue, named in cues if named]
    if not stated or not cues[-1][1]:
        found = None if truncated else _closing(text, namer, prompt) or (None if cues else _opening(text, namer))
        return found if all(positions == found for _, (positions, _) in stated) else None
    cue, (positions, end) = stated[-1]
    lead, unfinished = _lead_in(text, cue.start()), truncated and not re.search(r"[.。\]\n]", text[end - 1 :])
    if unfinished or text[cue.start() : end] in prompt or _is_hedged(lead) or _disputes(text[end:], positions, namer):
        return None
    # A conclusion overrules an earlier answer, unless a list between them may be another question's options.
    rival = next((earlier for earlier, (named, _) in stated if named != positions), None)
    concludes = lead.lower().strip(" ,") in ("therefore", "thus", "hence") or "final" in cue[0].lower()
    return positions if not rival or (concludes and not re.search(_LIST, text[rival.end() :])) else None


def _stated(text: str, namer: _Namer) -> list[tuple[re.Match[str], _Named | None]]:
    """Each "the answer is" and the like, with the options that follow it, if any do."""
    return [(cue, namer.at(text, cue.end())) for cue in deque(_STATEMENT.finditer(text), maxlen=_MOST_TRIED)]


def _closing(text: str, namer: _Namer, prompt: str) -> frozenset[int] | None:
    """A last sentence, in any language, that ends in "[B]" or is only "word: B" or "B"."""
    start = len(text) - 1 - len(_lead_in(text, len(text) - 1))
    bracket, label = _BRACKETED.search(text, start), _LABEL.match(text, start)
    at = bracket.start() if bracket else label.end() if label else start
    positions, end = namer.at(text, at) or (frozenset(), at)
    if not positions or not re.fullmatch(
        r"(?: is (?:the )?(?:correct|best)(?: answer)?|です|입니다)?[^\w?]*", text[end:]
    ):
        return None
    lead, before = text[start:at] or _lead_in(text, len(text[:start].rstrip())), text[:start]
    if _is_hedged(lead) or namer.mentioned(text[start:at]) or (start < at and text[start:end] in prompt):
        return None
    if bracket and text[start:at].strip() and not text[start:at].rstrip().endswith(":"):
        # "[A]" is also a concentration. It may be one if the question has it, or the reply speaks only of others.
        quoted = namer.quoted(text)
        if _USES_A_QUANTITY.search(lead) or bracket[0] in prompt or (quoted and not quoted & positions):
            return None
    # Beside other options it may be an aside or the end of a list, unless it sums up a word on every one.
    mentioned = namer.mentioned(" ".join(_BRACKETED.findall(before)) if bracket else before)
    return positions if mentioned <= positions or (label and len(mentioned) == len(namer.texts) > 2) else None


def _opening(text: str, namer: _Namer) -> frozenset[int] | None:
    """A first line that is only an option."""
    positions, end = namer.at(text, 0) or (frozenset(), 0)
    alone = len(positions) == 1 and re.match(r"\.?\n" if end < 3 else r"\.?\n|\. ", text[end:])
    return (
        positions if alone and not _DENIAL.search(text, end) and not _disputes(text[end:], positions, namer) else None
    )


def _lead_in(text: str, end: int) -> str:
    """The sentence that runs up to `end`."""
    return re.split(r"[\n。]|(?<!\b[A-Za-z])[.!?] ", text[max(0, end - 300) : end])[-1]


def _is_hedged(lead: str) -> bool:
    return bool(_DOUBT.search(lead) or _DENIAL.search(lead))


def _disputes(rest: str, positions: frozenset[int], namer: _Namer) -> bool:
    return bool(_DOUBT.search(rest) or namer.mentioned(rest) - positions)


def _tidy(text: str) -> str:
    """Text without Markdown, LaTeX, wide characters or doubled spaces."""
    return re.sub(r"[^\S\n]+", " ", _MARKUP.sub("", text.translate(_NARROWED))).strip()


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    return match.end() if (match := pattern.match(text, start)) else start
