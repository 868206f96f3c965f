"""A user's images, labelled by their directories."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.base import NoisyDataModule
from noisyderm.errors import InputError, raise_if_any
from noisyderm.images.masks import find_masks
from noisyderm.io.files import list_images
from noisyderm.io.image_lookup import get_relative_paths
from noisyderm.splits import find_split_directories, parse_split_name
from noisyderm.tables.normalization import Placeholders, normalize_labels


def _drop_level(parts: list[str], level: int) -> list[str]:
    is_doubled = parts[level + 1 : level + 2] == [parts[level]] and len(parts) > level + 2  # as archives unpack
    return parts[:level] + parts[level + (2 if is_doubled else 1) :]


def _extract_splits(directories: list[list[str]]) -> list[tuple[str, list[str]]]:
    """Return each image's split, and its other directories. The splits may be above or below the classes."""
    level, splits = find_split_directories(directories)
    if not splits:
        return [("", parts) for parts in directories]
    misplaced = [parts for parts in directories if len(parts) <= level or not splits[parts[level]]]
    names = sorted({"/".join(parts[: level + 1]) or "." for parts in misplaced})
    raise_if_any(names, "Directories of images that belong to no split, beside those of the splits")
    return [(splits[parts[level]], _drop_level(parts, level)) for parts in directories]


def _infer_class_depth(directories: Sequence[list[str]]) -> int:
    """Return the first level at which the paths differ. It is ambiguous if each has the same subdirectories."""
    depth = 0
    while all(len(parts) > depth + 1 and parts[depth] == directories[0][depth] for parts in directories):
        depth += 1
    children = defaultdict(set)
    for parts in (parts for parts in directories if len(parts) > depth):
        children[parts[depth]].update(parts[depth + 1 : depth + 2])
    if len(children) > 1 and len(common := set.intersection(*children.values())) > 1:
        raise InputError(
            f"The classes may be {', '.join(sorted(children)[:6])}, or their subdirectories"
            f" {', '.join(sorted(common)[:6])}. Set --data.class_level {depth + 1} or {depth + 2}."
            " The directories of splits must be named train, val or test"
        )
    return depth


class ImageFolderDataModule(NoisyDataModule):
    """One directory for each class: ``root/CLASS/...``, or ``root/train/CLASS/...`` beside ``val`` and ``test``.

    Args:
        root: The directory that holds those directories.
        keep_labels: Directories such as "unknown" that are classes, and do not hold images without a label.
        blank_labels: Further directories of images without a label.
        class_level: The level of the classes' directories, from 1 and not counting a split's.
    """

    def __init__(
        self,
        root: str,
        keep_labels: list[str | int | float] | None = None,
        blank_labels: list[str | int | float] | None = None,
        class_level: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if class_level is not None and class_level < 1:
            raise InputError(f"class_level must be at least 1, not {class_level}")
        self.class_level = class_level
        self.placeholders = Placeholders(keep_labels or (), blank_labels or ())
        self.root = Path(root).expanduser()

    def resolve_paths(self) -> dict[str, str]:
        return {"root": str(self.root.resolve())}

    def read_rows(self) -> pd.DataFrame:
        files, self.notes = list_images(self.root)
        files = list(compress(files, self._apply_exclude_patterns(files)))  # before the directories are interpreted
        masks = find_masks(files, self.notes)
        files = [file for file in files if file not in masks]
        directories = [path.split("/")[:-1] for path in get_relative_paths(files, self.root)]
        splits, names = zip(*_extract_splits(directories), strict=True)
        depth = _infer_class_depth(names) if self.class_level is None else self.class_level - 1
        misplaced = [str(file) for file, parts in zip(files, names, strict=True) if len(parts) <= depth]
        raise_if_any(misplaced, "Images outside any class's directory")
        labels = pd.Series([parts[depth] for parts in names])
        labels = normalize_labels(self.placeholders.blank_labels(labels, self.notes))
        for name in labels.unique():
            if parse_split_name(name) == "test" and name not in self.placeholders.kept:
                raise InputError(
                    f"The directory {name} may be a test set or a class. Move the other classes into a directory train,"
                    f" or set --data.exclude [{name}]; if it is a class, set --data.keep_labels [{name}]"
                )
        self.placeholders.check_missing_codes(labels)
        labels = labels.replace("", self.encoder.missing_label)
        return pd.DataFrame({"file": pd.Series(files), "label": labels, "group": "", "split": list(splits)})
