"""Several raters, verified labels, and images without a label."""

import numpy as np
import pandas as pd
import pytest
from support import (
    CLASSES,
    FROZEN,
    HELD_OUT,
    assert_same_run,
    build_label_table,
    build_table_options,
    get_cli_error,
    read_history,
    read_result,
    run_cli,
    run_fit,
)

from datamodules import ImageTableDataModule, InputError, SymmetricNoise

RATERS = {"Ann": 0.0, "Bo": 0.15, "Cy": 0.5}


def load_table(isic, table, directory, **options):
    table.to_csv(directory / "labels.csv", index=False)
    return ImageTableDataModule(str(isic), str(directory / "labels.csv"), **options)


def fit_table(isic, table, directory, *options):
    directory.mkdir()
    table.to_csv(directory / "labels.csv", index=False)
    options = (*options, "--data.join_copies=false")  # so that the split depends on the table alone
    return run_fit(
        isic,
        directory / "runs",
        *build_table_options(isic, directory / "labels.csv")[2:],
        *FROZEN,
        "--trainer.max_epochs=2",
        *options,
    )


@pytest.fixture
def rated_table(isic):
    table = build_label_table(isic).rename(columns={"label": "truth"})
    rng = np.random.default_rng(0)
    for name, rate in RATERS.items():
        table[name] = table["truth"].mask(rng.random(175) < rate, "BKL")
    return table.assign(Bo=table["Bo"].str.lower().mask(rng.random(175) < 0.2, ""))


def test_wide_and_long_ratings_train_identically_and_rank_raters(isic, rated_table, tmp_path, capsys):
    wide = fit_table(
        isic, rated_table.drop(columns="truth"), tmp_path / "wide", HELD_OUT, "--data.rater_columns=[Ann,Bo,Cy]"
    )
    rows = rated_table.melt(["image", "patient"], list(RATERS), "reader", "label").sample(frac=1, random_state=0)
    assert_same_run(fit_table(isic, rows, tmp_path / "long", HELD_OUT, "--data.rater_id_column=reader"), wide)
    worst = read_result(wide)["raters"][0]
    assert worst["rater"] == "Cy" and worst["low"] < (rated_table["Cy"] != rated_table["truth"]).mean() < worst["high"]
    assert {confusion["given"] for confusion in worst["confusions"]} == {
        "BKL"
    } and "NV → BKL" in capsys.readouterr().out
    options = [*FROZEN, "--data.rater_id_column=reader", "--out", tmp_path / "audit"]
    run_cli("audit", *build_table_options(isic, tmp_path / "long/labels.csv"), *options)
    assert pd.read_csv(tmp_path / "audit/raters.csv")["rater"].tolist() == ["Cy", "Bo", "Ann"]
    suspects = pd.read_csv(tmp_path / "audit/suspects.csv", index_col="image").loc[rated_table["image"]]
    accuracies = [
        (suspects[column].to_numpy() == rated_table["truth"]).mean() for column in ("given_label", "consensus_label")
    ]
    assert accuracies[0] < accuracies[1]


def test_verified_label_overrides_raters_in_both_formats(isic, rated_table, tmp_path):
    is_checked = rated_table.index % 3 == 0
    wide = rated_table.assign(
        label=rated_table["truth"].where(is_checked, "VASC"), how=np.where(is_checked, "Histo", "follow-up")
    )
    verification = {"verified_column": "how", "verified_values": ["histo"]}
    first = load_table(isic, wide, tmp_path, rater_columns=list(RATERS), **verification).table
    assert first["verified"].tolist() == is_checked.tolist() and first["label"][is_checked].equals(
        rated_table["truth"][is_checked]
    )
    rows = pd.concat(
        [
            rated_table.melt(["image", "patient"], list(RATERS), "reader", "label"),
            wide[is_checked][["image", "label", "how"]],
        ]
    )
    second = load_table(isic, rows, tmp_path, rater_id_column="reader", **verification).table
    pd.testing.assert_frame_equal(first, second, check_like=True, check_dtype=False)


