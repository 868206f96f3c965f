"""End-to-end time by data set size, with networks so small that the pipeline dominates."""

from pathlib import Path

from benchmarks.harness import (
    ROOT,
    TableRows,
    build_data_options,
    create_random_weights,
    read_only_result,
    run_command,
    shrink_images,
    write_copies,
)

_FROZEN = ["--config", ROOT / "configs/own-images.yaml"]
_NOISE = ["--data.noise=datamodules.SymmetricNoise", "--data.noise.rate=0.3"]
_CROSS_ENTROPY = "--model.loss=torch.nn.CrossEntropyLoss"
_MULTI_LABEL = ["--data.multi_label=true", "--data.noise=datamodules.SinglePositive", "--model.loss=losses.SPLC"]
_COMMANDS = {
    "cross-entropy": ["fit", *_NOISE, _CROSS_ENTROPY],
    "held-out": ["fit", *_NOISE],
    "weak classifier's noise, by group": [
        "fit",
        _CROSS_ENTROPY,
        "--data.noise=datamodules.WeakClassifierNoise",
        "--data.noise.rate=0.3",
        "--data.noise.per_group=true",
    ],
    "co-teaching": ["fit", *_NOISE, _CROSS_ENTROPY, "--model=lightning_modules.CoTeaching"],
    "mixup": ["fit", *_NOISE, _CROSS_ENTROPY, "--model.mixup=0.4"],
    "four augmented views": ["fit", *_NOISE, _CROSS_ENTROPY, "--model.augmented_views=4"],
    "multi-label": ["fit", *_MULTI_LABEL],
    "near-duplicate search": ["fit", *_NOISE, _CROSS_ENTROPY, "--data.join_copies=true"],
    "`audit`": ["audit", *_NOISE],
    "`audit`, multi-label": ["audit", *_MULTI_LABEL],
}


def measure_dataset_sizes(sources: list[bytes], work_directory: Path) -> TableRows:
    """Time the frozen recipe with its real 3,840 features, from five blocks that see one patch."""
    network = [
        *create_random_weights("vit_small_patch14_dinov2", work_directory),
        "--model.layers=[0,1,2,3,4]",
        "--model.int8=false",
    ]
    for count in (1000, 10_000, 100_000):
        out = work_directory / str(count)
        directory = write_copies([image + out.name.encode() for image in shrink_images(sources)], count, out / "images")
        options = [*_FROZEN, *build_data_options(directory, "--data.image_size=14"), *network]
        costs = {
            "first `fit`": run_command("fit", *options, f"--trainer.default_root_dir={out / 'runs'}"),
            "`audit`": run_command("audit", *options, "--out", out / "audit"),
        }
        checkpoint = read_only_result(out / "runs")[0] / "checkpoints/last.ckpt"
        costs["`predict`"] = run_command(
            "predict", "--ckpt_path", checkpoint, "--images", directory, "--out", out / "p.csv"
        )
        times = ", ".join(f"{name} {cost.seconds:.0f} s" for name, cost in costs.items())
        yield f"{count:,} images", times, "peak GB: " + ", ".join(f"{cost.gigabytes:.2f}" for cost in costs.values())


def measure_options(sources: list[bytes], work_directory: Path) -> TableRows:
    """Time each of ``_COMMANDS`` on 1,200 and 12,000 synthetic images, whose unaugmented features are cached."""
    common = [*_FROZEN, "--data=datamodules.DemoDataModule", "--data.image_size=32", "--model.layers=null"]
    common += create_random_weights("test_resnet", work_directory)

    def time_command(command: str, *options: str, lesions: int) -> float:
        out = work_directory / f"out{len(list(work_directory.iterdir()))}"
        output_options = ["--out", out] if command == "audit" else [f"--trainer.default_root_dir={out}"]
        return run_command(command, *common, f"--data.lesions={lesions}", *options, *output_options).seconds

    sizes = (1000, 10_000)
    for lesions in sizes:
        for task in ([_CROSS_ENTROPY], _MULTI_LABEL):
            time_command("fit", *task, "--trainer.fast_dev_run=1", lesions=lesions)
    baseline = None
    for name, arguments in _COMMANDS.items():
        small = time_command(*arguments, lesions=sizes[0])
        large = time_command(*arguments, lesions=sizes[1])
        baseline = baseline or large
        yield name, f"{small:.0f} s, {large:.0f} s", f"{large / baseline:.1f}× cross-entropy's on the larger"
