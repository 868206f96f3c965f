"""The first stages of a data set: its images with their digests, and their groups."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from noisyderm.images.decoding import Size, UnreadableImagesError, load_row_images
from noisyderm.images.near_duplicates import find_near_duplicates
from noisyderm.io.files import DataFile, compute_file_digests
from noisyderm.io.image_lookup import get_image_names
from noisyderm.labels import SingleLabelEncoder
from noisyderm.splits import check_split_leakage, merge_group_pairs, merge_groups

_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9A-Za-z]{16,}\.\w+")  # an edit of the photograph named before .rf.


def _get_photograph_name(file: DataFile) -> str:
    match = _ROBOFLOW_COPY.fullmatch(file.name)
    return match[1] if match else str(file)


@dataclass(frozen=True, eq=False)
class ImageList:
    """The rows of ``read_rows``, sorted, with ``image`` (a name) and ``digest`` (of the file's bytes)."""

    rows: pd.DataFrame
    skipped: tuple[str, ...]  # the reason for each row that was left out as unusable

    @classmethod
    def from_rows(cls, rows: pd.DataFrame, root: Path, skipped: list[str]) -> "ImageList":
        rows = rows.assign(image=get_image_names(rows["file"].tolist(), root)).sort_values("image", ignore_index=True)
        rows["digest"] = compute_file_digests(rows["file"].tolist())
        rows["group"] = rows["group"].where(rows["group"] != "", "image:" + rows["image"])
        rows["verified"] = rows.get("verified", False)
        return cls(rows, tuple(skipped))

    def drop_unusable(self, size: Size, encoder: SingleLabelEncoder) -> "ImageList":
        """Drop unreadable images, and classes that have one image."""
        rows = self.rows
        skipped = list(self.skipped)
        try:
            load_row_images(rows, size)
        except UnreadableImagesError as error:
            skipped += error.reasons.values()
            rows = rows[~rows["digest"].isin(rows["digest"][rows["file"].map(error.reasons.__contains__)])]
        while len(singletons := encoder.find_singleton_classes(rows)):
            skipped += singletons.tolist()
            rows = rows.drop(index=singletons.index)
        return ImageList(rows.reset_index(drop=True), tuple(skipped))

    @cached_property
    def near_duplicates(self) -> pd.DataFrame:
        """Pairs of row indices, ``first`` and ``second``, with their ``similarity``."""
        return find_near_duplicates(self.rows)

    def group_rows(self, joined_pairs: np.ndarray, allow_leakage: bool, check_file_names: bool) -> pd.DataFrame:
        """Return the rows, with one group for identical files, for edits of one photograph, and for each pair."""
        rows = self.rows.assign(group=merge_groups(self.rows["group"], self.rows["digest"]))
        if not allow_leakage:
            check_split_leakage(rows, hint="If a table's groups are not patients, set --data.group_column.")
        photographs = pd.Series([_get_photograph_name(file) for file in rows["file"]])
        if photographs.duplicated().any():
            if check_file_names and not allow_leakage:
                hint = "If they are different photographs of one name, give --data.join_copies false."
                check_split_leakage(rows.assign(group=photographs), "Copies of one photograph", hint)
            rows["group"] = merge_groups(rows["group"], photographs + rows["split"].replace("", "train"))
        return rows.assign(group=merge_group_pairs(rows["group"], *joined_pairs.T))
