"""Each row's layout, as the header suggests it and the bank's cells bear it out."""

import re
from collections import Counter
from functools import cache
from typing import Any

from medprompt_dspy.answers.options import split_off_options
from medprompt_dspy.errors import QuestionFileError
from medprompt_dspy.questions.columns import (
    EXPLANATION_NAME,
    IMAGE_NAME,
    KNOWN_NAMES,
    VAGUE_CONTEXT,
    Columns,
    Layout,
    RowError,
    find_columns,
    is_blank,
    is_filled,
    parsed_list,
    plain,
    without_hint,
    without_option_columns,
)
from medprompt_dspy.questions.keys import readings_of
from medprompt_dspy.questions.options import unpacked
from medprompt_dspy.questions.pictures import could_be_picture
from medprompt_dspy.questions.records import SourceRow
from medprompt_dspy.support.text import shorten

_Laid = list[tuple[SourceRow, Layout]]

_LETTERS = re.compile(r"\(?[A-Ja-j]\)?\.?(?:[,; ]+\(?[A-Ja-j]\)?)*")
_IN_A_SERIES = re.compile(r"(.+?)(?:[a-f]|\d)")
_SHORTEST_PASSAGE = 20  # Bytes.


def layouts_of(rows: list[SourceRow], named: Columns | None) -> list[Layout | None]:
    """Each row's layout. Records needn't all have the same fields."""
    layouts = _by_header(rows, named)
    if any(layout and layout.kind != "open" for layout in layouts):
        layouts = [layout if layout and layout.kind != "open" else None for layout in layouts]
    else:
        bare = _by_header(rows, without_option_columns(named))
        if _list_their_options(_laid(rows, bare), said_none="options" in (named or ())):
            return [layout and layout._replace(kind="in the question") for layout in bare]
    readable = [row for row in rows if not row.problem]
    if readable and not any(layouts):
        raise QuestionFileError(
            f"{'the columns named' if named else 'a question and its options'} can't be found among the columns "
            f"{shorten(list(readable[0].cells), 200)}. Name them with --column question=NAME "
            "--column options=NAME,NAME --column answer=NAME (columns= in Python). "
            f"If there are no options, name the question and the answer. {KNOWN_NAMES}"
        )
    for layout in filter(None, layouts):
        if layout.kind in ("distractors", "open") and len(layout.keys) > 1:
            raise QuestionFileError(
                f"the answer could be in {' or '.join(map(repr, layout.keys))}. Name it with --column answer=NAME "
                "(columns= in Python)."
            )
    if "options" not in (named or ()):
        _require_no_options([(row, layout) for row, layout in _laid(rows, layouts) if layout.kind == "open"])
    return layouts


def require_sure_context(rows: _Laid) -> None:
    """Raise if a passage may be left out, or if what was taken for one may give the answer away."""
    doubts = Counter(name for row, layout in rows for name in _doubtful_columns(row, layout))
    for name, count in doubts.most_common(1):
        if count > len(rows) / 2:
            known = ",".join(other for other in rows[0][1].context if other != name)
            raise QuestionFileError(
                f"what is the column {name!r}? If it is a passage that the model must read, pass --column "
                f"context={f'{known},' if known else ''}{name}. If no model should see it, pass --column "
                f"context={known} (in Python, columns={{'context': [...]}} with those names or none)."
            )


def _doubtful_columns(row: SourceRow, layout: Layout) -> list[str]:
    question = str(row.cells[layout.question]).strip()
    least = max(_size(question), _SHORTEST_PASSAGE)
    others = _other_cells(row, layout)
    names = [name for name in others if not EXPLANATION_NAME.search(plain(name)) and _prose_size(others[name]) > least]
    for name in layout.context:
        if plain(name) == VAGUE_CONTEXT and is_filled(row.cells[name]):
            # It is also a usual name for a whole worked example, or for the right option's text.
            text = str(row.cells[name]).strip()
            options = (str(item).strip() for column in layout.options for item in _items(row.cells[column]))
            if question in text or text in options:
                names.append(name)
    return names


