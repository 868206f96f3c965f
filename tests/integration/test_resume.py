import shutil
import signal

import pandas as pd
import pytest
import torch
from support import (
    FROZEN,
    NOISE,
    SR,
    TINY,
    assert_same_run,
    build_fit_arguments,
    find_only_run,
    get_cli_error,
    get_last_checkpoint,
    get_truth_path,
    read_result,
    read_wandb_values,
    read_weights,
    run_cli,
    run_fit,
    run_interrupted_fit,
    start_cli,
    wait_for_exit,
)

from studies.runs.stored import checkpointing

INTERRUPTIBLE = [*NOISE, "--trainer.max_epochs=4", "--trainer.callbacks=[user_classes.Interrupt]"]


@pytest.mark.parametrize(("signal_name", "loss"), [("SIGKILL", SR), ("SIGTERM", ["--model.loss=losses.SPLC"])])
def test_killed_run_resumes_to_same_weights(isic, tmp_path, signal_name, loss):
    options = [*INTERRUPTIBLE, *loss]
    process = start_cli(
        *build_fit_arguments(isic, tmp_path / "killed", *options), STOP_AT=f"{signal_name} 2 3 0", WANDB_MODE=None
    )
    process.communicate(timeout=120)
    run = find_only_run(tmp_path / "killed")
    assert process.returncode == -getattr(signal, signal_name) and not (run / "result.json").exists()
    output = wait_for_exit(
        start_cli("fit", "--config", run / "config.yaml", "--ckpt_path", get_last_checkpoint(run), WANDB_MODE=None)
    )
    assert "epoch   3/4" in output and "epoch   2/4" not in output
    assert_same_run(find_only_run(tmp_path / "killed"), run_fit(isic, tmp_path / "uninterrupted", *options))
    assert [row["epoch"] for row in read_wandb_values(run)[1] if "train/loss" in row] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "options",
    [
        ["--model.loss=losses.ELRLoss", "--data.num_workers=2", "--model.ema_decay=0.9"],
        [*FROZEN, "--model.loss=losses.NoiseAdaptiveLoss"],
        [*FROZEN, "--model.loss=losses.LogitAdjustment", "--model.loss.loss=losses.ELRLoss",
         "--model.scheduler={class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {gamma: 0.5}}"],
    ],
)  # fmt: skip
def test_state_is_restored_from_checkpoint_alone(isic, tmp_path, options):
    run = run_interrupted_fit(isic, tmp_path / "stopped", *INTERRUPTIBLE, *options)
    assert ("network.backbone.conv1.0.weight" in read_weights(run)) != ("--model.frozen=true" in options)
    run_cli("fit", "--ckpt_path", get_last_checkpoint(run))
    assert_same_run(run, run_fit(isic, tmp_path / "uninterrupted", *INTERRUPTIBLE, *options))


def test_run_killed_after_last_epoch_is_only_scored(frozen_run, tmp_path):
    run = shutil.copytree(frozen_run, tmp_path / "run")
    for name in ("result.json", "test_predictions.csv", "metrics.csv"):
        (run / name).unlink()
    run_cli("fit", "--ckpt_path", get_last_checkpoint(run))
    assert_same_run(run, frozen_run)


def test_finished_run_is_not_modified(run, capsys):
    modified_time = (run / "result.json").stat().st_mtime_ns
    run_cli("fit", "--ckpt_path", get_last_checkpoint(run))
    assert "already finished" in capsys.readouterr().out and (run / "result.json").stat().st_mtime_ns == modified_time


def test_ckpt_path_last_resumes_only_unfinished_run(isic, frozen_run, tmp_path):
    resume = ["fit", "--ckpt_path", "last", f"--trainer.default_root_dir={tmp_path}"]
    assert "RUN/checkpoints/last.ckpt" in get_cli_error(*resume)
    runs = [shutil.copytree(frozen_run, tmp_path / name) for name in ("first", "second", "finished")]
    for run in runs[:2]:
        (run / "result.json").unlink()
    error = get_cli_error(*resume, "--config", TINY, f"--data.root={isic}")
    assert [str(get_last_checkpoint(run)) in error for run in runs] == [True, True, False]
    shutil.rmtree(runs[1])
    run_cli(*resume)
    assert_same_run(runs[0], frozen_run)


def test_resume_rejects_changed_experiment(isic, tmp_path):
    data = shutil.copytree(isic, tmp_path / "data")
    run = run_interrupted_fit(data, tmp_path / "runs", *INTERRUPTIBLE, *SR)
    resume = ["fit", "--ckpt_path", get_last_checkpoint(run)]
    assert "model.loss.tau: 0.9, but the run has 0.5" in get_cli_error(*resume, "--model.loss.tau=0.9")
    assert "model.mixup: 0.2, but the run has none" in get_cli_error(*resume, "--model.mixup=0.2")
    assert "CoTeaching" in get_cli_error(*resume, "--model=lightning_modules.CoTeaching")
    assert "data.split_seed" in get_cli_error(*resume, "--data.split_seed=1")
    assert "last.ckpt" in get_cli_error("fit", "--ckpt_path", run / "checkpoints/best.ckpt")
    truth = pd.read_csv(get_truth_path(data))
    truth.loc[0, ["MEL", "NV"]] = 0, 1
    truth.to_csv(get_truth_path(data), index=False)
    assert "images, labels or split" in get_cli_error(*resume)
    content = get_last_checkpoint(run).read_bytes()
    get_last_checkpoint(run).write_bytes(content[: len(content) // 2])
    assert "truncated" in get_cli_error(*resume)
    get_last_checkpoint(run).write_bytes(content)
    run_cli(*resume, f"--data.root={isic}")  # the data may move
    assert read_result(run)["epochs"] == 4


def test_full_disk_keeps_last_complete_checkpoint(isic, tmp_path):
    import resource

    run = run_interrupted_fit(isic, tmp_path, *INTERRUPTIBLE)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = get_cli_error("fit", "--ckpt_path", get_last_checkpoint(run))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in message and ".ckpt" in message and not (run / "result.json").exists()
    assert torch.load(get_last_checkpoint(run), weights_only=True)["epoch"] == 1
    run_cli("fit", "--ckpt_path", get_last_checkpoint(run))
    assert read_result(run)["epochs"] == 4


@pytest.mark.parametrize("limit_flag", ["--trainer.max_epochs=4", "--trainer.max_steps=27"])
def test_large_network_skips_intermediate_checkpoints_but_saves_final_one(isic, tmp_path, monkeypatch, limit_flag):
    every_epoch = run_fit(isic, tmp_path / "every", *INTERRUPTIBLE, limit_flag)
    monkeypatch.setattr(checkpointing, "_LARGE_PARAMETER_COUNT", 1)
    run = run_interrupted_fit(isic, tmp_path / "stopped", *INTERRUPTIBLE, limit_flag)
    assert torch.load(get_last_checkpoint(run))["epoch"] == 0 and len(pd.read_csv(run / "metrics.csv")) == 2
    run_cli("fit", "--ckpt_path", get_last_checkpoint(run))
    assert_same_run(run, every_epoch)
