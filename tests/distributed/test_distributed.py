"""Two CPU processes under DDP."""

import json
import re

import pandas as pd
import pytest
import torch
from support import (
    CO_TEACHING,
    FROZEN,
    INTERRUPT,
    NOISE,
    PREFIX,
    assert_same_run,
    build_fit_arguments,
    find_only_run,
    get_last_checkpoint,
    read_result,
    read_weights,
    run_cli,
    run_fit,
    start_cli,
    wait_for_exit,
)

TWO_DEVICES = "--trainer.devices=2"


def test_two_ranks_score_and_predict_as_one(isic, run, tmp_path):
    wait_for_exit(
        start_cli(
            "test",
            "--ckpt_path",
            get_last_checkpoint(run),
            TWO_DEVICES,
            "--trainer.precision=32-true",
            "--out",
            tmp_path / "two.json",
        )
    )
    assert {"epoch": 3, **json.loads((tmp_path / "two.json").read_text())} == read_result(run)["test"]["last"]
    images = ["--images", isic / f"{PREFIX}Test_Input", "--out", tmp_path / "two.csv"]
    wait_for_exit(
        start_cli(
            "predict", "--ckpt_path", get_last_checkpoint(run), TWO_DEVICES, "--trainer.precision=32-true", *images
        )
    )
    assert (tmp_path / "two.csv").read_text() == (run / "test_predictions.csv").read_text()


def test_two_ranks_train_as_one_and_share_loss_state(isic, tmp_path):
    # SGD and a summed loss: a gradient at the wrong scale would show.
    options = [*FROZEN, *NOISE, "--model.dropout=0", "--trainer.callbacks=[user_classes.SaveEachRank]",
               "--model.optimizer={class_path: torch.optim.SGD, init_args: {lr: 0.02}}",
               "--model.loss=losses.WeightedSum",
               "--model.loss.losses=[losses.ELRLoss, losses.NoiseAdaptiveLoss, losses.HillLoss,"
               " losses.HeldOutLoss]"]  # fmt: skip
    output = wait_for_exit(
        start_cli(
            *build_fit_arguments(isic, tmp_path / "two", *options, TWO_DEVICES),
            WANDB_MODE=None,
            NOISYDERM_CACHE=tmp_path / "cache",
        )
    )
    assert output.count("Caching images") == output.count("Estimating the noise in") == 1
    assert sum(map(int, re.findall(r"Caching features: (\d+)", output))) == 2 * 246  # two views of each image, once
    assert "site-packages" not in output
    two_rank_run = find_only_run(tmp_path / "two")
    one_rank_run = run_fit(isic, tmp_path / "one", *options)
    ranks = [torch.load(tmp_path / f"two/rank{rank}.pt") for rank in (0, 1)]
    assert ranks[0]["loss.function.terms.0.function.memory"].any()
    torch.testing.assert_close(*ranks, rtol=0, atol=0)
    torch.testing.assert_close(read_weights(two_rank_run), read_weights(one_rank_run), rtol=1e-3, atol=1e-3)
    assert (
        len(pd.read_csv(two_rank_run / "test_predictions.csv")) == 71
        and len(list(two_rank_run.glob("wandb/offline-run-*"))) == 1
    )


@pytest.mark.parametrize("stop_at", ["SIGTERM 2 3 0", "SIGKILL 2 3 1"])
def test_killed_rank_ends_all_ranks_and_run_resumes(isic, tmp_path, stop_at):
    options = [
        "--trainer.max_epochs=4",
        "--trainer.callbacks=[user_classes.Interrupt]",
        "--model.ema_decay=0.9",
        TWO_DEVICES,
    ]
    process = start_cli(*build_fit_arguments(isic, tmp_path / "killed", *options), STOP_AT=stop_at)
    process.communicate(timeout=120)  # returns once every rank has closed the pipe
    run = find_only_run(tmp_path / "killed")
    assert process.returncode != 0 and not (run / "result.json").exists()
    if stop_at.startswith("SIGTERM"):
        wait_for_exit(start_cli("fit", "--ckpt_path", get_last_checkpoint(run)))
        wait_for_exit(start_cli(*build_fit_arguments(isic, tmp_path / "uninterrupted", *options)))
        assert_same_run(run, find_only_run(tmp_path / "uninterrupted"))
    else:
        run_cli("fit", "--ckpt_path", get_last_checkpoint(run), "--trainer.devices=1")
        assert pd.read_csv(run / "metrics.csv")["epoch"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "method", [CO_TEACHING, ["--model.loss=user_classes.CentreLoss"]], ids=["co-teaching", "a loss with parameters"]
)
def test_two_ranks_train_extensions_as_one_and_resume_exactly(isic, tmp_path, method):
    sgd = "--model.optimizer={class_path: torch.optim.SGD, init_args: {lr: 0.05}}"
    options = [*FROZEN, *NOISE, "--trainer.max_epochs=4", *method, "--model.dropout=0", sgd, INTERRUPT]
    two_rank_options = [*options, "--trainer.devices=2"]
    start_cli(*build_fit_arguments(isic, tmp_path / "killed", *two_rank_options), STOP_AT="SIGKILL 2 3 0").communicate(
        timeout=120
    )
    killed = find_only_run(tmp_path / "killed")
    assert not (killed / "result.json").exists()
    wait_for_exit(start_cli("fit", "--ckpt_path", get_last_checkpoint(killed)))
    wait_for_exit(start_cli(*build_fit_arguments(isic, tmp_path / "two", *two_rank_options)))
    assert_same_run(killed, find_only_run(tmp_path / "two"))
    torch.testing.assert_close(
        read_weights(killed), read_weights(run_fit(isic, tmp_path / "one", *options)), rtol=0, atol=1e-4
    )
