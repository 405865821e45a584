"""Workbooks, with each cell as Excel shows it: 50%, 007 and 10⁵, not 0.5, 7 and 105."""

import datetime
import logging
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any

from medprompt_dspy.errors import QuestionFileError
from medprompt_dspy.questions.columns import Unreadable, is_blank
from medprompt_dspy.questions.records import check_unpacked_size
from medprompt_dspy.support.text import printable

_SCRIPTS = {"superscript": ("^", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻"), "subscript": ("_", "₀₁₂₃₄₅₆₇₈₉₊₋₋")}
_SCRIPTED = "0123456789+-−"

Grid = list[tuple[int, list[Any]]]
_Cells = dict[tuple[int, int], Any]

# The parts of a number format.
_DIGITS = re.compile(
    r"(?i:General)|(?P<whole>[#0?,]*[#0?]|(?=\.[0#?]))(?:\.(?P<fixed>0*)(?P<optional>[#?]*))?"
    r"(?P<thousands>,*)(?P<exponent>E\+0+)?"
)
_FRACTION = re.compile(r"(?P<whole>[#0?]+ +)?[#0?]+/(?:(?P<denominator>[1-9]\d*)|(?P<places>[#0?]+))")
_LITERAL = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|@')
_CONDITION = re.compile(r"\[[<>=]")
_PLACEHOLDER = re.compile(r"[0#?]")
_BLANK = "\0"

logger = logging.getLogger(__name__)


def read_workbook(path: Path) -> dict[str, Grid]:
    try:
        return _read_xls(path) if path.suffix.lower() == ".xls" else _read_xlsx(path)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise _not_a_workbook(error) from error


def _read_xlsx(path: Path) -> dict[str, Grid]:
    import openpyxl
    from openpyxl.cell.rich_text import CellRichText
    from openpyxl.utils.escape import unescape

    with zipfile.ZipFile(path) as archive:
        check_unpacked_size(member.file_size for member in archive.infolist())
        if any(name.startswith("xl/media/") for name in archive.namelist()):
            advice = "Save them beside the workbook, and put their names in a column called 'images'."
            logger.warning("%s: no model sees the pictures pasted into it. %s", printable(str(path)), advice)
    book, results = openpyxl.load_workbook(path, rich_text=True), None

    def shown(cell: Any) -> Any:
        nonlocal results
        if cell.data_type == "f":
            results = results or openpyxl.load_workbook(path, data_only=True)
            cell = results[cell.parent.title][cell.coordinate]
            if cell.value is None and cell.data_type == "n":
                return Unreadable("a formula has no saved result: open the file in Excel and save it")
        if cell.data_type == "e":
            return Unreadable(f"a cell shows {cell.value}")
        value = cell.value
        if isinstance(value, CellRichText):
            value = "".join(run if isinstance(run, str) else _scripted(run.text, run.font.vertAlign) for run in value)
        return unescape(value) if isinstance(value, str) else _as_shown(value, cell.number_format)

    return {
        sheet.title: _grid(
            # `iter_rows` would make every empty cell up to the farthest formatted one.
            {place: shown(cell) for place, cell in sheet._cells.items() if cell.value is not None},
            ((span.min_row, span.max_row, span.min_col) for span in sheet.merged_cells.ranges),
        )
        for sheet in book.worksheets
    }


def _read_xls(path: Path) -> dict[str, Grid]:
    import xlrd

    try:
        book = xlrd.open_workbook(path, formatting_info=True)
    except (xlrd.XLRDError, xlrd.compdoc.CompDocError) as error:
        raise _not_a_workbook(error) from error

    def shown(sheet: Any, row: int, column: int) -> Any:
        cell = sheet.cell(row, column)
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return Unreadable(f"a cell shows {xlrd.error_text_from_code[cell.value]}")
        if runs := sheet.rich_text_runlist_map.get((row, column)):
            starts = [0, *(start for start, _ in runs), None]
            scripts = [None, *([None, *_SCRIPTS][book.font_list[font].escapement] for _, font in runs)]
            texts = (cell.value[start:end] for start, end in pairwise(starts))
            return "".join(map(_scripted, texts, scripts, strict=True))
        value = bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value
        value = xlrd.xldate_as_datetime(value, book.datemode) if cell.ctype == xlrd.XL_CELL_DATE else value
        return _as_shown(value, book.format_map[book.xf_list[cell.xf_index].format_key].format_str)

    return {
        sheet.name: _grid(
            {(row + 1, at + 1): shown(sheet, row, at) for row in range(sheet.nrows) for at in range(sheet.ncols)},
            ((top + 1, bottom, left + 1) for top, bottom, left, _ in sheet.merged_cells),
        )
        for sheet in book.sheets()
    }


def _not_a_workbook(error: Exception) -> QuestionFileError:
    return QuestionFileError(f"it can't be read as a workbook: {error}.")


def _grid(cells: _Cells, merged: Iterable[tuple[int, int, int]]) -> Grid:
    """Rows from cells numbered from 1. A cell merged down several rows, as a shared case is, belongs to each."""
    rows: defaultdict[int, dict[int, Any]] = defaultdict(dict)
    for (row, column), cell in cells.items():
        if not is_blank(cell):
            rows[row][column] = cell
    for top, bottom, column in merged:
        for row in filter(rows.__contains__, range(top + 1, bottom + 1)):
            rows[row][column] = cells.get((top, column))
    return [(row, [rows[row].get(column + 1) for column in range(max(rows[row]))]) for row in sorted(rows)]


def _scripted(text: str, script: str | None) -> str:
    if script not in _SCRIPTS or not text.strip():
        return text
    mark, glyphs = _SCRIPTS[script]
    return f"{mark}({text})" if text.strip(_SCRIPTED + " ") else text.translate(str.maketrans(_SCRIPTED, glyphs))


def _as_shown(value: Any, number_format: str | None) -> Any:
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return Unreadable(f"Excel turned a cell into {value}: format the column as Text and type the cell again")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return value
    text = _formatted(abs(value), (number_format or "").split(";")[0])
    if text is None:
        return Unreadable(
            f"the cell {value:.15g} has the format {number_format!r}, which can't be followed: format the column as "
            "Text and type the cell again"
        )
    return f"-{text.strip()}" if value < 0 else text.strip()


def _formatted(value: float, form: str) -> str | None:
    if _CONDITION.search(form):
        return None
    # Blanked, so that a digit or a % inside quotes isn't taken for the number's.
    codes = _LITERAL.sub(lambda literal: (" " if literal[0] == "\\ " else _BLANK) * len(literal[0]), form)
    match = _FRACTION.search(codes) or _DIGITS.search(codes)
    if not match:
        return None if _literal(form).strip() else f"{value:.15g}"
    if _PLACEHOLDER.search(codes, match.end()):
        return None if re.search(r"[.,%Ee?]", codes) else _spread(value, form, codes)
    if match.re is _FRACTION:
        number = _fraction(value, match)
    elif match["whole"] is None:
        number = f"{value:.15g}"
    else:
        number = _number(value * (100 if "%" in codes else 1), match)
    return _literal(form[: match.start()]) + number + _literal(form[match.end() :])


def _literal(part: str) -> str:
    return _LITERAL.sub(r"\1\2\3", part)


def _rounded(value: float, places: int) -> Decimal:
    return Decimal(f"{value:.15g}").quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP, Context(prec=400))


def _spread(value: float, form: str, codes: str) -> str:
    """A format such as 000-00 takes digits from the right, and its first place takes any that are left."""
    digits = format(_rounded(value, 0), "f").lstrip("0")
    places = [place.start() for place in _PLACEHOLDER.finditer(codes)]
    text, end = "", len(form)
    for place in reversed(places):
        taken = digits if place == places[0] else digits[-1:]
        digits = digits.removesuffix(taken)
        text = (taken or form[place].replace("#", "")) + _literal(form[place + 1 : end]) + text
        end = place
    return _literal(form[:end]) + text


def _fraction(value: float, form: re.Match[str]) -> str:
    if form["denominator"]:
        denominator = int(form["denominator"])
        numerator = int(_rounded(value * denominator, 0))
    else:
        numerator, denominator = Fraction(value).limit_denominator(10 ** len(form["places"]) - 1).as_integer_ratio()
    if not form["whole"]:
        return f"{numerator}/{denominator}"
    whole, rest = divmod(numerator, denominator)
    return f"{whole or ''} {rest}/{denominator}".strip() if rest else str(whole)


def _number(value: float, digits: re.Match[str]) -> str:
    fixed = len(digits["fixed"] or "")
    places = fixed + len(digits["optional"] or "")
    if digits["exponent"]:
        return f"{value:.{places}E}"
    rounded = _rounded(value / 1000 ** len(digits["thousands"]), places)
    whole, _, decimals = format(rounded, ",f" if "," in digits["whole"] else "f").partition(".")
    whole = whole.zfill(digits["whole"].count("0")) if digits["whole"] else whole.lstrip("0")
    return f"{whole}.{decimals.rstrip('0').ljust(fixed, '0')}".rstrip(".")
