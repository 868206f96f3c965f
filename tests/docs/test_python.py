"""The data modules and the classifier under a plain Trainer."""

import re
import shlex
import subprocess
import sys

import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch import LightningModule, Trainer, seed_everything
from support import (
    ROOT,
    build_label_table,
    find_only_run,
    get_last_checkpoint,
    get_truth_path,
    read_result,
    read_weights,
    run_cli,
)
from torch.utils.data import DataLoader, TensorDataset

from datamodules import ImageTableDataModule, InputError, ISIC2018DataModule, SymmetricNoise
from lightning_modules import NoisyClassifier
from losses import ELRLoss

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def read_examples(language):
    """Return the code blocks of docs/extending.md, from its section on the plain Trainer to the end."""
    _, text = (ROOT / "docs/extending.md").read_text().split("## A plain Trainer")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def create_trainer(**options):
    defaults = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**{"max_epochs": 1, **defaults, **options})


def create_model(data, **options):
    return NoisyClassifier(data.classes, data.size, backbone="test_resnet", pretrained=False, **options)


def test_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(read_examples("python")), names)
    assert names["probabilities"].shape == (len(names["data"].part("test")), 7)
    assert names["loaded"].classes == names["data"].classes
    assert "test/recall/MEL" in names["scores"]
    truth = torch.tensor(names["data"].part("test")["original"].to_numpy())
    assert names["scores"]["test/accuracy"] == pytest.approx(
        (names["probabilities"].argmax(1) == truth).float().mean().item()
    )


def test_command_line_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (command,) = read_examples("bash")
    (search,) = map(yaml.safe_load, read_examples("yaml"))
    run_cli(*shlex.split(command.replace("\\\n", ""))[2:], f"--trainer.default_root_dir={tmp_path / 'callback'}")
    assert len(list(find_only_run(tmp_path / "callback").glob("checkpoints/own/*.ckpt"))) == 1
    parameters = {name: spec.get("value") or spec["values"][0] for name, spec in search["parameters"].items()}
    flags = [f"--{name}={value}" for name, value in parameters.items()]
    run_cli(*search["command"][2:-1], *flags, f"--trainer.default_root_dir={tmp_path / 'agent'}")
    settings = read_result(find_only_run(tmp_path / "agent"))["settings"]
    assert {name: settings[name] for name in parameters} == parameters


def test_reused_data_module_matches_new_one(isic):
    def train_model(data, seed, **options):
        seed_everything(seed)
        model = create_model(data, **options)
        create_trainer().fit(model, datamodule=data)
        return model.state_dict()

    def create_data():
        return ISIC2018DataModule(str(isic), image_size=32, noise=SymmetricNoise(0.4))

    reused = create_data()
    labels = []
    for seed, frozen in enumerate([True, True, False]):
        torch.testing.assert_close(
            train_model(reused, seed, frozen=frozen), train_model(create_data(), seed, frozen=frozen), rtol=0, atol=0
        )
        labels.append(reused.table["given"].tolist())
        assert next(iter(reused.train_dataloader()))["inputs"].shape == (64, 3, 32, 32)
    assert labels[0] != labels[1] != labels[2]


def test_third_party_module_receives_images(isic):
    class ThirdPartyModule(LightningModule):
        def predict_step(self, batch):
            return batch["inputs"]

    batches = create_trainer().predict(ThirdPartyModule(), datamodule=ISIC2018DataModule(str(isic), image_size=32))
    assert torch.cat(batches).shape == (71, 3, 32, 32)


def test_loaded_model_keeps_head_weights(isic, run):
    data = ISIC2018DataModule(str(isic), image_size=32)
    model = create_model(data, optimizer=lambda groups: torch.optim.SGD(groups, 0))
    model.load_state_dict(read_weights(run))
    create_trainer().fit(model, datamodule=data)
    assert model.network.output.weight.equal(read_weights(run)["network.output.weight"])


def test_images_from_earlier_fit_are_rejected_in_test(isic, frozen_run):
    model = NoisyClassifier.load_from_checkpoint(get_last_checkpoint(frozen_run)).train()
    data = ImageTableDataModule(str(isic), str(get_truth_path(isic)), image_size=32)
    create_trainer().fit(model, datamodule=data)
    with pytest.raises(InputError, match="was trained or validated on"):
        create_trainer().test(model, datamodule=data)


def test_checkpoint_with_other_class_order_is_rejected(isic, run):
    data = ISIC2018DataModule(str(isic), image_size=32)
    model = NoisyClassifier(sorted(data.classes), data.size, backbone="test_resnet", pretrained=False)
    with pytest.raises(ValueError, match="The checkpoint's classes"):
        create_trainer().test(model, datamodule=data, ckpt_path=get_last_checkpoint(run))


