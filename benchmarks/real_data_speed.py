"""End-to-end time on real data whose features are cached: python -m benchmarks.real_data_speed ISIC_DIR

With --table, the directory holds CIFAR-10N.
"""

import argparse
import secrets
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.audit_vs_cleanlab import CIFAR, INJECTED, ISIC, REAL
from benchmarks.harness import measure_seconds, run_command
from noisyderm.estimation.observed_labels import assign_folds
from studies.runs.experiment import Experiment


def _save_cleanlab_inputs(arguments: list[str], path: Path) -> None:
    """Save the features, labels and folds. This also fills the caches of features and near-duplicates."""
    experiment = Experiment(arguments)
    data = experiment.build_data()
    model = experiment.build_model(data)
    trainer = experiment.build_trainer()
    data.build_caches(model.build_input_request(trainer))
    read_features = data.open_embedding_reader(model.get_estimator(trainer).features, data.table)
    if data.join_copies is not False:
        _ = data.image_list.near_duplicates
    indices = np.flatnonzero(data.table["split"] != "test")
    rows = data.table.iloc[indices]
    features = read_features(indices).half().numpy()  # the cache's precision
    np.savez(path, features=features, given=rows["given"].to_numpy(), fold_indices=assign_folds(rows, 5, data.seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--table", type=Path)
    options, overrides = parser.parse_known_args()
    base = [*CIFAR, f"--data.table={options.table}", *REAL["worst"]] if options.table else [*ISIC, *INJECTED["sym 0.4"]]
    # A new seed, so that no estimate of the noise is cached.
    arguments = [*base, f"--data.root={options.root}", f"--seed_everything={secrets.randbelow(2**31)}", *overrides]
    with tempfile.TemporaryDirectory() as work_directory:
        inputs_path = Path(work_directory, "data.npz")
        _save_cleanlab_inputs(arguments, inputs_path)
        audit_seconds = run_command("audit", *arguments, "--out", f"{work_directory}/audit").seconds
        run = partial(subprocess.run, check=True, capture_output=True)
        cleanlab_seconds = measure_seconds(run, [sys.executable, "-m", "benchmarks.cleanlab_peer", inputs_path])
        speedup = cleanlab_seconds / audit_seconds
        print(f"audit {audit_seconds:.0f} s, cleanlab {cleanlab_seconds:.0f} s: {speedup:.2f}× as fast", flush=True)
        fit = ["fit", *arguments, f"--trainer.default_root_dir={work_directory}/runs"]
        fit_seconds = run_command(*fit).seconds
        baseline_seconds = run_command(*fit, "--model.loss=torch.nn.CrossEntropyLoss").seconds
        slowdown = fit_seconds / baseline_seconds
        print(f"fit {fit_seconds:.0f} s, with cross-entropy {baseline_seconds:.0f} s: {slowdown:.2f}× as long")


if __name__ == "__main__":
    main()
