import json
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps
from sklearn.metrics import average_precision_score
from support import (
    CLASSES,
    FROZEN,
    HELD_OUT,
    NOISE,
    TINY,
    build_label_table,
    build_table_options,
    get_cli_error,
    get_last_checkpoint,
    run_cli,
    run_fit,
    write_isic,
)

from noisyderm.estimation.cross_validation import estimate_label_noise
from noisyderm.io.outputs import lock_output

HELD_OUT_OPTIONS = [*FROZEN, HELD_OUT]


def test_audit_detects_injected_noise(tmp_path):
    root = write_isic(tmp_path / "data", lesions=600)
    run_cli(
        "audit",
        "--config",
        TINY,
        f"--data.root={root}",
        *HELD_OUT_OPTIONS,
        *NOISE,
        "--out",
        tmp_path / "audit",
        "--folds=3",
    )
    issues = pd.read_csv(tmp_path / "audit/suspects.csv", dtype={"flagged": str})
    assert list(issues)[:5] == ["image", "given_label", "suggested_label", "score", "flagged"]
    assert set(issues["status"][issues["split"] == "test"]) == {"verified"}  # injected noise never reaches them
    issues = issues[issues["split"] != "test"]
    assert sorted(issues["priority"]) == list(range(1, 751))
    assert issues.sort_values("priority")["flagged"].is_monotonic_decreasing
    assert issues["score"].is_monotonic_decreasing and issues["score"].between(0, 1).all()
    assert issues["flagged"].tolist() == np.where(issues["score"] > 0.5, "true", "false").tolist()
    is_error = issues["given_label"] != issues["image"].map(build_label_table(root).set_index("image")["label"])
    summary = json.loads((tmp_path / "audit/audit.json").read_text())
    assert summary["against_truth"]["average_precision"] == pytest.approx(
        average_precision_score(is_error, issues["score"])
    )
    assert summary["against_truth"]["average_precision"] > 0.75  # 0.3 by chance
    low, high = summary["estimated_noise_rate_interval"]
    assert (
        low < is_error.mean() < high
        and f"(between {low:.1%} and {high:.1%})" in (tmp_path / "audit/index.html").read_text()
    )
    matrix = pd.read_csv(tmp_path / "audit/noise_matrix.csv", index_col=0)
    assert matrix["NV"]["NV"] == pytest.approx(0.7, abs=0.1) and matrix.sum(axis=1).to_numpy() == pytest.approx(
        1, abs=1e-5
    )


def test_folds_keep_groups_whole_and_finished_audit_is_not_replaced(isic, tmp_path, monkeypatch):
    recorded_folds = []

    def record_folds(*arguments):
        recorded_folds.append(arguments[1].fold_indices.numpy())
        return estimate_label_noise(*arguments)

    monkeypatch.setenv("NOISYDERM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("lightning_modules.noise_estimation.estimate_label_noise", record_folds)
    run_cli("audit", "--config", TINY, f"--data.root={isic}", *HELD_OUT_OPTIONS, "--out", tmp_path, "--folds=3")
    (fold_indices,) = recorded_folds
    lesions = build_label_table(isic)["image"].sort_values().str[:-1].to_numpy()
    assert set(fold_indices) == {0, 1, 2} and pd.Series(fold_indices).groupby(lesions).nunique().max() == 1
    assert "already holds" in get_cli_error("audit", "--config", TINY, "--out", tmp_path)


def test_audit_refuses_locked_output_reruns_after_interruption_and_keeps_finished_files(isic, tmp_path, monkeypatch):
    command = ["audit", "--config", TINY, f"--data.root={isic}", *HELD_OUT_OPTIONS, "--out", tmp_path, "--folds=3"]
    with lock_output(tmp_path):
        assert "Another process is writing" in get_cli_error(*command)
    replace = Path.replace

    def fail_at_page(path, target):
        if target == tmp_path / "index.html":
            raise RuntimeError("interrupted")
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="interrupted"):
        patch.setattr(Path, "replace", fail_at_page)
        run_cli(*command)
    assert (tmp_path / "suspects.csv").exists() and (tmp_path / "source.json").exists()
    run_cli(*command)
    assert not list(tmp_path.glob(".*"))
    source = (tmp_path / "source.json").read_bytes()
    (tmp_path / "index.html").unlink()  # as if it had been moved to a reviewer
    assert "source.json" in get_cli_error(*command) and (tmp_path / "source.json").read_bytes() == source


def test_held_out_test_labels_are_scored_without_affecting_other_scores(tmp_path):
    root = write_isic(tmp_path / "data", lesions=400)
    table = build_label_table(root).assign(
        split=lambda table: np.where(table["patient"].astype(int) >= 340, "test", "")
    )
    is_test = table["split"] == "test"
    is_error = table.index % 7 == 3
    shifted_labels = table["label"].map(dict(zip(CLASSES, np.roll(CLASSES, 3), strict=True)))
    issues_by_run = {}
    for name, changed in {"clean test": is_error & ~is_test, "noisy test": is_error}.items():
        table.assign(label=table["label"].mask(changed, shifted_labels)).to_csv(tmp_path / "labels.csv", index=False)
        options = ["--data.val_fraction=0.1", "--out", tmp_path / name]
        run_cli("audit", *build_table_options(root, tmp_path / "labels.csv"), *HELD_OUT_OPTIONS, *options)
        issues_by_run[name] = pd.read_csv(tmp_path / name / "suspects.csv", index_col="image").loc[table["image"]]
    before, after = (issues["score"].to_numpy() for issues in issues_by_run.values())
    assert np.array_equal(before[~is_test], after[~is_test])
    assert average_precision_score(is_error[is_test], after[is_test]) > 0.45  # 0.14 by chance


