from functools import partial

import pandas as pd
import pytest
import torch
from sklearn import metrics
from support import (
    CLASSES,
    FROZEN,
    NOISE,
    PREFIX,
    ROOT,
    assert_same_run,
    build_fit_arguments,
    find_only_run,
    get_cli_error,
    get_last_checkpoint,
    get_truth_path,
    read_result,
    read_weights,
    run_cli,
    run_fit,
    start_cli,
    wait_for_exit,
)
from torch.nn.functional import cross_entropy

from lightning_modules import NoisyClassifier
from studies.runs.experiment import Experiment


@pytest.mark.parametrize("fixture_name", ["run", "frozen_run"])
def test_scikit_learn_reproduces_result(isic, request, fixture_name):
    run = request.getfixturevalue(fixture_name)
    predictions = pd.read_csv(run / "test_predictions.csv", index_col="image")
    assert list(predictions) == CLASSES and len(predictions) == 71
    one_hot = pd.read_csv(get_truth_path(isic, "Test"), index_col="image").loc[predictions.index].to_numpy()
    true = one_hot.argmax(1)
    probabilities = predictions.to_numpy()
    scores = read_result(run)["test"]["last"]
    rule = scores["balanced_rule"]
    for rule_scores, predicted in (
        (scores, probabilities.argmax(1)),
        (rule, (probabilities / rule["class_prior"]).argmax(1)),
    ):
        assert rule_scores["accuracy"] == pytest.approx(metrics.accuracy_score(true, predicted))
        assert rule_scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(true, predicted))
        assert list(rule_scores["recall"].values()) == pytest.approx(
            metrics.recall_score(true, predicted, average=None)
        )
        assert rule_scores["confusion"] == metrics.confusion_matrix(true, predicted).tolist()
    assert scores["accuracy"] != pytest.approx(scores["balanced_accuracy"])
    assert scores["loss"] == pytest.approx(metrics.log_loss(true, probabilities), rel=1e-4)
    for average in ("macro", "micro"):
        assert scores[f"auroc_{average}"] == pytest.approx(
            metrics.roc_auc_score(one_hot, probabilities, average=average), abs=1e-6
        )


def test_validation_scores_match_validation_predictions_and_given_labels(frozen_run):
    predictions = pd.read_csv(frozen_run / "val_predictions.csv", index_col="image")
    labels = pd.read_csv(frozen_run / "labels.csv", index_col="image").query("split == 'val'")
    scores = read_result(frozen_run)["val"]
    history = pd.read_csv(frozen_run / "metrics.csv")
    assert predictions.index.equals(labels.index) and (labels["given_label"] != labels["original_label"]).any()
    assert scores["last"]["accuracy"] == pytest.approx((predictions.idxmax(axis=1) == labels["given_label"]).mean())
    assert scores["last"]["loss"] == pytest.approx(history["val/loss"].iloc[-1])
    assert scores["best"]["accuracy"] == pytest.approx(history["val/accuracy"].max())


def test_history_records_schedule_and_checkpoint_epochs(run):
    history = pd.read_csv(run / "metrics.csv")
    assert history["loss/lambda"].tolist() == pytest.approx([0.1, 0.15, 0.225, 0.3375])
    scores = read_result(run)["test"]
    assert scores["last"]["epoch"] == torch.load(get_last_checkpoint(run), weights_only=True)["epoch"] == 3
    assert scores["best"]["epoch"] == history["val/accuracy"].idxmax()


def test_last_differs_from_best_when_validation_stops_improving(isic, tmp_path):
    run = run_fit(isic, tmp_path, *FROZEN, "--model.optimizer.lr=1e-9")
    assert [read_result(run)["test"][name]["epoch"] for name in ("best", "last")] == [0, 5]
    assert not read_weights(run)["network.output.weight"].equal(read_weights(run, "best")["network.output.weight"])


def test_memorisation_and_corrections_of_majority_class_predictor(isic, tmp_path):
    splc = ["--model.loss=losses.SPLC", "--model.loss.tau=0.0"]
    run = run_fit(
        isic,
        tmp_path,
        *FROZEN,
        *NOISE,
        *splc,
        "--model.optimizer.lr=0",
        "--data.batch_size=1000",
        "--trainer.max_epochs=2",
    )
    train = pd.read_csv(run / "labels.csv").query("split == 'train'")
    flipped = train.query("given_label != original_label")
    history = pd.read_csv(run / "metrics.csv")
    assert read_result(run)["noise"]["realised_rate"] == pytest.approx(len(flipped) / len(train))
    assert history["train/memorised"][0] == pytest.approx((flipped["given_label"] == "NV").mean())
    assert history["train/recovered"][0] == pytest.approx((flipped["original_label"] == "NV").mean())
    assert history["train/corrected"].tolist() == [0, 1]


