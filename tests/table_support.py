"""A small label table, and helpers that write and load it."""

import zipfile

import numpy as np
import openpyxl
import pandas as pd
from PIL import Image

from datamodules import ImageTableDataModule

INDICES = np.arange(60)


TABLE = pd.DataFrame({"image": [f"im{n:02}" for n in INDICES], "label": ["mel", "nv", "bcc"] * 20})


ONE_HOT = pd.get_dummies(TABLE, columns=["label"], prefix="", prefix_sep="", dtype=int)


def write_images(root, names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)).save(root / name)
    return root


def load_table(root, content, name="labels.csv", **options):
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(index=False)
    if isinstance(content, openpyxl.Workbook):
        content.save(root / (name := "labels.xlsx"))
    elif content is not None:
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    data = ImageTableDataModule(str(root), name, join_copies=False, **options)
    _ = data.table
    return data


def build_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, table in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in [table.columns.tolist(), *table.to_numpy().tolist()]:
            sheet.append(row)
    return workbook


def write_ods(rows, path, sheet_name="Sheet1", cell_attributes=None):
    """Write a minimal workbook. ``cell_attributes`` maps the text of a cell to further XML attributes."""

    def format_cell(value):
        extra = (cell_attributes or {}).get(value, "")
        attributes = f'"string" {extra}' if isinstance(value, str) else f'"float" office:value="{value}"'
        return f"<table:table-cell office:value-type={attributes}><text:p>{value}</text:p></table:table-cell>"

    xml = "".join(f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>" for row in rows)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f'<body><table:table table:name="{sheet_name}">{xml}</table:table></body>')
