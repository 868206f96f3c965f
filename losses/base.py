"""Base classes and shared functions of the losses: float32 arithmetic, reduction and input validation."""

from typing import Literal

import torch
from torch import Tensor, nn

Reduction = Literal["mean", "sum", "none"]
Activation = Literal["softmax", "sigmoid"]

PROBABILITY_FLOOR = 1e-7


class LossInputError(ValueError):
    """A loss's settings or inputs are invalid. The CLI prints the message without a traceback."""


def check_input(condition: bool, message: str) -> None:
    if not condition:
        raise LossInputError(message)


def check_setup(loss: nn.Module, buffer_name: str) -> None:
    """Raise unless ``loss.setup`` has registered the buffer ``buffer_name``."""
    if not hasattr(loss, buffer_name):
        raise LossInputError(f"{type(loss).__name__} is not initialised: call setup(num_samples, num_classes) first")


def gather_target(values: Tensor, target: Tensor) -> Tensor:
    """Return each row's entry at its label or, for a soft target, the row's expectation under that distribution."""
    if target.dim() == 2:
        return (values * target).sum(1)
    return values.gather(1, target[:, None]).squeeze(1)


def compute_focal_weight(log_probs: Tensor, gamma: float) -> Tensor:
    """Return ``(1 - p) ** gamma``, clamped because its gradient is infinite at ``p = 1`` when ``gamma < 1``."""
    return (-torch.expm1(log_probs)).clamp_min(1e-12) ** gamma


class ReducedLoss(nn.Module):
    """Base class of losses whose per-sample values are combined by ``reduction``."""

    def __init__(self, reduction: Reduction = "mean") -> None:
        super().__init__()
        check_input(reduction in ("mean", "sum", "none"), f"reduction must be mean, sum or none; got {reduction!r}")
        self.reduction = reduction

    def reduce_losses(self, values: Tensor) -> Tensor:
        if self.reduction == "none":
            return values
        return values.mean() if self.reduction == "mean" else values.sum()


class SoftmaxLoss(ReducedLoss):
    """Base class of losses of one sample's log-probabilities and label. A soft target gives the expected loss."""

    activation: Activation = "softmax"

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return self.reduce_losses(gather_target(self.compute_label_losses(logits.float().log_softmax(1)), target))

    def compute_label_losses(self, log_probs: Tensor) -> Tensor:
        """Return a matrix whose entry ``[i, k]`` is the loss of sample ``i`` if its label were ``k``."""
        raise NotImplementedError
