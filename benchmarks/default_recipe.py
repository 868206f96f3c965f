"""End-to-end time of the default fine-tuning: at the size of ISIC 2018 on a GPU, and scaled down on a CPU."""

from pathlib import Path

import yaml
from joblib import cpu_count

from benchmarks import peers
from benchmarks.harness import (
    ROOT,
    TableRows,
    build_data_options,
    count_trained_images,
    create_random_weights,
    read_only_result,
    read_steady_throughput,
    run_command,
    run_in_new_process,
    write_copies,
)

_CONFIG = ROOT / "configs/isic2018.yaml"


def measure_fine_tuning(sources: list[bytes], work_directory: Path) -> TableRows:
    config = yaml.safe_load(_CONFIG.read_text())
    data_settings = config["data"]["init_args"]
    backbone = config["model"]["backbone"]
    options = create_random_weights(backbone, work_directory)
    if peers.DEVICE.type == "cuda":
        workload = peers.Workload(backbone, tuple(data_settings["image_size"]), data_settings["batch_size"])
        image_count = 11_800  # 9,000 of them are for training
    else:
        workload = peers.Workload(backbone, (28, 42), 32)
        image_count = 340
        options.append("--trainer.max_epochs=2")
    images = write_copies(sources, image_count, work_directory / "images")
    options += build_data_options(images, *workload.options)

    bare_rate = run_in_new_process(peers.measure_bare_model, workload)
    yield "bare model", f"{bare_rate:,.0f} images/s", ""
    for cache_state in ("cold", "warm"):
        output_directory = work_directory / cache_state
        cost = run_command("fit", "--config", _CONFIG, *options, f"--trainer.default_root_dir={output_directory}")
        run, result = read_only_result(output_directory)
        bare_seconds = count_trained_images(run, result, workload.batch_size) / bare_rate
        phases = ", ".join(f"{name} {seconds:.0f}" for name, seconds in result["seconds"].items())
        comparison = f"{cost.seconds / bare_seconds:.2f}× the bare model's time"
        yield f"`fit`, {cache_state} caches", f"{cost.seconds:.0f} s ({phases})", comparison
    fit_rate = read_steady_throughput(run)
    timm_rate = run_in_new_process(peers.measure_timm_loop, workload, images, cpu_count())
    comparison = f"{fit_rate / bare_rate:.0%} of bare, {fit_rate / timm_rate:.2f}× timm's pipeline"
    yield "`fit`, steady state", f"{fit_rate:,.0f} images/s", comparison

    study_file = work_directory / "study.yaml"
    study_file.write_text(yaml.safe_dump({"base": str(_CONFIG), "axes": {"seed_everything": [0]}}))
    run_command("sweep", study_file, *options, "--out", work_directory / "study", "--jobs=1")
    _, trial_result = read_only_result(work_directory / "study")
    trial_seconds = sum(trial_result["seconds"].values())
    fit_seconds = sum(result["seconds"].values())
    yield (
        "the same as a sweep trial",
        f"{trial_seconds:.0f} s",
        f"{trial_seconds / fit_seconds:.2f}× `fit` after start-up",
    )
