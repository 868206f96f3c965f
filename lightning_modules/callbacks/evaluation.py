"""Scores of a whole split, in which each image counts once on any number of devices."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_modules.batches import Batch
from lightning_modules.distributed import gather_rows
from lightning_modules.tasks import Task
from noisyderm.errors import InputError
from noisyderm.statistics.metrics import Scores


def check_finite_outputs(outputs: Tensor) -> None:
    if not outputs.isfinite().all():  # they would score an AUROC of 0.5
        raise FloatingPointError("The network's outputs are NaN or infinite: its training has diverged")


def _infer_row_indices(loader: Any, row_count: int, trainer: Trainer) -> Tensor:
    """Number the rows of batches without ``index``. A DistributedSampler interleaves, and pads with the first rows."""
    indices = torch.arange(row_count) * trainer.world_size + trainer.global_rank
    sampler = getattr(loader[0] if isinstance(loader, list | tuple) else loader, "sampler", None)
    return indices % len(sampler.dataset) if isinstance(sampler, DistributedSampler) else indices  # type: ignore[arg-type]


class Evaluation(Callback):
    """Holds the ``probabilities`` and ``scores`` of the split that was evaluated last.

    Validation during training also sets the module's ``class_prior``, its mean predicted probabilities.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        self.batches: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self.probabilities = torch.empty(0)
        self.scores: Scores = {}
        self.aliases: dict[str, Tensor] = {}
        self.updates_class_prior = False  # whether validation outside training sets class_prior too

    def add_batch(self, logits: Tensor, batch: Batch) -> None:
        self.batches.append((logits, batch["target"], batch.get("index")))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.batches = []

    on_test_start = on_validation_start

    def _score_split(self, trainer: Trainer, module: LightningModule, split: str, loader: Any) -> None:
        if not self.batches:
            raise InputError("An overridden validation_step or test_step must call the method that it overrides")
        logit_parts, target_parts, index_parts = zip(*self.batches, strict=True)
        self.batches = []
        logits = torch.cat(logit_parts)
        index = _infer_row_indices(loader, len(logits), trainer) if index_parts[0] is None else torch.cat(index_parts)
        logits, target = gather_rows(index, [logits, torch.cat(target_parts)], trainer.world_size)
        check_finite_outputs(logits)
        self.probabilities = self.task.activation.compute_probabilities(logits)
        class_prior = module.get_buffer("class_prior")
        is_fitting = trainer.state.fn == "fit"
        if (is_fitting and not trainer.sanity_checking) or (split == "val" and self.updates_class_prior):
            class_prior.copy_(self.probabilities.mean(0).clamp_min(1e-6))
        self.scores = self.task.score_logits(logits, target, class_prior.cpu())
        if not is_fitting:  # in training, a mean over the classes that are present still ranks the epochs
            self.scores = self.task.mark_untested_classes(self.scores)
        values = self.task.flatten_scores(self.scores, split)
        module.log_dict({key: value for key, value in values.items() if value is not None})

    def is_alias(self, trainer: Trainer, key: str) -> bool:
        return trainer.callback_metrics[key] is self.aliases.get(key)

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Score the split. A callback that monitors ``val_NAME`` reads ``val/NAME``, unless user code logs that key."""
        self._score_split(trainer, module, "val", trainer.val_dataloaders)
        monitors = [getattr(callback, "monitor", None) for callback in trainer.callbacks]  # type: ignore[attr-defined]
        for key, value in self.task.flatten_scores(self.scores, "val").items():
            alias = key.replace("/", "_", 1)
            is_monitored = value is not None and alias in monitors
            if is_monitored and (alias not in trainer.callback_metrics or self.is_alias(trainer, alias)):
                trainer.callback_metrics[alias] = self.aliases[alias] = torch.tensor(value)  # bypasses the loggers

    def on_test_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._score_split(trainer, module, "test", trainer.test_dataloaders)
