"""The stages from files to noisy labels, each computed on first use from the one before."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from datamodules.image_list import ImageList
from datamodules.noise import Noise
from datamodules.split_table import SplitTable
from noisyderm.errors import InputError
from noisyderm.estimation.observed_labels import check_annotator_limit
from noisyderm.groups import infer_groups
from noisyderm.images.decoding import Size, crop_centre, load_row_images, measure_bit_depth
from noisyderm.images.dicom import read_patient_id
from noisyderm.io.files import DataFile, match_patterns
from noisyderm.io.image_lookup import get_relative_paths
from noisyderm.labels import MultiLabelEncoder, SingleLabelEncoder, check_single_labels, get_label_array
from noisyderm.provenance import Provenance, find_hashed_pairs


@dataclass(eq=False)
class DataStages:
    """The part of ``NoisyDataModule`` that is independent of any model. That class documents the settings."""

    size: Size
    noise: Noise | None
    clean_validation: bool
    val_fraction: float
    test_fraction: float
    split_seed: int
    given_seed: int | None
    stated_multi_label: bool | None
    join_copies: bool | None
    skip_unusable: bool

    def __post_init__(self) -> None:
        for name in ("val_fraction", "test_fraction"):
            if not 0 < getattr(self, name) < 1:
                raise InputError(f"{name} must be in (0, 1), not {getattr(self, name)}")
        self.multi_label = bool(self.stated_multi_label)
        if self.noise is not None and self.noise.multi_label != self.multi_label:
            expected = str(self.noise.multi_label).lower()
            raise InputError(f"{type(self.noise).__name__} is for data with multi_label: {expected}")
        self.encoder = MultiLabelEncoder() if self.multi_label else SingleLabelEncoder()
        self.root: Path
        self.exclude: list[str] = []
        self.group_pattern: str | None = None
        # ``read_rows`` may set the next four.
        self.notes: list[str] = []  # how the data were interpreted, for the user to check
        self.left_out: list[str] = []  # the reason for each row that was skipped
        self.class_columns: Sequence[str] = ()  # if the table has a column for each class
        self.unscored_images: Sequence[str] = ()  # a submission needs a row for each, though no score counts it
        self.stored_provenance: Provenance | None = None
        self._stored_rows: pd.DataFrame | None = None
        self._stored_classes: Sequence[str] = ()

    synthetic = False
    allows_leaks = False
    has_known_groups = False  # near-duplicates already share a group
    known_near_duplicates: ClassVar[Sequence[tuple[str, str]]] = ()  # by image name; reported in place of a search
    given_test_set_name = "the one that came with the data"

    def read_rows(self) -> pd.DataFrame:
        """Return a row for each image: ``file`` (a ``DataFile``), ``label``, ``group`` and ``split``.

        The last three may be "". If the ground truth is known beside real noisy labels, it is the ``label``, and those
        are ``given_label``. Optionally, ``verified`` marks certain labels, and ``ratings`` lists (rater, label) pairs.
        """
        raise NotImplementedError

    def resolve_paths(self) -> dict[str, str]:
        """Return the path arguments as absolute paths, so that a stored config works from any directory."""
        return {}

    def _apply_exclude_patterns(self, files: Sequence[DataFile]) -> np.ndarray:
        """Return a mask of the ``files`` that ``exclude`` keeps, and add the count of the others to ``notes``."""
        is_excluded = np.array(match_patterns(get_relative_paths(files, self.root), self.exclude))
        if is_excluded.all():
            raise InputError(f"data.exclude {self.exclude} matches every image")
        if is_excluded.any():
            self.notes.append(f"Images left out by data.exclude: {is_excluded.sum():,}.")
        return ~is_excluded

    def _read_grouped_rows(self) -> pd.DataFrame:
        """Return the rows of ``read_rows``, grouped also by the patients that the paths or the files name."""
        rows = self.read_rows()
        if self.exclude:
            rows = rows[self._apply_exclude_patterns(rows["file"].tolist())]
        rows = rows.reset_index(drop=True)
        if self.has_known_groups and not self.group_pattern:
            return rows
        files = rows["file"].tolist()
        paths = pd.Series(get_relative_paths(files, self.root))
        patient_ids = pd.Series([read_patient_id(file) for file in files])
        return rows.assign(group=infer_groups(rows, paths, patient_ids, self.group_pattern, self.notes))

    @cached_property
    def image_list(self) -> ImageList:
        rows = self._read_grouped_rows() if self._stored_rows is None else self._stored_rows
        if self.stated_multi_label is None:
            check_single_labels(rows["label"])
        # The limits of size are checked before any image is read.
        class_count = len(self.encoder.find_classes(rows["label"]))
        raters = {rater for ratings in rows.get("ratings", ()) for rater, _ in ratings}
        check_annotator_limit(len(raters), class_count)
        image_list = ImageList.from_rows(rows, self.root, self.left_out)
        return image_list.drop_unusable(self.size, self.encoder) if self.skip_unusable else image_list

    @property
    def searches_near_duplicates(self) -> bool:
        requested = not self.has_known_groups if self.join_copies is None else self.join_copies
        return requested and self.stored_provenance is None

    @cached_property
    def joined_pairs(self) -> np.ndarray:
        """Index pairs of near-duplicates whose groups are merged. A split that came with the data is kept."""
        if self.stored_provenance and self.stored_provenance.joined_copies is not None:
            return find_hashed_pairs(self.image_list.rows, self.stored_provenance.joined_copies)
        if not self.searches_near_duplicates:
            return np.empty((0, 2), int)
        pairs = self.image_list.near_duplicates[["first", "second"]].to_numpy(int)
        splits = self.image_list.rows["split"].replace("", "train").to_numpy()[pairs]
        return pairs[splits[:, 0] == splits[:, 1]]

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The images before the split, with near-duplicates in one group."""
        return self.image_list.group_rows(self.joined_pairs, self.allows_leaks, self.join_copies is not False)

    @cached_property
    def classes(self) -> list[str]:
        classes = self.encoder.find_classes(self.rows.filter(["label", "given_label"]).melt()["value"])
        return list(self._stored_classes) if set(self._stored_classes) == set(classes) else classes

    @cached_property
    def clean_split(self) -> SplitTable:
        """The split before any injected noise."""
        fractions = {"test": self.test_fraction, "val": self.val_fraction}
        return SplitTable.from_rows(self.rows, self.classes, self.encoder, fractions, self.split_seed)

    @cached_property
    def bit_depth(self) -> int | None:
        """The one intensity scale of the 16-bit images, from the training split."""
        rows = self.clean_split.rows
        return measure_bit_depth(rows[rows["split"] == "train"])

    @cached_property
    def seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.given_seed is None else self.given_seed

    @cached_property
    def split_table(self) -> SplitTable:
        """The split with the labels that training gets."""
        self.encoder.check_trainable(self.clean_split.rows)
        if self.noise is None:
            return self.clean_split
        splits = ["train"] if self.clean_validation else ["train", "val"]
        return self.clean_split.inject_noise(self.noise, splits, self.seed, self.load_thumbnails)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each image, with its ``split`` and its encoded labels ``original`` and ``given``."""
        return self.split_table.rows

    def part(self, split: str) -> pd.DataFrame:
        """Return the labelled rows of ``split``."""
        return self.table[(self.table["split"] == split) & self.table["labelled"]]

    def decode_labels(self, column: str) -> list[str]:
        """Return the class names in the column ``given`` or ``original`` of ``table``."""
        return self.encoder.decode(get_label_array(self.table, column), self.classes)

    def find_cross_split_duplicates(self) -> pd.DataFrame:
        """Return the pairs of near-duplicates that lie in two splits: ``image_a``, ``split_a``, and the same for b."""
        table = self.table
        if self.searches_near_duplicates:
            pairs = self.image_list.near_duplicates[["first", "second"]].to_numpy(int)
        else:
            pairs = pd.Index(table["image"]).get_indexer(np.ravel(self.known_near_duplicates)).reshape(-1, 2)
        sides = [table[["image", "split"]].iloc[side].reset_index(drop=True) for side in pairs[pairs.min(1) >= 0].T]
        return sides[0].add_suffix("_a").join(sides[1].add_suffix("_b")).query("split_a != split_b")

    @property
    def prediction_columns(self) -> list[str]:
        """The classes in the order of the table's own columns, including those that no image has."""
        spellings = {name.casefold(): name for name in self.classes}
        columns = [spellings.get(name.casefold(), name) for name in self.class_columns]
        return list(dict.fromkeys([*columns, *self.classes]))

    @property
    def test_set_name(self) -> str:
        is_given = (self.rows["split"] == "test") & self.encoder.is_labelled(self.rows["label"])
        return self.given_test_set_name if is_given.any() else "held out by group"

    def load_thumbnails(self, rows: pd.DataFrame) -> np.ndarray:
        """Return each image as a vector of 32×32 RGB pixels."""
        bit_depth = self.stored_provenance.bit_depth if self.stored_provenance else self.bit_depth
        images = load_row_images(rows, self.size, bit_depth)
        return np.stack([crop_centre(images[index], (32, 32)).ravel() for index in range(len(rows))])

    def _reset_stages(self, first: str) -> None:
        """Discard the cached stage ``first`` and all that are defined after it."""
        names = [name for name, member in vars(DataStages).items() if isinstance(member, cached_property)]
        for name in names[names.index(first) :]:
            vars(self).pop(name, None)

    def recall(self, checkpoint: dict[str, Any]) -> None:
        """Adopt a checkpoint's class order, near-duplicate pairs and decoding, which other releases may differ in."""
        self.stored_provenance = Provenance.model_validate(checkpoint)
        self._stored_classes = checkpoint["hyper_parameters"]["classes"]
        self._reset_stages("joined_pairs")

    def with_rows(self, rows: pd.DataFrame) -> Self:
        """Return a copy that has ``rows`` in place of those of ``read_rows``."""
        other = copy.copy(self)
        other._reset_stages("image_list")
        other._stored_rows = rows
        other.allows_leaks = True
        return other

    def with_noise(self, noise: Noise | None, seed: int) -> Self:
        """Return a copy with the same images and split, and other noise."""
        other = copy.copy(self)
        other._reset_stages("seed")
        other.noise = noise
        other.given_seed = seed
        return other

    def with_split(self, split: pd.Series) -> Self:
        """Return a copy with the same images and given labels, and another split."""
        other = copy.copy(self)
        other.given_seed = self.seed
        other.split_table = replace(self.split_table, rows=self.table.assign(split=split))
        return other
