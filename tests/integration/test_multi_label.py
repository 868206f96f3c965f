"""Multi-label data with missing labels."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import yaml
from PIL import Image
from scipy.special import logit
from sklearn import metrics
from support import (
    FROZEN,
    ROOT,
    TINY,
    assert_resumes_exactly,
    build_fit_arguments,
    find_only_run,
    get_cli_error,
    get_last_checkpoint,
    read_history,
    read_result,
    read_wandb_values,
    run_cli,
    run_fit,
    start_cli,
    wait_for_exit,
)

from datamodules import ImageTableDataModule, InputError
from datamodules.sources.demo import draw_signs
from lightning_modules.tasks import MultiLabel
from noisyderm.labels import UNLABELLED
from studies.inference.external_dataset import rename_labels
from studies.prediction import Predictor
from studies.report.comparison import build_comparison
from studies.report.dashboard import build_workspace

SIGNS = ["dots", "hair", "ink", "ruler"]
TABLE = ["--data=datamodules.ImageTableDataModule", "--data.table=labels.csv", "--data.multi_label=true"]
MISSING_LABELS = [*TABLE, "--data.label_column=thinned", "--data.true_label_column=label"]


def join_labels(indicators):
    return ["|".join(np.array(SIGNS)[row]) or "|" for row in np.asarray(indicators, bool)]


def to_indicators(labels):
    return labels.fillna("").str.get_dummies().reindex(columns=SIGNS, fill_value=0)


@pytest.fixture(scope="module")
def sign_dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("signs")
    rng = np.random.default_rng(0)
    truth = rng.random((400, 4)) < 0.4
    table = pd.DataFrame(
        {"image": [f"{n:03}" for n in range(400)], "label": join_labels(truth), "patient": np.arange(400) // 2}
    )
    for index, label in enumerate(table["label"]):
        Image.fromarray(draw_signs(label, index, 0)).save(root / f"{index:03}.png")
    table.assign(thinned=join_labels(truth & (rng.random((400, 4)) < 0.6))).to_csv(root / "labels.csv", index=False)
    return root


def read_label_table(root):
    return pd.read_csv(root / "labels.csv", dtype=str, keep_default_na=False)


@pytest.fixture(scope="module")
def splc_run(sign_dataset, tmp_path_factory):
    return run_fit(sign_dataset, tmp_path_factory.mktemp("splc"), *FROZEN, *MISSING_LABELS, "--model.loss=losses.SPLC")


def test_scores_match_scikit_learn(sign_dataset, splc_run):
    predictions = pd.read_csv(splc_run / "test_predictions.csv", dtype={"image": str}, index_col="image")
    truth = to_indicators(read_label_table(sign_dataset).set_index("image")["label"][predictions.index])
    scores = read_result(splc_run)["test"]["last"]
    assert scores["mean_average_precision"] == pytest.approx(
        metrics.average_precision_score(truth, predictions), abs=1e-6
    )
    assert scores["mean_average_precision"] > 0.5  # 0.4 by chance
    for average in ("macro", "micro"):
        assert scores[f"auroc_{average}"] == pytest.approx(
            metrics.roc_auc_score(truth, predictions, average=average), abs=1e-6
        )
        assert scores[f"f1_{average}"] == pytest.approx(metrics.f1_score(truth, predictions > 0.5, average=average))
    class_scores = metrics.precision_recall_fscore_support(truth, predictions > 0.5, average=None, zero_division=0)
    for kind, expected in zip(("precision", "recall", "f1"), class_scores, strict=False):
        assert list(scores[kind].values()) == pytest.approx(expected)
    assert (
        read_result(splc_run)["test"]["best"]["epoch"] == read_history(splc_run)["val/mean_average_precision"].idxmax()
    )


@pytest.mark.parametrize("method", [[], ["--model=lightning_modules.CoTeaching", "--model.forget_rate=0"]])
def test_history_counts_restored_labels(sign_dataset, tmp_path, method):
    restore_all_options = [
        "--model.loss=losses.SPLC",
        "--model.loss.tau=0",
        "--data.batch_size=1000",
        "--trainer.max_epochs=2",
    ]
    run = run_fit(
        sign_dataset, tmp_path, *FROZEN, *MISSING_LABELS, *restore_all_options, *method, "--model.optimizer.lr=0"
    )
    train = pd.read_csv(run / "labels.csv").query("split == 'train'")
    labelled, true = (to_indicators(train[column]).to_numpy().sum() for column in ("given_label", "original_label"))
    history = read_history(run)
    assert history["train/restored"].tolist() == [0, 4 * len(train) - labelled]
    assert history["train/restored_truly_missing"].tolist() == [0, true - labelled]
    assert read_result(run)["noise"]["realised_rate"] == pytest.approx(1 - labelled / true)
    initial_probs = pd.read_csv(run / "test_predictions.csv", index_col="image").mean()
    np.testing.assert_allclose(
        logit(initial_probs) - 1, logit(to_indicators(train["given_label"]).mean()), atol=0.05
    )  # the margin


def test_distributed_scores_match_and_run_resumes(sign_dataset, splc_run, tmp_path):
    wait_for_exit(
        start_cli(
            "test", "--ckpt_path", get_last_checkpoint(splc_run), "--trainer.devices=2", "--out", tmp_path / "two.json"
        )
    )
    assert {"epoch": 5, **json.loads((tmp_path / "two.json").read_text())} == read_result(splc_run)["test"]["last"]
    noise = ["--data.noise=datamodules.SinglePositive", "--model.loss=losses.HillLoss", "--model.mixup=0.2"]
    assert_resumes_exactly(sign_dataset, tmp_path, *FROZEN, *TABLE, *noise)


def test_predict_python_and_onnx_match_run_probabilities(sign_dataset, splc_run, tmp_path):
    expected = pd.read_csv(splc_run / "test_predictions.csv", dtype={"image": str}, index_col="image")
    run_cli(
        "predict", "--ckpt_path", get_last_checkpoint(splc_run), "--images", sign_dataset, "--out", tmp_path / "p.csv"
    )
    predicted = pd.read_csv(tmp_path / "p.csv", dtype={"image": str}, index_col="image")
    np.testing.assert_allclose(predicted.loc[expected.index], expected, atol=3e-3)
    predictor = Predictor(get_last_checkpoint(splc_run))
    assert predictor.classify(sign_dataset / "007.png") == pytest.approx(predicted.loc["007"].to_dict(), abs=1e-5)
    run_cli("export", "--ckpt_path", get_last_checkpoint(splc_run), "--out", tmp_path / "model.onnx")
    inputs = {"images": predictor.prepare(sign_dataset / "007.png").numpy()}
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)[0][0], predicted.loc["007"], atol=1e-4
    )
    assert "one class an image" in get_cli_error("attack", splc_run)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model.loss=losses.NoiseAdaptiveLoss"], "NoiseAdaptiveLoss takes a softmax"),
        (["--model.loss=torch.nn.CrossEntropyLoss"], "CrossEntropyLoss takes a softmax"),
        (
            ["--model.loss=losses.WeightedSum", "--model.loss.losses=[losses.SPLC, losses.GCELoss]"],
            "GCELoss takes a softmax",
        ),
        (["--data.noise=datamodules.SymmetricNoise", "--data.noise.rate=0.1"], "multi_label: false"),
        (["--data.multi_label=null"], "configs/multi-label.yaml"),
    ],
)
def test_single_label_options_are_rejected(sign_dataset, tmp_path, arguments, message):
    assert message in get_cli_error(*build_fit_arguments(sign_dataset, tmp_path, *TABLE, *arguments))


LAYOUTS = {
    "columns of 0 and 1": lambda table: pd.concat([table.drop(columns="label"), to_indicators(table["label"])], axis=1),
    "exponents": lambda table: pd.concat(
        [table.drop(columns="label"), to_indicators(table["label"]).map("{:.2E}".format)], axis=1
    ),
    "spaces, case, order and repeats": lambda table: table.assign(
        label=table["label"].where(
            table.index % 3 > 0, table["label"].map(lambda cell: " | ".join(2 * cell.upper().split("|")[::-1]))
        )
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_table_layouts_give_identical_data(sign_dataset, tmp_path, layout):
    table = read_label_table(sign_dataset).drop(columns="thinned")
    LAYOUTS[layout](table).to_csv(tmp_path / "other.csv", index=False)
    clean, other = (
        ImageTableDataModule(str(sign_dataset), name, multi_label=True)
        for name in ("labels.csv", str(tmp_path / "other.csv"))
    )
    assert list(map(str.lower, other.classes)) == SIGNS and other.clean_split.identity == clean.clean_split.identity
    assert np.array_equal(np.stack(other.table["given"]), to_indicators(table["label"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.assign(label=table["label"].str.replace("|", "; ")), r"put \| between classes"),
        (lambda table: table.assign(label=table["label"].str.replace("|", " ")), r"put \| between classes"),
        (
            lambda table: LAYOUTS["columns of 0 and 1"](table).assign(ink=np.resize([-1, 1, -1], len(table))),
            "ink hold -1: .* Add --data.uncertain_labels",
        ),
    ],
)
def test_ambiguous_table_is_rejected(sign_dataset, tmp_path, change, message):
    table = read_label_table(sign_dataset).drop(columns="thinned")
    change(table[table["label"] != "|"]).to_csv(tmp_path / "other.csv", index=False)
    with pytest.raises(InputError, match=message):
        _ = ImageTableDataModule(str(sign_dataset), str(tmp_path / "other.csv"), multi_label=True).table


def test_true_label_columns_match_by_name_and_must_be_complete(sign_dataset, tmp_path):
    def load_table(table, truth):
        table.to_csv(tmp_path / "other.csv", index=False)
        options = {"label_column": "thinned", "true_label_column": truth, "multi_label": True}
        return ImageTableDataModule(str(sign_dataset), str(tmp_path / "other.csv"), **options).table

    table = read_label_table(sign_dataset)
    truth = to_indicators(table["label"]).iloc[:, ::-1].add_prefix("true_")
    assert load_table(table.join(truth), list(truth))["label"].tolist() == table["label"].str.strip("|").tolist()
    with pytest.raises(InputError, match="one column for each of dots"):
        load_table(table.join(truth), list(truth)[1:])
    with pytest.raises(InputError, match="no true label"):
        load_table(table.assign(label=table["label"].where(table.index < 300, "")), "label")


def test_audit_ranks_missing_labels_and_review_adds_them(sign_dataset, tmp_path, page):
    options = [
        "--config",
        TINY,
        f"--data.root={sign_dataset}",
        *FROZEN,
        *MISSING_LABELS,
        "--model.loss=losses.HillLoss",
    ]
    run_cli("audit", *options, "--out", tmp_path, "--folds=3")
    table = read_label_table(sign_dataset).set_index("image")
    issues = pd.read_csv(tmp_path / "suspects.csv", dtype={"image": str})
    assert set(issues["status"][issues["split"] == "test"]) == {"verified"}
    issues = issues[issues["split"] != "test"]
    pairs = list(zip(issues["image"], issues["suggested_label"], strict=True))
    assert not any(name in table["thinned"][image] for image, name in pairs)
    assert np.mean([name in table["label"][image] for image, name in pairs[:40]]) > 0.35  # 0.21 by chance
    low, high = json.loads((tmp_path / "audit.json").read_text())["estimated_noise_rate_interval"]
    audited = table.loc[issues["image"].unique()]
    assert (
        low
        < 1 - to_indicators(audited["thinned"]).to_numpy().sum() / to_indicators(audited["label"]).to_numpy().sum()
        < high
    )
    page.goto((tmp_path / "index.html").as_uri())
    for key in ("Enter", "1"):
        page.keyboard.press(key)
    with page.expect_download() as download:
        page.click("#save")
    run_cli("review", tmp_path, "--choices", download.value.path(), "--out", tmp_path / "corrected.csv")
    corrected = pd.read_csv(tmp_path / "corrected.csv", dtype=str).set_index("image")
    expected = to_indicators(table["thinned"])
    expected.loc[pairs[0]] = 1
    assert to_indicators(corrected["thinned"]).equals(expected)
    assert corrected["reviewed_by"].dropna().index.tolist() == [pairs[0][0]]


def test_unlabelled_rows_are_never_scored_or_audited(sign_dataset, tmp_path):
    table = read_label_table(sign_dataset).drop(columns="thinned").head(120)
    is_blank = table.index % 3 == 0
    indicators = to_indicators(table.pop("label")).astype(str)
    indicators[is_blank] = ""
    table.join(indicators).to_csv(tmp_path / "blank.csv", index=False)
    unlabelled = set(table["image"][is_blank])
    options = [*FROZEN, *TABLE, f"--data.table={tmp_path / 'blank.csv'}", "--trainer.max_epochs=1"]
    run = run_fit(sign_dataset, tmp_path / "runs", *options)
    labels = pd.read_csv(run / "labels.csv", dtype=str)
    assert set(labels["image"][labels["given_label"] == UNLABELLED]) == unlabelled
    assert read_result(run)["data"]["unlabelled"] == 40
    assert unlabelled.isdisjoint(pd.read_csv(run / "test_predictions.csv", dtype=str)["image"])
    run_cli(
        "audit", "--config", TINY, f"--data.root={sign_dataset}", *options, "--folds=2", "--out", tmp_path / "audit"
    )
    assert unlabelled.isdisjoint(pd.read_csv(tmp_path / "audit/suspects.csv", dtype=str)["image"])
    audit_id = json.loads((tmp_path / "audit/source.json").read_text())["audit"]
    choice = {"image": "000", "asked": "", "decision": "keep", "label": "", "reviewer": "ann", "time": 0}
    choices = {"format": "noisyderm-choices", "version": 1, "audit": audit_id, "choices": [choice]}
    (tmp_path / "choices.json").write_text(json.dumps(choices))
    run_cli("review", tmp_path / "audit", "--choices", tmp_path / "choices.json", "--out", tmp_path / "corrected.csv")
    assert pd.read_csv(tmp_path / "corrected.csv", dtype=str, keep_default_na=False)[SIGNS].equals(indicators)


def test_renaming_keeps_unlabelled_rows_unlabelled():
    labels = pd.Series(["dots|ink", "", UNLABELLED])
    assert rename_labels(labels, ["ink="], MultiLabel(SIGNS)).tolist() == ["dots", "", UNLABELLED]


def test_label_column_study_is_swept_reported_and_logged(sign_dataset, tmp_path, page):
    axes = {"model.loss": {"SPLC": "losses.SPLC"}, "data.label_column": ["label", "thinned"]}
    data = {
        "root": str(sign_dataset),
        "table": "labels.csv",
        "multi_label": True,
        "true_label_column": "label",
        "image_size": 32,
    }
    study = {
        "base": str(TINY),
        "set": {"data": {"class_path": "datamodules.ImageTableDataModule", "init_args": data}},
        "axes": axes,
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    wait_for_exit(start_cli("sweep", tmp_path / "study.yaml", "--out", tmp_path / "out", WANDB_MODE=None))
    run_cli("report", tmp_path / "out")
    comparison = build_comparison(tmp_path / "out")
    reported = pd.read_csv(tmp_path / "out/report/mean_average_precision.csv", index_col=0)
    assert reported.index.tolist() == ["SPLC", "Constant answer"] and reported.columns.tolist() == ["label", "thinned"]
    (run,) = comparison.get_runs("SPLC", "thinned")
    assert reported["thinned"]["SPLC"].startswith(f"{100 * run.result.test['last']['mean_average_precision']:.1f} [")
    page.goto((tmp_path / "out/report/index.html").as_uri())
    assert page.locator("#figure-restored_truly_missing img").evaluate("image => image.naturalWidth") > 500
    section = build_workspace(comparison, "team", "project").sections[1]
    expected_keys = {
        key for panel in section.panels for key in [*getattr(panel, "y", []), *getattr(panel, "metrics", [])]
    }
    config, history, _ = read_wandb_values(run.directory.path)
    assert len(expected_keys) == 9 and expected_keys <= set().union(*history) and config["noise"] == "thinned"


def test_demo_needs_no_download(tmp_path, capsys):
    options = ["--data.lesions=200", "--trainer.max_epochs=2", f"--trainer.default_root_dir={tmp_path}"]
    run_cli("fit", "--config", ROOT / "configs/multi-label-demo.yaml", *options)
    assert "train/restored" in capsys.readouterr().out and read_result(find_only_run(tmp_path))["data"]["synthetic"]