def test_random_labels_get_no_score(isic, tmp_path, capsys):
    table = build_label_table(isic).assign(label=np.random.default_rng(0).choice(["left", "right"], 175))
    table.to_csv(tmp_path / "labels.csv", index=False)
    run_cli(
        "audit", *build_table_options(isic, tmp_path / "labels.csv"), *HELD_OUT_OPTIONS, "--out", tmp_path / "audit"
    )
    stdout = capsys.readouterr().out
    summary = json.loads((tmp_path / "audit/audit.json").read_text())
    assert "no relation to the images" in stdout and "held-out models agree with" in stdout
    assert summary["estimated_noise_rate"] is None and not (tmp_path / "audit/noise_matrix.csv").exists()
    assert pd.read_csv(tmp_path / "audit/suspects.csv")["score"].isna().all() and summary["flagged"] == 0


def draw_texture(seed):
    rng = np.random.default_rng(seed)
    layers = [
        cv2.resize(rng.normal(size=(n * 3, n * 4, 3)), (200, 150), interpolation=cv2.INTER_CUBIC) for n in (3, 12)
    ]
    return Image.fromarray((128 + 35 * layers[0] + 20 * layers[1]).clip(0, 255).astype(np.uint8))


TRANSFORMS = {
    "saved": lambda image: image,
    "small": lambda image: image.reduce(2),
    "square": lambda image: image.resize((160, 160)),
    "cropped": lambda image: image.crop((30, 10, 190, 130)),
    "mirrored": ImageOps.mirror,
    "turned": lambda image: ImageOps.flip(image.crop((0, 20, 170, 150))).rotate(90, expand=True),
}


@pytest.fixture(scope="module")
def duplicate_dataset(tmp_path_factory):
    """60 photographs with one frame and caption, three copies of each kind, a blank frame and a form."""
    root = tmp_path_factory.mktemp("copies")
    for index in range(60):
        image = ImageOps.expand(draw_texture(index).crop((6, 6, 194, 144)), 6, "black")
        ImageDraw.Draw(image).text((10, 130), "SKIN CLINIC | 10 mm", "white")
        image.save(root / f"p{index}.jpg")
        for name, transform in list(TRANSFORMS.items())[index % 6 :][: index < 18]:
            transform(image).save(root / f"p{index}-{name}.jpg", quality=50)
    Image.new("RGB", (200, 150), "black").save(root / "blank.jpg")
    ImageDraw.Draw(form := Image.new("RGB", (200, 150), "white")).text((10, 10), "Name: ______\n" * 9, "black")
    form.save(root / "form.jpg")
    names = sorted(path.stem for path in root.iterdir())
    pd.DataFrame({"image": names, "label": ["ab"[len(name) % 2] for name in names]}).to_csv(
        root / "labels.csv", index=False
    )
    return root


def test_audit_finds_outliers_and_lists_cross_split_duplicates_first(duplicate_dataset, tmp_path, capsys):
    table = pd.read_csv(duplicate_dataset / "labels.csv")
    table.assign(split=np.where(table["image"].str.match(r"p2-|p5\d"), "test", "")).to_csv(tmp_path / "labels.csv")
    run_cli(
        "audit",
        *build_table_options(duplicate_dataset, tmp_path / "labels.csv"),
        *HELD_OUT_OPTIONS,
        "--data.group_pattern=",  # the copies' names would group them
        "--out",
        tmp_path / "audit",
    )
    pairs = [set(pair) for pair in pd.read_csv(tmp_path / "audit/duplicates.csv")[["image_a", "image_b"]].to_numpy()]
    expected_pairs = [{name, name.partition("-")[0]} for name in table["image"] if "-" in name]
    missed = [pair for pair in expected_pairs if pair not in pairs]
    assert all(pair in expected_pairs for pair in pairs) and pairs[0] == {"p2", "p2-square"}
    assert len(missed) <= 2 and all(max(pair).endswith("cropped") for pair in missed)  # they lack the strongest edges
    assert "on two sides of the given split: 1." in capsys.readouterr().out
    assert set(pd.read_csv(tmp_path / "audit/outliers.csv")["image"][:2]) == {"blank", "form"}


def test_split_joins_duplicates_and_checkpoint_restores_its_split(duplicate_dataset, tmp_path, monkeypatch):
    def count_splits_per_original(run):
        labels = pd.read_csv(run / "labels.csv").loc[lambda rows: ~rows["image"].str.endswith("cropped")]
        return labels.groupby(labels["image"].str.partition("-")[0])["split"].nunique().max()

    options = [*build_table_options(duplicate_dataset, duplicate_dataset / "labels.csv")[2:], "--trainer.max_epochs=1"]
    options.append("--data.group_pattern=")  # the copies' names would group them
    joined = run_fit(".", tmp_path / "joined", *options)
    unjoined = run_fit(".", tmp_path / "apart", *options, "--data.join_copies=false")
    assert (count_splits_per_original(joined), count_splits_per_original(unjoined)) == (1, 2)
    checkpoint = torch.load(get_last_checkpoint(unjoined))  # as a release wrote it that knew of no copies
    del checkpoint["joined_copies"], checkpoint["config"]["data"]["init_args"]["join_copies"]
    torch.save(checkpoint, get_last_checkpoint(unjoined))
    monkeypatch.setattr("datamodules.image_list.find_near_duplicates", lambda rows: pytest.fail("searched again"))
    for run in (joined, unjoined):
        run_cli("predict", "--ckpt_path", get_last_checkpoint(run), "--out", run / "again.csv")
        assert (run / "again.csv").read_text() == (run / "test_predictions.csv").read_text()
