from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn import functional

from lightning_modules.tasks import Task
from losses.calling import HELD_OUT_KEYS


def _mix_pairs(values: Tensor, partners: Tensor, weights: Tensor) -> Tensor:
    values = values / 255 if values.dtype == torch.uint8 else values.float()
    return torch.lerp(values[partners], values, weights.view(-1, *[1] * (values.dim() - 1)))


class Mixup(Callback):
    """Mixes each sample and its target with its neighbour's (Zhang et al., https://arxiv.org/abs/1710.09412).

    A sample keeps the larger weight, so ``index`` still identifies it. Batches are shuffled, so neighbours are random
    pairs, and the same pairs on any number of devices if each gets an even number of samples.
    """

    def __init__(self, alpha: float, task: Task) -> None:
        self.alpha = alpha
        self.task = task

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self.alpha:
            return
        size = len(batch["inputs"])
        samples = np.random.beta(self.alpha, self.alpha, (trainer.world_size, size))[trainer.global_rank]
        weights = torch.tensor(np.maximum(samples, 1 - samples)).float().to(module.device, non_blocking=True)
        partners = (torch.arange(size, device=module.device) ^ 1).clamp_max(size - 1)
        batch["target"] = self.task.encode_soft_targets(batch["target"])
        if batch.keys() >= set(HELD_OUT_KEYS):  # the new likelihood turns the mixed prior into the mixed posterior
            priors = batch["held_out"].clamp_min(1e-20)
            posteriors = functional.normalize(priors * batch["likelihood"], p=1, eps=0)
            batch["held_out"] = _mix_pairs(priors, partners, weights)
            batch["likelihood"] = _mix_pairs(posteriors, partners, weights) / batch["held_out"]
        for name in batch.keys() & {"inputs", "other_inputs", "target"}:
            batch[name] = _mix_pairs(batch[name], partners, weights)
