"""Multi-label losses, with a sigmoid for each class, for data in which some positive labels are missing.

Each takes class indices, or a matrix in which 1 is a positive, 0 and -1 are not, and a fraction weights the two.
``reduction`` combines the samples, each a sum over the classes.
"""

import torch
from torch import Tensor
from torch.nn import functional

from losses.base import Activation, ReducedLoss, Reduction, check_input, compute_focal_weight


def _encode_positives(logits: Tensor, targets: Tensor) -> Tensor:
    if targets.dim() == 1:
        return (targets[:, None] == torch.arange(logits.shape[1], device=targets.device)).float()
    return targets.float().clamp_min(0)


def _compute_binary_focal(logits: Tensor, gamma: float) -> Tensor:
    """Return ``-(1 - h) ** gamma ln h`` for ``h = sigmoid(logits)``, in log space so that it stays finite."""
    return -(gamma * functional.logsigmoid(-logits)).exp() * functional.logsigmoid(logits)


class SigmoidLoss(ReducedLoss):
    """Base class of losses that have a positive and a negative term for each class."""

    activation: Activation = "sigmoid"

    def combine_terms(self, positive_loss: Tensor, negative_loss: Tensor, positives: Tensor) -> Tensor:
        return self.reduce_losses((positives * positive_loss + (1 - positives) * negative_loss).sum(1))


class BCELoss(SigmoidLoss):
    """Binary cross-entropy, which treats every missing label as a negative.

    Example:
        >>> BCELoss()(torch.zeros(1, 2), torch.tensor([[1, 0]]))  # -ln 0.5 - ln(1 - 0.5)
        tensor(1.3863)
    """

    def __init__(self, reduction: Reduction = "sum") -> None:
        super().__init__(reduction)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        positives = _encode_positives(logits, targets)
        return self.combine_terms(functional.softplus(-logits.float()), functional.softplus(logits.float()), positives)


class AsymmetricLoss(SigmoidLoss):
    """Focal loss that down-weights easy negatives most. The focal weights are detached, as in the authors' code.

    Ben-Baruch et al., 2020, https://arxiv.org/abs/2009.14119.

    Args:
        gamma_neg: Focal exponent of the negatives.
        gamma_pos: Focal exponent of the positives.
        clip: Subtracted from the negatives' probabilities; those below it cost nothing.

    Example:
        >>> AsymmetricLoss()(torch.zeros(1, 2), torch.tensor([[1, 0]]))  # -0.5 ln 0.5 - 0.45 ** 4 * ln 0.55
        tensor(0.3711)
    """

    def __init__(
        self, gamma_neg: float = 4.0, gamma_pos: float = 1.0, clip: float = 0.05, reduction: Reduction = "sum"
    ) -> None:
        super().__init__(reduction)
        check_input(0 <= clip < 1, f"AsymmetricLoss requires clip in [0, 1); got {clip}")
        check_input(min(gamma_neg, gamma_pos) >= 0, f"AsymmetricLoss requires both >= 0: {gamma_neg=}, {gamma_pos=}")
        self.gamma_neg = gamma_neg
        self.gamma_pos = gamma_pos
        self.clip = clip

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.float()
        positive_log_probs = functional.logsigmoid(logits)
        negative_log_probs = ((-logits).sigmoid() + self.clip).clamp(1e-8, 1).log()
        positive = -compute_focal_weight(positive_log_probs.detach(), self.gamma_pos) * positive_log_probs
        negative = -compute_focal_weight(negative_log_probs.detach(), self.gamma_neg) * negative_log_probs
        return self.combine_terms(positive, negative, _encode_positives(logits, targets))


class HillLoss(SigmoidLoss):
    """Focal loss with a margin on positives; confident "negatives" count less, as they may be missing labels.

    Zhang et al., 2021, https://arxiv.org/abs/2112.07368.

    Args:
        lamb: A negative with probability ``p`` has the weight ``lamb - p``.
        margin: Subtracted from the positives' logits.
        gamma: Focal exponent of the positives.

    Example:
        >>> logits, targets = torch.tensor([[1.0, 0.0]]), torch.tensor([[1, 0]])
        >>> HillLoss()(logits, targets)  # -0.5 ** 2 * ln 0.5 + (1.5 - 0.5) * 0.5 ** 2
        tensor(0.4233)
    """

    def __init__(
        self, lamb: float = 1.5, margin: float = 1.0, gamma: float = 2.0, reduction: Reduction = "sum"
    ) -> None:
        super().__init__(reduction)
        self.lamb = lamb
        self.margin = margin
        self.gamma = gamma

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.float()
        positive = _compute_binary_focal(logits - self.margin, self.gamma)
        negative = (self.lamb - logits.sigmoid()) * logits.sigmoid() ** 2
        return self.combine_terms(positive, negative, _encode_positives(logits, targets))


class SPLC(SigmoidLoss):
    """Self-paced loss correction: a negative with a high predicted probability becomes a positive.

    Zhang et al., 2021, https://arxiv.org/abs/2112.07368.

    Returns the loss and the corrected multi-hot targets.

    Args:
        tau: A negative whose probability is above this is corrected.
        change_epoch: The first epoch, counted from 0, that corrects.
        margin: Subtracted from the given positives' logits.
        gamma: Focal exponent.

    Example:
        >>> logits, targets = torch.tensor([[0.8, 0.2]]).logit(), torch.tensor([[0, 0]])
        >>> SPLC()(logits, targets, epoch=1)  # 0.8 is above tau, so each class costs -0.2 ** 2 * ln 0.8
        (tensor(0.0179), tensor([[1, 0]]))
    """

    def __init__(
        self,
        tau: float = 0.6,
        change_epoch: int = 1,
        margin: float = 1.0,
        gamma: float = 2.0,
        reduction: Reduction = "sum",
    ) -> None:
        super().__init__(reduction)
        check_input(0 <= tau <= 1, f"SPLC requires tau in [0, 1]; got {tau}")
        self.tau = tau
        self.change_epoch = change_epoch
        self.margin = margin
        self.gamma = gamma

    def forward(self, logits: Tensor, targets: Tensor, epoch: int) -> tuple[Tensor, Tensor]:
        logits = logits.float()
        positives = _encode_positives(logits, targets)
        is_corrected = (logits.sigmoid() > self.tau) & (epoch >= self.change_epoch)
        positive = _compute_binary_focal(logits - self.margin, self.gamma)
        negative = _compute_binary_focal(torch.where(is_corrected, logits, -logits), self.gamma)
        corrected = positives.masked_fill(is_corrected, 1).to(targets.dtype)
        return self.combine_terms(positive, negative, positives), corrected
