"""The summary of the data that fit and audit print."""

from datamodules import ISIC2018DataModule
from studies.runs.results.formatting import format_data


def test_known_near_duplicates_across_splits_are_counted(isic, monkeypatch):
    data = ISIC2018DataModule(str(isic), image_size=32)
    assert "near-duplicates" not in format_data(data)
    train, val, test = (data.part(split)["image"].tolist() for split in ("train", "val", "test"))
    pairs = [(train[0], test[0]), (test[1], train[1]), (val[0], test[2]), (train[2], train[3]), (train[4], "absent")]
    monkeypatch.setattr(ISIC2018DataModule, "known_near_duplicates", pairs)
    assert "given split: 3. Between test and training: 2; with validation: 1." in format_data(data)
