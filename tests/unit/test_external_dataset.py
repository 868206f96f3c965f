"""Mapping the labels of an external data set with ``--rename``."""

import pandas as pd
import pytest

from lightning_modules.tasks import create_task
from studies.inference.external_dataset import rename_labels


@pytest.mark.parametrize(
    ("multi_label", "labels", "expected"),
    [
        (False, ["Mole", "", "scar", "MEL", "Mole"], ["NV", "", "", "MEL", "NV"]),
        (False, ["scar"], [""]),
        (False, [""], [""]),
        (True, ["mole|scar|MEL", "", "scar", "MEL|mole"], ["NV|MEL", "", "", "MEL|NV"]),
    ],
)
def test_rename_maps_and_excludes_classes(multi_label, labels, expected):
    task = create_task(["MEL", "NV"], multi_label)
    assert rename_labels(pd.Series(labels), ["mole=NV", "scar="], task).tolist() == expected