def _prose_size(cell: Any) -> int:
    """Of a text, or of the longest in a list, since keywords don't add up to a passage. Nor is an id or a link one."""
    if isinstance(cell, str):
        cell = parsed_list(cell) or [cell]
    texts = [text for text in cell if isinstance(text, str)] if isinstance(cell, list | tuple) else []
    return max((_size(text) for text in texts if " " in text.strip() or not text.isascii()), default=0)


def _size(text: str) -> int:
    """In bytes, so that a Chinese question isn't outweighed by an English topic."""
    return len(text.encode(errors="replace"))


def _by_header(rows: list[SourceRow], named: Columns | None) -> list[Layout | None]:
    unusable = set()
    for name in {name for row in rows for name in row.cells}:
        is_usable = could_be_picture if IMAGE_NAME.fullmatch(without_hint(name)) else is_filled
        if not any(is_usable(row.cells.get(name)) for row in rows):
            unusable.add(name)
    layout_of = cache(lambda header: find_columns(header, named, unusable))
    return [layout_of(tuple(row.cells)) for row in rows]


def _laid(rows: list[SourceRow], layouts: list[Layout | None]) -> _Laid:
    return [(row, layout) for row, layout in zip(rows, layouts, strict=True) if layout]


def _list_their_options(rows: _Laid, *, said_none: bool) -> bool:
    """Whether most questions hold a list that any key points into. If the user `said_none`, only a letter does."""
    listing = 0
    for row, layout in rows:
        _, options = split_off_options(str(row.cells[layout.question]))
        keys = [row.cells[name] for name in layout.keys if is_filled(row.cells[name])]
        if said_none:
            listing += bool(options) and any(_LETTERS.fullmatch(str(key).strip()) for key in keys)
        elif options:
            listing += not keys or any(_points_at_an_option(key, {"options": options}) for key in keys)
    return listing > len(rows) / 2


def _require_no_options(rows: _Laid) -> None:
    """Raise if these look like multiple-choice questions whose options have names that we don't know."""
    others = [_other_cells(row, layout) for row, layout in rows]
    names = list(dict.fromkeys(name for cells in others for name in cells))
    series = Counter(match[1] for name in names if (match := _IN_A_SERIES.fullmatch(plain(name))))
    keys = [(row.cells[layout.keys[0]], cells) for (row, layout), cells in zip(rows, others, strict=True)]
    pointing = [_points_at_an_option(key, cells) for key, cells in keys if not is_blank(key)]
    if sum(pointing) > len(pointing) / 2 or max(series.values(), default=0) > 1:
        where = f" They may be among {', '.join(map(repr, names))}." if names else ""
        raise QuestionFileError(
            f"it looks like multiple choice, but its options can't be found.{where} Name them with --column "
            "options=NAME,NAME, or list them in each question as 'A) ...'. Only if each key is itself the text that a "
            "model should give, say that there are none with --column options= (columns={'options': []} in Python)."
        )


def _other_cells(row: SourceRow, layout: Layout) -> dict[str, Any]:
    used = {layout.question, *layout.options, *layout.distractors, *layout.keys, *layout.context, *layout.images}
    return {name: cell for name, cell in row.cells.items() if name not in used and not is_blank(cell)}


def _points_at_an_option(key: Any, cells: dict[str, Any]) -> bool:
    if _LETTERS.fullmatch(str(key).strip()):
        return True
    texts = [str(text).strip() for cell in cells.values() for text in _items(cell)]
    try:
        return len(texts) > 1 and bool(readings_of(key, texts, None, select_all=True))
    except RowError:
        return False


def _items(cell: Any) -> list[Any]:
    try:
        items = unpacked(cell)
    except RowError:
        return [cell]
    return re.split(r"[;,]", cell) if len(items) == 1 and isinstance(cell, str) else items
