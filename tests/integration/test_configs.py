"""Configs and study files with typical mistakes."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from support import TINY, get_cli_error
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import NoisyClassifier

ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
VIT = "--model.backbone=vit_tiny_patch16_224"


@pytest.mark.parametrize(
    ("addition", "flags", "message"),
    [
        ("model: {dropout: 0.2}", [], "line 10: 'model' is a duplicate key"),
        (ALIASES, [], "aliases"),
        ("", ["--model.optimizer=null"], "optimizer"),
        ("wandb: &self {labels: *self}", [], "aliases"),
        ("", ["--model.layers=[20]"], "lacks some of the layers [20]"),
        ("", ["--data.image_size=100000"], "from 1 to 4,096"),
        ("", [VIT, "--model.layers=[-4,-2]"], "from the first block"),
        ("", [VIT, "--data.image_size=[40,32]"], "--data.image_size '[32, 32]'"),
    ],
    ids=range(8),
)
def test_invalid_config_reports_cause(isic, tmp_path, addition, flags, message):
    (tmp_path / "exp.yaml").write_text(TINY.read_text() + addition)
    options = [f"--data.root={isic}", f"--trainer.default_root_dir={tmp_path}", *flags]
    assert message in get_cli_error("fit", "--config", tmp_path / "exp.yaml", *options)


def test_one_cycle_reaches_max_rate_and_keeps_head_scale():
    rates = []

    class RateRecorder(NoisyClassifier):
        def on_train_batch_start(self, *_):
            rates.append([group["lr"] for group in self.optimizers().param_groups])

    def train_model(steps):
        model = RateRecorder(["a", "b"], (32, 32), backbone="test_resnet", pretrained=False, head_lr_scale=10,
                        scheduler=lambda optimizer: OneCycleLR(optimizer, 0.01, total_steps=steps))  # fmt: skip
        loader = DataLoader(TensorDataset(torch.rand(20, 3, 32, 32), torch.arange(20) % 2), batch_size=4)
        Trainer(max_epochs=2, logger=False, enable_checkpointing=False, limit_val_batches=0).fit(model, loader)

    train_model(10)
    assert np.max(rates, 0)[[0, -1]] == pytest.approx([0.01, 0.1]) and rates[-1][0] < 1e-6
    with pytest.raises(ValueError, match="total_steps 10"):
        train_model(500)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("set: [{trainer.max_epochs: 1}]\naxes: {seed_everything: [0]}", "set must be a mapping"),
        ("axes: {trainer.max_epochs.more: [1]}", "the single value 2"),
        ("axes: {1: [0]}", "'1'"),
        ("axes: {" + ", ".join(f"{key}: {list(range(100))}" for key in "abc") + "}", "1,000,000 trials"),
        (ALIASES, "aliases"),
    ],
    ids=range(5),
)
def test_invalid_study_reports_cause(tmp_path, content, message):
    (tmp_path / "study.yaml").write_text(f"base: {TINY}\n{content}")
    assert message in get_cli_error("sweep", tmp_path / "study.yaml", "--out", tmp_path / "out")
