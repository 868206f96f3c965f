"""sweep: checking and running trials."""

import shutil

import numpy as np
import pytest
from study_support import find_results, write_study
from support import (
    ROOT,
    build_label_table,
    get_cli_error,
    get_last_checkpoint,
    get_truth_path,
    run_cli,
    run_fit,
    start_cli,
)

from studies.sweep.command import TrialBuilder
from studies.sweep.study_file import read_study


def test_edited_code_or_weights_change_trial_directory(isic, tmp_path, monkeypatch):
    def get_trial_directory():
        builder = TrialBuilder(read_study(tmp_path / "study.yaml"), [], tmp_path)
        return builder.build_trial(builder.study.trials[0]).directory

    (tmp_path / "edited_loss.py").write_text(
        "def loss(a, b):\n  from edited_part import power\n  return a.sum() ** power"
    )
    (tmp_path / "edited_part.py").write_text("power = 1")
    (tmp_path / "weights.pt").write_text("first")
    monkeypatch.syspath_prepend(tmp_path)
    write_study(
        tmp_path, isic, {"model.loss": ["edited_loss.loss"], "model.pretrained": [str(tmp_path / "weights.pt")]}
    )
    first = get_trial_directory()
    (tmp_path / "edited_part.py").write_text("power = 1  # a comment")
    assert get_trial_directory() == first
    (tmp_path / "edited_part.py").write_text("power = 2")
    second = get_trial_directory()
    (tmp_path / "weights.pt").write_text("other")
    assert len({first, second, get_trial_directory()}) == 3


def test_emoji_in_data_root_is_accepted(isic, tmp_path, capsys):
    root = shutil.copytree(isic, tmp_path / "data \N{MICROSCOPE}")
    run_cli("sweep", write_study(tmp_path, root, {"seed_everything": [0]}), "--out", tmp_path / "out", "--check")
    assert "1 trials, 0 done" in capsys.readouterr().out
    run = run_fit(root, tmp_path / "runs", "--trainer.max_epochs=1", "--trainer.limit_train_batches=1")
    run_cli("test", "--ckpt_path", get_last_checkpoint(run))


def test_failing_trial_does_not_stop_others(isic, tmp_path):
    axes = {"model.loss": ["user_classes.nan_in_second_epoch", "user_classes.plain_function"]}
    process = start_cli("sweep", write_study(tmp_path, isic, axes), "--out", tmp_path / "out", "--jobs=1")
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 1 and "became NaN" in output and len(find_results(tmp_path / "out")) == 1


@pytest.mark.parametrize(
    ("axes", "sections", "message"),
    [
        ({"model.loss.tau": [0.5, -1]}, {}, "tau > 0"),
        ({"model.backbone": ["test_resnet", "resnet19"]}, {}, "resnet19"),
        (
            {
                "data.noise": {
                    "a": {"class_path": "datamodules.AsymmetricNoise", "init_args": {"rate": 0.1, "pairs": {"X": "NV"}}}
                }
            },
            {},
            "'X'",
        ),
        ({"model.dropot": [0.1]}, {}, "dropot"),
        ({"model.dropout": {"a": 0.1, "b": 0.1}}, {}, "the same experiment"),
        ({"model.dropout": [0.1]}, {"attack": {"cells": [{"model.dropout": 0.2}]}}, "on no axis"),
        ({"model.dropout": [0.1]}, {"atack": {}}, "'atack'"),
    ],
)
def test_every_trial_is_checked_before_any_runs(isic, tmp_path, axes, sections, message):
    assert message in get_cli_error("sweep", write_study(tmp_path, isic, axes, **sections), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/studies/*.yaml")), ids=lambda path: path.stem)
def test_shipped_studies_are_valid(isic, tmp_path, path, capsys):
    data = ["--data.lesions=200"] if path.stem == "demo" else [f"--data.root={isic}"]
    if path.stem == "missing-labels":
        data.append(f"--data.table={get_truth_path(isic)}")
    if path.stem.startswith("cifar10n"):
        table = build_label_table(isic).rename(columns={"label": "truth"})
        table = table.assign(**{f"rater{number}": table["truth"] for number in (1, 2, 3)})
        table.assign(aggregate=table["truth"], worst=np.roll(table["truth"], 1)).to_csv(
            tmp_path / "labels.csv", index=False
        )
        data.append(f"--data.table={tmp_path / 'labels.csv'}")
    run_cli("sweep", path, "--out", tmp_path, "--check", *data)
    assert ("45 trials" if path.stem == "reference" else "0 done") in capsys.readouterr().out
