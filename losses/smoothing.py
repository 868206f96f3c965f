"""Smoothing and rescaling of transition matrices, shared by ``NoiseAdaptiveLoss`` and ``noisyderm.estimation``."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

MIN_NOISE_RATE = 1e-3


def create_symmetric_matrix(rate: Tensor | float, class_count: int) -> Tensor:
    identity = torch.eye(class_count, dtype=torch.float64)
    return identity * (1 - rate) + (1 - identity) * rate / (class_count - 1)


def smooth_counts(counts: Tensor, prior: Tensor, pseudo_counts: Sequence[float]) -> Tensor:
    """Normalise each row after adding pseudo-counts that follow ``prior``, so that a rare class does not overfit.

    Their total is the value in ``pseudo_counts`` whose Dirichlet prior maximises the marginal likelihood.
    """
    is_nonzero = counts > 0  # a zero count adds nothing to the evidence
    observed = counts[is_nonzero]
    proportions = prior[is_nonzero]
    totals = counts.sum(-1)

    def compute_log_evidence(strength: float) -> float:
        entry_terms = (observed + strength * proportions).lgamma() - (strength * proportions).lgamma()
        row_terms = (totals + strength).lgamma() - totals.new_tensor(strength).lgamma()
        return (entry_terms.sum() - row_terms.sum()).item()

    return functional.normalize(counts + max(pseudo_counts, key=compute_log_evidence) * prior, p=1, dim=-1)


def smooth_transition_matrix(counts: Tensor, pseudo_counts: Sequence[float] = (10, 100, 1000, 10_000)) -> Tensor:
    """Normalise the rows of ``counts``, smoothed toward symmetric noise at their overall rate."""
    rate = (1 - counts.trace() / counts.sum()).nan_to_num().clamp_min(MIN_NOISE_RATE)
    return smooth_counts(counts, create_symmetric_matrix(rate, len(counts)), pseudo_counts)


def rescale_class_rates(matrix: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
    """Scale each row's off-diagonal entries, so that the class noise rates become ``transform(rates)``."""
    off_diagonal = matrix - matrix.diag().diag()
    rates = off_diagonal.sum(1)
    new_rates = transform(rates)
    return off_diagonal * (new_rates / rates)[:, None] + (1 - new_rates).diag()
