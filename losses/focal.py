import torch
from torch import Tensor

from losses.base import Reduction, SoftmaxLoss, check_input, compute_focal_weight


class FocalLoss(SoftmaxLoss):
    """Focal loss, ``-alpha_y (1 - u) ** gamma ln u`` (Lin et al., ICCV 2017, https://arxiv.org/abs/1708.02002).

    Args:
        gamma: Focusing exponent, which down-weights easy samples; 0 gives cross-entropy.
        alpha: One weight for each class. The mean still divides by the batch size.
        detach_weight: Pass no gradient through ``(1 - u) ** gamma``.

    Example:
        >>> FocalLoss(gamma=2.0)(torch.zeros(1, 2), torch.tensor([0]))  # -0.5 ** 2 * ln 0.5
        tensor(0.1733)
    """

    alpha: Tensor | None

    def __init__(
        self,
        gamma: float = 0.5,
        alpha: list[float] | None = None,
        detach_weight: bool = False,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(reduction)
        check_input(gamma >= 0, f"FocalLoss requires gamma >= 0; got {gamma}")
        self.gamma = gamma
        self.detach_weight = detach_weight
        self.register_buffer("alpha", None if alpha is None else torch.as_tensor(alpha).float(), persistent=False)

    def compute_label_losses(self, log_probs: Tensor) -> Tensor:
        weight = compute_focal_weight(log_probs.detach() if self.detach_weight else log_probs, self.gamma)
        if self.alpha is not None:
            count = log_probs.shape[1]
            check_input(len(self.alpha) == count, f"FocalLoss has {len(self.alpha)} alphas for {count} classes")
            weight = weight * self.alpha
        return -weight * log_probs
