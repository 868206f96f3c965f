"""Parameter groups and schedules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from timm.optim import param_groups_layer_decay, param_groups_weight_decay
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from lightning_modules.networks.network import find_networks
from noisyderm.errors import InputError
from noisyderm.optimization import create_cosine_schedule

_FULL_DECAY = 1.0  # a multiple of the optimiser's weight decay, which is known only once it is built


def _call_factory[Result](factory: Callable[[Any], Result], argument: Any, setting: str) -> Result:
    try:
        return factory(argument)
    except ValueError as error:
        raise InputError(f"model.{setting}: {error}") from error


@dataclass
class Optimization:
    """How the networks are trained. ``NoisyClassifier`` documents each setting."""

    optimizer: OptimizerCallable
    layer_decay: float
    head_lr_scale: float
    scheduler: LRSchedulerCallable | None
    warmup: float
    interval: str | None = None
    ema_decay: float = 0.0
    mixup: float = 0.0
    compile: bool | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.ema_decay < 1:
            raise InputError(f"ema_decay must be in [0, 1), not {self.ema_decay}")
        if not 0 <= self.warmup <= 1:
            raise InputError(f"warmup must be in [0, 1], not {self.warmup}")
        if self.mixup < 0:
            raise InputError(f"mixup must be at least 0, not {self.mixup}")
        if not callable(self.optimizer):
            raise InputError("optimizer is empty: name a class such as torch.optim.AdamW, or leave the key out")

    def _build_parameter_groups(self, module: nn.Module) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = []
        for network in find_networks(module).values():
            excluded: set[str] = getattr(network.backbone, "no_weight_decay", set)()
            groups += param_groups_layer_decay(network.backbone, _FULL_DECAY, excluded, layer_decay=self.layer_decay)
            for layer in (network.hidden, network.output):
                head_groups = param_groups_weight_decay(layer, _FULL_DECAY)
                groups += [group | {"lr_scale": self.head_lr_scale} for group in head_groups]
        grouped = {weights for group in groups for weights in group["params"]}
        others = [weights for weights in module.parameters() if weights.requires_grad and weights not in grouped]
        groups.append({"params": others, "weight_decay": 0.0, "lr_scale": self.head_lr_scale})
        return [group for group in groups if group["params"]]

    def create_optimizer(self, module: nn.Module) -> Optimizer:
        """Create the optimiser of every parameter that takes a gradient, including a loss's.

        Biases, norms and parameters outside the networks get no weight decay. The learning rate is multiplied by
        ``layer_decay`` for each layer toward the input.
        """
        optimizer = _call_factory(self.optimizer, self._build_parameter_groups(module), "optimizer")
        defaults = optimizer.defaults
        for group in optimizer.param_groups:
            group["lr"] *= group.pop("lr_scale")
            group["weight_decay"] *= defaults.get("weight_decay", 0.0)
            if isinstance(optimizer, Adam | AdamW | SGD) and defaults["fused"] is None and defaults["foreach"] is None:
                group["fused"] = True  # the fastest kernel, unless the user has chosen one
        return optimizer

    def configure_optimizers(self, module: nn.Module, trainer: Trainer, is_new_run: bool) -> Any:
        optimizer = self.create_optimizer(module)
        if self.scheduler is None:
            schedule = create_cosine_schedule(optimizer, self.warmup, trainer.estimated_stepping_batches)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
        rates = [group["lr"] for group in optimizer.param_groups]
        scheduler = _call_factory(self.scheduler, optimizer, "scheduler")
        if isinstance(scheduler, ReduceLROnPlateau):
            raise InputError("model.scheduler ReduceLROnPlateau steps after the checkpoint, so it would not resume")
        if isinstance(scheduler, OneCycleLR | CyclicLR) and optimizer.defaults["lr"]:
            _restore_layer_scales(scheduler, [rate / optimizer.defaults["lr"] for rate in rates])
        interval = self._resolve_interval(scheduler, trainer, is_new_run)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": interval}}

    def _resolve_interval(self, scheduler: LRScheduler, trainer: Trainer, is_new_run: bool) -> str:
        if not isinstance(scheduler, OneCycleLR):
            return self.interval or ("step" if isinstance(scheduler, CyclicLR) else "epoch")
        lengths = {"step": trainer.estimated_stepping_batches, "epoch": trainer.max_epochs}
        for interval, length in lengths.items():
            if scheduler.total_steps == length and self.interval in (None, interval):
                return interval
        if is_new_run and not getattr(trainer, "fast_dev_run", False):
            interval = self.interval or "step"
            mismatch = f"has {scheduler.total_steps} steps, but this run has {lengths[interval]} {interval}s"
            raise InputError(f"OneCycleLR's cycle {mismatch}; give --model.scheduler.total_steps {lengths[interval]}")
        return self.interval or "epoch"  # under fast_dev_run, or to resume a run that stepped by epoch


def _restore_layer_scales(scheduler: OneCycleLR | CyclicLR, scales: list[float]) -> None:
    """Reapply ``layer_decay`` and ``head_lr_scale``, since these schedulers give all groups one learning rate."""
    groups = scheduler.optimizer.param_groups
    if len({group["lr"] for group in groups}) > 1:  # the user has listed a rate for each
        return
    for group, scale in zip(groups, scales, strict=True):
        group |= {name: group[name] * scale for name in ("lr", "initial_lr", "max_lr", "min_lr") if name in group}
    for name in {"base_lrs", "max_lrs"} & vars(scheduler).keys():
        setattr(scheduler, name, [rate * scale for rate, scale in zip(getattr(scheduler, name), scales, strict=True)])
