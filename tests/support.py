"""Fake data in the real layout, and running the CLI."""

import json
import os
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image

import cli
from datamodules.sources.demo import draw_lesion

TESTS = Path(__file__).parent
ROOT = TESTS.parent
TINY = TESTS / "tiny.yaml"
CLASSES = ["MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC"]
PREFIX = "ISIC2018_Task3_"
NOISE = ["--data.noise=datamodules.SymmetricNoise", "--data.noise.rate=0.3"]
CO_TEACHING = ["--model=lightning_modules.CoTeaching", "--model.forget_rate=0.3", "--model.ramp_epochs=2"]
HELD_OUT = "--model.loss=losses.HeldOutLoss"
SR = ["--model.loss=losses.SparseRegularization", "--model.loss.loss=losses.FocalLoss", "--model.loss.lambda0=0.1",
      "--model.loss.rho=1.5"]  # fmt: skip
FROZEN = ["--model.frozen=true", "--model.layers=[1,2]", "--model.pooling=[mean,centre]", "--model.hidden=32",
          "--model.test_views=2", "--trainer.max_epochs=6"]  # fmt: skip


def write_isic(root, lesions=140, tests=71):
    """Write a synthetic ISIC 2018. Every fourth lesion has two images, NV is the majority, and the test size is odd."""
    labels = [*CLASSES, "NV", "NV", "NV"]
    images = [(lesion, image_index) for lesion in range(lesions) for image_index in range(1 + (lesion % 4 == 0))]
    parts = {"Training": images, "Test": [(lesions + lesion, 0) for lesion in range(tests)]}
    for part, members in parts.items():
        names = [f"ISIC_{lesion:06}{image_index}" for lesion, image_index in members]
        for kind in ("Input", "GroundTruth"):
            (root / f"{PREFIX}{part}_{kind}").mkdir(parents=True)
        for name, (lesion, image_index) in zip(names, members, strict=True):
            image = Image.fromarray(draw_lesion(labels[lesion % 10], lesion, image_index))
            image.resize((64, 48)).save(root / f"{PREFIX}{part}_Input/{name}.jpg")
        truth = pd.get_dummies([labels[lesion % 10] for lesion, _ in members], dtype=float)[CLASSES]
        truth.set_axis(pd.Index(names, name="image")).to_csv(get_truth_path(root, part))
        if part == "Training":
            groups = pd.DataFrame({"image": names, "lesion_id": [f"HAM_{lesion:07}" for lesion, _ in members]})
            groups.to_csv(root / f"{PREFIX}Training_LesionGroupings.csv", index=False)
    return root


def get_truth_path(root, part="Training"):
    return root / f"{PREFIX}{part}_GroundTruth/{PREFIX}{part}_GroundTruth.csv"


def build_label_table(isic):
    """Return the training set as a user's table: image, label, patient."""
    labels = pd.read_csv(get_truth_path(isic), index_col="image").idxmax(axis=1).rename("label").reset_index()
    return labels.assign(patient=labels["image"].str[-4:-1])


def build_table_options(root, table):
    return ["--config", TINY, "--data=datamodules.ImageTableDataModule", f"--data.root={root}", f"--data.table={table}"]


def run_cli(*arguments):
    cli.main([str(argument) for argument in arguments])


def get_cli_error(*arguments):
    """Run the CLI, and return the message with which it fails."""
    with pytest.raises(SystemExit) as raised:
        run_cli(*arguments)
    assert isinstance(raised.value.code, str)  # which gives status 1, with no traceback
    return raised.value.code


def build_fit_arguments(root, out, *options):
    return ["fit", "--config", TINY, f"--data.root={root}", f"--trainer.default_root_dir={out}", *options]


def find_only_run(out):
    (config,) = Path(out).glob("*/config.yaml")
    return config.parent


def run_fit(root, out, *options, wandb=False):
    if wandb:  # the client reads its mode once a process
        wait_for_exit(start_cli(*build_fit_arguments(root, out, *options), WANDB_MODE=None))
    else:
        run_cli(*build_fit_arguments(root, out, *options))
    return find_only_run(out)


def start_cli(*arguments, launcher=(), cwd=TESTS, **environment):
    """Start the CLI in a subprocess. A variable set to None is removed."""
    variables = {name: str(value) for name, value in {**os.environ, **environment}.items() if value is not None}
    return subprocess.Popen(
        [sys.executable, *map(str, [*launcher, ROOT / "cli.py", *arguments])],
        cwd=cwd,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_exit(process):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output
    return output


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


INTERRUPT = "--trainer.callbacks+=user_classes.Interrupt"


def run_interrupted_fit(root, out, *options, at="2 3"):
    """Run a fit that is interrupted at the given epoch and batch, and return its directory."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as raised:
        patch.setenv("STOP_AT", f"raise {at} 0")
        run_fit(root, out, *options)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Lightning ignores it from then on
    assert isinstance(raised.value.code, int) and raised.value.code and not list(out.rglob("result.json"))
    return find_only_run(out)


def assert_resumes_exactly(root, directory, *options, at="2 3"):
    run = run_interrupted_fit(root, directory / "stopped", *options, INTERRUPT, at=at)
    moved = run.rename(directory / "moved")
    run_cli("fit", "--ckpt_path", get_last_checkpoint(moved))
    assert_same_run(moved, run_fit(root, directory / "uninterrupted", *options, INTERRUPT))
    return moved


def read_history(run):
    return pd.read_csv(run / "metrics.csv")


def read_result(run):
    return json.loads((run / "result.json").read_text())


def get_last_checkpoint(run):
    return run / "checkpoints/last.ckpt"


def read_weights(run, which="last"):
    return torch.load(run / f"checkpoints/{which}.ckpt", weights_only=True)["state_dict"]


def assert_same_run(first, second):
    for which in ("last", "best"):
        torch.testing.assert_close(read_weights(first, which), read_weights(second, which), rtol=0, atol=0)
    assert all(read_result(first)[split] == read_result(second)[split] for split in ("val", "test"))
    histories = [pd.read_csv(run / "metrics.csv").drop(columns="train/images_per_second") for run in (first, second)]
    pd.testing.assert_frame_equal(*histories)


def read_wandb_records(run):
    """Yield the records of a run's offline file, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = max(run.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    position = 7
    pending = b""
    block = 32768
    while position < len(content):
        if block - position % block < 7:
            position += block - position % block
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pending)
            pending = b""


def read_wandb_values(run):
    """Return the config, the history's rows and the summary."""

    def parse_values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    config = {}
    history = []
    summary = {}
    for record in read_wandb_records(run):
        config |= parse_values(record.run.config.update)
        summary |= parse_values(record.summary.update)
        history += [parse_values(record.history.item)] if record.HasField("history") else []
    return config, history, summary
