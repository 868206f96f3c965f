"""CSV output in which no text becomes a formula, and what the table readers have in common."""

import json
import math
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import is_numeric_dtype

from noisyderm.errors import InputError
from noisyderm.io.storage import write_text

# A spreadsheet evaluates a cell that starts like this, unless an apostrophe comes first.
_FORMULA = re.compile(r"^(?='*[=+\-@\t\r])")
_ESCAPE = re.compile(r"^'(?='*[=+\-@\t\r])")

UNNAMED = "\0"  # followed by the index, the name of a column that has none
NOT_CALCULATED = "#NOT CALCULATED"  # the text of a formula that was saved without its value
MAX_TABLE_BYTES = 2_000_000_000
MAX_ROWS = 10_000_000
MAX_CELLS = 250_000_000

Row = tuple[int, list[str]]  # line number and cells
Rows = Iterator[Row]


def check_table_size(name: str, byte_count: int) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise InputError(f"{name} holds {byte_count / 1e6:,.0f} MB; a table may hold {MAX_TABLE_BYTES // 10**6:,} MB")


def format_value(value: Any) -> str:
    """Return the text of a typed cell. A null is blank, a whole number has no decimals, and a list or dict is JSON."""
    if isinstance(value, float):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=format_value)
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bytes):  # old Parquet writers store text so; embedded images are not text
        return "" if b"\0" in value else value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def escape_formula(text: Any) -> Any:
    return _FORMULA.sub("'", text) if isinstance(text, str) else text


def unescape_formula(text: str) -> str:
    return _ESCAPE.sub("", text) if text.startswith("'") else text


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    escaped = frame.apply(lambda column: column if is_numeric_dtype(column) else column.map(escape_formula))
    write_text(path, escaped.rename(columns=escape_formula).to_csv(index=False, lineterminator="\n"))


def read_output_csv(path: Path) -> pd.DataFrame:
    """Read a file of ``write_csv``, with every cell as text."""
    frame = pd.read_csv(path, dtype=str, keep_default_na=False).rename(columns=unescape_formula)
    if b"'" not in path.read_bytes():  # nothing is escaped, and checking each cell is slow
        return frame
    return frame.apply(lambda column: column.str.replace(_ESCAPE, "", regex=True))


def normalize_column_name(name: str) -> str:
    """Map ``Image ID``, ``image_id`` and ``imageid`` to one key."""
    return re.sub(r"[\s_.-]+", "", name.casefold()) or name
