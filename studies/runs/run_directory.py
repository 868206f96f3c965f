"""The files of one run."""

import secrets
from datetime import datetime
from pathlib import Path
from typing import Self

from noisyderm.errors import InputError
from studies.runs.results.record import RunResult


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.labels = path / "labels.csv"
        self.schema = path / "schema.json"
        self.metrics = path / "metrics.csv"
        self.result = path / "result.json"
        self.attacks = path / "attacks.json"
        self.checkpoints = path / "checkpoints"
        self.wandb_id = path / "wandb" / "id.txt"

    @classmethod
    def create_unique(cls, parent: str | Path) -> Self:
        return cls(Path(parent) / f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}")

    @classmethod
    def find_all(cls, directory: Path) -> list[Self]:
        configs = sorted(directory.rglob("config.yaml"))
        return [cls(path.parent) for path in configs if (path.parent / "labels.csv").exists()]

    @classmethod
    def find_finished(cls, directory: Path) -> Self | None:
        return next((run for run in cls.find_all(directory) if run.result.exists()), None)

    def get_predictions_path(self, split: str = "test") -> Path:
        return self.path / f"{split}_predictions.csv"

    def get_checkpoint_path(self, name: str = "last") -> Path:
        return self.checkpoints / f"{name}.ckpt"

    def check_finished(self) -> None:
        if not self.result.exists():
            raise InputError(f"{self.path} is not the directory of a finished run: it has no result.json")

    def read_result(self) -> RunResult:
        return RunResult.read(self.result)
