"""One finished run in a report. Its files are read on first use."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from studies.attack.record import AttackResult
from studies.runs.results.record import RunResult
from studies.runs.run_directory import RunDirectory
from studies.runs.settings import Config, read_config
from studies.runs.stored.predictions import read_predictions


@dataclass(eq=False)
class Run:
    directory: RunDirectory
    result: RunResult
    labels: dict[str, str] = field(default_factory=dict)  # by axis, if it is a trial of a sweep

    def get_score(self, metric: str, checkpoint: str = "last", split: str = "test") -> float:
        """Return NaN for a score that is undefined or was not stored."""
        if split not in self.result.scores_by_split:
            return np.nan
        scores = self.result.scores_by_split[split][checkpoint]
        value = scores["balanced_rule"]["balanced_accuracy"] if metric == "balanced_rule" else scores[metric]
        return np.nan if value is None else value

    @cached_property
    def config(self) -> Config:
        return read_config(self.directory.config)

    @cached_property
    def history(self) -> pd.DataFrame:
        return pd.read_csv(self.directory.metrics, index_col="epoch")

    @cached_property
    def attacks(self) -> AttackResult | None:
        return AttackResult.read(self.directory.attacks) if self.directory.attacks.exists() else None

    @cached_property
    def test_predictions(self) -> tuple[pd.DataFrame, np.ndarray]:
        return read_predictions(self.directory, "test", self.result.data.classes)
