"""What a run writes into its directory besides checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager

import pandas as pd
import yaml
from filelock import FileLock, Timeout
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from datamodules import NoisyDataModule
from lightning_modules.callbacks.history import History
from noisyderm.errors import InputError
from noisyderm.io.spreadsheets import write_csv
from noisyderm.io.storage import write_text
from studies.runs.run_directory import RunDirectory
from studies.runs.settings import Config

_TRAIN_METRICS = ("loss", "memorised", "corrected", "restored", "restored_truly_missing")


@contextmanager
def open_run_directory(run: RunDirectory, config: Config, data: NoisyDataModule) -> Iterator[None]:
    """Hold the run directory's lock, and write the config and the labels if it is new."""
    run.checkpoints.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run.path / ".lock").acquire(timeout=3)
    except Timeout:
        raise InputError(f"Another process is training in {run.path}") from None
    with lock:
        if not run.labels.exists():
            write_text(run.config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
            if data.image_list.skipped:
                write_csv(pd.DataFrame({"fault": data.image_list.skipped}), run.path / "left_out.csv")
            table = data.table[["image", "split", "group"]].copy()
            for column in ("original", "given"):
                table[f"{column}_label"] = data.decode_labels(column)
            write_csv(table.assign(verified=data.table["verified"].astype(int)), run.labels)
        yield


class Recorder(Checkpoint):
    """Updates metrics.csv and prints each epoch's metrics. As a ``Checkpoint``, it runs after the module's hook."""

    def __init__(self, run: RunDirectory, history: History, monitor: str) -> None:
        self.run = run
        self.history = history
        self.printed_metrics = [*(f"train/{name}" for name in _TRAIN_METRICS), "loss/lambda", monitor]

    def write_metrics(self) -> None:
        write_csv(pd.DataFrame(self.history.rows), self.run.metrics)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.history.add_user_metrics(trainer)
        if trainer.is_global_zero:
            self.write_metrics()
            row = self.history.rows[-1]
            names = [name for name in self.printed_metrics if row.get(name) is not None]
            metrics = "  ".join(f"{name} {row[name]:.{0 if 'restored' in name else 3}f}" for name in names)
            total = f"/{trainer.max_epochs}" if (trainer.max_epochs or -1) > 0 else ""
            module.print(f"epoch {trainer.current_epoch + 1:>3}{total}  {metrics}")
