"""Fitting a calibration and a referral threshold to validation images, and applying them to probabilities."""

import hashlib
import math
from pathlib import Path
from typing import Self

import numpy as np
import torch
from pydantic import FiniteFloat, model_validator
from scipy import stats
from torch import Tensor, nn

from noisyderm.errors import InputError
from noisyderm.io.records import Record
from noisyderm.optimization import minimize_loss
from noisyderm.statistics.activations import Activation, Sigmoid, Softmax

_PRIOR_STD = 1.0  # of the shifts and of the scale's logarithm; keeps a few images from moving them far


class OperatingPoint(Record):
    """The part of decision.json that is applied to predictions.

    Calibration multiplies the logits by ``scale`` and adds ``shifts``. An image is referred if its risk, from the
    calibrated probabilities of the ``positive`` classes, reaches ``threshold``.
    """

    file_kind = "decision file of `calibrate`"

    format_version: int
    classes: list[str]
    positive: list[str]
    scale: FiniteFloat
    shifts: list[FiniteFloat]
    threshold: FiniteFloat
    multi_label: bool
    weights: str  # a digest of the model's last layer

    @model_validator(mode="after")
    def check_classes(self) -> Self:
        if len(self.shifts) != len(self.classes):
            raise ValueError(f"shifts has {len(self.shifts)} values; expected one for each of {self.classes}")
        if not self.positive or not set(self.positive) <= set(self.classes):
            raise ValueError(f"positive is {self.positive}; expected one or more of {self.classes}")
        return self

    @property
    def activation(self) -> Activation:
        return Sigmoid() if self.multi_label else Softmax()

    def calibrate_probabilities(self, probabilities: Tensor) -> Tensor:
        logits = self.scale * self.activation.compute_logits(probabilities) + probabilities.new_tensor(self.shifts)
        return self.activation.compute_probabilities(logits)

    def compute_risks(self, probabilities: Tensor) -> Tensor:
        return self.activation.compute_risks(probabilities[:, [self.classes.index(name) for name in self.positive]])

    def __call__(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Return the calibrated probabilities, and whether to refer each image."""
        calibrated = self.calibrate_probabilities(probabilities)
        return calibrated, self.compute_risks(calibrated) >= self.threshold


def read_operating_point(path: str | Path, network: nn.Module) -> OperatingPoint:
    """Read a decision file, and check that it was fitted to ``network``."""
    point = OperatingPoint.read(path)
    if point.weights != hash_last_layer(network.state_dict()):
        raise InputError(f"{path} was fitted to other weights; expected the last.ckpt of the run that was calibrated")
    return point


def hash_last_layer(state: dict[str, Tensor], prefix: str = "") -> str:
    return hashlib.sha256(state[prefix + "output.weight"].cpu().numpy().tobytes()).hexdigest()[:32]


def compute_min_positive_count(sensitivity: float, confidence: float) -> int:
    """Compute the fewest positives for which a threshold below all of them gives ``sensitivity`` at ``confidence``."""
    return math.ceil(math.log(1 - confidence) / math.log(sensitivity))


def fit_calibration(
    probabilities: Tensor, is_class: Tensor, weights: Tensor, activation: Activation
) -> tuple[float, list[float]]:
    """Fit temperature scaling with a bias for each class (Alexandari et al., ICML 2020); return scale and shifts."""
    logits = activation.compute_logits(probabilities).double()
    weights = (weights / weights.mean()).double()
    parameters = torch.zeros(1 + logits.shape[1], dtype=torch.float64, requires_grad=True)

    def compute_loss() -> Tensor:
        losses = activation.compute_losses(parameters[0].exp() * logits + parameters[1:], is_class.double())
        return (losses @ weights + parameters.square().sum() / (2 * _PRIOR_STD**2)) / len(losses)

    minimize_loss(compute_loss, [parameters], max_iterations=200)
    return parameters[0].exp().item(), parameters[1:].tolist()


def fit_threshold(risks: np.ndarray, groups: np.ndarray, sensitivity: float, confidence: float) -> float:
    """Return the highest threshold on the positives' ``risks`` that gives new images ``sensitivity`` at ``confidence``.

    It is a tolerance bound (Wilks, 1941). Images of one group are correlated, so the sample size is the group count.
    """
    group_count = len(np.unique(groups))
    rank = (stats.binom.sf(np.arange(group_count), group_count, 1 - sensitivity) >= confidence).sum()
    missed_count = max(0, rank - 1) * len(risks) // group_count
    return float(np.sort(risks)[missed_count]) * 0.999  # so that rounding on another device does not lose that image
