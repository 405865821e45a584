"""Files as numbered rows of cells, with every cell as it was typed."""

import importlib.util
import io
import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import chardet

from medprompt_dspy.answers.options import split_off_options
from medprompt_dspy.errors import QuestionFileError
from medprompt_dspy.questions.columns import Columns, find_columns, is_blank, without_option_columns
from medprompt_dspy.questions.excel import Grid, read_workbook
from medprompt_dspy.questions.records import SourceRow, check_unpacked_size, from_aiken, from_json, from_records
from medprompt_dspy.support.limits import MAX_FILE_BYTES

_TITLE_ROWS = 50
# What spreadsheets save. Among all encodings, a short file's few accents are often taken for another's.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1250", "cp1251", "cp1252"]
_ENCODINGS += ["gb18030", "big5", "shift_jis", "euc-kr"]
_SEPARATORS = ",;\t|"
_OPENS_AS_JSON = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_KEY_CELL = re.compile(r"\s*[A-Za-z]\s*")


def read_rows(path: Path, named: Columns | None, sheet: str | None, encoding: str | None = None) -> list[SourceRow]:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise QuestionFileError(f"it has {size:,} bytes, over the limit of {MAX_FILE_BYTES:,}.")
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xlsm", ".xls"):
        return _from_sheets(read_workbook(path), named, sheet)
    if suffix == ".parquet":
        return _from_parquet(path)
    if suffix not in (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson"):
        raise QuestionFileError("the name must end in .csv, .tsv, .txt, .xlsx, .xls, .json, .jsonl or .parquet.")
    raw = path.read_bytes()
    guess = partial(chardet.detect, max_bytes=len(raw) + 1, prefer_superset=True, include_encodings=_ENCODINGS)
    text = raw.decode(encoding or guess(raw)["encoding"] or "utf-8")
    return from_json(text, named) if "json" in suffix or _OPENS_AS_JSON.match(text) else from_text(text, named)


def read_table(path: Path, names: list[str]) -> list[SourceRow]:
    """The rows of a file that has a column with one of these names."""
    for name in names:
        rows = read_rows(path, without_option_columns({"question": name}), None)
        if not rows or any(row.problem or name in row.cells for row in rows):
            return rows
    found = ", ".join(map(repr, rows[0].cells)) if names else "none that the program takes"
    raise QuestionFileError(f"it has no column {' or '.join(map(repr, names))}, only {found}.")


def from_text(text: str, named: Columns | None) -> list[SourceRow]:
    """A table, under whichever separator makes its first rows one of questions. Failing that, Aiken text."""
    if (rows := _from_delimited(text, named)) is not None:
        return rows
    # Options inside quoted questions look like Aiken's, but no line after them gives a key.
    aiken = from_aiken(text)
    if any(_KEY_CELL.fullmatch(row.cells.get("answer") or "") for row in aiken):
        return aiken
    listing = _from_delimited(text, without_option_columns(named))
    if listing and any(split_off_options(str(cell))[1] for row in listing for cell in row.cells.values()):
        return listing
    return aiken or listing or _from_grid(list(islice(_split(text, ",", strict=False), 1)), named)


def _from_delimited(text: str, named: Columns | None) -> list[SourceRow] | None:
    # Under another separator, a tab at the edge of a header would pass for a space.
    has_tabs = "\t" in text[: text.find("\n")]
    for separator in sorted(_SEPARATORS, key=lambda separator: not (has_tabs and separator == "\t")):
        opening = list(islice(_split(text, separator, strict=False), _TITLE_ROWS))
        if _layout(opening, named):
            return _from_grid(list(_split(text, separator, strict=True)), named)
    return None


def _split(text: str, separator: str, *, strict: bool) -> Iterator[tuple[int, list[Any]]]:
    csv = _own_csv()
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if not all(map(is_blank, cells)):
                yield number, cells
    except csv.Error as error:
        raise QuestionFileError(f"row {number + 1} has a quote that isn't closed or doubled ({error}).") from error


@cache
def _own_csv() -> Any:
    """A second instance of the module behind `csv`. Each has its own limit on a cell, so the host's never moves."""
    spec: Any = importlib.util.find_spec("_csv")
    csv = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(csv)
    csv.field_size_limit(MAX_FILE_BYTES)
    return csv


def _from_parquet(path: Path) -> list[SourceRow]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path)
    check_unpacked_size(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
    return from_records(file.read().to_pylist(maps_as_pydicts="strict"))


def _from_sheets(sheets: dict[str, Grid], named: Columns | None, sheet: str | None) -> list[SourceRow]:
    if sheet is not None and sheet not in sheets:
        raise QuestionFileError(f"it has no sheet {sheet!r}, only {', '.join(map(repr, sheets))}.")
    if not any(_layout(grid, named) for name, grid in sheets.items() if sheet in (None, name)):
        named = without_option_columns(named)
    usable = [sheet] if sheet else [name for name, grid in sheets.items() if _layout(grid, named)]
    if len(usable) > 1:
        raise QuestionFileError(f"the sheets {', '.join(map(repr, usable))} all hold questions: name one with --sheet.")
    return _from_grid(sheets[usable[0]] if usable else next(iter(sheets.values()), []), named, is_sheet=True)


def _from_grid(grid: Grid, named: Columns | None, *, is_sheet: bool = False) -> list[SourceRow]:
    if not grid:
        return []
    header, start = _layout(grid, named) or (_as_header(grid[0][1]), 0)
    filled = [name for name in header if name]
    if start and (twice := next((name for name in filled if filled.count(name) > 1), None)):
        raise QuestionFileError(f"two columns are named {twice!r}.")
    rows = []
    for number, raw in grid[start:]:
        cells = _trimmed(raw)
        if not header:
            rows.append(
                SourceRow(number, {"question": cells[0], "options": _trimmed(cells[1:-1]), "answer": cells[-1]})
            )
        elif len(cells) > len(_trimmed(header)) and not is_sheet:
            rows.append(SourceRow(number, {}, "it has more cells than the header; a separator in a text needs quotes"))
        else:
            pairs = list(zip_longest(header, cells))
            by_name = {name: cell for name, cell in pairs if name}
            unnamed = {at: cell for at, (name, cell) in enumerate(pairs, 1) if not (name or is_blank(cell))}
            rows.append(SourceRow(number, by_name, unnamed=unnamed))
    return rows


def _layout(grid: Grid, named: Columns | None) -> tuple[list[str], int] | None:
    """The column names, and where the questions start."""
    for place, (_, cells) in enumerate(grid[:_TITLE_ROWS]):
        header = _as_header(cells)
        if find_columns(header, named):
            return header, place + 1
    # MMLU's layout has no header: the question, the options, a letter. A first column of ids would shift them all.
    rows = [_trimmed(cells) for _, cells in grid[:_TITLE_ROWS]]
    fitting = [row for row in rows if len(row) >= 4 and _KEY_CELL.fullmatch(str(row[-1]))]
    worded = sum(bool(re.search(r"\S\s+\S.*\s\S|[?？]", str(row[0]))) for row in fitting)
    if named or len(fitting) < 0.8 * len(rows) or worded <= len(fitting) / 2:
        return None
    return [], rows.index(fitting[0]) if len(rows[0]) == 1 else 0


def _as_header(cells: list[Any]) -> list[str]:
    return [str(cell or "").strip() for cell in cells]


def _trimmed(cells: list[Any]) -> list[Any]:
    end = len(cells)
    while end and is_blank(cells[end - 1]):
        end -= 1
    return cells[:end]
