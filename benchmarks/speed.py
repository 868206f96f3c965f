"""Print the speed table: python -m benchmarks.speed JPEG_DIR"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from joblib import cpu_count

from benchmarks import command_speed, default_recipe, overhead, scaling, training_speed
from lightning_modules.hardware import get_device_name, select_device
from studies.machine.process import prepare_process

PARTS = {
    "fine-tuning": default_recipe.measure_fine_tuning,
    "overhead": overhead.measure_overhead,
    "training": training_speed.measure_training,
    "loading": training_speed.measure_loading,
    "ddp": training_speed.measure_ddp_step,
    "inference": command_speed.measure_inference,
    "start-up": command_speed.measure_startup,
    "report": command_speed.measure_report,
    "attack": command_speed.measure_attack,
    "size": scaling.measure_dataset_sizes,
    "features": scaling.measure_options,
}
GPU_PARTS = ["fine-tuning", "inference"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory with some dozens of 600×450 JPEG files")
    default_parts = GPU_PARTS if torch.cuda.is_available() else list(PARTS)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=default_parts)
    options = parser.parse_args()
    sources = [path.read_bytes() for path in sorted(options.images.glob("*.jpg"))[:200]]
    if not sources:
        parser.error(f"{options.images} contains no .jpg file")
    device = get_device_name(select_device())
    print(f"{device}, {cpu_count()} cores, torch {torch.__version__}\n\n| What | Measured | Compared |\n|---|---|---|")
    for name in options.only:
        with tempfile.TemporaryDirectory() as work_directory:
            os.environ |= {"NOISYDERM_CACHE": f"{work_directory}/cache", "WANDB_MODE": "offline"}
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{work_directory}/compiled"
            prepare_process()
            for row in PARTS[name](sources, Path(work_directory)):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
