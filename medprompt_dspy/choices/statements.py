"""Finding the places where a reply asserts an answer of its own."""

import re
from collections import deque
from collections.abc import Iterable

_IS = r"(?:is|remains|(?:would|should|must|will|seems\ to|appears\ to)\ be)\b"
_STATEMENT = re.compile(
    rf"""(?P<field>["'](?:(?:final|correct)[_ ]?)?answer(?:[_ ]?(?:choice|letter|option))?["']\ ?:
        | <answer> | \#\#\ answer\ \#\#\ \]\] | \\boxed(?=\ ?\{{) | <\|begin_of_box\|>)
      | \bans(?:wer)?(?:\ choice)?[*_]{{0,3}}
        (?:\ (?:here|then|therefore|to\ (?:this|the|your)\ question))?(?:,?\ {_IS}|\ ?[:：=]|\ [-–—]\ )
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
# A quick test, to spare most questions the pattern above.
_MAY_STATE = re.compile(
    r"answer|ans[ :]|box|option|choice|choose|pick|select|go with|actually|reflection|wait|instead|答|选"
)
_STRUCTURED = re.compile(r"\s*(?:\{|```|<\w+>|\[\[ ##)")
_DISOWNED = re.compile(
    r"(?:\b(?:if|whether|unless|suppose|assume|doubt|unlikely that|(?:\w+n't|not) (?:think|believe|mean|sure|say)"
    r"|(?:might|may|could|tempting to|tempted to) (?:think|say|argue|assume|conclude|guess))\b[^,;:]*"
    r"|\b(?:each|every|other|wrong|incorrect|tempting) |不|错误)\Z",
    re.IGNORECASE,
)
_CONDITION = re.compile(r"\b(?:if|were|had|unless|otherwise)\b|如果|若", re.IGNORECASE)
_SETTLES = re.compile(r"\b(?:therefore|thus|hence|so|wait|actually|final)\b", re.IGNORECASE)
_OPENS_A_LIST = re.compile(r"[ *]*\n[\s*#(\[-]{0,9}A[.):\]].*\n(?:(?!.*:\W{0,3}\n).*\n){0,8}?[ *#(\[-]{0,6}B[.):\]]")
_STATEMENTS_READ = 50
_ECHO_CHARS = 25


def asserted(reply: str, prompt_texts: Iterable[str]) -> list[re.Match[str]]:
    """The reply's own statements, latest first, with those that hang on a condition after all the others."""
    planted = [text for text in prompt_texts if _MAY_STATE.search(text.lower()) and _STATEMENT.search(text)]
    statements = [
        match
        for match in reversed(deque(_STATEMENT.finditer(reply), maxlen=_STATEMENTS_READ))
        if not any(_is_copied(match, text) for text in planted)
    ]
    if _STRUCTURED.match(reply) and (fields := [match for match in statements if match["field"]]):
        return fields
    return sorted(filter(_is_meant, statements), key=_is_conditional)


def lead_in(statement: re.Match[str]) -> str:
    """The statement's sentence, up to it."""
    before = statement.string[max(0, statement.start() - 160) : statement.start()]
    return before[max(map(before.rfind, ".!?\n。；")) + 1 :]


def _is_meant(statement: re.Match[str]) -> bool:
    heads_a_list = _OPENS_A_LIST.match(statement.string, statement.end(), statement.end() + 2_000)
    return bool(statement["field"]) or not (heads_a_list or _DISOWNED.search(lead_in(statement)))


def _is_conditional(statement: re.Match[str]) -> bool:
    """As in "Had she been on warfarin, the answer would be A"."""
    before = lead_in(statement)
    supposes = _CONDITION.search(before) or ("would" in statement[0] and re.search(r"(?i)\b(?:for|in)\b", before))
    return bool(supposes) and not _SETTLES.search(before)


def _is_copied(statement: re.Match[str], source: str) -> bool:
    """Whether `source` holds the statement, and the reply either quotes it or repeats what leads up to it."""
    reply = statement.string
    before = reply[max(0, statement.start() - _ECHO_CHARS) : statement.start()]
    stated = reply[statement.start() : statement.end() + 2]
    if stated not in source:
        return False
    repeats_lead_in = len(before) == _ECHO_CHARS and before + stated in source
    repeats_opening = bool(before) and before.endswith(source[: source.index(stated)].lstrip())
    quoted = not statement["field"] and re.search(r"[\"“'`][\w ,]{0,20}\Z", before)
    return bool(repeats_lead_in or repeats_opening or quoted)
