"""A table as Markdown, LaTeX, HTML or CSV. No cell or note is ever read as markup, or run as a formula."""

import csv
import html
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medprompt_dspy.support.files import replacing
from medprompt_dspy.support.text import one_line, printable, well_formed

if TYPE_CHECKING:
    import pandas as pd

_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~&$#]")
_LATEX = str.maketrans(
    {mark: "\\" + mark for mark in "&%$#_{}"}
    | {mark: "{" + mark + "}" for mark in "[]*"}  # At the start of a row, these would be arguments to the line break.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def as_markdown(table: "pd.DataFrame", notes: Sequence[str]) -> str:
    def escape(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", plain(text))

    body = _escaped(flat(table), escape).to_markdown(index=False, disable_numparse=True)
    return "\n\n".join([body, *map(escape, notes)]) + "\n"


def as_latex(table: "pd.DataFrame", notes: Sequence[str]) -> str:
    """A `tabular` for the booktabs package. The notes are comments, for whoever writes the caption."""
    styled = _escaped(table, lambda text: plain(text).translate(_LATEX)).style.hide(axis="index")
    body = styled.to_latex(hrules=True, multicol_align="c", sparse_columns=True)
    return body + "".join(f"% {plain(note)}\n" for note in notes)


def as_html(table: "pd.DataFrame", notes: Sequence[str]) -> str:
    body = _escaped(table, lambda text: html.escape(plain(text))).to_html(index=False, escape=False, justify="left")
    paragraphs = "".join(f"<p>{html.escape(plain(note))}</p>" for note in notes)
    # Notebooks would otherwise set what lies between two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}{paragraphs}</div>'


def flat(table: "pd.DataFrame") -> "pd.DataFrame":
    """With one line of headings, for the formats that have no more."""
    if table.columns.nlevels == 1:
        return table
    return table.set_axis([": ".join(filter(None, heading)) for heading in table.columns], axis="columns")


def plain(text: str) -> str:
    return printable(well_formed(one_line(text)))


def _escaped(table: "pd.DataFrame", escape: Callable[[str], str]) -> "pd.DataFrame":
    return table.map(escape).rename(columns=escape)


_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_AFTER_SEPARATOR = re.compile(r"(?<=[;\t\n])(?=[ \"]{0,20}[=+\-@])")


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    # The byte-order mark makes Excel read UTF-8.
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(map(inert, row) for row in rows)


def write_frame(path: Path, frame: "pd.DataFrame") -> None:
    """The columns of a table, without its index. Missing values are left blank."""
    write_csv(path, [frame.columns, *frame.astype(object).where(frame.notna(), None).itertuples(index=False)])


def inert(cell: Any) -> str:
    """Text that no spreadsheet runs as a formula, even one that splits on semicolons or tabs."""
    if isinstance(cell, int | float):  # A negative number stays a number.
        return str(cell)
    text = printable(well_formed("" if cell is None else str(cell)))
    return "'" * bool(_FORMULA.match(text)) + _AFTER_SEPARATOR.sub("'", text)
