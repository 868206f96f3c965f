"""Optimisation routines that training, noise estimation and calibration share."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from noisyderm.errors import InputError


@torch.enable_grad()
def minimize_loss(compute_loss: Callable[[], Tensor], parameters: Sequence[Tensor], max_iterations: int) -> float:
    """Minimise ``compute_loss`` over ``parameters`` in place with L-BFGS, and return the final loss."""
    optimizer = torch.optim.LBFGS(parameters, max_iter=max_iterations, line_search_fn="strong_wolfe")

    def evaluate_closure() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss

    optimizer.step(evaluate_closure)
    return compute_loss().item()


def choose_batch_size(row_count: int, max_batch_size: int = 256) -> int:
    """Return the power of two that gives about 32 steps per epoch, within 16 to ``max_batch_size``."""
    return int(np.clip(2 ** np.round(np.log2(row_count / 32)), 16, max_batch_size))


def create_cosine_schedule(optimizer: Optimizer, warmup: float, total_steps: float) -> LambdaLR:
    """Create a cosine decay that follows a linear warm-up over the fraction ``warmup`` of ``total_steps``."""
    if not 0 <= total_steps < math.inf:
        raise InputError("The default schedule needs trainer.max_epochs or trainer.max_steps; or set model.scheduler")
    warmup_steps = round(warmup * total_steps)

    def compute_factor(step: int) -> float:
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        return (1 + math.cos(math.pi * min(1, (step - warmup_steps) / max(1, total_steps - warmup_steps)))) / 2

    return LambdaLR(optimizer, compute_factor)
