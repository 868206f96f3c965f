"""Parsing a config."""

import numpy as np
import pytest
from support import ROOT, TINY

from studies.runs.experiment import Experiment


def test_config_accepts_empty_sections_numeric_classes_and_nested_transforms(tmp_path):
    (tmp_path / "exp.yaml").write_text(
        """
trainer:
model:
data:
  class_path: datamodules.DemoDataModule
  init_args:
    image_size: 32
    noise: {class_path: datamodules.MatrixNoise, init_args: {matrix: {1: {2: 3e-1}, no: {1: 0.1}}}}
    train_transforms:
      - class_path: albumentations.OneOf
        init_args:
          p: 1
          transforms:
            - class_path: albumentations.Compose
              init_args: {transforms: [{class_path: albumentations.InvertImg, init_args: {p: 1}}]}
            - class_path: albumentations.HorizontalFlip
      - class_path: albumentations.ToGray
        init_args: {num_output_channels: 1, p: 1}
"""
    )
    experiment = Experiment(["--config", str(tmp_path / "exp.yaml")])
    data = experiment.build_data()
    np.testing.assert_allclose(
        data.noise.transition_matrix(["1", "2", "no"]), [[0.7, 0.3, 0], [0, 1, 0], [0.1, 0, 0.9]]
    )
    views = [data.train_pipeline(np.zeros((40, 40, 3), np.uint8), seed) for seed in [*range(12)] * 2]
    values = [view.max() for view in views]
    assert views[0].shape == (32, 32, 3) and set(values) == {0, 255} and values[:12] == values[12:]
    assert data.train_pipeline.describe() and experiment.dump_config()["trainer"]["max_epochs"] == 10
    pairs = ["--data.noise=datamodules.AsymmetricNoise", "--data.noise.rate=0.2", "--data.noise.pairs={1: 2, 2: [1]}"]
    noise = Experiment(["--config", str(TINY), *pairs]).build_data().noise
    np.testing.assert_allclose(noise.transition_matrix(["1", "2"]), [[0.8, 0.2], [0.2, 0.8]])


@pytest.mark.parametrize(
    "second", [["--model.loss=losses.SPLC"], ["--config", '{"model": {"loss": {"class_path": "losses.SPLC"}}}']]
)
def test_changed_class_starts_from_its_defaults(second):
    arguments = ["--config", str(ROOT / "exp.yaml"), "--model.loss.tau=0.3", *second, "--data.noise.exact=true",
                 "--data.noise=datamodules.AsymmetricNoise", "--data.noise.rate=0.1"]  # fmt: skip
    config = Experiment(arguments).dump_config()
    assert config["model"]["init_args"]["loss"]["init_args"]["tau"] == 0.6
    assert config["data"]["init_args"]["noise"]["init_args"] == {
        "rate": 0.1,
        "pairs": None,
        "exact": False,
        "per_group": False,
    }
