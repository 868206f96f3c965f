"""Fitting the transition matrix, ``[j, k] = P(given k | true j)``, to out-of-fold probabilities and given labels."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from losses.smoothing import create_symmetric_matrix, smooth_transition_matrix

_CANDIDATE_COUNT = 10
_EM_ITERATIONS = 20


@dataclass
class Candidates:
    """Each image's given label, first, and its most probable other classes. The work grows with these alone."""

    classes: Tensor
    logits: Tensor
    verified: Tensor

    @classmethod
    def from_logits(cls, logits: Tensor, given: Tensor, verified: Tensor | None = None) -> "Candidates":
        given_first = logits.scatter(1, given[:, None], torch.inf)
        verified = torch.zeros(len(given), dtype=torch.bool) if verified is None else verified
        return cls(given_first.topk(min(_CANDIDATE_COUNT, logits.shape[1])).indices, logits, verified)

    @property
    def verified_counts(self) -> Tensor:
        """The number of verified labels of each class."""
        return self.classes[self.verified, 0].bincount(minlength=self.logits.shape[1]).double()

    def compute_probs(self, inverse_temperature: float) -> Tensor:
        """Return the candidates' probabilities: the given label keeps its own, and the others share the rest."""
        logits = inverse_temperature * self.logits
        selected = logits.gather(1, self.classes).double()
        given_probs = (selected[:, :1] - logits.logsumexp(1, keepdim=True)).exp().clamp(1e-30, 1 - 1e-7)
        return torch.cat([given_probs, (1 - given_probs) * selected[:, 1:].softmax(1)], 1)

    def compute_joint(self, pred_probs: Tensor, given_likelihood: Tensor, unverified_rates: Tensor) -> Tensor:
        """Return the joint probability of each candidate, the given label, and whether that label is verified."""
        joint = pred_probs * given_likelihood * unverified_rates[self.classes]
        verified_rates = (1 - unverified_rates[self.classes[:, 0]]).clamp_min(1e-6)
        joint[self.verified] = 0
        joint[self.verified, 0] = (pred_probs[:, 0] * verified_rates)[self.verified]
        return joint

    def compute_log_likelihood(self, matrix: Tensor, unverified_rates: Tensor, inverse_temperature: float) -> float:
        given_likelihood = matrix[self.classes, self.classes[:, :1]]
        joint = self.compute_joint(self.compute_probs(inverse_temperature), given_likelihood, unverified_rates)
        return joint.sum(1).log().sum().item()


class _LabelModel:
    """Maps a weight matrix to P(label | true class, image), shaped (image, true candidate, label candidate)."""

    def __init__(self, candidates: Candidates, inverse_temperature: float, instance_dependence: float) -> None:
        self.instance_dependence = instance_dependence
        self.pred_probs = candidates.compute_probs(inverse_temperature)
        self.image_factors = self.pred_probs.clamp_min(1e-6) ** instance_dependence
        classes = candidates.classes
        labels = classes[:, None] if instance_dependence else classes[:, None, :1]  # then only the given label matters
        self.flat_indices = classes[:, :, None] * candidates.logits.shape[1] + labels

    def __call__(self, weights: Tensor) -> Tensor:
        label_probs = weights.take(self.flat_indices)
        if not self.instance_dependence:
            return label_probs
        other_label_mass = (1 - label_probs.sum(2, keepdim=True)) * self.image_factors[:, -1:, None]
        label_probs = label_probs * self.image_factors[:, None]
        return label_probs / (label_probs.sum(2, keepdim=True) + other_label_mass)


@dataclass
class TransitionFit:
    transition_matrix: Tensor  # of the unverified labels
    unverified_rates: Tensor  # the fraction of each true class that has such a label
    weights: Tensor
    inverse_temperature: float
    instance_dependence: float
    error_probs: Tensor
    log_likelihood: float

    def compute_posterior(self, candidates: Candidates) -> Tensor:
        """Return the posterior over the candidates of any images, fitted or not."""
        model = _LabelModel(candidates, self.inverse_temperature, self.instance_dependence)
        joint = candidates.compute_joint(model.pred_probs, model(self.weights)[:, :, 0], self.unverified_rates)
        return functional.normalize(joint, p=1, eps=0)


def compute_error_probs(posterior: Tensor) -> Tensor:
    """Sum each row of ``posterior`` except column 0, the given label.

    ``1 - posterior[:, 0]`` would round small probabilities to equal values.
    """
    return posterior[:, 1:].sum(1).clamp_max(1)


def _accumulate_matrix(flat_indices: Tensor, values: Tensor, class_count: int) -> Tensor:
    return torch.bincount(flat_indices.flatten(), values.flatten(), class_count**2).view(class_count, class_count)


def fit_transition_matrix(
    candidates: Candidates, inverse_temperature: float, instance_dependence: float = 0.0
) -> TransitionFit:
    """Fit the transition matrix by expectation-maximisation (EM).

    With ``instance_dependence``, labels favour the classes that the image resembles, as an annotator's do:
    P(given k | true j, image) is proportional to ``weights[j, k] * pred_probs[k] ** instance_dependence``.
    """
    class_count = candidates.logits.shape[1]
    verified_counts = candidates.verified_counts
    is_unverified = ~candidates.verified[:, None]
    model = _LabelModel(candidates, inverse_temperature, instance_dependence)
    next_weights = create_symmetric_matrix(0.3, class_count)
    unverified_rates = torch.where(verified_counts > 0, is_unverified.double().mean(), 1)
    for _ in range(_EM_ITERATIONS):
        weights = next_weights
        label_probs = model(weights)
        joint = candidates.compute_joint(model.pred_probs, label_probs[:, :, 0], unverified_rates)
        posterior = functional.normalize(joint, p=1, eps=0) * is_unverified
        counts = _accumulate_matrix(model.flat_indices[:, :, 0], posterior, class_count)
        next_weights = matrix = smooth_transition_matrix(counts)
        totals = counts.sum(1, keepdim=True)
        unverified_rates = (totals[:, 0] + 1) / (totals[:, 0] + 1 + verified_counts)
        if instance_dependence:  # scale each weight by the ratio of the observed to the expected count
            expected = _accumulate_matrix(model.flat_indices, posterior[:, :, None] * label_probs, class_count)
            next_weights = functional.normalize(weights * (matrix * totals + 0.01) / (expected + 0.01), p=1)
    scores = (compute_error_probs(posterior), joint.sum(1).log().sum().item())
    return TransitionFit(matrix, unverified_rates, weights, inverse_temperature, instance_dependence, *scores)
