"""The choice between images and cached features."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from datamodules.inputs.batches import Batches, FeatureBatches, ImageBatches
from datamodules.inputs.features import load_features
from noisyderm.contracts import FeatureRequest, InputReader
from noisyderm.errors import InputError
from noisyderm.images.augmentation import Pipeline
from noisyderm.images.decoding import load_row_images
from noisyderm.labels import get_label_array

_SAMPLE_SIZE = 4096


def _get_targets(rows: pd.DataFrame) -> np.ndarray:
    labels = get_label_array(rows, "given")
    return labels.astype(np.float32) if labels.ndim == 2 else labels  # torch's binary losses need floats


@dataclass(frozen=True)
class InputProvider:
    """Builds batches of images or, if ``features`` is set, of a frozen backbone's cached features."""

    train_pipeline: Pipeline
    eval_pipeline: Pipeline
    features: FeatureRequest | None = None
    second_view: bool = False

    @property
    def cache_key_fields(self) -> dict[str, Any]:
        """How the files become the inputs of ``open_reader``."""
        pipelines = [self.eval_pipeline] if self.features else [self.eval_pipeline, self.train_pipeline]
        return {"pipelines": [pipeline.cache_key_fields for pipeline in pipelines]}

    def build_caches(self, table: pd.DataFrame) -> None:
        # First, so that all unreadable images are reported at once.
        load_row_images(table, self.eval_pipeline.size, self.eval_pipeline.bit_depth)
        if self.features:
            is_train = table["split"] == "train"
            self.build_eval_batches(table[~is_train])
            self.build_train_batches(table[is_train], {})

    def build_train_batches(self, rows: pd.DataFrame, sample_arrays: dict[str, np.ndarray]) -> Batches:
        """Build training batches that carry ``sample_arrays``. An unlabelled row's target is its out-of-fold class."""
        targets = _get_targets(rows)
        if "held_out" in sample_arrays:
            targets = np.where(rows["labelled"], targets, sample_arrays["held_out"].argmax(1))
        if (request := self.features) is None:
            images = load_row_images(rows, self.train_pipeline.size, self.train_pipeline.bit_depth)
            return ImageBatches(targets, images, self.train_pipeline, second_view=self.second_view, extra=sample_arrays)
        if self.second_view and request.train_view_count < 2:
            raise InputError("The loss takes other_logits, so model.cached_views or augmented_views must be at least 2")
        pipeline = self.train_pipeline if request.augmented else self.eval_pipeline
        features = load_features(rows, pipeline, request.train_extractor, request.train_view_count, request.augmented)
        return FeatureBatches(targets, features, second_view=self.second_view, extra=sample_arrays)

    def build_eval_batches(self, rows: pd.DataFrame) -> Batches:
        if (request := self.features) and request.eval_view_count:
            features = load_features(rows, self.eval_pipeline, request.eval_extractor, request.eval_view_count)
            return FeatureBatches(_get_targets(rows), features)
        return ImageBatches(
            _get_targets(rows),
            load_row_images(rows, self.eval_pipeline.size, self.eval_pipeline.bit_depth),
            self.eval_pipeline,
        )

    def open_reader(self, rows: pd.DataFrame) -> InputReader:
        """Return a reader of the inputs of ``rows``. Features all come from the training cache."""
        train = self.build_train_batches(rows, {})
        evaluation = train if self.features else self.build_eval_batches(rows)
        return lambda indices, seeds: (evaluation if seeds is None else train).read_inputs(indices, seeds)

    def sample_features(self, rows: pd.DataFrame) -> Tensor | None:
        if self.features is None:
            return None
        sample = rows.iloc[:: 1 + len(rows) // _SAMPLE_SIZE]
        return self.open_reader(sample)(np.arange(len(sample)), np.zeros(len(sample), int))
