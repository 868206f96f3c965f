"""Estimation of missing labels in multi-label data, from out-of-fold probabilities."""

import numpy as np
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn.functional import logsigmoid

from noisyderm.optimization import minimize_loss

_MIN_POSITIVE_COUNT = 3
_CLASS_PRIOR_STD = 0.5  # of a class's parameters around the shared ones


def estimate_missing_probs(pred_probs: Tensor, given: Tensor, train_count: int | None = None) -> Tensor:
    """Return the probability that each class is present although its label is absent; 0 for a given label.

    A class is present with probability ``sigmoid(slope * logit + shift)``, and then labelled with its propensity.
    These are fitted to the first ``train_count`` rows of the boolean ``given``, so ``pred_probs`` need not be
    calibrated: the images that certainly show a class and lack its label determine the propensity.
    """
    logits = pred_probs.logit(1e-7)
    shared = torch.tensor([1.0, 0.0, 1.0], requires_grad=True)
    offsets = torch.zeros(3, logits.shape[1], requires_grad=True)

    def compute_logits() -> tuple[Tensor, Tensor]:
        slope, shift, propensity = shared[:, None] + offsets
        return slope * logits + shift, propensity

    def compute_loss() -> Tensor:
        presence, propensity = compute_logits()
        labelled = logsigmoid(presence) + logsigmoid(propensity)
        unlabelled = torch.logaddexp(logsigmoid(-presence), labelled - propensity)
        log_likelihood = torch.where(given, labelled, unlabelled)[:train_count].sum()
        return (offsets.square().sum() / (2 * _CLASS_PRIOR_STD**2) - log_likelihood) / len(given[:train_count])

    minimize_loss(compute_loss, [shared, offsets], max_iterations=100)
    presence, propensity = compute_logits()
    return (presence + logsigmoid(-propensity)).detach().sigmoid().masked_fill(given, 0)


def compute_missing_rate_interval(pred_probs: np.ndarray, given: np.ndarray, rate: float) -> list[float]:
    """Bound the missing rate. The lower bound is 0, since false positives cannot be told from missing labels.

    The upper bound assumes that the top-ranked images of a class all show it, so each absent label there is missing.
    """
    ranks = stats.rankdata(-pred_probs, "ordinal", axis=0)
    top_labels = given[ranks <= np.ceil(given.sum(0) / 2)]
    propensity = stats.binomtest(int(top_labels.sum()), len(top_labels)).proportion_ci(method="wilson")
    return [0.0, max(rate, float(1 - propensity.low))]


def compute_class_aurocs(pred_probs: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Return each class's AUROC against its given labels; NaN if it has too few positives or no negatives."""
    aurocs = np.full(given.shape[1], np.nan)
    for index in np.flatnonzero((given.sum(0) >= _MIN_POSITIVE_COUNT) & ~given.all(0)):
        aurocs[index] = roc_auc_score(given[:, index], pred_probs[:, index])
    return aurocs
