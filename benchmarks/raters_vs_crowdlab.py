"""Consensus labels on CIFAR-10N, compared with CROWDLAB: python -m benchmarks.raters_vs_crowdlab CIFAR_DIR TABLE

CROWDLAB gets out-of-fold probabilities from the same folds and features: those of the recipe's head trained with
cross-entropy on the raters' majority, and the audit's own.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from cleanlab.multiannotator import get_label_quality_multiannotator

from benchmarks.audit_vs_cleanlab import CIFAR, compute_pred_probs
from benchmarks.harness import run_command


def compute_crowdlab_consensus(ratings: np.ndarray, pred_probs: np.ndarray) -> np.ndarray:
    result = get_label_quality_multiannotator(pd.DataFrame(ratings), pred_probs.astype(float), verbose=False)
    return result["label_quality"]["consensus_label"].to_numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("table", type=Path)
    options = parser.parse_args()
    arguments = [
        *CIFAR,
        f"--data.root={options.root}",
        f"--data.table={options.table}",
        "--data.rater_columns=[rater1,rater2,rater3]",
    ]
    with tempfile.TemporaryDirectory() as out:
        run_command("audit", *arguments, "--out", out)
        label_issues = pd.read_csv(f"{out}/suspects.csv", index_col="image")
        print(pd.read_csv(f"{out}/raters.csv").to_string())
    data, pred_probs_by_model = compute_pred_probs(arguments)
    rows = data.table[data.table["split"] != "test"]
    truth = rows["original"].to_numpy()
    ratings = data.split_table.encode_ratings(rows)[:, 2].reshape(-1, 3)
    consensus = {
        "majority": rows["given"].to_numpy(),
        "audit": pd.Index(data.classes).get_indexer(label_issues["consensus_label"][rows["image"]]),
    }
    for name, pred_probs in pred_probs_by_model.items():
        consensus[f"CROWDLAB on {name}"] = compute_crowdlab_consensus(ratings, pred_probs)
    print("The raters' true error rates:", (ratings != truth[:, None]).mean(0))
    for name, labels in consensus.items():
        print(f"{name}: {(labels == truth).mean():.2%} correct")


if __name__ == "__main__":
    main()
