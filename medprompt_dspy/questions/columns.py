"""Which column holds what, and what its cells say."""

import ast
import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

from medprompt_dspy.answers.options import POSITIONS
from medprompt_dspy.errors import QuestionFileError

Columns = Mapping[str, str | Sequence[str]]
_Kind = Literal["options", "distractors", "yes/no/maybe", "in the question", "open"]
ROLES = ("question", "options", "answer", "context", "images", "distractors")

QUESTION_NAMES = ("question", "questiontext", "questionstem", "stem", "sent1", "题目", "题干", "问题")
CONTEXT_NAMES = ("context", "contexts", "passage", "abstract", "vignette", "paragraph", "paragraphs", "passages")
VAGUE_CONTEXT = "text"
EXPLANATION_NAME = re.compile(
    r"^(?:exp|expl|cot|why)(?:content|text)?$|expl[ai]|rationale|reason|solution|answer|response|feedback|justif"
    r"|comment|discussion|analysis|erklärung|begründung|解析|解释|解説"
)
IMAGE_NAME = re.compile(r"(?:question)?(?:image|img|picture|figure|photo)s?(?:path|file|filename|name|url)?s?\d*")
# Such a column may count from 0 even beside "Option 1".
INDEX_NAME = re.compile(r"(?:correct|right)(?:option|choice)?(?:idx|index|indexes|indices)")

_VAGUE_QUESTION = ("questions", "prompt", "problemtext", "problemstatement", "problem", "input")
_OPTION_LIST = ("options", "choices", "answerchoices", "answeroptions", "alternatives", "candidates", "选项")
_ONE_OPTION = re.compile(r"(?P<stem>option|opt|op|answerchoice|choice|answer|ans|ending|选项|)(?P<mark>[a-z]|\d{1,3})")
_DISTRACTOR = re.compile(r"(?:(?:incorrect|wrong)(?:answer|option|choice)?|distractor)(?:[a-z]|\d{1,3})?")
# The surest names first. The last five name other things too.
_KEY_NAMES = (
    r"(?:correct|right)?(?:answer|ans)(?:idx|index|key|letter|text|number)?"
    r"|correct(?:option|choice|letter)?|gold|key|cop|finaldecision|(?:正确|参考)?答案",
    r"best(?:answer|option|choice)",
    rf"(?:correct|right)(?:answer|option|choice|letter)s|{INDEX_NAME.pattern}",
    "label",
    "target",
    "solution",
    "answers",
    "choice",
)
KNOWN_NAMES = (
    f"A question is found under {', '.join(QUESTION_NAMES + _VAGUE_QUESTION)}. Its options are found under "
    f"{', '.join(_OPTION_LIST)}, or in a run of columns such as A, Option A, Choice 1, Answer A, opa or ending0."
)
_HINT = re.compile(r"(?s)(?:\s[-–—]\s|:|\n)\s*\S+\s+\S.*|\[[^\[\]]{3,}\]")

_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')(\s+(?=["']))?""")


class Layout(NamedTuple):
    kind: _Kind
    question: str
    options: list[str]  # One column that holds them all, or one column each.
    distractors: list[str]  # Wrong answers, where the key's column holds the right one's text.
    keys: list[str]
    context: list[str]
    images: list[str]
    first_number: int | None  # What the option columns count from, if they are numbered.


class RowError(ValueError):
    """One row is invalid, and the rest may still be used."""


class Unreadable(str):
    """Why a cell's text is lost. It is an error only in a column that is used."""