def test_saved_config_reproduces_run_in_new_directory(frozen_run, tmp_path):
    for _ in range(2):
        run_cli("fit", "--config", frozen_run / "config.yaml", f"--trainer.default_root_dir={tmp_path}")
    first, second = tmp_path.iterdir()
    assert_same_run(first, frozen_run)
    assert_same_run(second, frozen_run)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["torch.nn.CrossEntropyLoss"], cross_entropy),
        (["user_classes.plain_function"], cross_entropy),
        (["user_classes.SmoothedLoss", "--model.loss.amount=0.6"], partial(cross_entropy, label_smoothing=0.3)),
        (["losses.MAELoss"], lambda logits, target: 1 - logits.softmax(1)[range(len(target)), target].mean()),
        (
            ["torch.nn.CrossEntropyLoss", "--model.loss.weight=[9, 1, 2, 3, 4, 5, 6.5]"],
            partial(cross_entropy, weight=torch.tensor([9, 1, 2, 3, 4, 5, 6.5])),
        ),
    ],
)
def test_configured_loss_is_computed(isic, tmp_path, arguments, expected):
    zero_rate_options = [
        "--model.optimizer.lr=0",
        "--model.dropout=0",
        "--data.batch_size=1000",
        "--trainer.max_epochs=2",
    ]
    run = run_fit(isic, tmp_path, *FROZEN, *zero_rate_options, "--model.loss", *arguments)
    labels = torch.tensor(
        [CLASSES.index(name) for name in pd.read_csv(run / "labels.csv").query("split == 'train'")["given_label"]]
    )
    initial_logits = (
        ((labels.bincount() + 1) / (len(labels) + 7)).log().expand(len(labels), 7)
    )  # the head's initial bias
    assert pd.read_csv(run / "metrics.csv")["train/loss"][1] == pytest.approx(
        expected(initial_logits, labels).item(), abs=0.003
    )
    assert read_result(run)["loss"] == arguments[0].split(".")[-1]


def test_frozen_run_beats_majority_class(frozen_run):
    assert read_result(frozen_run)["test"]["last"]["accuracy"] > 0.5  # the majority class scores 0.39


def test_transforms_optimizer_and_scheduler_come_from_config(isic, tmp_path):
    run = run_fit(
        isic, tmp_path, "--trainer.max_epochs=3",
        "--data.train_transforms=[{class_path: albumentations.ToGray, init_args: {p: 1.0}}]",
        "--data.eval_transforms=[{class_path: albumentations.ToGray, init_args: {p: 1.0}}]",
        "--model.optimizer={class_path: torch.optim.SGD, init_args: {lr: 0.08, momentum: 0.9}}",
        "--model.scheduler={class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {gamma: 0.5}}",
    )  # fmt: skip
    assert pd.read_csv(run / "metrics.csv")["lr"].tolist() == pytest.approx([0.08, 0.04, 0.02])
    data = Experiment(["--config", str(run / "config.yaml")]).build_data()
    for loader in (data.train_dataloader(), data.val_dataloader()):
        images = next(iter(loader))["inputs"]
        assert images[:, 0].equal(images[:, 2])
    run_cli(
        "predict",
        "--ckpt_path",
        get_last_checkpoint(run),
        "--images",
        isic / f"{PREFIX}Test_Input",
        "--out",
        tmp_path / "p.csv",
        "--trainer.precision=32-true",
    )
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "p.csv"), pd.read_csv(run / "test_predictions.csv"))


def test_checkpoint_stores_weight_average(isic, tmp_path):
    options = [
        *FROZEN,
        "--data.batch_size=1000",
        "--model.scheduler={class_path: torch.optim.lr_scheduler.ConstantLR, init_args: {factor: 1.0}}",
    ]
    steps = [read_weights(run_fit(isic, tmp_path / str(n), *options, f"--trainer.max_epochs={n}")) for n in (1, 2)]
    averages = [
        read_weights(
            run_fit(isic, tmp_path / f"ema{n}", *options, f"--trainer.max_epochs={n}", "--model.ema_decay=0.1")
        )
        for n in (1, 2)
    ]
    name = "network.output.weight"
    torch.testing.assert_close(averages[1][name], 0.1 * averages[0][name] + 0.9 * steps[1][name], atol=1e-7, rtol=0)


