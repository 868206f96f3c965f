"""Fitting a transition matrix for each annotator (Dawid and Skene, 1979), with out-of-fold probabilities as priors."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from losses.smoothing import create_symmetric_matrix, smooth_counts, smooth_transition_matrix
from noisyderm.estimation.observed_labels import ObservedLabels

_EM_ITERATIONS = 12
_PSEUDO_COUNTS = (3, 10, 30, 100, 1000)
_PSEUDO_RATINGS = 10  # at the pooled error rate, added to each annotator's own


@dataclass
class AnnotatorFit:
    matrices: Tensor  # [annotator, j, k] = P(the annotator gives k | true j)
    counts: Tensor  # the expected number of ratings in each of those entries
    rated_fractions: Tensor  # of each true class; the other images have only a verified label
    log_likelihood: float


def compute_rating_log_likelihood(matrices: Tensor, rated_fractions: Tensor, ratings: Tensor, count: int) -> Tensor:
    """Return the log-likelihood of the ratings of each of ``count`` images, under each true class."""
    image, annotator, label = ratings.T
    per_rating = matrices.clamp_min(1e-30).log()[annotator, :, label]
    per_image = per_rating.new_zeros(count, len(rated_fractions)).index_add_(0, image, per_rating)
    return per_image + rated_fractions.log() * (image.bincount(minlength=count)[:, None] > 0)


def _smooth_annotator_matrices(counts: Tensor) -> Tensor:
    """Shrink each matrix toward the pooled one, scaled to the annotator's error rate, which few ratings determine."""
    pooled = smooth_transition_matrix(counts.sum(0))
    pooled_rates = 1 - pooled.diag()
    identity = torch.eye(counts.shape[1], dtype=counts.dtype)
    totals = counts.sum(2)
    errors = totals.sum(1) - counts.diagonal(dim1=1, dim2=2).sum(1)
    pseudo_errors = _PSEUDO_RATINGS * pooled_rates.mean()
    factors = ((errors + pseudo_errors) / (totals @ pooled_rates + pseudo_errors)).clamp_max(0.95 / pooled_rates.max())
    return smooth_counts(counts, identity + factors[:, None, None] * (pooled - identity), _PSEUDO_COUNTS)


def fit_annotator_matrices(logits: Tensor, labels: ObservedLabels, fit_mask: Tensor) -> AnnotatorFit:
    """Fit the matrices by expectation-maximisation over the images in ``fit_mask``. Verified labels are certain."""
    annotator_count = labels.annotator_count
    class_count = labels.class_count
    ratings = labels.ratings[fit_mask[labels.ratings[:, 0]]]
    image, annotator, label = ratings.T
    log_priors = logits.double().log_softmax(1)
    log_priors[labels.verified] += functional.one_hot(labels.given[labels.verified], class_count).log()
    has_ratings = image.bincount(minlength=len(logits)) > 0
    unrated_counts = labels.given[fit_mask & ~has_ratings].bincount(minlength=class_count)
    matrices = create_symmetric_matrix(0.2, class_count).expand(annotator_count, -1, -1)
    rated_fractions = torch.where(unrated_counts > 0, has_ratings.sum().clamp_min(1).double() / fit_mask.sum(), 1)
    for _ in range(_EM_ITERATIONS):
        joint = log_priors + compute_rating_log_likelihood(matrices, rated_fractions, ratings, len(logits))
        posterior = joint.softmax(1)
        counts = joint.new_zeros(annotator_count * class_count, class_count)
        counts.index_add_(0, annotator * class_count + label, posterior[image])
        counts = counts.view(annotator_count, class_count, class_count).transpose(1, 2)
        matrices = _smooth_annotator_matrices(counts)
        rated_counts = posterior[has_ratings].sum(0) + 1
        rated_fractions = rated_counts / (rated_counts + unrated_counts)
    return AnnotatorFit(matrices, counts, rated_fractions, joint[fit_mask].logsumexp(1).sum().item())
