"""Time and peak memory of reading and splitting a large label table: ``python -m benchmarks.large_table``.

There are no image files. Their listing and their digests are mocked, and near-duplicates are not searched.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks.harness import run_in_new_process

# The row count, and the number of measurement columns beside the 7 others.
SHAPES = {"million": (1_000_000, 3), "isic2024": (401_059, 48)}


def write_table(path: Path, row_count: int, measurement_count: int) -> None:
    rng = np.random.default_rng(0)
    patients = rng.integers(row_count // 20, size=row_count)
    table = pd.DataFrame(
        {
            "isic_id": [f"ISIC_{index:07}" for index in range(row_count)],
            "target": (rng.random(row_count) < 0.05).astype(int),
            "patient_id": [f"IP_{patient:07}" for patient in patients],
            "age_approx": 20 + 5 * (patients % 14),
            "sex": np.where(patients % 3, "male", "female"),
            "anatom_site_general": rng.choice(["anterior torso", "head/neck", "lower extremity", ""], row_count),
            "attribution": np.where(patients % 5, "Hospital Clínic", "Department of Dermatology, University A"),
        }
    )
    for index in range(measurement_count):
        table[f"tbp_lv_{index}"] = rng.normal(30, 10, row_count).round(9)
    table.to_csv(path, index=False)


def get_peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def read_and_split(path: Path, row_count: int) -> str:
    """Return a description of the time and the peak resident memory of reading and splitting the table."""
    from datamodules import DataFile, ImageTableDataModule

    import_gigabytes = get_peak_gigabytes()
    files = [DataFile(f"{path.parent}/ISIC_{index:07}.jpg") for index in range(row_count)]
    data = ImageTableDataModule(str(path.parent), path.name, join_copies=False)
    with (
        mock.patch("datamodules.sources.image_table.list_files", return_value=files),
        mock.patch("datamodules.image_list.compute_file_digests", lambda files: [file.name for file in files]),
    ):
        start_time = time.perf_counter()
        assert len(data.image_list.rows) == row_count
        read_time = time.perf_counter()
        assert data.table.groupby("group")["split"].nunique().max() == 1
        end_time = time.perf_counter()
    return (
        f"read in {read_time - start_time:.1f} s, split in {end_time - read_time:.1f} s;"
        f" peak memory {get_peak_gigabytes():.2f} GB, of which imports take {import_gigabytes:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    for shape in parser.parse_args().shapes:
        row_count, measurement_count = SHAPES[shape]
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory).resolve() / "labels.csv"
            run_in_new_process(write_table, path, row_count, measurement_count)
            size = f"{row_count:,} rows, {7 + measurement_count} columns, {path.stat().st_size / 1e6:.0f} MB"
            print(f"{size}: {run_in_new_process(read_and_split, path, row_count)}", flush=True)


if __name__ == "__main__":
    main()
