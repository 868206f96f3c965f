"""Expanding a study file into trials."""

import pytest
from support import TINY

from studies.sweep.study_file import read_study


def test_axis_labels_keep_their_spelling(tmp_path):
    (tmp_path / "study.yaml").write_text(f"base: {TINY}\naxes: {{model.dropout: {{0.1: 0.1, 0.10: 0.2, no: 0}}}}")
    trials = read_study(tmp_path / "study.yaml").trials
    assert [trial.labels["model.dropout"] for trial in trials] == ["0.1", "0.10", "no"]


BASE = """
trainer: {max_epochs: 2}
model:
  backbone: test_resnet
  loss: {class_path: losses.SparseRegularization, init_args: {loss: losses.FocalLoss, tau: 0.3}}
  optimizer: {lr: 0.5, weight_decay: 0.25}
data:
  class_path: datamodules.DemoDataModule
  init_args:
    lesions: 150
    noise: {class_path: datamodules.AsymmetricNoise, init_args: {rate: 0.2, pairs: {MEL: NV}}}
"""


@pytest.mark.parametrize(
    ("key", "value", "equivalent_key", "equivalent_value"),
    [
        ("model", "{dropout: 0.5}", "model.dropout", "0.5"),
        ("model", "{init_args: {dropout: 0.5}}", "model.dropout", "0.5"),
        ("model", "{loss: {tau: 0.9}}", "model.loss.tau", "0.9"),
        ("model", "{loss: losses.SPLC}", "model.loss", "losses.SPLC"),
        ("model.optimizer", "{lr: 0.1}", "model.optimizer.lr", "0.1"),
        ("data", "{image_size: 64}", "data.image_size", "64"),
        ("data.noise", "{init_args: {rate: 0.4}}", "data.noise.rate", "0.4"),
        ("trainer", "{max_steps: 5}", "trainer.max_steps", "5"),
    ],
)
def test_node_without_class_path_keeps_base_settings(tmp_path, key, value, equivalent_key, equivalent_value):
    assert expand_axis(tmp_path, key, value) == expand_axis(tmp_path, equivalent_key, equivalent_value)


def test_new_class_and_plain_mapping_replace_base_value(tmp_path):
    model = expand_axis(tmp_path, "model.loss", "{class_path: losses.SPLC}")["model"]
    assert model["loss"] == {"class_path": "losses.SPLC"} and model["backbone"] == "test_resnet"
    noise = expand_axis(tmp_path, "data.noise.pairs", "{BCC: DF}")["data"]["init_args"]["noise"]
    assert noise["init_args"] == {"rate": 0.2, "pairs": {"BCC": "DF"}}


def expand_axis(directory, key, value):
    """Return the config of a study whose only axis has one value."""
    (directory / "base.yaml").write_text(BASE)
    (directory / "study.yaml").write_text(f"base: base.yaml\naxes: {{{key}: {{a: {value}}}}}")
    return read_study(directory / "study.yaml").trials[0].config
