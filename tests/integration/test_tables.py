"""Label tables, through the CLI."""

import json
import shutil

import pandas as pd
import pytest
import torch
from support import FROZEN, TINY, get_cli_error, get_last_checkpoint, read_result, run_cli, run_fit
from table_support import INDICES, ONE_HOT, TABLE, build_workbook, load_table, write_images

TABLE_ARGUMENTS = ["--data=datamodules.ImageTableDataModule", "--data.join_copies=false", "--trainer.max_epochs=1"]


@pytest.fixture
def root(tmp_path):
    return write_images(tmp_path / "images", TABLE["image"] + ".jpg")


def test_review_writes_rows_of_all_worksheets(root, tmp_path):
    load_table(root, build_workbook(train=TABLE[:45], test=TABLE[45:].rename(columns={"image": "filename"})))
    options = ["--config", TINY, *TABLE_ARGUMENTS, *FROZEN, f"--data.root={root}", "--data.table=labels.xlsx"]
    run_cli("audit", *options, "--out", tmp_path / "audit")
    choice = {"image": "im58", "asked": "", "decision": "relabel", "label": "mel", "reviewer": "A", "time": 0}
    audit = json.loads((tmp_path / "audit/audit.json").read_text())["id"]
    (tmp_path / "a.json").write_text(
        json.dumps({"format": "noisyderm-choices", "version": 1, "audit": audit, "choices": [choice]})
    )
    run_cli("review", tmp_path / "audit", "--choices", tmp_path / "a.json", "--out", root / "new.csv")
    new = pd.read_csv(root / "new.csv")
    assert new["image"].tolist() == TABLE["image"].tolist() and (new["label"] != TABLE["label"]).tolist() == list(
        INDICES == 58
    )
    assert (load_table(root, None, "new.csv").table["split"] == "test").tolist() == list(INDICES >= 45)


def test_skip_unusable_drops_rows_and_predictions_keep_table_columns(root, tmp_path):
    table = ONE_HOT[["image", "nv", "mel", "bcc"]].assign(lone=0, UNK=0)
    table.loc[0, "image"] = "gone"
    table.loc[1, ["nv", "lone"]] = (0, 1)
    (root / "im02.jpg").write_text("damaged")
    table.to_csv(root / "labels.csv", index=False)
    run = run_fit(root, tmp_path / "runs", *TABLE_ARGUMENTS, "--data.table=labels.csv", "--data.skip_unusable=true")
    errors = pd.read_csv(run / "left_out.csv")["fault"]
    assert [name in error for name, error in zip(("gone", "im02", "im01"), errors, strict=True)] == [True] * 3
    assert len(pd.read_csv(run / "labels.csv")) == 57
    run_cli("predict", "--ckpt_path", get_last_checkpoint(run), "--out", tmp_path / "p.csv")
    predictions = pd.read_csv(tmp_path / "p.csv", index_col="image")
    assert ["image", *predictions] == list(table) and (predictions["UNK"] == 0).all()
    truth = TABLE.set_index("image")["label"][predictions.index]
    assert (predictions.idxmax(axis=1) == truth).mean() == pytest.approx(read_result(run)["test"]["last"]["accuracy"])
    before = (root / "labels.csv").read_bytes()
    assert "did not write" in get_cli_error(
        "test", "--ckpt_path", get_last_checkpoint(run), "--out", root / "labels.csv"
    )
    assert (root / "labels.csv").read_bytes() == before


def test_legacy_run_keeps_recorded_split(root, tmp_path):
    """That release saw no patients in merged cells, and took "unknown" for a class."""
    table = TABLE.replace({"bcc": "unknown"})
    table.to_csv(root / "labels.csv", index=False)
    run = run_fit(root, tmp_path / "runs", *TABLE_ARGUMENTS, "--data.table=labels.csv", "--data.keep_labels=[unknown]")
    table.assign(patient=INDICES // 6).to_csv(root / "labels.csv", index=False)
    checkpoint = torch.load(get_last_checkpoint(run))
    del checkpoint["table_schema"]
    torch.save(checkpoint, get_last_checkpoint(run))
    assert "not the ones" in get_cli_error("test", "--ckpt_path", get_last_checkpoint(run))
    del checkpoint["table_rules"], checkpoint["config"]["data"]["init_args"]["keep_labels"]
    torch.save(checkpoint, get_last_checkpoint(run))
    with pytest.warns(match="keeps the labels and split"):
        run_cli("test", "--ckpt_path", get_last_checkpoint(run), "--out", tmp_path / "scores.json")
    assert (
        json.loads((tmp_path / "scores.json").read_text())["confusion"] == read_result(run)["test"]["last"]["confusion"]
    )
    shutil.copy(root / "im01.jpg", root / "im00.jpg")
    assert "not the ones" in get_cli_error("test", "--ckpt_path", get_last_checkpoint(run))
