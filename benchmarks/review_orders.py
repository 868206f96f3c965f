"""Accuracy after a review, by review order: python -m benchmarks.review_orders ISIC_DIR

A weak classifier mislabels 38% of the images. A simulated reviewer, who is always right, checks a tenth of the training
and validation labels; then `review` merges the choices, and `fit` runs on the corrected table.
"""

import argparse
import json
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.harness import ROOT, read_only_result, run_command
from datamodules import ISIC2018DataModule, WeakClassifierNoise


def _build_noisy_table(root: Path, seed: int) -> pd.DataFrame:
    data = ISIC2018DataModule(
        str(root), image_size=(168, 224), noise=WeakClassifierNoise(0.38, per_group=True), seed=seed
    )
    given = data.encoder.decode(data.table["given"].to_numpy(), data.classes)
    return data.table[["image", "group", "split"]].assign(label=given, truth=data.table["label"])


def _simulate_choices(checked: pd.DataFrame, audit_id: str) -> dict:
    choices = [
        {"image": image, "asked": "", "decision": "keep" if given == truth else "relabel", "label": truth}
        | {"reviewer": "simulated", "time": 0}
        for image, given, truth in checked[["image", "label", "truth"]].to_numpy()
    ]
    return {"format": "noisyderm-choices", "version": 1, "audit": audit_id, "choices": choices}


def compare_orders(root: Path, seed: int, work_directory: Path) -> dict[str, dict[str, float]]:
    table = _build_noisy_table(root, seed).set_index("image", drop=False).rename_axis(None)
    table.to_csv(work_directory / "none.csv", index=False)
    options = ["--config", ROOT / "configs/own-images.yaml", f"--data.root={root}", f"--seed_everything={seed}"]
    options += ["--data.true_label_column=truth", "--data.join_copies=false"]

    def train_on_table(name: str) -> dict[str, float]:
        run_command(
            "fit",
            *options,
            f"--data.table={work_directory / name}.csv",
            f"--trainer.default_root_dir={work_directory / name}",
        )
        run, result = read_only_result(work_directory / name)
        predictions = pd.read_csv(run / "val_predictions.csv", index_col="image").idxmax(axis=1)
        test = result["test"]["last"]
        return {
            "wrong": result["noise"]["realised_rate"],
            "estimated": result["loss_diagnostics"].get("noise_rate"),
            "validation, true labels": (predictions == table["truth"][predictions.index]).mean(),
            "test": test["accuracy"],
            "test, balanced with the rule": test["balanced_rule"]["balanced_accuracy"],
        }

    run_command("audit", *options, f"--data.table={work_directory / 'none.csv'}", "--out", work_directory / "audit")
    label_issues = pd.read_csv(work_directory / "audit/suspects.csv").dropna(subset="priority")
    audit_id = json.loads((work_directory / "audit/audit.json").read_text())["id"]
    orders = {
        "useful": label_issues.sort_values("priority"),
        "suspect": label_issues,
        "random": label_issues.sample(frac=1, random_state=seed),
    }
    metrics = {"none": train_on_table("none")}
    for name, ordered in orders.items():
        checked = table.loc[ordered["image"][: len(ordered) // 10]]
        (work_directory / f"{name}.json").write_text(json.dumps(_simulate_choices(checked, audit_id)))
        run_command(
            "review",
            work_directory / "audit",
            "--choices",
            work_directory / f"{name}.json",
            "--out",
            work_directory / f"{name}.csv",
        )
        metrics[name] = train_on_table(name)
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    tables = []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as work_directory:
            tables.append(100 * pd.DataFrame(compare_orders(options.root, seed, Path(work_directory)), dtype=float).T)
        print(f"Seed {seed}\n{tables[-1].round(1).to_string()}", flush=True)
    print(pd.concat(tables).groupby(level=0, sort=False).agg(["mean", "std"]).round(1).to_string())


if __name__ == "__main__":
    main()
