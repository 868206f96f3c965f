"""A run's last and best checkpoint, and how every checkpoint is written."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning_utilities import apply_to_collection

from lightning_modules.checkpoints import Checkpoint, CheckpointMetadata, get_metadata, read_checkpoint
from noisyderm.errors import InputError
from noisyderm.io.storage import write_atomically
from studies.runs.run_directory import RunDirectory

_LARGE_PARAMETER_COUNT = 5_000_000  # trained parameters; with AdamW's state, 60 MB
_SAVE_INTERVAL_SECONDS = 30


class LastCheckpoint(ModelCheckpoint):
    """Saves after each epoch, unless the network is large and its epochs are short: saving would dominate the run.

    ``save_last`` is no substitute: with a monitor, it holds the best epoch.
    """

    def __init__(self, run: RunDirectory) -> None:
        super().__init__(run.checkpoints, "last", enable_version_counter=False, save_on_train_epoch_end=True)
        self.saved_at = -math.inf

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        is_at_limit = trainer.current_epoch + 1 == trainer.max_epochs or trainer.global_step == trainer.max_steps
        parameter_count = sum(weights.numel() for weights in module.parameters() if weights.requires_grad)
        is_due = time.monotonic() - self.saved_at >= _SAVE_INTERVAL_SECONDS
        is_small = parameter_count < _LARGE_PARAMETER_COUNT
        if is_at_limit or trainer.should_stop or is_small or trainer.strategy.broadcast(is_due):
            super().on_train_epoch_end(trainer, module)
            self.saved_at = time.monotonic()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.saved_at > -math.inf:  # a later callback may have stopped the run; a saved step is not saved again
            super().on_train_epoch_end(trainer, module)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Ignore the stored paths: the run directory may have moved."""

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: Checkpoint) -> None:
        checkpoint |= CheckpointMetadata(stopped_early=trainer.should_stop).dump_keys()

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: Checkpoint) -> None:
        metadata = get_metadata(checkpoint)
        trainer.should_stop = metadata.stopped_early
        if trainer.max_steps != -1:
            # Lightning would treat the finished epoch as unfinished, and count it twice.
            loop = checkpoint["loops"]["fit_loop"]
            for counts in loop["epoch_progress"].values():
                counts["completed"] = counts["processed"]
            batches = loop["epoch_loop.batch_progress"]
            batches |= {"current": dict.fromkeys(batches["current"], 0), "is_last_batch": False}
        if not metadata.optimizes_loss_parameters:  # the stored optimiser state has no entry for them
            module.get_submodule("loss").requires_grad_(False)


class BestCheckpoint(ModelCheckpoint):
    """Saves after each validation with the best score so far, also after a resume in a moved run directory."""

    def __init__(self, run: RunDirectory, monitor: str, mode: str) -> None:
        options: dict[str, Any] = {"enable_version_counter": False, "save_on_train_epoch_end": False}
        super().__init__(run.checkpoints, "best", monitor, mode=mode, save_weights_only=True, **options)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (score := state_dict["best_model_score"]) is not None:
            self.best_model_path = self.kth_best_model_path = self.format_checkpoint_name({})
            self.best_model_score = self.kth_value = score
            self.best_k_models = {self.best_model_path: score}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self.monitor not in trainer.callback_metrics:
            logged = ", ".join(name for name in trainer.callback_metrics if name.startswith("val"))
            raise InputError(f"model.monitor is {self.monitor}, but validation logs only {logged}")
        super().on_validation_end(trainer, pl_module)


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    with write_atomically(path) as partial, partial.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # torch hides a full disk behind an error about its zip format
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
        file.flush()
        if classes := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            raise InputError(f"A loss, scheduler or callback has state that weights_only cannot load: {classes}")


class CheckpointWriter(TorchCheckpointIO):
    """Writes atomically, and adds ``metadata`` to each checkpoint.

    The run's last and best are written while the next epoch trains, and without the tensors in ``omitted_keys``.
    """

    def __init__(self, run: RunDirectory, metadata: CheckpointMetadata, omitted_keys: set[str]) -> None:
        self.run_paths = [run.get_checkpoint_path(name).resolve() for name in ("last", "best")]
        self.metadata = metadata
        self.omitted_keys = omitted_keys
        self.executor = ThreadPoolExecutor(1)
        self.pending: dict[Path, Future] = {}

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        path = Path(path).resolve()
        checkpoint = checkpoint | self.metadata.dump_keys()
        if path not in self.run_paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_checkpoint(checkpoint, path)
            return
        if path in self.pending:
            self.teardown()
        state = {name: value for name, value in checkpoint["state_dict"].items() if name not in self.omitted_keys}
        checkpoint["state_dict"] = state
        snapshot = apply_to_collection(checkpoint, torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))
        self.pending[path] = self.executor.submit(self._write_in_order, snapshot, path, list(self.pending.values()))

    @staticmethod
    def _write_in_order(checkpoint: Checkpoint, path: Path, earlier_writes: list[Future]) -> None:
        for write in earlier_writes:  # a resume from this last.ckpt would not rewrite a best.ckpt that failed
            write.result()
        write_checkpoint(checkpoint, path)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Checkpoint:
        return read_checkpoint(path)

    def teardown(self) -> None:
        """Wait for the pending writes, and raise their error."""
        writes = list(self.pending.values())
        self.pending.clear()
        for write in writes:
            write.result()
