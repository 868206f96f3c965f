"""Locating the table in a file: by its header, or by the cells that name images."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched, chain, islice

import pandas as pd

from noisyderm.errors import InputError, raise_if_any
from noisyderm.io.files import IMAGE_SUFFIXES, DataFile
from noisyderm.io.spreadsheets import MAX_CELLS, MAX_ROWS, UNNAMED, Row, Rows, normalize_column_name
from noisyderm.io.text_encoding import EncodingGuess
from noisyderm.splits import parse_split_name
from noisyderm.tables.parsing import LAST_SPACE, SEPARATORS, ParsedFile, TableFormat
from noisyderm.tables.schema import IMAGE_COLUMNS, format_columns

_BATCH_CELL_COUNT = 100_000  # held as Python strings, which take several times the memory
_PREVIEW_ROW_COUNT = 120  # a table must start within these

ImageMatcher = Callable[[str], bool]


@dataclass
class Sheet:
    cells: pd.DataFrame  # text, by line
    image_column: str
    name: str  # of the file, and of the worksheet if there are several
    split: str  # of all its rows, or ""
    format: TableFormat
    encoding_guess: EncodingGuess


@dataclass
class _Layout:
    header: list[str]
    first_rows: list[Row]
    image_columns: list[int]  # not exactly one if the user has to choose
    has_images: bool
    has_header: bool = True


def _get_cell(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _format_column_letters(index: int) -> str:
    return (_format_column_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _resembles_image_name(cell: str, image_names: set[str]) -> bool:
    patterns = {re.sub("[0-9]+", "0", name) for name in image_names}
    return cell.lower().endswith(IMAGE_SUFFIXES) or re.sub("[0-9]+", "0", cell) in patterns


def _detect_by_header(preview: list[Row], image_keys: list[str], is_image: ImageMatcher) -> _Layout | None:
    for index, (_, header) in enumerate(preview):
        keys = [normalize_column_name(cell) for cell in header]
        if sum(map(bool, header)) > 1 and (matches := [keys.index(key) for key in image_keys if key in keys]):
            body = preview[index + 1 :]
            names = [_get_cell(cells, matches[0]) for _, cells in body]
            if names[:1] != [header[matches[0]]]:  # else the header has two rows, merged in this column
                return _Layout(header, body, matches[:1], any(map(is_image, names)))
    return None


def _detect_by_content(preview: list[Row], is_image: ImageMatcher) -> _Layout | None:
    """Detect a table that has no header, or an unknown name for its image column."""
    rows = [(line, cells) for line, cells in preview if sum(map(bool, cells)) > 1]
    width = max((len(cells) for _, cells in rows), default=0)
    columns = [{line: _get_cell(cells, index) for line, cells in rows} for index in range(width)]
    image_names = [set(filter(is_image, column.values())) for column in columns]
    candidates = [index for index, names in enumerate(image_names) if len(names) > len(rows) / 4]
    if not candidates:
        return None
    best = max(candidates, key=lambda index: not all(map(str.isdigit, image_names[index])))
    names = image_names[best]
    first_line = next(line for line, cell in columns[best].items() if cell in names)
    for header_line, header in reversed(rows):
        # The row of a missing image is not a header.
        if header_line < first_line and not _resembles_image_name(columns[best][header_line], names):
            body = [(line, cells) for line, cells in preview if line > header_line]
            # Row numbers would match numbered images as well.
            return _Layout(header, body, [] if all(map(str.isdigit, names)) else candidates, has_images=True)
    header = [_format_column_letters(index) if any(column.values()) else "" for index, column in enumerate(columns)]
    if len(candidates) == 1:
        if sum(map(bool, header)) == 2:
            header = ["label" if name else "" for name in header]
        header[best] = "image"
    body = [(line, cells) for line, cells in preview if line >= rows[0][0] or _get_cell(cells, best) in names]
    return _Layout(header, body, candidates, has_images=True, has_header=False)


def _detect_text_layouts(candidates: dict[str, Rows], keys: list[str], is_image: ImageMatcher) -> dict[str, _Layout]:
    """Return the most plausible separators' layouts. A header without any image is kept, to report its rows."""
    previews = {key: list(islice(candidates[key], _PREVIEW_ROW_COUNT)) for key in SEPARATORS}
    if layouts := {key: layout for key in previews if (layout := _detect_by_header(previews[key], keys, is_image))}:
        return {key: layout for key, layout in layouts.items() if layout.has_images} or layouts
    if layouts := {key: layout for key in previews if (layout := _detect_by_content(previews[key], is_image))}:
        return layouts
    for key in (LAST_SPACE, " "):
        preview = list(islice(candidates[key], _PREVIEW_ROW_COUNT))
        layout = _detect_by_header(preview, keys, is_image)
        if layout := layout if layout and layout.has_images else _detect_by_content(preview, is_image):
            return {key: layout}
    return {}


