"""The typed record of result.json: migration, round trip and size."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support import ROOT

from noisyderm.errors import InputError
from noisyderm.statistics.matrices import decode_matrix, encode_matrix
from studies.runs.results.description import describe_noise
from studies.runs.results.formatting import format_noise_estimate
from studies.runs.results.manifest import StudyManifest
from studies.runs.results.record import RunResult

FIXTURES = ROOT / "tests/fixtures"
FORMAT_2 = FIXTURES / "format-2/frozen-run/result.json"


@pytest.mark.parametrize(
    ("record", "path"), [(RunResult, FORMAT_2), (StudyManifest, FIXTURES / "format-2/sweep/study.json")]
)
def test_format_2_round_trips_byte_for_byte(record, path, tmp_path):
    record.read(path).write(tmp_path / "copy.json")
    assert (tmp_path / "copy.json").read_text() == path.read_text()


def test_format_1_is_migrated():
    result = RunResult.read(FIXTURES / "format-1/result.json")
    assert (result.task, result.first_format, list(result.scores_by_split)) == ("single_label", 1, ["test"])
    assert result.data.images == {"train": 138, "val": 15, "test": 27}
    assert result.data.source_identity == result.data.identity


def test_legacy_mean_over_untested_classes_is_discarded():
    stored = json.loads(FORMAT_2.read_text())
    stored["test"]["last"]["recall"]["VASC"] = None
    scores = RunResult.model_validate(stored).test["last"]
    assert scores["balanced_accuracy"] is scores["auroc_macro"] is scores["balanced_rule"]["balanced_accuracy"] is None


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 3}, "upgrade"), ({"data": 1}, "data"), ({"task": "other"}, "task")]
)
def test_invalid_result_raises_input_error(change, message, tmp_path):
    (tmp_path / "result.json").write_text(json.dumps(json.loads(FORMAT_2.read_text()) | change))
    with pytest.raises(InputError, match=f"(: |; ){message}"):
        RunResult.read(tmp_path / "result.json")


def test_noise_of_5000_classes_is_stored_sparsely(tmp_path):
    labels = pd.DataFrame({"original": np.arange(10_000) % 5000, "given": np.arange(10_000) % 4999})
    data = SimpleNamespace(part=lambda _: labels, multi_label=False, classes=range(5000))
    describe_noise(data).write(tmp_path / "noise.json")
    assert (tmp_path / "noise.json").stat().st_size < 300_000
    assert sum(json.loads((tmp_path / "noise.json").read_text())["realised_counts"]["values"]) == 10_000


def test_sparse_noise_estimate_prints_largest_confusion():
    matrix = np.eye(300)
    matrix[7, [7, 9]] = [0.6, 0.4]
    summary = {"noise_rate": 0.01, "noise_rate_interval": [0, 0.1], "noise_matrix": encode_matrix(matrix)}
    assert decode_matrix(summary["noise_matrix"])[7, 9] == 0.4
    assert format_noise_estimate(summary, list(map(str, range(300)))).splitlines()[2].split() == ["7", "→", "9", "0.40"]
