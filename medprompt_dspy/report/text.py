"""A view as text: for a terminal, in Markdown, in LaTeX and as CSV. Nothing in it is read as markup or a formula."""

import csv
import io
import re
import shutil
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from medprompt_dspy.report.view import DataCell, DataTable, SuspectList, View
from medprompt_dspy.support.outputs import mark_of, signed
from medprompt_dspy.support.text import one_line, plain, printable, shorten, well_formed


def as_terminal(view: View) -> str:
    paragraphs = [view.headline, *map(_terminal_table, view.main_tables)]
    for suspects in view.blocks(SuspectList):
        for rank, doubt in enumerate(suspects.doubts[: suspects.printed], 1):
            lines = [f"  {name + ':':<11}{shorten(text, 300)}" for name, text in doubt.described.items()]
            paragraphs.append([f"{rank}. {doubt.where}", *lines])
    paragraphs.append([*(one_line(note.words) for note in view.notes if note.style == "note"), *view.closing])
    return printable(well_formed("\n\n".join("\n".join(lines) for lines in paragraphs if lines)))


def _terminal_table(table: DataTable) -> list[str]:
    """Columns that don't fit go in parts. Names that would crowd them out go on lines of their own."""
    room = shutil.get_terminal_size((160, 24)).columns
    columns = zip(*_header(table), *map(_texts, table.rows), strict=True)
    widths = [max(len(plain(text)) for text in column) + 2 for column in columns]
    is_folded = sum(widths) > room and (sum(widths[1:]) <= room or widths[0] > room / 2)
    lines = [plain(table.title)]
    for part in table.split([0, *widths[1:]] if is_folded else widths, room):
        header, rows = _header(part), [_texts(row) for row in part.rows]
        if not is_folded:
            lines += _aligned([*header, *rows])
            continue
        figures = _aligned([line[1:] for line in (*header, *rows)])
        lines += figures[: len(header)]
        for (name, *_), line in zip(rows, figures[len(header) :], strict=True):
            lines += [plain(name), line]
    return lines


def _header(table: DataTable) -> list[Sequence[str]]:
    return [table.groups, table.columns] if table.groups else [table.columns]


def _texts(row: Sequence[DataCell]) -> list[str]:
    name, *figures = row
    label = f"of which {name}" if name.tone == "part" else str(name)
    return [f"{label} [{name.aside}]" if name.aside else label, *map(str, figures)]


def _aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    from tabulate import tabulate

    text = tabulate([map(plain, line) for line in lines], tablefmt="plain", disable_numparse=True)
    return [f"  {line}" for line in text.split("\n")]


_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~&$#]")


def as_markdown(view: View) -> str:
    from tabulate import tabulate

    def escape(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", plain(text))

    paragraphs = []
    for table in view.main_tables:
        rows = [map(escape, _texts(row)) for row in table.rows]
        body = tabulate(rows, [*map(escape, table.headings)], "pipe", disable_numparse=True)
        paragraphs += [f"**{escape(table.title)}**", body]
    paragraphs += [escape(note.words) for note in view.notes]
    return signed("\n\n".join([*paragraphs, f"<!-- {mark_of('table')} -->\n"]), "table")


_LATEX = str.maketrans(
    {mark: "\\" + mark for mark in "&%$#_{}"}
    | {mark: "{" + mark + "}" for mark in "[]*"}  # At the start of a row, these would be arguments to the line break.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "/": r"/\allowbreak{}"}
)
# In letters of \footnotesize: an article's line, the gap between columns, and the least that is kept for names.
_LINE, _GAP, _NAMES = 80, 2, 24


def as_latex(view: View) -> str:
    """Tables for the booktabs package, as wide as the line. The notes are comments, for whoever writes the caption."""
    tabulars = [_tabular(part) for table in view.main_tables for part in table.split(_latex_widths(table), _LINE)]
    comments = [mark_of("table"), *(plain(note.words) for note in view.notes)]
    return signed("\n\\medskip\n".join(tabulars) + "".join(f"% {comment}\n" for comment in comments), "table")


def _latex_widths(table: DataTable) -> list[int]:
    """A heading may wrap at any space, and a figure only at a comma."""
    widths = [_NAMES]
    for at, heading in enumerate(table.headings[1:], 1):
        figures = [piece for row in table.rows for piece in str(row[at]).split(", ")]
        longest_word = max(map(len, re.split("[ /_-]", heading))) + 1  # Letters are wider than digits.
        widths.append(max(longest_word, *map(len, figures)) + _GAP)
    return widths


def _tabular(table: DataTable) -> str:
    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \tabularnewline"

    def ragged(text: str) -> str:
        escaped = re.sub(r"(?<![^ (])-(?=\d)", "$-$", plain(text).translate(_LATEX))
        return r"\raggedright " + re.sub(r"\bp (\S+) (?=\d)", r"p~\1~", escaped).replace(r"\_", r"\_\allowbreak{}")

    def column(letters: int) -> str:
        return rf"p{{\dimexpr{letters * 1000 // max(_LINE, sum(widths)) / 1000}\linewidth-2\tabcolsep}}"

    widths = _latex_widths(table)
    widths[0] = max(_NAMES, _LINE - sum(widths[1:]))
    header = [line(map(ragged, table.columns))]
    if table.groups:
        spans = []
        for group, members in groupby(zip(table.groups, widths, strict=True), lambda pair: pair[0]):
            spanned = [width for _, width in members]
            spans.append(rf"\multicolumn{{{len(spanned)}}}{{{column(sum(spanned))}}}{{{ragged(group)}}}")
        header.insert(0, line(spans))
    lines = [
        r"\noindent{\footnotesize\setlength{\tabcolsep}{3pt}%",
        rf"\begin{{tabular}}{{{''.join(map(column, widths))}}}",
        line([rf"\multicolumn{{{len(widths)}}}{{{column(sum(widths))}}}{{{ragged(table.title)}}}"]),
        *(r"\toprule", *header, r"\midrule"),
        *(line(ragged(str(cell)) for cell in row) for row in table.rows),
        *(r"\bottomrule", r"\end{tabular}}"),
    ]
    return "\n".join(lines) + "\n"


def as_csv(table: DataTable) -> bytes:
    """With its figures unrounded."""
    columns = []
    for heading, cells in zip(table.headings, zip(*table.rows, strict=True), strict=True):
        parts = dict.fromkeys(part for cell in cells for part in cell.exact)
        columns += [[f"{heading} {part}".strip(), *(cell.exact.get(part) for cell in cells)] for part in parts]
        if not parts:
            columns.append([heading, *map(str, cells)])
    return csv_bytes(zip(*columns, strict=True))


def csv_bytes(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(map(_inert, row) for row in rows)
    return text.getvalue().encode("utf-8-sig")  # The byte-order mark makes Excel read UTF-8.


_FORMULA = re.compile(r"\A(?=\s*[=+\-@＝＋－＠])|(?<=[;\t\n])(?=[ \"]{0,20}[=+\-@])")


def _inert(cell: Any) -> str:
    """Text that no spreadsheet runs as a formula, even one that splits on semicolons or tabs."""
    if isinstance(cell, int | float):  # A negative number stays a number.
        return str(cell)
    return _FORMULA.sub("'", printable(well_formed("" if cell is None else str(cell))))
