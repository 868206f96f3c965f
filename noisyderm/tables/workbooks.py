"""The cells of an .xlsx or .ods workbook, as they are displayed."""

import io
import re
import zipfile
import zlib
from collections import defaultdict
from datetime import date
from typing import Any
from xml.etree.ElementTree import ParseError, iterparse

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import coordinate_to_tuple, range_boundaries

from noisyderm.errors import InputError
from noisyderm.io.spreadsheets import NOT_CALCULATED, Rows, check_table_size, format_value

_PARSE_ERRORS = (zipfile.BadZipFile, KeyError, OSError, ParseError, IndexError, TypeError, ValueError, zlib.error)
_DATE_CODES = {"yyyy": "{0:%Y}", "yy": "{0:%y}", "mmmm": "{0:%B}", "mmm": "{0:%b}", "mm": "{0:%m}", "m": "{0.month}",
               "dd": "{0:%d}", "d": "{0.day}"}  # fmt: skip


def _format_cell(cell: Any) -> str:
    if isinstance(cell.value, int) and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))  # shown as 007, stored as 7
    if isinstance(cell.value, date) and cell.number_format != "mm-dd-yy":  # which stands for the locale's format
        pattern = re.sub(r'\[.*?\]|;.*|[\\"{}]', "", cell.number_format.lower())
        if not re.search("[hs]|ddd", pattern):
            return re.sub("|".join(_DATE_CODES), lambda code: _DATE_CODES[code[0]], pattern).format(cell.value)
    return format_value(cell.value)


def _scan_sheet_xml(xml: Any) -> tuple[dict[int, dict[int, int]], dict[int, list[int]]]:
    """Return, by row: the last row of each merged cell that starts there, and the columns of formulas without a value.

    openpyxl reports these only if it holds the whole sheet in memory, twice.
    """
    merged: dict[int, dict[int, int]] = defaultdict(dict)
    formulas = defaultdict(list)
    for _, element in iterparse(xml):
        tag = element.tag.rpartition("}")[2]
        if tag == "mergeCell":
            column, top, _, bottom = range_boundaries(element.get("ref"))
            merged[top][column - 1] = bottom
        elif tag == "c" and len(element) and element[0].tag.endswith("}f"):
            if element.get("t") != "str" and not element.findtext("{*}v"):
                row, column = coordinate_to_tuple(element.get("r"))
                formulas[row].append(column - 1)
        elif tag == "row":
            element.clear()
    return merged, formulas


def _read_rows(reader: ExcelReader, title: str, member: str, name: str) -> Rows:
    try:
        merged, formulas = _scan_sheet_xml(reader.archive.open(member))
        sheet = reader.wb[title]
        sheet.reset_dimensions()  # some writers state too few rows, and openpyxl would stop there
        open_merges: dict[int, tuple[int, str]] = {}  # by column: a merged cell's last row and its text
        for line, row in enumerate(sheet.iter_rows(), start=1):
            cells = {column: _format_cell(cell) for column, cell in enumerate(row) if cell.value is not None}
            cells |= dict.fromkeys(formulas.get(line, ()), NOT_CALCULATED)
            open_merges |= {column: (last, cells.get(column, "")) for column, last in merged.get(line, {}).items()}
            cells |= {column: text for column, (last, text) in open_merges.items() if line <= last}
            yield line, [cells.get(column, "") for column in range(max(cells, default=-1) + 1)]
    except _PARSE_ERRORS as error:
        raise InputError(f"The sheet {title!r} of {name} is damaged: {error}") from error


def _select_sheets(visibility: dict[str, bool], name: str, sheet_name: str | None) -> list[str]:
    if sheet_name is None:
        return [title for title, is_visible in visibility.items() if is_visible]
    if titles := [title for title in visibility if title.casefold() == sheet_name.casefold()]:
        return titles
    raise InputError(f"{name} has no sheet {sheet_name!r}; it has {', '.join(visibility)}")


def read_xlsx(content: bytes, name: str, sheet_name: str | None) -> dict[str, Rows]:
    """Return the rows of each visible worksheet, or only of ``sheet_name``."""
    try:
        reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=True)
        check_table_size(name, sum(member.file_size for member in reader.archive.infolist()))
        reader.read()
    except InputError:
        raise
    except _PARSE_ERRORS as error:
        raise InputError(f"{name} is not an Excel workbook, or has a password; save it as .xlsx or as CSV") from error
    members = {sheet.name: part.target for sheet, part in reader.parser.find_sheets()}
    visibility = {sheet.title: sheet.sheet_state == "visible" for sheet in reader.wb.worksheets}
    return {key: _read_rows(reader, key, members[key], name) for key in _select_sheets(visibility, name, sheet_name)}


def read_ods(content: bytes, name: str, sheet_name: str | None) -> dict[str, Rows]:
    """Return the rows of each visible worksheet, or only of ``sheet_name``."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        check_table_size(name, archive.getinfo("content.xml").file_size)
        has_merged_rows = re.search(rb'number-rows-spanned="(?!1")', archive.read("content.xml"))
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    except InputError:
        raise
    except (*_PARSE_ERRORS, CalamineError) as error:
        raise InputError(f"{name} is not an OpenDocument spreadsheet, or has a password: {error}") from error
    if has_merged_rows:  # calamine reads all but the first as blank
        raise InputError(f"{name} has cells merged across rows; save it as .xlsx, whose merged cells are read")
    visibility = {sheet.name: sheet.visible == SheetVisibleEnum.Visible for sheet in book.sheets_metadata}
    titles = _select_sheets(visibility, name, sheet_name)
    sheets = {key: book.get_sheet_by_name(key, load_merged_cells=False).to_python(False) for key in titles}
    return {key: enumerate((list(map(format_value, row)) for row in rows), start=1) for key, rows in sheets.items()}
