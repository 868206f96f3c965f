"""Asymmetric losses, least at the most frequent label (Zhou et al., ICML 2021, https://arxiv.org/abs/2106.03110)."""

from torch import Tensor

from losses.base import Reduction, SoftmaxLoss, check_input


class AGCELoss(SoftmaxLoss):
    """Asymmetric generalised cross-entropy, ``((a + 1) ** q - (a + u) ** q) / q`` (Zhou et al., ICML 2021).

    Example:
        >>> AGCELoss()(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0]))  # (1.6 ** 0.6 - 1.4 ** 0.6) / 0.6
        tensor(0.1701)
    """

    def __init__(self, a: float = 0.6, q: float = 0.6, reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        check_input(a > 0 and q > 0, f"AGCELoss requires a > 0 and q > 0; got a={a} and q={q}")
        self.a = a
        self.q = q

    def compute_label_losses(self, log_probs: Tensor) -> Tensor:
        return ((self.a + 1) ** self.q - (self.a + log_probs.exp()) ** self.q) / self.q


class AULLoss(SoftmaxLoss):
    """Asymmetric unhinged loss, ``((a - u) ** p - (a - 1) ** p) / p`` (Zhou et al., ICML 2021).

    Example:
        >>> AULLoss()(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0]))  # (4.7 ** 3 - 4.5 ** 3) / 3
        tensor(4.2327)
    """

    def __init__(self, a: float = 5.5, p: float = 3.0, reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        check_input(a > 1 and p > 0, f"AULLoss requires a > 1 and p > 0; got a={a} and p={p}")
        self.a = a
        self.p = p

    def compute_label_losses(self, log_probs: Tensor) -> Tensor:
        return ((self.a - log_probs.exp()) ** self.p - (self.a - 1) ** self.p) / self.p


class AELLoss(SoftmaxLoss):
    """Asymmetric exponential loss, ``exp(-u / a)`` (Zhou et al., ICML 2021).

    Example:
        >>> AELLoss()(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0]))  # exp(-0.8 / 2.5)
        tensor(0.7261)
    """

    def __init__(self, a: float = 2.5, reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        check_input(a > 0, f"AELLoss requires a > 0; got {a}")
        self.a = a

    def compute_label_losses(self, log_probs: Tensor) -> Tensor:
        return (-log_probs.exp() / self.a).exp()


class AMSELoss(SoftmaxLoss):
    """Mean squared error against ``a`` times the one-hot label, the passive half of JAL.

    Wang et al., ICCV 2025, https://arxiv.org/abs/2507.17692.

    Example:
        >>> AMSELoss(a=2.0)(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0]))  # (1.2 ** 2 + 0.2 ** 2) / 2
        tensor(0.7400)
    """

    def __init__(self, a: float = 30.0, reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        self.a = a

    def compute_label_losses(self, log_probs: Tensor) -> Tensor:
        probs = log_probs.exp()
        return (probs.square().sum(1, keepdim=True) - 2 * self.a * probs + self.a**2) / probs.shape[1]
