"""Losses composed of other losses. Each component keeps its ``reduction``."""

from typing import Any

import torch
from torch import Tensor, nn

from losses.base import check_input, check_setup
from losses.calling import Loss, LossCall, LossOutput, pack_output, transform_other_logits


class WeightedSum(nn.Module):
    """A weighted sum of losses, such as SCE, NCE + RCE, ANL or JAL.

    Pairs such as NCE + RCE are from Ma et al., ICML 2020, https://arxiv.org/abs/2006.13554.

    Args:
        losses: The terms.
        weights: One for each term; all 1 by default.

    Example:
        >>> from losses import NCELoss, RCELoss
        >>> loss = WeightedSum([NCELoss(), RCELoss(log_zero=-4.0)], weights=[1.0, 0.5])
        >>> loss(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0]))  # 0.1218 + 0.5 * 0.8
        tensor(0.5218)
    """

    def __init__(self, losses: list[Loss], weights: list[float] | None = None) -> None:
        super().__init__()
        weights = [1.0] * len(losses) if weights is None else weights
        check_input(len(losses) > 0, "WeightedSum requires at least one loss; got losses=[]")
        check_input(len(weights) == len(losses), f"WeightedSum has {len(weights)} weights for {len(losses)} losses")
        self.weights = weights
        self.terms = nn.ModuleList(LossCall(loss) for loss in losses)

    def forward(self, logits: Tensor, target: Tensor, epoch: int = 0, **context: Any) -> LossOutput:
        outputs = [term(logits.float(), target, epoch=epoch, **context) for term in self.terms]
        total = torch.stack([weight * value for weight, (value, _) in zip(self.weights, outputs, strict=True)]).sum(0)
        return pack_output(total, next((corrected for _, corrected in outputs if corrected is not None), None))


class Switch(nn.Module):
    """Switches losses at an epoch: a cross-entropy warm-up keeps a robust loss from underfitting rare classes.

    Args:
        before: The loss of the first epochs.
        after: The loss from ``at_epoch`` on. It receives the run's epoch, not the epochs since the switch.
        at_epoch: Counted from 0.

    Example:
        >>> from losses import MAELoss
        >>> loss = Switch(nn.CrossEntropyLoss(), MAELoss(), at_epoch=4)
        >>> logits, target = torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0])
        >>> loss(logits, target, epoch=3), loss(logits, target, epoch=4)  # -ln 0.8, then 1 - 0.8
        (tensor(0.2231), tensor(0.2000))
    """

    def __init__(self, before: Loss, after: Loss, at_epoch: int) -> None:
        super().__init__()
        self.before = LossCall(before)
        self.after = LossCall(after)
        self.at_epoch = at_epoch

    def forward(self, logits: Tensor, target: Tensor, epoch: int, **context: Any) -> LossOutput:
        loss = self.before if epoch < self.at_epoch else self.after
        return pack_output(*loss(logits.float(), target, epoch=epoch, **context))


class LogitAdjustment(nn.Module):
    """Any loss on ``logits + tau * ln(prior)``, so that the raw logits favour no class.

    Menon et al., ICLR 2021, https://arxiv.org/abs/2007.07314.

    Args:
        loss: The loss to adjust.
        tau: Strength; 1 aims at equal class weights.
        prior: Proportion or count of each class. By default, the given labels seen so far are counted;
            noise flattens those counts.

    Example:
        >>> loss = LogitAdjustment(nn.CrossEntropyLoss(), prior=[0.9, 0.1])
        >>> loss(torch.zeros(1, 2), torch.tensor([0]))  # -ln 0.9
        tensor(0.1054)
    """

    activation = "softmax"
    counts: Tensor

    def __init__(self, loss: Loss, tau: float = 1.0, prior: list[float] | None = None) -> None:
        super().__init__()
        check_input(prior is None or min(prior, default=0) > 0, f"LogitAdjustment requires prior > 0; got {prior}")
        self.loss = LossCall(loss)
        self.tau = tau
        self.counts_labels = prior is None
        if prior is not None:
            self.register_buffer("counts", torch.tensor(prior).float())

    def setup(self, num_samples: int, num_classes: int) -> None:
        if self.counts_labels:
            self.register_buffer("counts", torch.ones(num_classes))
        size = len(self.counts)
        check_input(size == num_classes, f"LogitAdjustment's prior has {size} entries for {num_classes} classes")

    def forward(self, logits: Tensor, target: Tensor, epoch: int = 0, **context: Any) -> LossOutput:
        check_setup(self, "counts")
        if self.counts_labels and target.dim() == 2:
            self.counts += target.sum(0)
        elif self.counts_labels:
            self.counts.index_add_(0, target, self.counts.new_ones(len(target)))
        context = transform_other_logits(self._adjust_logits, context)
        return pack_output(*self.loss(self._adjust_logits(logits), target, epoch=epoch, **context))

    def _adjust_logits(self, logits: Tensor) -> Tensor:
        return logits.float() + self.tau * (self.counts / self.counts.sum()).log()
