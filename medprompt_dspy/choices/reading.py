"""Reading a reply for its last stated answer. A reply that states none is never guessed at."""

import re
from collections import deque
from collections.abc import Sequence

from medprompt_dspy.choices.letters import POSITIONS, letter_position
from medprompt_dspy.choices.naming import Namer, Unnamed, tidy
from medprompt_dspy.choices.statements import asserted, lead_in

CUE = "Therefore, the answer is"

_CONCLUDES = re.compile(r"(?:therefore|thus|hence|so|in conclusion),? (?:the )?(?:final |correct )?\Z", re.IGNORECASE)
_APPRAISAL = re.compile(r" (?:consistent|supported|correct|right|based|confirmed|in line|well)\b")
_FINAL_LINE = re.compile(
    r"[*_]*(?:Therefore, t|T)he answer is [*_]*(?:\[[A-Z]{1,2}\][^\n.]{0,80}|[A-Z]{1,2})[*_.]{0,5}\Z"
)
_RETRACTS = re.compile(
    r"\b(?:wait|no|actually),? (?:that|this)(?:'s| is) (?:wrong|incorrect|not right)|scratch that", re.IGNORECASE
)
_BUT_RATHER = re.compile(r"[^\n]{1,60}?(?:[.,;] it(?:'s| is)|,? but(?: rather)?) ", re.IGNORECASE)
_DENIAL = re.compile(r"[\s*]{0,4}(?:not\b|不是)", re.IGNORECASE)
_SECOND_THOUGHT = re.compile(
    r"\b(?:but|however|wait|actually|reconsider|although|let me)\b|但是|不过|然而", re.IGNORECASE
)
_GIVES_UP = re.compile(
    r"\bI (?:(?:can ?not|can't|am unable to) (?:determine|decide|choose|answer)|(?:don't|do not) know)\b"
    r"|无法(?:确定|判断)",
    re.IGNORECASE,
)
_OR_ELSE = re.compile(
    r"(?:^|[.,;] )(?:or|alternatively|(?:but |though )?it (?:could|might|may) (?:also |equally )?be),? ", re.IGNORECASE
)
_LISTED = re.compile(r"^[ *#>(\[-]{0,6}(?:Option )?([A-Z]{1,2})[*]{0,2}[.):\]]", re.MULTILINE)
_SUMS_UP = re.compile(r"\b(?:therefore|thus|hence|most likely|most appropriate|best)\b", re.IGNORECASE)
_DOUBTS = re.compile(
    r"\b(?:incorrect|wrong|unlikely|not|if|whether|might|doubt|tempting|distractor)\b|n't\b", re.IGNORECASE
)
_COPULA = re.compile(r"\b(?:is|would be)(?: to)?:?\s")
_CALLED_CORRECT = re.compile(r"(?<![\w-])([A-Z]{1,2})[*)\]]{0,3} ?(?:is correct\b|项?正确)")


def read_answer(reply: str, options: Sequence[str], *, truncated: bool = False, question: str = "") -> int | None:
    """The position of the option that `reply` last states as its answer, or None.

    Args:
        reply: The model's text.
        options: The options in the order shown.
        truncated: Whether the reply was cut off at the token limit.
        question: The rest of the prompt's last turn. Statements copied from it, or from an option, aren't the model's.
    """
    if POSITIONS.get(reply, len(options)) < len(options) and not truncated:
        return POSITIONS[reply]
    reply = without_thinking(reply)
    # Nearly every reply ends just as it was asked to.
    opening, _, ending = reply.rstrip().rpartition(f"\n{CUE} [")
    position = POSITIONS.get(ending.removesuffix("]."), len(options))
    if opening and position < len(options) and not truncated and not any(CUE in text for text in (question, *options)):
        return position
    namer = Namer(options)
    denied: set[int | Unnamed] = set()
    for statement in asserted(reply, [question, *options]):
        words = statement["subject"] or statement["revised"] or reply[statement.end() : statement.end() + namer.reach]
        if denial := _DENIAL.match(words):
            denied.add(namer.name(words[denial.end() :]))
            if (rather := _BUT_RATHER.match(words)) and isinstance(namer.name(words[rather.end() :]), int):
                words = words[rather.end() :]
        named = namer.name(words)
        if named is Unnamed.NOTHING:
            concludes = statement["field"] or _CONCLUDES.search(lead_in(statement))
            if concludes and not (denial or _APPRAISAL.match(words)):
                return None
            continue
        after = reply[statement.end() :]
        if isinstance(named, Unnamed) or named in denied or _is_withdrawn(after, named, namer, truncated):
            return None
        return named
    return None if truncated else _unannounced(reply, namer)


def rationale(reply: str) -> str:
    """A reply without its closing answer line, which a demo adds back in one fixed form."""
    reply = without_thinking(reply).strip()
    closing = _FINAL_LINE.search(reply, max(0, len(reply) - 130))
    return reply[: closing.start()].rstrip() if closing else reply


def without_thinking(reply: str) -> str:
    """Drop the <think> block that served reasoning models leave in their text."""
    reply = reply.rpartition("</think>")[2]
    return "" if reply.lstrip().startswith("<think>") else reply


def _is_withdrawn(after: str, named: int, namer: Namer, truncated: bool) -> bool:
    """Whether what follows a statement leaves it unfinished or takes it back."""
    if truncated and (_SECOND_THOUGHT.search(after) or not re.search(r"\w[^\n]{0,500}?[.。\])}<\n]", after[:2000])):
        return True
    if len(after) < 8:
        return False
    rivals = (namer.name(after[match.end() :]) for match in _OR_ELSE.finditer(after[:300]))
    return bool(_GIVES_UP.search(after) or _RETRACTS.search(after)) or any(
        isinstance(rival, int) and rival != named for rival in rivals
    )


def _unannounced(reply: str, namer: Namer) -> int | None:
    """The answer of a reply that never says "answer": a line that is just an option, or a closing verdict."""
    lines = [line for line in reply.splitlines() if line.strip()]
    if not lines or _GIVES_UP.search(reply):
        return None
    letters = _LISTED.findall(reply)
    listed = set(letters)
    last = tidy(lines[-1][-namer.reach - 200 :])
    readings: list[int | Unnamed | None] = []
    # After one pass through the options, a line that names one of them again is the verdict.
    ends_the_list = len(letters) == len(listed) + 1 and letters[-1] in letters[:-1] and _LISTED.match(lines[-1])
    if (len(listed) <= 1 or ends_the_list) and namer.is_only(lines[-1]):
        readings.append(namer.name(lines[-1]))
    for copula in deque(_COPULA.finditer(last), maxlen=3):
        subject, named = last[: copula.start()].rpartition(". ")[2], last[copula.end() :]
        if (_SUMS_UP.search(subject) or _LISTED.match(named)) and not _DOUBTS.search(subject) and namer.is_only(named):
            readings.append(namer.name(named))
    if len(called := set(_CALLED_CORRECT.findall(reply))) == 1:
        readings.append(letter_position(called.pop(), namer.options))
    opens_with_option = namer.is_only(lines[0]) or _LISTED.match(lines[0])
    if (len(listed) <= 1 and opens_with_option and not _DOUBTS.search(lines[0][:200])) or (
        len(lines) == 1 and namer.is_only(lines[0])
    ):
        readings.append(namer.name(lines[0]))
    return readings[0] if readings and isinstance(readings[0], int) else None
