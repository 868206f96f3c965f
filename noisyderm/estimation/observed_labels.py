"""What is known of each image's class apart from the image, and its cross-validation fold."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from noisyderm.errors import InputError
from noisyderm.labels import get_label_array
from noisyderm.splits import assign_partitions

_MIN_EXAMPLES = 3
_MIN_GROUPS = 2
_MAX_ANNOTATOR_ENTRIES = 20_000_000


def assign_folds(rows: pd.DataFrame, fold_count: int, seed: int) -> np.ndarray:
    """Return each row's fold. Groups stay whole, and folds are stratified by the given label."""
    group_count = rows["group"].nunique()
    if not 2 <= fold_count <= group_count:
        raise InputError(
            f"The training images have {group_count} groups, too few for {fold_count} folds. Cross-validation needs"
            " at least two groups, and --folds between 2 and their number"
        )
    folds = assign_partitions(get_label_array(rows, "given"), rows["group"], [1 / fold_count] * fold_count, seed)
    return np.unique(folds, return_inverse=True)[1]  # a few large groups may leave a fold empty


def check_annotator_limit(annotator_count: int, class_count: int) -> None:
    """Raise if the annotators' transition matrices would take too much memory."""
    if annotator_count * class_count**2 > _MAX_ANNOTATOR_ENTRIES:
        size = f"{annotator_count:,} raters × {class_count:,}² classes"
        raise InputError(f"{size} is over the limit of {_MAX_ANNOTATOR_ENTRIES:,} transition matrix entries")


@dataclass(frozen=True, eq=False)
class ObservedLabels:
    """The first ``len(fold_indices)`` images are trained on. Any further ones are scored, and change nothing."""

    given: Tensor  # -1 for no label; with several annotators, their majority
    verified: Tensor
    ratings: Tensor  # an image, an annotator and a class in each row
    group: Tensor
    fold_indices: Tensor
    class_count: int

    @property
    def annotator_count(self) -> int:
        return int(self.ratings[:, 1].max()) + 1 if len(self.ratings) else 0

    @property
    def train_count(self) -> int:
        return len(self.fold_indices)

    @property
    def train_mask(self) -> Tensor:
        return torch.arange(len(self.given)) < self.train_count

    @cached_property
    def support_mask(self) -> Tensor:
        """Whether the other folds have enough examples of each image's label. If not, it would be scored as wrong."""
        fold_count = int(self.fold_indices.max()) + 1
        folds = torch.cat([self.fold_indices, torch.full((len(self.given) - self.train_count,), fold_count)])
        class_and_fold = self.given * (fold_count + 1) + folds
        examples = torch.stack([class_and_fold, self.group], 1)[self.train_mask & (self.given >= 0)]

        def count_in_other_folds(keys: Tensor) -> Tensor:
            counts = keys.bincount(minlength=self.class_count * (fold_count + 1)).view(self.class_count, -1)
            return (counts.sum(1, keepdim=True) - counts)[self.given, folds]

        image_counts = count_in_other_folds(examples[:, 0])
        group_counts = count_in_other_folds(examples.unique(dim=0)[:, 0])
        return (self.given >= 0) & (image_counts >= _MIN_EXAMPLES) & (group_counts >= _MIN_GROUPS)

    def compute_log_prior(self) -> Tensor:
        """Return the smoothed log-frequency of each given label."""
        given = self.given[self.train_mask & (self.given >= 0)]
        return (given.bincount(minlength=self.class_count) + 1.0).log().log_softmax(0)

    def constrain_likelihood(self, log_likelihood: Tensor, certain: Tensor) -> Tensor:
        """Make, in place, a ``certain`` label allow its class alone, and a missing label allow all classes equally."""
        log_likelihood[self.given < 0] = 0
        log_likelihood[certain] = functional.one_hot(self.given[certain], self.class_count).log()
        return log_likelihood

    def count_disputed_images(self, mask: Tensor) -> int:
        """Count the training images in ``mask`` with a rating that differs from the given label, which proves noise."""
        image, _, label = self.ratings.T
        return len(image[(mask & self.train_mask)[image] & (label != self.given[image])].unique())
