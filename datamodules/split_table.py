"""A data set's images with their split and their labels. Each stage returns a new table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from datamodules.noise import Noise, corrupt_labels
from noisyderm.errors import InputError
from noisyderm.io.array_cache import compute_digest
from noisyderm.labels import SingleLabelEncoder, get_label_array
from noisyderm.splits import complete_split

_NOISE_STREAM = 2**31  # keeps the noise's random stream apart from each epoch's


@dataclass(frozen=True, eq=False)
class SplitTable:
    """Rows with ``split``, the encoded labels ``original`` and ``given``, and ``labelled``."""

    rows: pd.DataFrame
    classes: list[str]
    encoder: SingleLabelEncoder
    has_injected_noise: bool = False

    @classmethod
    def from_rows(
        cls, rows: pd.DataFrame, classes: list[str], encoder: SingleLabelEncoder, fractions: dict[str, float], seed: int
    ) -> "SplitTable":
        """Hold out the splits in ``fractions`` by group, where ``rows`` assign no such split."""
        labelled = rows[encoder.is_labelled(rows["label"])]
        if (test_count := (rows["split"] == "test").sum()) and not (labelled["split"] == "test").any():
            raise InputError(
                f"None of the {test_count:,} images of the given test set has a label. Label them or, to hold out"
                " training images instead, list them in --data.exclude"
            )
        split = complete_split(labelled, encoder.get_strata(labelled["label"]), fractions, seed)
        if len(labelled) < len(rows):  # an unlabelled image follows its group
            group_split = rows["group"].map(split.groupby(labelled["group"]).first())
            split = split.reindex(rows.index).fillna(group_split).fillna(rows["split"]).replace("", "train")
        given_labels = rows["label"].where(split == "test", rows.get("given_label", rows["label"]))
        rows = rows.assign(
            split=split,
            original=list(encoder.encode(rows["label"], classes)),
            labelled=encoder.is_labelled(given_labels),
            given=list(encoder.encode(given_labels, classes)),
        )
        return cls(rows, classes, encoder)

    def inject_noise(
        self, noise: Noise, splits: Sequence[str], seed: int, load_thumbnails: Callable[[pd.DataFrame], np.ndarray]
    ) -> "SplitTable":
        """Return a table in which the unverified given labels of ``splits`` are corrupted."""
        if self.raters:
            raise InputError(f"data.noise needs one label for each image, but there are {len(self.raters)} raters")
        rows = self.rows
        clean = get_label_array(rows, "given")
        given = clean.copy()
        for split in splits:
            mask = ((rows["split"] == split) & rows["labelled"]).to_numpy()
            # One stream for both splits, so that a random rule that depends on the image is the same in both.
            rng = np.random.default_rng([seed, _NOISE_STREAM])
            groups = rows["group"][mask].to_numpy()
            thumbnails = partial(load_thumbnails, rows[mask])
            given[mask] = corrupt_labels(noise, given[mask], groups, self.classes, thumbnails, rng)
        given[rows["verified"]] = clean[rows["verified"]]
        return replace(self, rows=rows.assign(given=list(given)), has_injected_noise=True)

    @cached_property
    def _ratings(self) -> pd.DataFrame:
        by_row = self.rows["ratings"].items() if "ratings" in self.rows else ()
        ratings = [(row, *rating) for row, row_ratings in by_row for rating in row_ratings]
        return pd.DataFrame(ratings, columns=["row", "rater", "label"])

    @property
    def raters(self) -> list[str]:
        """The raters' names. The labels that a table had before a review count as those of an unnamed rater."""
        return sorted(set(self._ratings["rater"]) - {""})

    def encode_ratings(self, rows: pd.DataFrame) -> np.ndarray:
        """Return each rating of ``rows`` as an index into ``rows``, an index into ``raters``, and a class index."""
        ratings = self._ratings[self._ratings["row"].isin(rows.index) & (not self.has_injected_noise)]
        rater_indices = pd.Index(self.raters or [""]).get_indexer(ratings["rater"])
        codes = SingleLabelEncoder().encode(ratings["label"], self.classes)
        return np.column_stack([rows.index.get_indexer(ratings["row"]), rater_indices, codes]).astype(np.int64)

    @property
    def has_true_labels(self) -> bool:
        """Whether ``original`` is the ground truth beside real or injected noise."""
        return self.has_injected_noise or "given_label" in self.rows

    def is_certain(self, rows: pd.DataFrame) -> pd.Series:
        """Return a mask of the verified labels, and of the test labels if those are the ground truth."""
        return rows["labelled"] & (rows["verified"] | ((rows["split"] == "test") & self.has_true_labels))

    @cached_property
    def identity(self) -> str:
        """A digest of the images, original labels and split; not of the noise or the paths."""
        original = get_label_array(self.rows, "original").tolist()
        return compute_digest(list(zip(self.rows["digest"], original, self.rows["split"], strict=True)))

    @property
    def _annotations(self) -> list[Any]:
        """Empty without ratings and verified labels, so that such digests equal those of format version 1."""
        verified = self.rows["verified"]
        return [verified.tolist(), self._ratings.to_numpy().tolist()] if verified.any() or len(self._ratings) else []

    @property
    def source_identity(self) -> str:
        """A digest of ``identity`` and any real noisy labels."""
        given_labels = [self.rows["given_label"].tolist()] if "given_label" in self.rows else []
        extra = given_labels + self._annotations
        return compute_digest([self.identity, *extra]) if extra else self.identity

    @property
    def labels_identity(self) -> str:
        """A digest of the given labels, after any injected noise."""
        return compute_digest(get_label_array(self.rows, "given").tolist() + self._annotations)
