"""Reading a reply for its last stated answer. A reply that states none is never guessed at."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from medprompt_dspy.choices.letters import POSITIONS, letter_position
from medprompt_dspy.choices.naming import Namer, Unnamed, tidy

CUE = "Therefore, the answer is"

_IS = r"(?:is|remains|(?:would|should|must|will|seems\ to|appears\ to)\ be)\b"
_FIELD = r"""["'](?:(?:final|correct)[_ ]?)?answer(?:[_ ]?(?:choice|letter|option))?["']\ ?:
    |<answer>|\#\#\ answer\ \#\#\ \]\]"""
_STATEMENT = re.compile(
    rf"""(?P<field>{_FIELD}|\\boxed(?=\ ?\{{))
      | (?<!wrong\ )(?<!incorrect\ )(?<!tempting\ )\banswer(?:\ choice)?[*_]{{0,3}}
        (?:\ (?:here|then|therefore|to\ (?:this|the|your)\ question))?(?:,?\ {_IS}|\ ?[:：=])
      | (?:^|(?<=\n))\#{{1,4}}\ (?:final\ )?answer\ ?\n
      | \b(?:correct|best|right|final|likely|appropriate|my)\ (?:option|choice)[*_]{{0,3}}(?:\ {_IS}|\ ?:)
      | \bI(?:'ll|'d|\ will|\ would)?\ (?:choose|pick|select|go\ with)\b
      | \bchange\ my\ answer\ to\b
      | \b(?:actually|on\ reflection|wait|no),?\ it(?:'s|\ is|\ should\ be|\ must\ be)\b
      | (?:答案|正确选项|最佳选项)[*]{{0,2}}(?:应该|应当|应)?(?:[是为选:：]|(?=\ ?[A-Z]))
      | (?:故|应|应该|所以|因此|本题|我)选择?
      | (?P<subject>(?-i:(?<![\w-])[A-Z]{{1,2}}))[*)\]]{{0,3}}\ is\ the\ (?:correct|best|right)
        \ (?:answer|choice|option)(?!\ (?:if|only|when|for)\b)
      | \b(?:actually|on\ reflection|instead),?\ (?:option\ )?[*(\[]{{0,3}}(?P<revised>(?-i:[A-Z]{{1,2}}))[*)\]]{{0,3}}
        \ is\ (?:correct|right)\b""",
    re.IGNORECASE | re.VERBOSE,
)
_CONCLUSION = re.compile(r"(?:therefore|thus|hence|so|in conclusion),? (?:the )?(?:final |correct )?\Z", re.IGNORECASE)
_FINAL_LINE = re.compile(r"(?:Therefore, t|T)he answer is \[?([A-Z]{1,2})\]?\.?\s*\Z")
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
_COPULA = re.compile(r"\b(?:is|would be)(?: to)?:?\s")
_CALLED_CORRECT = re.compile(r"(?<![\w-])([A-Z]{1,2})[*)\]]{0,3} ?(?:is correct\b|项?正确)")
_HAS_STATEMENT = re.compile(
    "answer|boxed|option|choice|choose|pick|select|go with|actually|reflection|wait|instead|no,|答|选"
)
_STATEMENTS_READ = 50
_ECHO_CHARS = 25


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
    namer = Namer(options)
    denied: set[int | Unnamed] = set()
    for statement in _own_statements(reply, [question, *options]):
        words = statement["subject"] or statement["revised"] or reply[statement.end() : statement.end() + namer.reach]
        if denial := _DENIAL.match(words):
            denied.add(namer.name(words[denial.end() :]))
        named = namer.name(words)
        if named is Unnamed.NOTHING:
            concludes = statement["field"] or _CONCLUSION.search(reply[: statement.start()][-40:])
            if concludes and not denial:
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
    closing = _FINAL_LINE.search(reply, max(0, len(reply) - 60))
    return reply[: closing.start()].rstrip() if closing else reply


def without_thinking(reply: str) -> str:
    """Drop the <think> block that served reasoning models leave in their text."""
    reply = reply.rpartition("</think>")[2]
    return "" if reply.lstrip().startswith("<think>") else reply


def _own_statements(reply: str, prompt_texts: Iterable[str]) -> Iterator[re.Match[str]]:
    """The reply's last statements, latest first, less those that it copied from the prompt."""
    planted = [text for text in prompt_texts if _HAS_STATEMENT.search(text.lower()) and _STATEMENT.search(text)]
    for match in reversed(deque(_STATEMENT.finditer(reply), maxlen=_STATEMENTS_READ)):
        if not any(_is_copied(match, text) for text in planted):
            yield match


def _is_copied(statement: re.Match[str], source: str) -> bool:
    """Whether `source` holds the statement, and the reply either quotes it or repeats what leads up to it."""
    reply = statement.string
    lead_in = reply[max(0, statement.start() - _ECHO_CHARS) : statement.start()]
    stated = reply[statement.start() : statement.end() + 2]
    if stated not in source:
        return False
    repeats_lead_in = len(lead_in) == _ECHO_CHARS and lead_in + stated in source
    opening = source[: source.index(stated)]
    repeats_opening = lead_in.endswith(opening.lstrip()) and bool(lead_in)
    quoted = not statement["field"] and re.search(r"[\"“'`][\w ,]{0,20}\Z", lead_in)
    return bool(repeats_lead_in or repeats_opening or quoted)


def _is_withdrawn(after: str, named: int, namer: Namer, truncated: bool) -> bool:
    """Whether what follows a statement leaves it unfinished or takes it back."""
    if truncated and (_SECOND_THOUGHT.search(after) or not re.search(r"\w[^\n]{0,500}?[.。\])}<\n]", after[:2000])):
        return True
    if len(after) < 8:
        return False
    rivals = (namer.name(after[match.end() :]) for match in _OR_ELSE.finditer(after[:300]))
    return bool(_GIVES_UP.search(after)) or any(isinstance(rival, int) and rival != named for rival in rivals)


def _unannounced(reply: str, namer: Namer) -> int | None:
    """The answer of a reply that never says "answer": a line that is just an option, or a closing verdict."""
    lines = [line for line in reply.splitlines() if line.strip()]
    if not lines or _GIVES_UP.search(reply):
        return None
    listed = set(_LISTED.findall(reply))
    last = tidy(lines[-1][-namer.reach - 200 :])
    readings: list[int | Unnamed | None] = []
    if len(listed) <= 1 and namer.is_only(lines[-1]):
        readings.append(namer.name(lines[-1]))
    verdict = deque(_SUMS_UP.finditer(last), maxlen=1)
    for copula in deque(_COPULA.finditer(last, verdict[0].end()), maxlen=3) if verdict else ():
        if namer.is_only(last[copula.end() :]):
            readings.append(namer.name(last[copula.end() :]))
    if len(called := set(_CALLED_CORRECT.findall(reply))) == 1:
        readings.append(letter_position(called.pop(), namer.options))
    opens_with_option = namer.is_only(lines[0]) or _LISTED.match(lines[0])
    if (
        len(listed) <= 1
        and opens_with_option
        and not re.search(r"\b(?:incorrect|wrong|unlikely|not)\b", lines[0][:200])
    ) or (len(lines) == 1 and namer.is_only(lines[0])):
        readings.append(namer.name(lines[0]))
    return readings[0] if readings and isinstance(readings[0], int) else None
