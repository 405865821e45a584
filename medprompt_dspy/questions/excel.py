"""Workbooks, with each number as Excel shows it: 50% and 007, not 0.5 and 7."""

import datetime
import re
import zipfile
from fractions import Fraction
from pathlib import Path
from typing import Any

from medprompt_dspy.questions.columns import is_blank
from medprompt_dspy.questions.errors import QuestionFileError
from medprompt_dspy.support.limits import MAX_FILE_BYTES

_DIGITS = re.compile(r"(?P<whole>[#0,]*[#0])(?:\.(?P<decimals>[0#]+))?(?P<exponent>E\+0+)?")


class Unreadable(str):
    """A cell whose typed text Excel has lost. It is an error only in a column that is used."""


def read_workbook(path: Path) -> dict[str, list[tuple[int, list[Any]]]]:
    try:
        sheets = _read_xls(path) if path.suffix.lower() == ".xls" else _read_xlsx(path)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise QuestionFileError(f"it can't be read as a workbook: {error}.") from error
    return {
        name: [(number, cells) for number, cells in enumerate(rows, 1) if not all(map(is_blank, cells))]
        for name, rows in sheets.items()
    }


def _read_xlsx(path: Path) -> dict[str, list[list[Any]]]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
            raise QuestionFileError(f"it unpacks to more than the limit of {MAX_FILE_BYTES:,} bytes.")
    with path.open("rb") as file:
        sheets = {}
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # Some writers state a wrong size, which would cut rows off.
            sheets[sheet.title] = [
                [
                    Unreadable(cell.value) if cell.data_type == "e" else _shown(cell.value, cell.number_format)
                    for cell in row
                ]
                for row in sheet.iter_rows()
            ]
    return sheets


def _read_xls(path: Path) -> dict[str, list[list[Any]]]:
    import xlrd

    try:
        book = xlrd.open_workbook(path, formatting_info=True)
    except (xlrd.XLRDError, xlrd.compdoc.CompDocError) as error:
        raise QuestionFileError(f"it can't be read as a workbook: {error}.") from error

    def shown(cell: Any) -> Any:
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return Unreadable(xlrd.error_text_from_code[cell.value])
        value = bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value
        value = xlrd.xldate_as_datetime(value, book.datemode) if cell.ctype == xlrd.XL_CELL_DATE else value
        return _shown(value, book.format_map[book.xf_list[cell.xf_index].format_key].format_str)

    return {sheet.name: [list(map(shown, row)) for row in sheet.get_rows()] for sheet in book.sheets()}


def _shown(value: Any, number_format: str | None) -> Any:
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return Unreadable(value)
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return value
    form = re.sub(r"\[\$([^\]-]*)[^\]]*\]", r"\1", (number_format or "").split(";")[0])
    form = re.sub(r"\[[^\]]*\]|[_*].|[\"\\]", "", form)
    if "?/" in form:
        whole, part = divmod(Fraction(abs(value)).limit_denominator(999), 1)
        return "-" * (value < 0) + (" ".join(str(term) for term in (whole, part) if term) or "0")
    digits = _DIGITS.search(form)
    if not digits:
        return f"{value:.15g}"
    places = len(digits["decimals"] or "")
    kind = f".{places}E" if digits["exponent"] else f"{',' * (',' in digits['whole'])}.{places}f"
    number = format(abs(value) * (100 if "%" in form else 1), kind)
    number = number.zfill(digits["whole"].count("0") + (places and places + 1))
    return ("-" * (value < 0) + form[: digits.start()] + number + form[digits.end() :]).strip()
