"""The interface between a model and a data module, which do not import each other.

The model states what it needs in an ``InputRequest``, and reads labels and features through ``TrainingData``.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from noisyderm.estimation.observed_labels import ObservedLabels
from noisyderm.provenance import Provenance

# From row indices and their augmentation seeds to images or features. Without seeds, it reads the evaluation inputs.
InputReader = Callable[[np.ndarray, np.ndarray | None], Tensor]


@dataclass(frozen=True)
class FeatureExtractor:
    """A frozen backbone as a function of uint8 images and a view index."""

    extract_features: Callable[[Tensor, int], Tensor]
    cache_key_fields: dict[str, Any]  # all that the features depend on, except the image
    device: torch.device
    batch_size: int


@dataclass(frozen=True)
class FeatureRequest:
    """Which views of each image to extract and cache."""

    train_extractor: FeatureExtractor
    eval_extractor: FeatureExtractor  # never quantised, so that scores are those of the network itself
    train_view_count: int
    eval_view_count: int  # 0 if the model is evaluated on images
    augmented: bool = False  # training views are draws of the training transforms, and not flips


@dataclass(frozen=True)
class InputRequest:
    """What a model's batches must hold. A model that makes no request gets images."""

    classes: list[str]
    image_size: tuple[int, int]
    multi_label: bool
    second_view: bool
    inference_batch_size: int
    provenance: Provenance
    features: FeatureRequest | None  # None for images
    sample_arrays: dict[str, np.ndarray]  # a row for each training image; the batches carry these rows by name


@runtime_checkable
class InputConsumer(Protocol):
    def build_input_request(self, trainer: Any) -> InputRequest: ...


@dataclass(frozen=True)
class EstimatorInputs:
    """The images and labels whose noise is to be estimated. They include no original label."""

    open_reader: Callable[[], InputReader]  # builds any missing cache
    labels: ObservedLabels
    seed: int
    image_digests: list[str]
    cache_key_fields: dict[str, Any]  # how the files become inputs


@runtime_checkable
class TrainingData(Protocol):
    """What the classifier reads from a data module. It trains on any other data without these."""

    @property
    def seed(self) -> int: ...

    def build_caches(self, request: InputRequest | None) -> None: ...

    def get_train_labels(self, column: Literal["given", "original"]) -> Tensor: ...

    def sample_features(self) -> Tensor | None: ...

    def build_estimator_inputs(
        self, features: FeatureRequest | None, splits: Sequence[str], include_test: bool, fold_count: int | None
    ) -> EstimatorInputs: ...

    def build_provenance(self, previous: Provenance) -> Provenance: ...
