import torch
from torch import Tensor

from losses.base import PROBABILITY_FLOOR, ReducedLoss, Reduction, check_input, gather_target


def compute_forward_corrected_loss(probs: Tensor, target: Tensor, matrix: Tensor) -> Tensor:
    """Return the negative log-likelihood of each given label under the transition matrix ``matrix``."""
    # Not plain indexing, which would read -1 as the last class; and no matrix product in half precision.
    if target.dim() == 1:
        return -(probs * matrix.T.index_select(0, target)).sum(1).clamp_min(PROBABILITY_FLOOR).log()
    with torch.autocast(probs.device.type, enabled=False):
        return -gather_target((probs @ matrix).clamp_min(PROBABILITY_FLOOR).log(), target)


class ForwardCorrection(ReducedLoss):
    """Cross-entropy through a known transition matrix (Patrini et al., CVPR 2017, https://arxiv.org/abs/1609.03683).

    Args:
        matrix: ``matrix[j][k]`` is the probability that true class ``j`` is labelled ``k``.

    Example:
        >>> loss = ForwardCorrection([[0.9, 0.1], [0.3, 0.7]])
        >>> loss(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0]))  # -ln(0.8 * 0.9 + 0.2 * 0.3)
        tensor(0.2485)
    """

    activation = "softmax"
    matrix: Tensor

    def __init__(self, matrix: list[list[float]], reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        for row in matrix:
            check_input(len(row) == len(matrix), f"ForwardCorrection's matrix must be square; got the row {row}")
            is_distribution = min(row) >= 0 and abs(sum(row) - 1) < 1e-3
            check_input(is_distribution, f"ForwardCorrection's matrix rows must be >= 0 and sum to 1; got {row}")
        self.register_buffer("matrix", torch.as_tensor(matrix).float(), persistent=False)

    def setup(self, num_samples: int, num_classes: int) -> None:
        size = len(self.matrix)
        check_input(size == num_classes, f"ForwardCorrection's matrix has {size} rows for {num_classes} classes")

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return self.reduce_losses(compute_forward_corrected_loss(logits.float().softmax(1), target, self.matrix))
