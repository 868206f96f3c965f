"""Classification metrics, each defined once as a function of per-image weights.

``weights`` has a row for each image and a column for each sample: one column of ones for the point estimate, or the
counts of each bootstrap resample. A metric has one value a column, which is NaN where the metric is undefined.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array, csc_array

from noisyderm.statistics.matrices import encode_matrix

Scores = dict[str, Any]


@np.errstate(invalid="ignore", divide="ignore")
def compute_scores(
    probabilities: np.ndarray,
    target: np.ndarray,
    class_prior: ArrayLike | None = None,
    weights: np.ndarray | None = None,
) -> Scores:
    """Compute all metrics of a set of predictions. A per-class metric has a row for each class.

    ``target`` has a class index for each image, or a multi-label row of 0 and 1. With class indices, ``class_prior``
    adds the metrics of the balanced decision rule. A class without an image stays out of the macro averages.
    """
    weights = np.ones((len(target), 1)) if weights is None else weights
    class_count = probabilities.shape[1]
    is_class = build_class_mask(target, class_count)
    rankings = [(probabilities[:, [index]], is_class[:, [index]]) for index in range(class_count)]
    auroc = np.array([_compute_auroc(*ranking, weights) for ranking in rankings])
    scores: Scores = {
        "auroc_macro": average_defined(auroc),
        "auroc_micro": _compute_auroc(probabilities, is_class, weights),
        "auroc": auroc,
    }
    if target.ndim == 2:
        precisions = np.array([_compute_average_precision(*ranking, weights) for ranking in rankings])
        scores |= {"mean_average_precision": average_defined(precisions), "average_precision": precisions}
        return _compute_threshold_scores(predict_class_mask(probabilities, target), is_class, weights) | scores
    if class_prior is not None:
        balanced = probabilities / np.asarray(class_prior, np.float32)
        scores["balanced_rule"] = _compute_argmax_scores(balanced, target, weights)
    return _compute_argmax_scores(probabilities, target, weights) | scores


def encode_scores(scores: Any, classes: Sequence[str]) -> Any:
    """Convert the point estimates of ``compute_scores`` to their JSON form, with class names and None for NaN."""
    if isinstance(scores, dict):
        return {name: encode_scores(values, classes) for name, values in scores.items()}
    if isinstance(scores, coo_array):
        return encode_matrix(scores)
    values = [None if np.isnan(value) else value for value in scores.ravel().tolist()]
    return dict(zip(classes, values, strict=True)) if scores.ndim == 2 else values[0]


def build_class_mask(target: np.ndarray, class_count: int) -> np.ndarray:
    """Return whether each image (row) has each class (column)."""
    return target == 1 if target.ndim == 2 else target[:, None] == np.arange(class_count)


def predict_class_mask(probabilities: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return whether each class is predicted for each image, by the decision rule for this form of ``target``."""
    class_count = probabilities.shape[1]
    return probabilities > 0.5 if target.ndim == 2 else build_class_mask(probabilities.argmax(1), class_count)


def compute_proportion(hits: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Compute the weighted fraction of true values: an accuracy, sensitivity, specificity or predictive value."""
    weights = np.ones(len(hits)) if weights is None else weights
    return hits @ weights / weights.sum(0)


@np.errstate(invalid="ignore")
def average_defined(values: np.ndarray) -> np.ndarray:
    """Average each column's values that are not NaN."""
    return np.nansum(values, 0) / np.isfinite(values).sum(0)


def _compute_argmax_scores(probabilities: np.ndarray, target: np.ndarray, weights: np.ndarray) -> Scores:
    image_count, class_count = probabilities.shape
    predicted = probabilities.argmax(1)
    hits = predicted == target
    members = coo_array((np.ones(image_count, bool), (target, np.arange(image_count))), (class_count, image_count))
    recall = members.multiply(hits).tocsr() @ weights / (members.tocsr() @ weights)
    return {
        "accuracy": compute_proportion(hits, weights),
        "balanced_accuracy": average_defined(recall),
        "recall": recall,
        "confusion": coo_array((np.ones(image_count, int), (target, predicted)), (class_count,) * 2),  # unweighted
    }


def _compute_threshold_scores(is_predicted: np.ndarray, is_class: np.ndarray, weights: np.ndarray) -> Scores:
    hits, predicted, support = (mask.T @ weights for mask in (is_class & is_predicted, is_predicted, is_class))
    f1 = np.where(support > 0, 2 * hits / (predicted + support), np.nan)
    return {
        "f1_macro": average_defined(f1),
        "f1_micro": 2 * hits.sum(0) / (predicted + support).sum(0),
        "f1": f1,
        "precision": np.where(support > 0, np.nan_to_num(hits / predicted), np.nan),
        "recall": hits / support,
    }


def _count_by_threshold(values: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum the weights at each distinct value of a positive, in ascending order. ``values`` has a row for each image.

    Returns three arrays: the negatives between the previous threshold and this one, those that tie with it, and the
    positives. Only the positives are sorted, and all columns of ``weights`` share one sparse product.
    """
    thresholds = np.append(np.unique(values[is_positive]), values.dtype.type(np.inf))
    indices = np.searchsorted(thresholds, values)
    bins = 3 * indices + (thresholds[indices] == values) + is_positive
    row_starts = np.arange(0, values.size + 1, values.shape[1])
    shape = (3 * len(thresholds), len(values))
    counts = csc_array((np.ones(values.size, weights.dtype), bins.ravel(), row_starts), shape) @ weights
    return counts.reshape(len(thresholds), 3, -1).swapaxes(0, 1)


def _compute_auroc(values: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    below, tied, positives = _count_by_threshold(values, is_positive, weights)
    negatives = (below + tied).cumsum(0)
    return (positives * (negatives - tied / 2)).sum(0) / (positives.sum(0) * negatives[-1])


def _compute_average_precision(values: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    below, tied, positives = _count_by_threshold(values, is_positive, weights)[:, ::-1]
    predicted = (below + tied + positives).cumsum(0) - below
    return np.nansum(positives * positives.cumsum(0) / predicted, 0) / positives.sum(0)
