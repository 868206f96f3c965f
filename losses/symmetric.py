"""Losses whose sum over all labels is constant, which makes them tolerate symmetric noise."""

import math

from torch import Tensor

from losses.base import PROBABILITY_FLOOR, Reduction, SoftmaxLoss, check_input, compute_focal_weight


def _normalize_rows(values: Tensor) -> Tensor:
    return values / values.sum(1, keepdim=True)


class MAELoss(SoftmaxLoss):
    """Mean absolute error, halved: ``1 - u`` (Ghosh et al., AAAI 2017, https://arxiv.org/abs/1712.09482).

    Example:
        >>> MAELoss()(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0]))  # 1 - 0.8
        tensor(0.2000)
    """

    def compute_label_losses(self, log_probs: Tensor) -> Tensor:
        return 1 - log_probs.exp()


class RCELoss(MAELoss):
    """Reverse cross-entropy, ``-log_zero * (1 - u)`` (Wang et al., ICCV 2019, https://arxiv.org/abs/1908.06112).

    Args:
        log_zero: The value used for ``ln 0``: ``ln 1e-4`` in the authors' code, -4 in their paper.

    Example:
        >>> RCELoss(log_zero=-4.0)(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0]))  # 4 * (1 - 0.8)
        tensor(0.8000)
    """

    def __init__(self, log_zero: float = math.log(1e-4), reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        check_input(log_zero < 0, f"RCELoss requires log_zero < 0; got {log_zero}")
        self.log_zero = log_zero

    def compute_label_losses(self, log_probs: Tensor) -> Tensor:
        return -self.log_zero * super().compute_label_losses(log_probs)


class NCELoss(SoftmaxLoss):
    """Normalised cross-entropy, ``ln u / sum(ln s)`` (Ma et al., ICML 2020, https://arxiv.org/abs/2006.13554).

    Example:
        >>> NCELoss()(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0]))  # ln 0.8 / (ln 0.8 + ln 0.2)
        tensor(0.1218)
    """

    def compute_label_losses(self, log_probs: Tensor) -> Tensor:
        return _normalize_rows(log_probs)


class NFLLoss(SoftmaxLoss):
    """Normalised focal loss, with the weights detached as in the authors' code.

    Ma et al., ICML 2020, https://arxiv.org/abs/2006.13554.

    Args:
        gamma: Focal exponent.

    Example:
        >>> logits, target = torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0])
        >>> NFLLoss(gamma=1.0)(logits, target)  # 0.2 ln 0.8 / (0.2 ln 0.8 + 0.8 ln 0.2)
        tensor(0.0335)
    """

    def __init__(self, gamma: float = 0.5, reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        self.gamma = gamma

    def compute_label_losses(self, log_probs: Tensor) -> Tensor:
        return _normalize_rows(compute_focal_weight(log_probs.detach(), self.gamma) * log_probs)


class NNCELoss(SoftmaxLoss):
    """Normalised negative cross-entropy, the passive half of ANL.

    Ye et al., NeurIPS 2023; its extended version is https://arxiv.org/abs/2412.02373.

    Args:
        p_min: Floor of the probabilities.

    Example:
        >>> NNCELoss(p_min=0.1)(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0]))  # 1 - ln 8 / (ln 8 + ln 2)
        tensor(0.2500)
    """

    def __init__(self, p_min: float = PROBABILITY_FLOOR, reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        check_input(0 < p_min < 1, f"NNCELoss requires p_min in (0, 1); got {p_min}")
        self.log_floor = math.log(p_min)

    def compute_label_losses(self, log_probs: Tensor) -> Tensor:
        return 1 - _normalize_rows(log_probs.clamp_min(self.log_floor) - self.log_floor)