def test_plain_loader_index_column_does_not_filter_scores():
    model = NoisyClassifier(["a", "b"], (32, 32), backbone="test_resnet", pretrained=False)
    labels = torch.arange(8) % 2
    create_trainer().test(model, DataLoader(TensorDataset(torch.rand(8, 3, 32, 32), labels, labels), batch_size=4))
    assert len(model.evaluation.probabilities) == 8


def test_external_table_is_scored_whole_by_class_name(isic, frozen_run, tmp_path):
    def score_table(table):
        table.to_csv(tmp_path / "other.csv", index=False)
        data = ImageTableDataModule(str(isic), str(tmp_path / "other.csv"), image_size=32)
        return create_trainer().test(
            NoisyClassifier.load_from_checkpoint(get_last_checkpoint(frozen_run)), datamodule=data, verbose=False
        )[0]

    truth = pd.read_csv(get_truth_path(isic, "Test"), index_col="image").idxmax(axis=1)
    truth = truth[truth != "MEL"].drop(truth.index[truth == "DF"][1:])  # one class absent, one with a single image
    predictions = pd.read_csv(frozen_run / "test_predictions.csv", index_col="image").idxmax(axis=1)[truth.index]
    table = truth.str.lower().rename("label").reset_index()
    scores = score_table(table)
    assert scores["test/accuracy"] == pytest.approx((predictions == truth).mean()) and "test/recall/MEL" not in scores
    assert scores["test/recall/BCC"] == pytest.approx((predictions == truth)[truth == "BCC"].mean())
    with pytest.raises(InputError, match="scc"):
        score_table(table.replace("bcc", "scc"))
    with pytest.raises(InputError, match="on 2 of the 59 images"):
        score_table(pd.concat([table, build_label_table(isic)[["image", "label"]].head(2)]))


def test_mismatched_model_and_data_are_rejected(isic):
    data = ISIC2018DataModule(str(isic), image_size=32)
    for classes, size, message in ((sorted(data.classes), (32, 32), "classes"), (data.classes, (40, 40), "size")):
        with pytest.raises(InputError, match=message):
            create_trainer().fit(
                NoisyClassifier(classes, size, backbone="test_resnet", pretrained=False), datamodule=data
            )


def test_plain_loader_errors_name_missing_inputs():
    def train_on_tensors(*columns):
        model = NoisyClassifier(["a", "b"], (32, 32), ELRLoss(), backbone="test_resnet", pretrained=False, mixup=0.2)
        create_trainer().fit(model, DataLoader(TensorDataset(*columns), batch_size=4))
        return model.loss.function.memory

    images = torch.rand(8, 3, 32, 32)
    labels = torch.arange(8) % 2
    assert train_on_tensors(images, labels, torch.arange(8)).count_nonzero() == 16
    with pytest.raises(ValueError, match=r"must yield \(image, label, row\)"):
        train_on_tensors(images, labels)
    with pytest.raises(ValueError, match="remove Normalize"):
        train_on_tensors(images * 4 - 2, labels, torch.arange(8))


DDP_SCRIPT = """
import sys, torch
from lightning.pytorch import Trainer, seed_everything
from torch.utils.data import DataLoader, TensorDataset
from datamodules import ISIC2018DataModule
from lightning_modules import NoisyClassifier

seed_everything(0)
data = ISIC2018DataModule(sys.argv[1], image_size=32, batch_size=16)
model = NoisyClassifier(data.classes, data.size, backbone="test_resnet", pretrained=False, frozen=True)
trainer = Trainer(max_epochs=2, devices=int(sys.argv[2]), logger=False, enable_checkpointing=False)
trainer.fit(model, datamodule=data)
torch.manual_seed(0)
trainer.test(model, DataLoader(TensorDataset(torch.rand(21, 3, 32, 32), torch.arange(21) % 7), batch_size=4))
if trainer.is_global_zero:
    torch.save([model.state_dict(), model.evaluation.probabilities], sys.argv[2] + ".pt")
"""


def test_two_ranks_match_one_under_plain_trainer(isic, tmp_path):
    (tmp_path / "script.py").write_text(DDP_SCRIPT)
    for devices in "12":
        subprocess.run([sys.executable, "script.py", isic, devices], cwd=tmp_path, check=True, timeout=240)
    one_rank = torch.load(tmp_path / "1.pt")
    two_ranks = torch.load(tmp_path / "2.pt")
    assert len(two_ranks[1]) == 21
    torch.testing.assert_close(one_rank, two_ranks, atol=1e-4, rtol=0)
