"""A user's images, labelled by a table."""

from pathlib import Path
from typing import Any, Literal

import pandas as pd

from datamodules.base import NoisyDataModule
from noisyderm.images.masks import find_masks
from noisyderm.io.files import list_files
from noisyderm.io.image_lookup import ImageIndex
from noisyderm.tables.label_table import read_labels
from noisyderm.tables.normalization import Placeholders
from noisyderm.tables.parts import TableParts, find_parts, resolve_table_path
from noisyderm.tables.schema import TableOptions, TableSchema


class ImageTableDataModule(NoisyDataModule):
    """Images under a directory, labelled by a CSV, TSV or .xlsx table.

    Args:
        root: The directory that holds the images, at any depth.
        table: The table; a relative path is looked for in the working directory, then in ``root``.
        image_column: The column of file names or paths. Common names are recognised, here and below.
        label_column: The column of labels, or a list of columns of 0 and 1.
        group_column: The column, or columns, of patients or lesions, which stay on one side of a split; "" for none.
        split_column: The column that says train, val or test; "" for none.
        true_label_column: The ground truth beside noisy or missing labels. Test scores and diagnostics use
            it; training and the choice of checkpoint never do.
        rater_columns: A column of labels for each rater; a blank cell is no rating.
        rater_id_column: For a table with a row a rating: the column that names the rater.
        verified_column: The column that says which labels are certain, as by histology.
        verified_values: The values in that column that mean so; by default 1, true, yes or x.
        val_table: A table of the validation images; by default its namesake in a directory beside ``train``.
        test_table: The same for the test images. For either, "" means none.
        sheet: A workbook's sheet; by default the visible one that names the images.
        rest_class: With a column for each class: the class of a row that marks none; "" for no label.
        keep_labels: Labels such as "unknown" that are classes, and do not stand for a missing label.
        blank_labels: Further labels that stand for a missing one.
        encoding: The text encoding of the table, such as windows-1251; by default it is detected.
        uncertain_labels: With ``multi_label``: the meaning of -1 in a class's column.
        blank_rows: With ``multi_label``: the meaning of a row whose label cells are all blank.
        label_separator: With ``multi_label``: the text between the classes in a cell, beside |.
    """

    stored_schema: TableSchema | None = None  # if set before the table is read, it is used without resolving again

    def __init__(
        self,
        root: str,
        table: str,
        image_column: str | None = None,
        label_column: str | list[str | int] | None = None,
        group_column: str | list[str] | None = None,
        split_column: str | None = None,
        true_label_column: str | list[str] | None = None,
        rater_columns: list[str] | None = None,
        rater_id_column: str | None = None,
        verified_column: str | None = None,
        verified_values: list[str | bool | int] | None = None,
        val_table: str | None = None,
        test_table: str | None = None,
        sheet: str | int | None = None,
        rest_class: str | None = None,
        keep_labels: list[str | int | float] | None = None,
        blank_labels: list[str | int | float] | None = None,
        encoding: str | None = None,
        uncertain_labels: Literal["negative", "positive", "unknown"] | None = None,
        blank_rows: Literal["unlabelled", "negative"] | None = None,
        label_separator: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.root = Path(root).expanduser()
        self.table_path = resolve_table_path(table, self.root)
        self.split_tables: dict[str, Path | None] = {}
        for split, name in (("val", val_table), ("test", test_table)):
            if name is not None:
                self.split_tables[split] = resolve_table_path(name, self.root) if name else None
        self.table_options = TableOptions(
            image=image_column,
            label=list(map(str, label_column)) if isinstance(label_column, list) else label_column,
            group=group_column,
            split=split_column,
            true_label=true_label_column,
            raters=rater_columns,
            rater_id=rater_id_column,
            verified=verified_column,
            verified_values=verified_values,
            sheet=None if sheet is None else str(sheet),
            rest_class=rest_class,
            placeholders=Placeholders(keep_labels or (), blank_labels or ()),
            encoding=encoding,
            uncertain_labels=uncertain_labels,
            blank_rows=blank_rows,
            label_separator=label_separator,
        )

    def resolve_paths(self) -> dict[str, str]:
        paths = {"root": self.root, "table": self.table_path}
        paths |= {f"{split}_table": path for split, path in self.split_tables.items() if path}
        return {name: str(path.resolve()) for name, path in paths.items()}

    @property
    def parts(self) -> TableParts:
        return find_parts(self.table_path, self.split_tables)

    def read_rows(self) -> pd.DataFrame:
        files = list_files(self.root)
        index = ImageIndex(files, self.root)
        table = read_labels(
            self.parts, index, self.table_options, (), self.stated_multi_label, self.skip_unusable, self.stored_schema
        )
        self.label_table = table
        self.notes = list(table.notes)
        self.left_out = list(table.left_out)
        self.class_columns = table.schema.labels if len(table.schema.labels) > 1 else []
        listed_count = len(table.rows) + table.dropped_count + len(table.left_out)
        if (unlisted_count := sum(file.is_image for file in files) - listed_count) > 0:
            self.notes.append(
                f"Images under {self.root} that the table does not list: {unlisted_count:,}."
                " If another table has them, set --data.val_table or --data.test_table."
            )
        # A row that names a file states that it is an image; one that names a directory does not.
        masks = find_masks(table.rows["file"].tolist(), self.notes) if table.schema.names_directories else set()
        return table.rows[~table.rows["file"].map(masks.__contains__)] if masks else table.rows
