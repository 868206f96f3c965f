"""What a model records of its training data, and which rows of any data set it may then be scored on."""

import warnings
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from noisyderm.errors import InputError

UNKNOWN_TRAINING_IMAGES = "This checkpoint does not list its training images, so none can be kept out of the score."


def compute_image_hashes(rows: pd.DataFrame) -> Tensor:
    """Take the first 60 bits of each file's digest."""
    return torch.tensor([int(digest[:15], 16) for digest in rows["digest"].tolist()], dtype=torch.int64)


def find_hashed_pairs(rows: pd.DataFrame, hashed_pairs: Tensor) -> np.ndarray:
    """Convert pairs of image hashes to pairs of row indices, omitting any pair with an absent image."""
    indices = {image_hash: index for index, image_hash in enumerate(compute_image_hashes(rows).tolist())}
    pairs = [[indices[one] for one in pair] for pair in hashed_pairs.tolist() if indices.keys() >= set(pair)]
    return np.array(pairs, int).reshape(-1, 2)


class Provenance(BaseModel):
    """A model's training data. Each field is a checkpoint key; ``None`` means that it is unknown."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    data_identity: str | None = None  # digest of the images, original labels and split
    labels_identity: str | None = None  # digest of the given labels
    eval_transforms: list[dict[str, Any]] = []
    resize_mode: Literal["pad", "stretch", "crop"] = "crop"  # checkpoints without the key were cropped
    bit_depth: int | None = None  # of 16-bit images; without it, each is scaled by its own maximum
    prediction_columns: list[str] | None = None
    seen_images: Tensor | None = None  # hashes of the training and validation images
    joined_copies: Tensor | None = None  # hashes of the near-duplicate pairs that the split kept together

    def find_seen_rows(self, rows: pd.DataFrame) -> np.ndarray:
        """Return a mask of the ``rows`` that the model was trained or validated on."""
        if self.seen_images is None:
            return np.zeros(len(rows), bool)
        return torch.isin(compute_image_hashes(rows), self.seen_images).numpy()

    def check_unseen_images(self, rows: pd.DataFrame) -> None:
        if seen_count := self.find_seen_rows(rows).sum():
            overlap = f"The model was trained or validated on {seen_count:,} of the {len(rows):,} images to score"
            raise InputError(f"{overlap}. Leave those out, or use the data and split that it was trained with")

    def select_external_rows(self, rows: pd.DataFrame, split: str) -> pd.DataFrame:
        """Select the rows that an external data set assigns to ``split``, or all rows if it assigns none."""
        is_assigned = (rows["split"] == split).any() and "split_by_folder" not in rows
        selected = rows[rows["split"] == split] if is_assigned else rows
        if self.seen_images is None:
            warnings.warn(UNKNOWN_TRAINING_IMAGES, stacklevel=2)
        self.check_unseen_images(selected)
        return selected
