"""Fitting a calibration and a threshold, and reading them from a decision file."""

import json

import numpy as np
import pytest
import torch
from support import TESTS

from noisyderm.errors import InputError
from noisyderm.statistics.activations import Softmax
from noisyderm.statistics.operating_point import (
    OperatingPoint,
    compute_min_positive_count,
    fit_calibration,
    fit_threshold,
)
from studies.decision.scores import DecisionResult


@pytest.mark.parametrize("positive_count", [29, 60, 300])
def test_threshold_reaches_sensitivity_at_confidence(positive_count):
    rng = np.random.default_rng(0)
    sensitivities = np.array(
        [1 - fit_threshold(rng.random(positive_count), np.arange(positive_count), 0.9, 0.95) for _ in range(600)]
    )  # of uniform risks
    assert 0.93 < (sensitivities >= 0.9).mean() < 0.995 and compute_min_positive_count(0.9, 0.95) == 29


def test_threshold_counts_each_group_once():
    risks = np.random.default_rng(0).random(40)
    assert fit_threshold(risks.repeat(10), np.arange(40).repeat(10), 0.9, 0.95) == fit_threshold(
        risks, np.arange(40), 0.9, 0.95
    )


def test_calibration_inverts_known_distortion():
    torch.manual_seed(0)
    logits = 2 * torch.randn(20_000, 3)
    is_class = torch.eye(3)[torch.multinomial(logits.softmax(1), 1)[:, 0]]
    scale, shifts = fit_calibration(
        (2 * logits + torch.tensor([2.0, 0, 0])).softmax(1), is_class, torch.ones(20_000), Softmax()
    )
    assert [scale, shifts[0] - shifts[1], shifts[1] - shifts[2]] == pytest.approx([0.5, -1, 0], abs=0.06)


DECISION_PATH = TESTS / "fixtures/format-2/frozen-run/decision.json"


def test_decision_record_preserves_stored_content(tmp_path):
    DecisionResult.read(DECISION_PATH).write(tmp_path / "decision.json")
    assert (tmp_path / "decision.json").read_text() == DECISION_PATH.read_text()


@pytest.mark.parametrize(
    ("key", "value"),
    [("threshold", np.nan), ("scale", np.inf), ("shifts", [0, np.nan, 0]), ("shifts", [0]), ("positive", ["SCC"])],
)
def test_invalid_decision_field_is_rejected_by_name(tmp_path, key, value):
    path = tmp_path / "decision.json"
    path.write_text(json.dumps(json.loads(DECISION_PATH.read_text()) | {key: value}))
    with pytest.raises(InputError, match=f"is not a valid .*{key}"):
        OperatingPoint.read(path)
