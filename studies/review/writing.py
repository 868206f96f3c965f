"""Writing a table back in the form in which it was read. No text becomes a formula."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

from noisyderm.io.spreadsheets import UNNAMED, escape_formula
from noisyderm.io.storage import write_atomically, write_text
from noisyderm.labels import SEPARATOR
from noisyderm.tables.normalization import parse_list
from noisyderm.tables.parsing import SEPARATORS, TableFormat
from noisyderm.tables.schema import ABSENT, PRESENT

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".json", ".jsonl")

_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]+)?")
_SAFE_VALUE = re.compile(r"[-+]+|\+/-|-[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")  # escaping would change their type


def find_marks(indicators: pd.DataFrame) -> tuple[str, str]:
    """Return the most frequent spelling of presence and of absence in a table's class columns."""
    counts = pd.Series(indicators.to_numpy().ravel()).value_counts()
    present = [mark for mark in counts.index if re.fullmatch(f"(?i){PRESENT}", mark)]
    absent = [mark for mark in counts.index if re.fullmatch(f"(?i){ABSENT}", mark)]
    return next(iter(present), "1"), next(iter(absent), "0")


def format_label_cell(names: list[str], previous_cell: str) -> str:
    """Write class names in the form of ``previous_cell``: a Label Studio answer, a list, or plain text."""
    if parse_list(previous_cell) is None:
        return SEPARATOR.join(names)
    return json.dumps({"choices": names} if previous_cell.startswith("{") else names, ensure_ascii=False)


def _write_workbook(rows: list[list[str]], path: Path, sheet_name: str | None) -> None:
    import openpyxl

    workbook = openpyxl.Workbook(write_only=True)
    worksheet = workbook.create_sheet(sheet_name)

    def create_cell(text: str) -> Any:
        if not text or (_NUMBER.fullmatch(text) and text in (str(float(text)), f"{float(text):.0f}")):
            return float(text) if text else None
        cell = openpyxl.cell.WriteOnlyCell(worksheet, openpyxl.cell.cell.ILLEGAL_CHARACTERS_RE.sub("", text))
        cell.data_type = "s"
        return cell

    for row in rows:
        worksheet.append([create_cell(text) for text in row])
    with write_atomically(path) as temporary_path:
        workbook.save(temporary_path)


def write_table(cells: pd.DataFrame, path: Path, table_format: TableFormat) -> None:
    """Write the cells of ``read_table`` in the format of the suffix. Text keeps the separator of ``table_format``."""
    suffix = path.suffix.lower()
    rows = [[name.partition(UNNAMED)[0] for name in cells.columns], *cells.to_numpy().tolist()]
    named = cells.rename(columns=lambda name: name.replace(UNNAMED, "Unnamed: "))
    if suffix == ".xlsx":
        _write_workbook(rows, path, table_format.sheet)
    elif suffix == ".parquet":
        with write_atomically(path) as temporary_path:
            named.to_parquet(temporary_path, index=False)
    elif suffix in (".json", ".jsonl"):
        write_text(path, named.to_json(orient="records", lines=suffix == ".jsonl", force_ascii=False))
    else:
        separator = table_format.separator if table_format.separator in list(SEPARATORS) else ","
        text = io.StringIO()
        writer = csv.writer(text, delimiter="\t" if suffix == ".tsv" else separator, lineterminator="\n")
        writer.writerows(
            [cell if _SAFE_VALUE.fullmatch(cell) else escape_formula(cell) for cell in row] for row in rows
        )
        write_text(path, "\ufeff" + text.getvalue())  # without a byte-order mark, Excel assumes a legacy encoding
