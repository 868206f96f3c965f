"""Invalid study files raise InputError, although the libraries that read them raise a plain ValueError."""

from pathlib import Path

import pytest

from noisyderm.errors import InputError
from studies.sweep.launchers import run_slurm_trials
from studies.sweep.study_file import read_study


def test_value_that_contradicts_its_tag_is_rejected(tmp_path: Path) -> None:
    path = tmp_path / "study.yaml"
    path.write_text("base: !!int abc")
    with pytest.raises(InputError, match="cannot be read"):
        read_study(path)


def test_unknown_slurm_parameter_is_rejected(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    submitit = pytest.importorskip("submitit")
    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", lambda self: 1)  # as if srun were installed
    with pytest.raises(InputError, match=r"slurm section is invalid.*partiton"):
        next(run_slurm_trials([], {"partiton": "gpu"}, tmp_path))
