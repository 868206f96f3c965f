"""Label error detection, compared with cleanlab: python -m benchmarks.audit_vs_cleanlab ISIC_DIR

With --table, the directory holds CIFAR-10N, whose wrong labels are real.

cleanlab gets out-of-fold probabilities from the same folds and features: those of the recipe's head trained with
cross-entropy, and the audit's own. Its average precision is the best of its three label scores, selected with the
ground truth.
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import average_precision_score, f1_score

from benchmarks.harness import ROOT, run_command
from datamodules import NoisyDataModule
from studies.audit.missing_labels import predict_out_of_fold
from studies.runs.experiment import Experiment

INJECTED: dict[str, list[str]] = {
    f"{name} {rate}": [f"--data.noise=datamodules.{kind}", f"--data.noise.rate={rate}"]
    for rate in (0.1, 0.4)
    for name, kind in (("sym", "SymmetricNoise"), ("asym", "AsymmetricNoise"))
} | {"clean": []}
REAL = {name: [f"--data.label_column={name}"] for name in ("aggregate", "worst")}

ISIC = ["--config", str(ROOT / "configs/isic2018-cpu.yaml"), "--model.int8=false"]
CIFAR = [
    *("--config", str(ROOT / "configs/own-images.yaml")),
    *("--data.true_label_column=truth", "--data.image_size=112", "--model.cached_views=1", "--model.test_views=1"),
    *("--model.int8=false", "--data.join_copies=false"),
]
CROSS_ENTROPY = ["--model.loss=torch.nn.CrossEntropyLoss", "--trainer.max_epochs=5"]


def score_detection(is_wrong: np.ndarray, scores: np.ndarray, flagged: np.ndarray) -> dict[str, float]:
    has_errors = is_wrong.any()
    return {
        "AP": average_precision_score(is_wrong, scores) if has_errors else np.nan,
        "F1": f1_score(is_wrong, flagged) if has_errors else np.nan,
        "correct labels flagged": flagged[~is_wrong].mean(),
    }


def score_cleanlab(is_wrong: np.ndarray, given: np.ndarray, pred_probs: np.ndarray) -> dict[str, float]:
    flagged = find_label_issues(given, pred_probs, n_jobs=1)
    methods = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")
    qualities = [get_label_quality_scores(given, pred_probs, method=method) for method in methods]
    candidates = [score_detection(is_wrong, 1 - quality, flagged) for quality in qualities]
    return max(candidates, key=lambda metrics: metrics["AP"])


def compute_pred_probs(arguments: list[str]) -> tuple[NoisyDataModule, dict[str, np.ndarray]]:
    """Return the data and, by model name, out-of-fold probabilities of its training and validation rows."""
    experiment = Experiment([*arguments, *CROSS_ENTROPY])
    data = experiment.build_data()
    estimator = experiment.build_model(data).get_estimator(experiment.build_trainer())
    estimate = estimator.estimate_noise(data, ("train", "val"))
    with contextlib.redirect_stdout(io.StringIO()):
        baseline = predict_out_of_fold(experiment, data, experiment.build_model(data), 5)
    return data, {"the audit's models": estimate.pred_probs, "cross-entropy": baseline[: len(estimate.pred_probs)]}


def compare_detectors(arguments: list[str]) -> str:
    with tempfile.TemporaryDirectory() as output_directory:
        cost = run_command("audit", *arguments, "--out", output_directory)
        label_issues = pd.read_csv(f"{output_directory}/suspects.csv", index_col="image")
        summary = json.loads(Path(output_directory, "audit.json").read_text())
    data, pred_probs_by_model = compute_pred_probs(arguments)
    rows = data.table[data.table["split"] != "test"]
    given = rows["given"].to_numpy()
    is_wrong = given != rows["original"].to_numpy()
    label_issues = label_issues.loc[rows["image"]]
    scores = label_issues["score"].fillna(0).to_numpy()
    metrics = {f"audit ({cost.seconds:.0f} s)": score_detection(is_wrong, scores, label_issues["flagged"].to_numpy())}
    for name, pred_probs in pred_probs_by_model.items():
        metrics[f"cleanlab on {name}"] = score_cleanlab(is_wrong, given, pred_probs)
    rate = summary["estimated_noise_rate"]
    low, high = summary["estimated_noise_rate_interval"]
    estimate = "nothing" if rate is None else f"{rate:.1%} ({low:.1%} to {high:.1%})"
    table = pd.DataFrame(metrics).T.to_string(float_format="{:.3f}".format)
    return f"{is_wrong.mean():.1%} wrong, estimated {estimate}\n{table}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--table", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    base = [*CIFAR, f"--data.table={options.table}"] if options.table else ISIC
    noises = REAL if options.table else INJECTED
    for name, noise in noises.items():
        arguments = [*base, f"--data.root={options.root}", f"--seed_everything={options.seed}", *noise]
        print(f"\n{name}: {compare_detectors(arguments)}", flush=True)


if __name__ == "__main__":
    main()
