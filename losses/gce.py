from torch import Tensor

from losses.base import PROBABILITY_FLOOR, Reduction, SoftmaxLoss, check_input


class GCELoss(SoftmaxLoss):
    """Generalised cross-entropy, ``(1 - u ** q) / q``.

    Zhang and Sabuncu, NeurIPS 2018, https://arxiv.org/abs/1805.07836.

    Args:
        q: Near 0 it is cross-entropy; 1 is the mean absolute error.

    Example:
        >>> GCELoss()(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0]))  # (1 - 0.8 ** 0.7) / 0.7
        tensor(0.2066)
    """

    def __init__(self, q: float = 0.7, reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        check_input(0 < q <= 1, f"GCELoss requires q in (0, 1]; got {q}")
        self.q = q

    def compute_label_losses(self, log_probs: Tensor) -> Tensor:
        return (1 - log_probs.exp().clamp_min(PROBABILITY_FLOOR) ** self.q) / self.q
