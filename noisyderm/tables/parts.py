"""The cells of a data set's table, which may have a file or a worksheet for each split."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import pandas as pd

from noisyderm.errors import InputError
from noisyderm.io.files import DataFile
from noisyderm.io.spreadsheets import normalize_column_name
from noisyderm.splits import parse_split_name
from noisyderm.tables.parsing import TableFormat, parse_file
from noisyderm.tables.schema import SPLIT_COLUMNS
from noisyderm.tables.sheet import Sheet, read_sheets

TableParts = Sequence[tuple[str, DataFile]]  # each file with its split, or with "" if it is the only one


@dataclass(frozen=True)
class JoinedTable:
    cells: pd.DataFrame  # text; the line numbers continue from one part to the next
    image_column: str
    part_names: list[str]
    line_offsets: list[int]
    format: TableFormat  # of the first part
    notes: list[str]
    encoding_error: str

    @property
    def name(self) -> str:
        return ", ".join(self.part_names)

    def check_encoding(self, columns: Sequence[str]) -> None:
        """Raise if the text of ``columns`` depends on an uncertain guess at the encoding."""
        if self.encoding_error and not all("".join([name, *self.cells[name].unique()]).isascii() for name in columns):
            raise InputError(self.encoding_error)

    def format_line(self, line: int) -> str:
        part = bisect_left(self.line_offsets, line) - 1
        suffix = f" of {self.part_names[part]}" if len(self.part_names) > 1 else ""
        return f"line {line - self.line_offsets[part]}{suffix}"


class Images(Protocol):
    """The part of ``ImageIndex`` that locating a table needs."""

    directories: dict[str, str]

    def matches_image(self, name: str) -> bool: ...

    def has_path(self, name: str) -> bool: ...


def _find_split_tables(parent: Path, name: str) -> list[tuple[str, Path]]:
    tables = [(parse_split_name(directory.name), directory / name) for directory in sorted(parent.iterdir())]
    return [(split, path) for split, path in tables if split and path.is_file()]


def resolve_table_path(name: str, root: Path) -> Path:
    """Look for ``name`` in the working directory, then in ``root``, then in its directory of training images."""
    path = Path(name).expanduser()
    if path.exists():
        return path
    if (root / path).exists() or not root.is_dir():
        return root / path
    return next((table for split, table in _find_split_tables(root, name) if split == "train"), root / path)


def find_parts(table: Path, split_tables: dict[str, Path | None]) -> TableParts:
    """List the table's files. Beside ``train/X``, the defaults are ``valid/X`` and ``test/X``, as Roboflow exports."""
    directory = table.absolute().parent
    siblings = _find_split_tables(directory.parent, table.name) if parse_split_name(directory.name) == "train" else []
    others = [(split, path) for split, path in siblings if split not in split_tables and path.parent != directory]
    others += [(split, path) for split, path in split_tables.items() if path]
    parts = [("train" if others else "", table), *others]
    for _, path in parts:
        if not path.is_file():
            raise InputError(f"There is no table {path}; a relative path starts in the working directory or data.root")
    return [(split, DataFile(str(path))) for split, path in parts]


def _prefix_split_directory(sheet: Sheet, path: Path, images: Images) -> pd.Series:
    """Return the image names under their split's directory: ``1.jpg`` may be ``train/1.jpg`` or ``test/1.jpg``."""
    names = sheet.cells[sheet.image_column]
    split = sheet.split or parse_split_name(path.stem)
    directories = [name for name in images.directories.values() if split and parse_split_name(name) == split]
    for directory in sorted(directories, key=lambda name: name != path.parent.name):
        if (prefixed := directory + "/" + names).map(images.has_path).mean() > 0.9:
            return prefixed
    return names


def _join_sheets(sheets: list[Sheet], split_column: str | None) -> JoinedTable:
    image_column = sheets[0].image_column
    spellings = {normalize_column_name(name): name for sheet in reversed(sheets) for name in sheet.cells.columns}
    split_keys = map(normalize_column_name, [split_column] if split_column else SPLIT_COLUMNS)
    split_column = next((spellings[key] for key in split_keys if key in spellings), split_column or SPLIT_COLUMNS[0])
    frames = []
    offsets = [0]
    for sheet in sheets:
        renames = {name: spellings[normalize_column_name(name)] for name in sheet.cells.columns}
        colliding = [name for name in renames if renames[name] == image_column and name != sheet.image_column]
        cells = sheet.cells.drop(columns=colliding).rename(columns=renames | {sheet.image_column: image_column})
        if sheet.split == "train" and split_column in cells:  # it may hold out some of its rows
            cells[split_column] = cells[split_column].replace("", "train")
        elif sheet.split:
            cells[split_column] = sheet.split
        cells.index += offsets[-1]
        frames.append(cells)
        offsets.append(cells.index[-1])
    names = [sheet.name for sheet in sheets]
    notes = [sheet.encoding_guess.note for sheet in sheets if sheet.encoding_guess.note]
    error = max(sheet.encoding_guess.error for sheet in sheets)
    return JoinedTable(pd.concat(frames).fillna(""), image_column, names, offsets[:-1], sheets[0].format, notes, error)


def read_table(
    parts: TableParts,
    images: Images,
    image_column: str | None = None,
    split_column: str | None = None,
    sheet_name: str | None = None,
    encoding: str | None = None,
    stored_format: TableFormat | None = None,
) -> JoinedTable:
    """Read the cells of all parts, and join them by column name. A column then holds each part's split.

    ``stored_format`` supplies the sheet and a legacy encoding. The rest is detected, as the file may be saved anew.
    """
    stored = stored_format or TableFormat()
    sheet_name = sheet_name or (stored.sheet if len(parts) == 1 else None)
    parse = partial(parse_file, sheet_name=sheet_name, encoding=encoding, stored_encoding=stored.encoding)
    sheets = []
    for split, file in parts:
        path = Path(file.path).absolute()
        try:
            file_sheets = read_sheets(file, image_column, images.matches_image, parse)
        except InputError as error:
            if split not in ("val", "test"):
                raise
            raise InputError(f'{error}\nIf it is not a table of labels, set --data.{split}_table ""') from error
        for sheet in file_sheets:
            sheet.split = sheet.split or split
            sheet.cells[sheet.image_column] = _prefix_split_directory(sheet, path, images)
            if sum(other.name == file.name for _, other in parts) > 1:
                sheet.name = f"{path.parent.name}/{sheet.name}"
        sheets += file_sheets
    return _join_sheets(sheets, split_column)
