"""Which column holds what."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from medprompt_dspy.choices.letters import POSITIONS
from medprompt_dspy.questions.errors import QuestionFileError

Columns = Mapping[str, str | Sequence[str]]
ROLES = ("question", "options", "answer", "context")

_QUESTION = ("question", "questiontext", "questionstem", "stem", "sent1", "题目", "题干", "问题")
_VAGUE_QUESTION = ("questions", "prompt")
_CONTEXT = ("context", "contexts", "passage", "abstract", "vignette")
_OPTION_LIST = ("options", "choices", "answerchoices", "answeroptions", "alternatives", "选项")
_ONE_OPTION = re.compile(r"(?P<stem>option|opt|op|answerchoice|choice|answer|ans|ending|选项|)(?P<mark>[a-z]|\d{1,3})")
_KEY = re.compile(
    r"(?:correct|right)?(?:answer|ans)(?:idx|index|key|letter|text|number)?"
    r"|correct(?:option|choice|letter)?|gold|key|cop|finaldecision|(?:正确|参考)?答案"
)
# These name other things too, so they count only where there is no better column.
_VAGUE_KEYS = ("label", "target", "solution", "answers")


class Layout(NamedTuple):
    question: str
    options: list[str]  # One column that holds them all, or one column each. PubMedQA has none.
    keys: list[str]
    context: str | None
    first_number: int | None  # What the option columns count from, if they are numbered.


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and cell != cell)


def plain(name: str) -> str:
    """A column's name without case, punctuation or an aside such as "(optional)"."""
    return re.sub(r"\([^()]{3,}\)|[\W_]", "", name.casefold().replace("#", "no"))


def find_columns(header: Sequence[str], named: Columns | None) -> Layout | None:
    """The layout that `header` has, or None if it lacks a question, options, or a column that the user named."""
    columns = {plain(name): name for name in reversed(header) if name}
    given: dict[str, list[str]] = {}
    for role, names in (named or {}).items():
        wanted = [names] if isinstance(names, str) else list(names)
        if any(name not in header and plain(name) not in columns for name in wanted):
            return None
        given[role] = [name if name in header else columns[plain(name)] for name in wanted]
    taken = {name for names in given.values() for name in names}
    columns = {key: name for key, name in columns.items() if name not in taken}

    def first(names: Sequence[str]) -> list[str]:
        return [columns[name] for name in names if name in columns][:1]

    asks = [name for name in dict.fromkeys(header) if plain(name) in _QUESTION and name not in taken]
    question = given.get("question") or asks or first(_VAGUE_QUESTION)
    separate, first_number, stray = _option_columns(columns)
    options = given.get("options") or separate or first(_OPTION_LIST)
    keys = given.get("answer") or [name for key, name in columns.items() if _KEY.fullmatch(key)] or first(_VAGUE_KEYS)
    if not question or not (options or "finaldecision" in columns):
        return None
    if len(question) > 1:
        raise QuestionFileError(
            f"the question could be in {' or '.join(map(repr, question))}. Name it with --column question=NAME, and "
            "any vignette with --column context=NAME (columns= in Python)."
        )
    if options is separate and stray:
        raise QuestionFileError(f"the option column before {stray!r} is missing or misspelt.")
    context = given.get("context") or first(_CONTEXT)
    return Layout(question[0], options, keys, next(iter(context), None), first_number if options is separate else None)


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