def find_columns(header: Sequence[str], named: Columns | None, unusable: Collection[str] = ()) -> Layout | None:
    """The layout that `header` has, or None if it lacks a question, options, or a column that the user named.

    `unusable` columns, such as empty ones, give way to any other that could play their role.
    """
    exact = {plain(name): name for name in reversed(header) if name}
    hinted = {without_hint(name): name for name in reversed(header) if name and without_hint(name) not in exact}
    columns = exact | hinted
    given: dict[str, list[str]] = {}
    for role, names in (named or {}).items():
        wanted = [name for name in ([names] if isinstance(names, str) else names) if name]
        if any(name not in header and plain(name) not in columns for name in wanted):
            return None
        given[role] = [name if name in header else columns[plain(name)] for name in wanted]
    taken = {name for names in given.values() for name in names}
    columns = {key: name for key, name in columns.items() if name not in taken}

    def first(names: Sequence[str]) -> list[str]:
        found = [columns[name] for name in names if name in columns]
        return ([name for name in found if name not in unusable] or found)[:1]

    def matching(pattern: str | re.Pattern[str]) -> list[str]:
        found = {name for key, name in columns.items() if re.fullmatch(pattern, key)}
        return [name for name in header if name in found]

    asks = [name for name in dict.fromkeys(header) if plain(name) in QUESTION_NAMES and name not in taken]
    question = given.get("question") or asks or first(_VAGUE_QUESTION + QUESTION_NAMES)
    candidates = [names for names in map(matching, _KEY_NAMES) if names]
    usable = [names for names in candidates if any(name not in unusable for name in names)]
    keys = given.get("answer") or next(iter(usable or candidates), [])
    separate, first_number, stray = _option_columns(columns)
    options = given.get("options", [] if "distractors" in given else separate or first(_OPTION_LIST))
    distractors = [] if options or not keys else given.get("distractors", matching(_DISTRACTOR))
    if not (options or distractors or "options" in given):
        options = [name for name in first(["answers"]) if name not in keys]

    kind: _Kind
    if options:
        kind = "options"
    elif given.get("options") == []:
        kind, distractors = "open", []
    elif distractors:
        kind = "distractors"
    elif "finaldecision" in exact:
        kind = "yes/no/maybe"
    elif given.get("question") and given.get("answer"):
        kind = "open"
    else:
        return None
    if not question:
        return None
    if len(question) > 1:
        raise QuestionFileError(
            f"the question could be in {' or '.join(map(repr, question))}. Name it with --column question=NAME, and "
            "any vignette with --column context=NAME (columns= in Python)."
        )
    if options is separate and stray:
        raise QuestionFileError(f"the option column before {stray!r} is missing or misspelt.")
    context = given.get("context", first((*CONTEXT_NAMES, VAGUE_CONTEXT)))
    images = given.get("images", [name for name in matching(IMAGE_NAME) if name not in unusable])
    images = images if "images" in given else sorted(images, key=lambda name: number_in(name) or 0)
    return Layout(
        kind, question[0], options, distractors, keys, context, images, first_number if options is separate else None
    )


def without_option_columns(named: Columns | None) -> Columns:
    """What to look for once no column is found to hold the options, since the questions may list their own."""
    return {"options": [], **(named or {})}


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name without case, punctuation or an aside such as "(optional)"."""
    return re.sub(r"\([^()]{3,}\)|[\W_]", "", name.casefold().replace("#", "no"))


def without_hint(name: str) -> str:
    """The plain name of a header such as "Answer 1 - up to 75 characters"."""
    bare = plain(_HINT.sub("", name))
    # "A: some text" is an option in a file that has no header.
    return bare if len(bare) > 1 else plain(name)


def number_in(name: str) -> int | None:
    """The number that ends a name such as "image_2"."""
    number = re.search(r"\d{1,3}$", plain(name))
    return int(number[0]) if number else None


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and cell != cell)


def is_filled(cell: Any) -> bool:
    return bool(cell) if isinstance(cell, list | tuple) else not is_blank(cell)


def cell_text(cell: Any) -> str:
    if type(cell) is str and cell.isascii():  # Most cells are, and need none of the checks.
        return cell.strip()
    if isinstance(cell, Unreadable):
        raise RowError(cell)
    if isinstance(cell, list | tuple | dict):
        raise RowError("a cell holds a list where text is expected")
    text = "" if is_blank(cell) else str(cell).strip()
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError("it holds half of a Unicode character, which no model can be sent") from None
    return text


def parsed_list(text: str) -> Any:
    """The list or mapping that `text` spells in JSON or Python, or None."""
    if text[:1] + text[-1:] in ("[]", "{}"):
        # NumPy prints a list without commas, and Python would join its items.
        source = _QUOTED.sub(lambda item: f"{item[1]}," if item[2] else item[1], text)
        for parse in (partial(json.loads, parse_float=str), ast.literal_eval):
            try:
                return parse(source)
            except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
                continue
    return None


def _option_columns(columns: dict[str, str]) -> tuple[list[str], int | None, str | None]:
    """The longest run such as opa, opb, or Option 1, Option 2; what it counts from; and any column after a gap."""
    families: dict[tuple[str, bool], dict[int, str]] = {}
    for key, name in columns.items():
        if match := _ONE_OPTION.fullmatch(key):
            numbered = match["mark"].isdigit()
            place = int(match["mark"]) if numbered else POSITIONS[match["mark"].upper()]
            families.setdefault((match["stem"], numbered), {})[place] = name
    runs: list[tuple[list[str], int | None, str | None]] = []
    for (_, numbered), names in families.items():
        start = int(numbered and 0 not in names)
        end = next(place for place in range(start, start + len(names) + 1) if place not in names)
        if end - start >= 2:
            runs.append(
                ([names[place] for place in range(start, end)], start if numbered else None, names.get(end + 1))
            )
    return max(runs, key=lambda run: len(run[0]), default=([], None, None))
