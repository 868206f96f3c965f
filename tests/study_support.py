"""The study file that the tests of sweep and report share."""

import yaml
from support import TINY

MARKUP_NAME = "=<script>alert(1)</script> & $x_1$"


AXES = {
    "model.loss": {"CE": "torch.nn.CrossEntropyLoss", MARKUP_NAME: {"class_path": "losses.SPLC"}},
    "data.noise": {"clean": None, "sym 0.3": {"class_path": "datamodules.SymmetricNoise", "init_args": {"rate": 0.3}}},
    "seed_everything": [0, 1],
}


def write_study(directory, isic, axes=AXES, **sections):
    loss = {"class_path": "losses.SparseRegularization", "init_args": {"loss": "losses.FocalLoss", "tau": 0.3}}
    settings = {"data.root": str(isic), "trainer.max_epochs": 3, "model.loss": loss}
    (directory / "study.yaml").write_text(
        yaml.safe_dump({"base": str(TINY), "set": settings, "axes": axes, **sections}, sort_keys=False)
    )
    return directory / "study.yaml"


def find_results(out):
    return sorted(out.rglob("result.json"))
