import torch
from torch import Tensor

from losses.base import ReducedLoss, Reduction, check_input, check_setup, gather_target


class ELRLoss(ReducedLoss):
    """Early-learning regularisation: cross-entropy plus a penalty for leaving earlier predictions.

    Liu et al., NeurIPS 2020, https://arxiv.org/abs/2007.00151.

    Args:
        lamb: Weight of the regulariser. For asymmetric noise the authors use 1, with ``beta=0.9``.
        beta: Fraction of a sample's running mean that is kept at each update.

    Example:
        >>> loss = ELRLoss()
        >>> loss.setup(num_samples=1, num_classes=2)
        >>> logits, target = torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0])
        >>> loss(logits, target, index=torch.tensor([0]))  # -ln 0.8 + 3 ln(1 - 0.3 * (0.8 ** 2 + 0.2 ** 2))
        tensor(-0.4613)
    """

    activation = "softmax"
    memory: Tensor

    def __init__(self, lamb: float = 3.0, beta: float = 0.7, reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        check_input(0 <= beta < 1, f"ELRLoss requires beta in [0, 1); got {beta}")
        self.lamb = lamb
        self.beta = beta

    def setup(self, num_samples: int, num_classes: int) -> None:
        self.register_buffer("memory", torch.zeros(num_samples, num_classes))

    def forward(self, logits: Tensor, target: Tensor, index: Tensor) -> Tensor:
        check_setup(self, "memory")
        log_probs = logits.float().log_softmax(1)
        clamped = log_probs.exp().clamp(1e-4, 1 - 1e-4)
        memory = self.memory[index].lerp((clamped / clamped.sum(1, keepdim=True)).detach(), 1 - self.beta)
        self.memory[index] = memory
        regularizer = (1 - (memory * clamped).sum(1)).log()
        return self.reduce_losses(self.lamb * regularizer - gather_target(log_probs, target))
