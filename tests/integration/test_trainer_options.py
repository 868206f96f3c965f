"""Options of Lightning's Trainer, through the CLI."""

import numpy as np
import pandas as pd
import pytest
import torch
from support import (
    FROZEN,
    NOISE,
    assert_resumes_exactly,
    assert_same_run,
    build_fit_arguments,
    get_cli_error,
    get_last_checkpoint,
    read_history,
    read_result,
    read_weights,
    run_cli,
    run_fit,
)

SGD = ["--model.optimizer={class_path: torch.optim.SGD, init_args: {lr: 0.05}}", "--model.dropout=0"]


def test_gradient_accumulation_equals_one_large_batch(isic, tmp_path):
    options = [*FROZEN, *SGD, "--model.ema_decay=0.9"]
    large = run_fit(isic, tmp_path / "large", *options, "--data.batch_size=32")
    small = run_fit(isic, tmp_path / "small", *options, "--data.batch_size=16", "--trainer.accumulate_grad_batches=2")
    torch.testing.assert_close(read_weights(small), read_weights(large), rtol=0, atol=1e-5)
    assert read_history(small)["train/loss"].tolist() == pytest.approx(
        read_history(large)["train/loss"].tolist(), abs=1e-5
    )


def test_mixed_precision_changes_little_and_loss_gets_float32(isic, tmp_path):
    options = [*SGD, "--model.loss=user_classes.float32_only", "--model.hidden=16", "--trainer.max_epochs=1"]
    full, mixed = (
        run_fit(isic, tmp_path / name, *options, f"--trainer.precision={name}") for name in ("32", "bf16-mixed")
    )
    first, second = (pd.read_csv(run / "test_predictions.csv", index_col="image") for run in (full, mixed))
    assert 0 < np.abs(first - second).max(axis=None) < 0.02
    assert read_weights(mixed)["network.output.weight"].dtype == torch.float32


def test_compiled_run_is_traced_once_and_equals_eager_run(isic, tmp_path, monkeypatch):
    graphs = []
    original_compile = torch.compile

    def record_graph(graph, inputs):  # in place of Inductor, which would take a minute
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **_: original_compile(function, backend=record_graph))
    options = [*NOISE, "--model.loss=losses.SPLC", "--model.ema_decay=0.9", "--trainer.max_epochs=3"]
    eager = run_fit(isic, tmp_path / "eager", *options)
    assert not graphs
    assert_same_run(run_fit(isic, tmp_path / "compiled", *options, "--model.compile=true"), eager)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("options", "epochs", "validated"),
    [
        (["--trainer.max_steps=29", "--trainer.max_epochs=null"], 4, 3),
        (["--trainer.check_val_every_n_epoch=4"], 6, 1),
        (["--trainer.val_check_interval=0.5", "--trainer.num_sanity_val_steps=2"], 6, 6),
        (["--trainer.limit_val_batches=0", "--trainer.limit_train_batches=5"], 6, 0),
    ],
)
def test_validation_schedules_resume_exactly_and_score_all_images(isic, tmp_path, options, epochs, validated):
    run = assert_resumes_exactly(isic, tmp_path, *FROZEN, "--model.ema_decay=0.9", *options)
    history = read_history(run)
    scores = read_result(run)["val"]["last"]
    assert history["epoch"].tolist() == list(range(epochs))
    assert history.reindex(columns=["val/accuracy"]).count().item() == validated
    predictions = pd.read_csv(run / "val_predictions.csv", index_col="image")
    assert len(predictions) == np.sum(scores["confusion"]) == 36
    np.testing.assert_allclose(read_weights(run)["class_prior"], predictions.mean(), atol=1e-6)
    run_cli("report", run)


def test_early_stopped_run_does_not_continue_on_resume(isic, tmp_path):
    early_stopping = {
        "class_path": "EarlyStopping",
        "init_args": {"monitor": "val/loss", "patience": 2, "min_delta": 9},
    }
    run = run_fit(isic, tmp_path, *FROZEN, f"--trainer.callbacks=[{early_stopping}]")
    (run / "result.json").unlink()
    run_cli("fit", "--ckpt_path", get_last_checkpoint(run))
    assert read_result(run)["epochs"] == 3


def test_frozen_bf16_run_trains_with_second_view(isic, tmp_path):
    options = [*FROZEN, "--model.loss=user_classes.CentreLoss", "--trainer.precision=bf16-mixed"]
    losses = read_history(run_fit(isic, tmp_path, *options))["train/loss"]
    assert losses.iloc[-1] < losses.iloc[1]


def test_invalid_optimizer_argument_is_an_input_error(isic, tmp_path):
    error = get_cli_error(*build_fit_arguments(isic, tmp_path, "--model.optimizer.lr=-1"))
    assert "model.optimizer: Invalid learning rate: -1" in error
