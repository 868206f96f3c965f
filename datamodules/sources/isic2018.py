"""The ISIC 2018 Task 3 (HAM10000) data set."""

import logging
import math
import tomllib
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from datamodules.base import NoisyDataModule
from noisyderm.errors import InputError, raise_if_any
from noisyderm.io.download import download_file
from noisyderm.io.files import DataFile, list_files
from noisyderm.io.image_lookup import ImageIndex
from noisyderm.io.spreadsheets import normalize_column_name
from noisyderm.labels import ISIC_CLASSES
from noisyderm.splits import merge_groups
from noisyderm.tables.label_table import read_labels
from noisyderm.tables.parts import read_table
from noisyderm.tables.schema import TableOptions

logger = logging.getLogger(__name__)

METADATA = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
PREFIX = "ISIC2018_Task3_"
_HAM10000_TABLE = "HAM10000_metadata"


class ISIC2018DataModule(NoisyDataModule):
    """ISIC 2018 Task 3: the official download, zipped or unpacked, or the Kaggle or Dataverse copy.

    Args:
        root: The directory that holds the data; it may be read-only.
        download: Fetch what is missing (3.2 GB, CC BY-NC 4.0).
        mirror: A URL to download from, in place of the official ones.
        split: ``official`` tests on the challenge's test set. ``reference`` tests on the quarter of the training
            images that the reference study chose, many of which have a lesion in common with the rest.
    """

    has_known_groups = True
    known_near_duplicates = METADATA["near_duplicates"]

    def __init__(
        self,
        root: str,
        download: bool = False,
        mirror: str | None = None,
        split: Literal["official", "reference"] = "official",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.root = Path(root).expanduser()
        self.download = download
        self.split = split
        self.mirrors = METADATA["mirrors"] if mirror is None else [mirror.rstrip("/") + "/"]
        self.allows_leaks = split == "reference"
        self.given_test_set_name = "the official one" if split == "official" else "the reference study's"

    def resolve_paths(self) -> dict[str, str]:
        return {"root": str(self.root.resolve())}

    def read_rows(self) -> pd.DataFrame:
        if self.download:
            self._download_missing_files()
        files = list_files(self.root, inside_archives=True)
        unpacked = {file.name for file in files if not file.member}
        files = [file for file in files if not (file.member and file.name in unpacked)]
        tables = {file.name.split(".")[0].casefold(): file for file in files if not file.is_image}

        def find_table(*names: str) -> DataFile:
            for name in names:
                if name.casefold() in tables:
                    return tables[name.casefold()]
            expected = " or ".join(f"{name}.csv" for name in names)
            raise InputError(f"{self.root} holds no {expected}; --data.download true fetches the official files")

        training = find_table(PREFIX + "Training_GroundTruth", _HAM10000_TABLE)
        index = ImageIndex(files, self.root)
        rows = self._read_ground_truth(training, index)
        groupings = find_table(PREFIX + "Training_LesionGroupings", _HAM10000_TABLE)
        rows["group"] = _read_lesion_groups(rows["image"], groupings, index)
        test_name = PREFIX + "Test_GroundTruth"
        if self.split == "reference":
            rows = rows.sort_values("image", ignore_index=True)
            rows.loc[np.random.RandomState(0).permutation(len(rows))[: math.ceil(len(rows) / 4)], "split"] = "test"
        elif training.name.startswith(PREFIX) or test_name.casefold() in tables:
            rows = pd.concat([rows, self._read_ground_truth(find_table(test_name), index).assign(split="test")])
        return rows.reset_index(drop=True)

    def _read_ground_truth(self, file: DataFile, index: ImageIndex) -> pd.DataFrame:
        exclude = METADATA["unscored_test_images"]
        table = read_labels([("", file)], index, TableOptions(split=""), exclude, skip_unusable=self.skip_unusable)
        self.left_out = self.left_out + table.left_out
        self.unscored_images = table.excluded_images  # the test set's table is read last
        labels = table.rows["label"].str.upper()
        errors = [f"line {line}: {label or 'none'}" for line, label in labels[~labels.isin(ISIC_CLASSES)].items()]
        raise_if_any(errors, f"Unknown classes in {file}")
        return table.rows.assign(label=labels, image=[image.name.split(".")[0] for image in table.rows["file"]])

    def _download_missing_files(self) -> None:
        logger.warning(METADATA["licence"])  # shown even where logging is not configured
        for name, sha256 in METADATA["sha256"].items():
            path = self.root / (PREFIX + name)
            if not path.exists() and not path.with_suffix("").is_dir():
                download_file([mirror + path.name for mirror in self.mirrors], path, sha256)


def _read_lesion_groups(images: pd.Series, table: DataFile, index: ImageIndex) -> np.ndarray:
    cells = read_table([("", table)], index).cells.rename(columns=normalize_column_name)
    cells = cells.rename(columns={"imageid": "image"})
    if "lesionid" not in cells:
        raise InputError(f"{table} has no lesion_id column")
    lesions = images.map(dict(zip(cells["image"], cells["lesionid"], strict=True))).fillna("")
    raise_if_any(images[lesions == ""].tolist(), f"Images without a lesion in {table}")
    return merge_groups(lesions, images.map(lambda image: METADATA["same_lesion"].get(image, image)))
