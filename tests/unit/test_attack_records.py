"""The subset, settings and stored result of an attack."""

import json

import numpy as np
import pytest
from support import TESTS

from noisyderm.errors import InputError
from studies.attack.command import draw_stratified_subset
from studies.attack.record import AttackResult, AttackSettings


def test_subset_is_stratified_and_seeded():
    labels = np.repeat([0, 1, 2], [700, 200, 100])
    rows = draw_stratified_subset(labels, 50, seed=0)
    assert np.bincount(labels[rows]).tolist() == [35, 10, 5] and len(set(rows)) == 50
    assert (rows == draw_stratified_subset(labels, 50, 0)).all() and (
        rows != draw_stratified_subset(labels, 50, 1)
    ).any()


@pytest.mark.parametrize(("key", "value"), [("epsilons", [256]), ("subset", 0), ("seed", -1)])
def test_invalid_attack_setting_is_rejected_by_name(key, value):
    with pytest.raises(InputError, match=key):
        AttackSettings(**{key: value})


def test_attack_record_discards_only_partial_worst_cases(tmp_path):
    (path,) = (TESTS / "fixtures/format-2/sweep").rglob("attacks.json")
    content = json.loads(path.read_text())
    content["curves"]["worst_case"].insert(3, [1.785, 0.5])
    result = AttackResult.model_validate(content)
    assert result.settings == AttackSettings(subset=12)
    result.write(tmp_path / "attacks.json")
    assert (tmp_path / "attacks.json").read_text() == path.read_text()
