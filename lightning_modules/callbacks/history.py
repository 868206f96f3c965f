"""The training and validation metrics of a run, one row an epoch."""

import time
from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_modules.batches import get_training_data
from lightning_modules.callbacks.evaluation import Evaluation
from lightning_modules.tasks import Task


class History(Callback):
    """Collects each epoch's metrics without a host synchronisation inside a step.

    This is the only part of training that sees the original labels.
    """

    def __init__(self, task: Task, evaluation: Evaluation, loss_name: str) -> None:
        self.task = task
        self.evaluation = evaluation
        self.loss_name = loss_name
        self.rows: list[dict[str, Any]] = []
        self.steps: dict[str, list[Tensor]] = defaultdict(list)
        self.val_scores: dict[str, float | None] = {}
        self.logged_keys: set[str] = set()
        self.start_time = self.train_seconds = self.learning_rate = 0.0

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.current_epoch == 0:
            self.rows = []
            self.steps.clear()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self.steps:
            self.start_time = time.perf_counter()
            self.val_scores = {}
            self.learning_rate = max(group["lr"] for group in trainer.optimizers[0].param_groups)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.steps["images"].append(torch.tensor([len(batch["inputs"]) * trainer.world_size]))
        if outputs and "loss" in outputs:  # Lightning has divided it by accumulate_grad_batches
            self.steps["loss"].append(outputs["loss"].view(1) * trainer.accumulate_grad_batches)
        for name in ("logits", "target", "index", "corrected"):
            if outputs and outputs.get(name) is not None:
                self.steps[name].append(outputs[name].detach())

    def _check_finite_loss(self, trainer: Trainer) -> None:
        if "loss" in self.steps and not torch.cat(self.steps["loss"]).isfinite().all():
            raise FloatingPointError(
                f"The loss {self.loss_name} became NaN or infinite in epoch {trainer.current_epoch + 1};"
                " check its settings and the learning rate"
            )

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._check_finite_loss(trainer)
        self.train_seconds = time.perf_counter() - self.start_time

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.start_time = time.perf_counter() - self.train_seconds  # validation is not training time
        self.val_scores = self.task.flatten_scores(self.evaluation.scores, "val")

    def _compute_label_metrics(self, trainer: Trainer, steps: dict[str, Tensor]) -> dict[str, Tensor]:
        if "logits" not in steps:
            return {}
        if data := get_training_data(trainer):
            given, original = (data.get_train_labels(column)[steps["index"]] for column in ("given", "original"))
        else:
            given = original = self.task.encode_hard_targets(steps["target"])
        labelled = given.view(len(given), -1)[:, 0] >= 0
        corrected = None
        if "corrected" in steps and len(steps["corrected"]) == len(given):  # unless only some steps reported it
            corrected = self.task.encode_soft_targets(steps["corrected"])[labelled]
        return self.task.score_training(steps["logits"][labelled], given[labelled], original[labelled], corrected)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.steps:  # resumed at the end of this epoch
            return
        self._check_finite_loss(trainer)
        steps = {name: torch.cat(parts).cpu() for name, parts in self.steps.items()}
        seconds = time.perf_counter() - self.start_time
        self.steps.clear()
        row: dict[str, Any] = {"train/loss": steps["loss"].mean()} if "loss" in steps else {}
        row |= {f"train/{name}": value for name, value in self._compute_label_metrics(trainer, steps).items()}
        diagnostics = module.diagnostics(trainer.current_epoch)  # type: ignore[operator]
        row |= {f"loss/{name}": value for name, value in diagnostics.items() if torch.as_tensor(value).dim() == 0}
        row |= {"lr": self.learning_rate, "train/images_per_second": steps["images"].sum() / seconds}
        row = {name: float(value) for name, value in row.items()}
        module.log_dict(row)
        self.logged_keys |= set(row)
        self.rows.append({"epoch": trainer.current_epoch, **row, **self.val_scores})

    def add_user_metrics(self, trainer: Trainer) -> None:
        """Add what user code logged to the last row, after the module's hook. Skip stale validation values."""
        row = self.rows[-1]
        for name in sorted(trainer.callback_metrics.keys() - row.keys() - self.logged_keys):
            if (self.val_scores or not name.startswith("val")) and not self.evaluation.is_alias(trainer, name):
                row[name] = float(trainer.callback_metrics[name])

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]