def _detect_workbook_layouts(sheets: dict[str, Rows], keys: list[str], is_image: ImageMatcher) -> dict[str, _Layout]:
    """Return the layouts of the worksheets that name images, or are named after a split."""
    layouts = {}
    for title, rows in sheets.items():
        preview = list(islice(rows, _PREVIEW_ROW_COUNT))
        if layout := _detect_by_header(preview, keys, is_image) or _detect_by_content(preview, is_image):
            layouts[title] = layout
    relevant = {title: layout for title, layout in layouts.items() if layout.has_images or parse_split_name(title)}
    return relevant or layouts


def _contains_row(cell: str, width: int) -> bool:
    """Return whether a later line of ``cell`` has a row's separators, with no space after the first as prose has."""
    lines = [line for line in cell.splitlines()[1:] if re.match(rf"[^\s,;]+[{SEPARATORS}]\S", line)]
    return any(line.count(separator) == width - 1 for line in lines for separator in SEPARATORS)


def _read_cells(name: str, layout: _Layout, remaining_rows: Rows, is_text: bool) -> pd.DataFrame:
    """Read and validate the rows below the header. A column with cells and no name is kept as ``UNNAMED``."""
    header = layout.header
    key_counts = Counter(normalize_column_name(title) for title in header if title)
    errors = [f"the header has {key!r} {count} times" for key, count in key_counts.items() if count > 1]
    width = len(header)
    row_count = 0
    frames = []
    for batch in batched(chain(layout.first_rows, remaining_rows), _BATCH_CELL_COUNT // width + 100):
        rows = dict(batch)
        for line, cells in batch if is_text else ():
            if any(cells[width:]):
                errors.append(
                    f"line {line}: more cells than the header has; quote any value that contains the separator"
                )
            if "\n" in "".join(cells) and any(_contains_row(cell, width) for cell in cells):
                errors.append(f"line {line}: an unclosed quotation mark makes the following rows part of a cell")
            del cells[width:]
        width = max(width, *map(len, rows.values()))
        if (row_count := row_count + len(rows)) > min(MAX_ROWS, MAX_CELLS // width):
            raise InputError(f"{name} exceeds the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells")
        values = pd.array(list(chain(*(cells + [""] * (width - len(cells)) for cells in rows.values()))), dtype=str)
        frames.append(pd.DataFrame({index: values[index::width] for index in range(width)}, list(rows)))
    if not frames:
        raise InputError(f"{name} has no rows below its header")
    raise_if_any(errors, f"Syntax errors in {name}")
    table = pd.concat(frames).reindex(columns=range(width)).astype(str).fillna("")
    used = [index for index in table if _get_cell(header, index) or table[index].ne("").any()]
    return table[used].rename(columns=lambda index: _get_cell(header, index) or f"{UNNAMED}{index}")


def _select_image_column(name: str, layout: _Layout, cells: pd.DataFrame, image_keys: list[str]) -> str:
    titles = [title for index in layout.image_columns if (title := _get_cell(layout.header, index))]
    if len(titles) != 1:
        titles = [title for title in cells.columns if normalize_column_name(title) in image_keys]
    if not titles:
        raise InputError(f"The image column of {name} is ambiguous; set --data.image_column.\n{format_columns(cells)}")
    return titles[0]


def read_sheets(
    file: DataFile, image_column: str | None, is_image: ImageMatcher, parse: Callable[[DataFile], ParsedFile]
) -> list[Sheet]:
    """Read the file's table, or a workbook's worksheets if each is named after a split."""
    image_columns = [image_column] if image_column else IMAGE_COLUMNS
    image_keys = [normalize_column_name(name) for name in image_columns]
    try:
        kind, guess, candidates = parse(file)
        is_text = kind == "text"
        layouts = (_detect_text_layouts if is_text else _detect_workbook_layouts)(candidates, image_keys, is_image)
        if not layouts:
            _, first_row = next(chain(*parse(file).candidates.values()), (0, [""]))
            raise InputError(
                f"{file} has no image column ({', '.join(image_columns)}) beside a second one, and no column that"
                f" names the images; set --data.image_column. It starts with {' '.join(first_row)[:200]!r}"
            )
        if len(layouts) > 1 and not all(map(parse_split_name, layouts)):
            hint = "use one separator" if is_text else "set --data.sheet"
            raise InputError(f"{file} holds a table for each of {list(layouts)}; {hint}")
        sheets = []
        for key, layout in layouts.items():
            name = file.name if is_text or len(candidates) == 1 else f"{file.name} (sheet {key})"
            cells = _read_cells(name, layout, candidates[key], is_text)
            split = parse_split_name(key) if len(layouts) > 1 else ""
            title = None if is_text or split else key or None
            table_format = TableFormat(kind, guess.encoding, key if is_text else ",", layout.has_header, title)
            column = _select_image_column(name, layout, cells, image_keys)
            sheets.append(Sheet(cells, column, name, split, table_format, guess))
        return sheets
    except (csv.Error, UnicodeError) as error:
        raise InputError(f"{file} cannot be parsed as a table: {error}") from error
