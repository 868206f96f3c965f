"""Label encoders, which own the difference between single-label and multi-label data."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from noisyderm.errors import InputError, raise_if_any

ISIC_CLASSES = ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC")
SEPARATOR = "|"
NO_LABEL = -1
UNLABELLED = "(no label)"  # a missing label in multi-label data, where "" is an image without any class
MAX_CLASSES = 5000
SKIP_HINT = "--data.skip_unusable true leaves such rows out, and lists them."


def get_label_array(rows: pd.DataFrame, column: str) -> np.ndarray:
    """Return the column ``given`` or ``original``: a class index for each row, or a multi-hot row."""
    return np.array(rows[column].tolist())


def _compute_natural_sort_key(name: str) -> list[str | float]:
    """Sort 2 before 10, and -1 before 0.5."""
    if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name):
        return ["", float(name), ""]
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name.casefold()))]


class SingleLabelEncoder:
    """Encodes a class name as its index, and a missing label ("") as ``NO_LABEL``."""

    supports_ratings = True
    missing_label = ""

    def is_labelled(self, labels: pd.Series) -> pd.Series:
        return labels != self.missing_label

    def explode_names(self, labels: pd.Series) -> pd.Series:
        """Return each occurrence of a class name, under the index of its row."""
        return labels[labels != ""]

    def find_classes(self, labels: pd.Series) -> list[str]:
        """Return the classes in natural order; ISIC 2018's keep the order of its submission format."""
        names = sorted(map(str, self.explode_names(labels).unique()))
        if len(names) > MAX_CLASSES:
            raise InputError(f"label_column has {len(names):,} classes, such as {names[:2]}; at most {MAX_CLASSES:,}")
        names.sort(key=_compute_natural_sort_key)
        if {name.upper() for name in names} <= set(ISIC_CLASSES):
            names.sort(key=lambda name: ISIC_CLASSES.index(name.upper()))
        return names

    def encode(self, labels: pd.Series, classes: Sequence[str]) -> np.ndarray:
        """Return each label's index in ``classes``. Letter case matters only where it distinguishes two classes."""
        indices = {name.casefold(): index for index, name in enumerate(classes)}
        indices |= {name: index for index, name in enumerate(classes)} | {"": NO_LABEL}
        codes = {name: indices.get(str(name), indices.get(str(name).casefold())) for name in labels.unique()}
        unknown = [str(name) for name, code in codes.items() if code is None]
        raise_if_any(unknown, f"Classes that are not among the model's {', '.join(classes)}")
        return labels.map(codes).to_numpy(np.int64, copy=True)

    def decode(self, codes: np.ndarray, classes: Sequence[str]) -> list[str]:
        return ["" if code == NO_LABEL else classes[code] for code in codes]

    def count_classes(self, codes: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        return np.bincount(codes, minlength=len(classes))

    def get_strata(self, labels: pd.Series) -> pd.Series | np.ndarray:
        """Return the values by which a split is stratified."""
        return labels

    def _find_untrained_classes(self, table: pd.DataFrame, counts: pd.Series) -> list[str]:
        trained = set(table["label"][table["split"] == "train"])
        return [f"the class {name!r} has no training image" for name in counts.index[counts > 1] if name not in trained]

    def find_singleton_classes(self, rows: pd.DataFrame) -> pd.Series:
        """Return an error message for each row whose class no other image has."""
        names = self.explode_names(rows["label"])
        singletons = names[~names.duplicated(keep=False)]
        errors = [f"the class {name!r} has one image, {rows['image'][row]}" for row, name in singletons.items()]
        return pd.Series(errors, singletons.index, dtype=str)

    def check_trainable(self, table: pd.DataFrame) -> None:
        heading = f"The {len(table):,} images in {table['group'].nunique():,} groups cannot be trained on"
        raise_if_any(self.find_singleton_classes(table).tolist(), heading, f"Check their spelling. {SKIP_HINT}")
        counts = self.explode_names(table["label"]).value_counts()
        if len(counts) < 2:
            reason = f"there is only one class, {counts.index[0]!r}" if len(counts) else "there is no class"
            raise InputError(f"{heading}: {reason}")
        labelled_splits = set(table["split"][self.is_labelled(table["label"])])
        errors = [f"the {split} split is empty" for split in ("train", "val", "test") if split not in labelled_splits]
        hint = "Train needs a group of each class, val and test one more each."
        raise_if_any(errors, heading, f"{hint} Add images, or check --data.group_column.")
        raise_if_any(self._find_untrained_classes(table, counts), heading, "Move some images to the training split.")


class MultiLabelEncoder(SingleLabelEncoder):
    """Encodes class names, such as ``a|b`` or "", as a row of 0 and 1; ``UNLABELLED`` as a row of ``NO_LABEL``."""

    supports_ratings = False
    missing_label = UNLABELLED

    def explode_names(self, labels: pd.Series) -> pd.Series:
        names = labels[self.is_labelled(labels)].astype(str).str.split(SEPARATOR, regex=False).explode()
        return names[names != ""]

    def encode(self, labels: pd.Series, classes: Sequence[str]) -> np.ndarray:
        names = self.explode_names(labels.reset_index(drop=True))
        codes = np.zeros((len(labels), len(classes)), np.int8)
        codes[names.index, super().encode(names, classes)] = 1
        codes[~self.is_labelled(labels).to_numpy()] = NO_LABEL
        return codes

    def decode(self, codes: np.ndarray, classes: Sequence[str]) -> list[str]:
        labels = [SEPARATOR.join(classes[index] for index in np.flatnonzero(row > 0).tolist()) for row in codes]
        is_unlabelled = (codes == NO_LABEL).any(1).tolist() if len(codes) else []
        return [UNLABELLED if is_missing else label for label, is_missing in zip(labels, is_unlabelled, strict=True)]

    def count_classes(self, codes: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        return codes.sum(0)

    def get_strata(self, labels: pd.Series) -> np.ndarray:
        return self.encode(labels, self.find_classes(labels))

    def _find_untrained_classes(self, table: pd.DataFrame, counts: pd.Series) -> list[str]:
        return []  # a rare class may lose all its training labels


def check_single_labels(labels: pd.Series) -> None:
    """Reject labels that look like lists, for data whose ``multi_label`` is not set."""
    if len(lists := labels[labels.astype(str).str.contains(SEPARATOR, regex=False)]):
        raise InputError(
            f"{len(lists):,} labels, such as {lists.iloc[0]!r}, look like several classes. If they are,"
            " start from configs/multi-label.yaml, which sets --data.multi_label true; if not, set it to false"
        )
