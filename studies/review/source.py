"""The typed record of source.json, with which `review` finds each audited image's lines in the table."""

from collections.abc import Collection
from pathlib import Path
from typing import Self

import pandas as pd
from pydantic import Field, model_validator

from datamodules import ImageTableDataModule, NoisyDataModule
from noisyderm.io.image_lookup import get_relative_paths
from noisyderm.io.records import Record
from noisyderm.tables.schema import TableSchema

SOURCE_FILE = "source.json"


class AuditedImage(Record):
    path: str
    label: str
    group: str | int
    split: str


class AuditSource(Record):
    file_kind = "audit source"

    format_version: int
    audit: str  # the ID
    classes: list[str]
    multi_label: bool = Field(validation_alias="several", serialization_alias="several")
    suggestions: dict[str, list[str]]  # by image: the classes that each need an answer
    images: dict[str, AuditedImage]  # by name
    arguments: list[str] = Field(default=[])  # the audit's config and options
    # Only for data with a table:
    table: str | None = None
    other_tables: list[tuple[str, str]] = Field(default=[])  # split and path
    sheet: str | None = None
    columns: dict[str, list[str]] = Field(default={})  # by role
    cells: dict[str, tuple[str, list[str]]] = Field(default={})  # by image cell: the name and the audited label cells
    table_schema: TableSchema | None = None  # absent before release 0.7
    ignores_split: bool = False  # the audit ran with split_column ""

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        roles = {"image", "label", "split", "raters", "rater"}
        if self.table is not None and not (roles <= self.columns.keys() and self.columns["image"]):
            raise ValueError(f"columns must have the roles {', '.join(sorted(roles))}")
        return self


class AuditedNames:
    """The image names that the audit found in the table, for reading it again without the image files."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = set(names)
        parts = [name.split("/", 1) for name in names if "/" in name]
        self.directories = {directory: directory for directory, _ in parts}
        self.relative_names = {name for _, name in parts if name}

    def matches_image(self, name: str) -> bool:
        return name in self.names or name in self.relative_names

    def has_path(self, name: str) -> bool:
        return name in self.names


def get_label_cells(sheet: pd.DataFrame, columns: dict[str, list[str]]) -> list[list[str]]:
    """Return the cells of each line that a review may overwrite; ratings are never changed."""
    return sheet[[] if columns["raters"] or columns["rater"] else columns["label"]].to_numpy().tolist()


def describe_source(
    data: NoisyDataModule, audit_id: str, suggestions: dict[str, list[str]], arguments: list[str]
) -> AuditSource:
    """Describe the audited data. A table whose rows name directories is omitted, as it has no row for an image."""
    paths = get_relative_paths(data.table["file"].tolist(), data.root)
    labels = data.decode_labels("given")
    images = data.table.assign(path=paths, label=labels).set_index("image")[list(AuditedImage.model_fields)]
    fields = {"format_version": 1, "audit": audit_id, "classes": data.classes, "multi_label": data.multi_label}
    fields |= {"suggestions": suggestions, "images": images.to_dict("index"), "arguments": arguments}
    if isinstance(data, ImageTableDataModule) and not data.label_table.schema.names_directories:
        table = data.label_table
        names = dict(zip(data.table["file"], data.table["image"], strict=True))
        columns = table.schema.to_roles()
        image_cells = table.cells[table.schema.image]
        lines = zip(image_cells, table.files, get_label_cells(table.cells, columns), strict=True)
        parts = [(split, str(Path(file.path).resolve())) for split, file in data.parts]
        fields |= {"table": parts[0][1], "other_tables": parts[1:], "sheet": data.table_options.sheet}
        fields |= {"columns": columns, "table_schema": table.schema, "ignores_split": data.table_options.split == ""}
        fields["cells"] = {cell: (names[file], label_cells) for cell, file, label_cells in lines if file in names}
    return AuditSource.model_validate(fields)