def test_true_labels_affect_neither_weights_nor_best_checkpoint(isic, tmp_path):
    options = [*FROZEN, "--model.loss=losses.HeldOutLoss"]
    injected = run_fit(isic, tmp_path / "injected", *options, *NOISE)
    pd.read_csv(injected / "labels.csv").drop(columns="original_label").to_csv(tmp_path / "noisy.csv", index=False)
    table = [
        "--data=datamodules.ImageTableDataModule",
        f"--data.table={tmp_path / 'noisy.csv'}",
        "--data.label_column=given_label",
    ]
    written = run_fit(isic, tmp_path / "written", *options, *table)
    assert read_result(written)["test"] == read_result(injected)["test"]
    assert read_result(written)["loss_diagnostics"] == read_result(injected)["loss_diagnostics"]
    run_cli("report", tmp_path / "written")  # the true labels are unknown, so it must not report clean labels
    assert pd.read_csv(tmp_path / "written/report/runs.csv")["noise"].tolist() == ["given labels"]
    assert "Realised noise" not in (tmp_path / "written/report/index.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([NOISE[0], "--data.noise.rate=1.5"], "must be in [0, 1]; got 1.5"),
        (["--data.noise=datamodules.AsymmetricNoise", NOISE[1], "--data.noise.pairs={MEL: NEVUS}"], "'NEVUS'"),
        (["--model.loss=user_classes.nan_in_second_epoch"], "nan_in_second_epoch became NaN or infinite in epoch 2"),
        (["--model.loss=losses.GCELoss", "--model.loss.reduction=none"], "must return one number"),
        (["--model.loss=losses.GCELoss", "--model.loss.q=7"], "q in (0, 1]"),
        (["--model.loss=losses.GCELos"], "GCELos"),
        (["--model.loss=losses.GCELoss", "--model.loss.qq=1"], "qq"),
        (["--seed_everything=-1"], "seed_everything must be in [0, 4294967295], not -1"),
        (["--trainer.accelerator=abacus"], "abacus"),
        (["--model.bakbone=x"], "bakbone"),
        (["--trainer.max_epoch=1"], "unrecognized arguments: --trainer.max_epoch"),
        (["--config", '{"data": {"init_args": {"batchsize": 3}}}'], "batchsize"),
        (["--model.backbone=resnet19"], "no model 'resnet19'"),
        (["--model.backbone=resnet18", "--model.pretrained=true"], "--model.pretrained model.safetensors"),
        (["--data.train_transforms=[albumentations.Normalize]"], "remove Normalize"),
        (["--trainer.limit_test_batches=2"], "part of the test set"),
        (["--trainer.callbacks=[EMAWeightAveraging]"], "use model.ema_decay"),
        ([*FROZEN, "--model.augmented_views=2", "--data.train_transforms=[user_classes.Darken]"], "self.strength"),
        (["--model.monitor=val/recall/NEVUS"], "val/recall/NV"),
        (["--model.loss=torch.nn.CrossEntropyLoss", "--model.loss.weight=[1, 2]"], "2 weights for 7 classes"),
        (["--model=lightning_modules.CoTeaching", "--model.forget_rate=1"], "forget_rate must be in [0, 1)"),
    ],
)
def test_invalid_input_reports_cause_and_writes_no_result(isic, tmp_path, arguments, message):
    error = get_cli_error(*build_fit_arguments(isic, tmp_path, *arguments))
    assert message in error and len(error) < 700
    assert not list(tmp_path.rglob("result.json"))


def parse_invalid_integer(logits, target):
    return int("x")


class RejectingLoss(torch.nn.CrossEntropyLoss):
    def __init__(self):
        raise ValueError("unsupported arguments")


class RejectingClassifier(NoisyClassifier):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        raise ValueError("unsupported arguments")


def test_value_error_during_training_keeps_its_traceback(isic, tmp_path):
    with pytest.raises(ValueError, match="invalid literal"):
        run_fit(isic, tmp_path, f"--model.loss={__name__}.parse_invalid_integer")


@pytest.mark.parametrize("flag", ["--model.loss={}.RejectingLoss", "--model={}.RejectingClassifier"])
def test_value_error_in_constructor_is_input_error(isic, tmp_path, flag):
    assert "unsupported arguments" in get_cli_error(*build_fit_arguments(isic, tmp_path, flag.format(__name__)))


def test_local_weights_file_replaces_hub_download(isic, tmp_path):
    import timm
    from safetensors.torch import save_file

    source = timm.create_model("test_resnet").state_dict()
    save_file(source, tmp_path / "model.safetensors")
    run = run_fit(isic, tmp_path, *FROZEN, f"--model.pretrained={tmp_path / 'model.safetensors'}")
    (tmp_path / "model.safetensors").unlink()
    loaded = NoisyClassifier.load_from_checkpoint(get_last_checkpoint(run)).network.backbone.state_dict()
    assert all(value.equal(source[name]) for name, value in loaded.items())


def test_demo_config_trains_without_warnings_and_reports_synthetic_data(tmp_path):
    options = ["--data.lesions=200", "--trainer.max_epochs=1", f"--trainer.default_root_dir={tmp_path}"]
    output = wait_for_exit(start_cli("fit", "--config", ROOT / "exp.yaml", *options, WANDB_MODE=None))
    assert "Synthetic" in output and read_result(find_only_run(tmp_path))["data"]["synthetic"]
    assert "warn" not in output.lower() and "site-packages" not in output and "nanobind" not in output


def test_sigmoid_loss_initializes_bias_to_log_odds_plus_margin(isic, tmp_path):
    run = run_fit(
        isic, tmp_path, *FROZEN, "--model.loss=losses.HillLoss", "--model.loss.margin=2", "--model.optimizer.lr=0"
    )
    counts = torch.tensor(read_result(run)["data"]["counts"]["train"])
    odds = (counts + 1) / (counts.sum() - counts + 1)
    torch.testing.assert_close(read_weights(run)["network.output.bias"], odds.log() + 2)