def test_injected_noise_skips_verified_and_missing_labels(isic, tmp_path):
    table = build_label_table(isic).assign(checked=["yes", "", "no", "TRUE", "0"] * 35)
    table.loc[table.index % 10 == 1, "label"] = ""
    data = load_table(isic, table, tmp_path, verified_column="checked", noise=SymmetricNoise(1.0)).table
    changed = data["given"] != data["original"]
    assert (
        changed.tolist()
        == ((data["split"] != "test") & (table["label"] != "") & table["checked"].isin(["", "no", "0"])).tolist()
    )


def test_unlabelled_images_are_counted_unscored_and_follow_group(isic, tmp_path, capsys):
    table = build_label_table(isic)
    blank = table["image"].str.endswith("1") | (table["patient"].astype(int) % 9 == 2)
    blanked = table.assign(label=table["label"].mask(blank, ""))
    default_run = fit_table(isic, blanked, tmp_path / "plain")
    assert f"Images without a label: {blank.sum()}." in capsys.readouterr().out
    labels = pd.read_csv(default_run / "labels.csv")
    assert labels.groupby("group")["split"].nunique().max() == 1 and labels["given_label"].isna().equals(blank)
    filtered_run = fit_table(isic, table[~blank], tmp_path / "removed")
    assert (default_run / "test_predictions.csv").read_text() == (filtered_run / "test_predictions.csv").read_text()
    held_out_run = fit_table(isic, blanked, tmp_path / "ours", HELD_OUT, "--model.mixup=0.2")
    assert (
        read_result(held_out_run)["data"]["images"] == read_result(filtered_run)["data"]["images"]
        and read_result(held_out_run)["data"]["classes"] == CLASSES
    )
    assert read_history(held_out_run)["train/accuracy"].between(0, 1).all()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda table: pd.concat([table, table]), {"label_column": "Ann"}, "--data.rater_id_column"),
        (lambda table: table, {"rater_columns": ["Ann", "Dee"]}, "no column 'Dee'"),
        (lambda table: table, {"rater_columns": ["Ann", "Bo"], "noise": SymmetricNoise(0.1)}, "there are 2 raters"),
        (lambda table: table, {"rater_columns": ["Ann", "Bo"], "multi_label": True}, "one class an image"),
        (lambda table: table, {"label_column": "Ann", "verified_column": "Bo"}, "--data.verified_values"),
        (lambda table: table, {"label_column": "Ann", "verified_column": "Bo", "verified_values": ["hsito"]}, "hsito"),
        (lambda table: table.assign(label=""), {}, "No image in"),
        (
            lambda table: pd.concat([table.assign(label=table[name], by="me") for name in ("Ann", "Cy")]),
            {"rater_id_column": "by"},
            "another label",
        ),
        (
            lambda table: pd.concat(
                [table.assign(label=table["Ann"], by=name, split=name) for name in ("train", "test")]
            ),
            {"rater_id_column": "by"},
            "the split differs",
        ),
    ],
)
def test_invalid_ratings_error_names_cause(isic, rated_table, tmp_path, change, options, message):
    with pytest.raises(InputError, match=message):
        _ = load_table(isic, change(rated_table), tmp_path, **options).table


def test_rater_limit_is_checked_before_any_image_is_read(tmp_path):
    names = [f"{index}.jpg" for index in range(1000)]
    for name in names:
        (tmp_path / name).write_text("not an image")
    table = pd.DataFrame({"image": names, "label": [f"class{index}" for index in range(1000)]})
    table.assign(rater=[f"rater{index % 21}" for index in range(1000)]).to_csv(tmp_path / "labels.csv", index=False)
    options = build_table_options(tmp_path, tmp_path / "labels.csv")
    assert "21 raters × 1,000² classes" in get_cli_error("fit", *options, "--data.rater_id_column=rater")
