"""Building the parts of result.json from a run's data, model and trainer."""

import platform
from importlib import import_module

import numpy as np
import torch
from lightning.pytorch import Trainer
from scipy.sparse import coo_array

from datamodules import NoisyDataModule
from lightning_modules import NoisyClassifier
from lightning_modules.hardware import get_device_name
from noisyderm import __version__
from noisyderm.images.decoding import has_aspect_ratio, load_row_images
from noisyderm.labels import get_label_array
from noisyderm.provenance import Provenance
from noisyderm.statistics.matrices import encode_matrix
from studies.runs.results.record import RESULT_VERSION, DataSummary, Diagnostics, Hardware, NoiseSummary, RunDescription
from studies.runs.settings import Config, get_experiment_settings, get_loss_name, get_noise_name

_LIBRARIES = ("torch", "torchvision", "lightning", "torchmetrics", "timm", "albumentations", "numpy", "wandb")


def _find_conflicting_duplicates(data: NoisyDataModule) -> list[list[str]]:
    """List the sets of byte-identical images whose labels disagree."""
    table = data.clean_split.rows[data.encoder.is_labelled(data.clean_split.rows["label"])]
    conflicts = table[table.groupby("digest")["label"].transform("nunique") > 1]
    return [(rows["image"] + " (" + rows["label"] + ")").tolist() for _, rows in conflicts.groupby("digest")]


def describe_data(data: NoisyDataModule) -> DataSummary:
    table = data.table
    is_test = table["split"] == "test"
    labels = {split: get_label_array(data.part(split), "original") for split in ("train", "val", "test")}
    return DataSummary(
        source=type(data).__name__,
        synthetic=data.synthetic,
        identity=data.clean_split.identity,
        source_identity=data.clean_split.source_identity,
        classes=data.classes,
        counts={split: data.encoder.count_classes(labels[split], data.classes).tolist() for split in labels},
        images={split: len(labels[split]) for split in labels},
        unlabelled=int((~table["labelled"]).sum()),
        left_out=len(data.image_list.skipped),
        verified=int(table["verified"].sum()),
        groups=table["group"].nunique(),
        test_set=data.test_set_name,
        leaked_test_images=int(table["group"][is_test].isin(table["group"][~is_test]).sum()),
        conflicting_copies=_find_conflicting_duplicates(data),
    )


def describe_noise(data: NoisyDataModule, name: str = "") -> NoiseSummary:
    original = get_label_array(data.part("train"), "original")
    given = get_label_array(data.part("train"), "given")
    if data.multi_label:
        missing = (original > given).sum(0)
        wrong = (given > original).sum(0)
        rate = missing.sum() / max(1, original.sum())
        return NoiseSummary(name=name, realised_rate=rate, missing_counts=missing.tolist(), wrong_counts=wrong.tolist())
    counts = coo_array((np.ones(len(given), int), (original, given)), (len(data.classes),) * 2)
    return NoiseSummary(name=name, realised_rate=1 - np.mean(original == given), realised_counts=encode_matrix(counts))


def _encode_diagnostics(diagnostics: Diagnostics) -> Diagnostics:
    encoded: Diagnostics = {}
    for name, value in diagnostics.items():
        tensor = torch.as_tensor(value).detach().cpu()
        is_matrix = name == "noise_matrix" and tensor.dim() == 2
        encoded[name] = encode_matrix(tensor.double().numpy()) if is_matrix else tensor.tolist()
    return encoded


def _describe_decoding(data: NoisyDataModule, provenance: Provenance) -> dict[str, object]:
    """Return the defaults that changed any pixel, so that a report keeps runs without them apart."""
    settings: dict[str, object] = {"data.bit_depth": provenance.bit_depth} if provenance.bit_depth else {}
    shapes = np.unique(load_row_images(data.table, data.size, provenance.bit_depth).shapes, axis=0)
    if provenance.resize_mode != "crop" and not all(has_aspect_ratio(shape, data.size) for shape in shapes):
        settings["data.resize_mode"] = provenance.resize_mode
    return settings


def describe_run(config: Config, data: NoisyDataModule, model: NoisyClassifier, trainer: Trainer) -> RunDescription:
    """Describe a trained run. Call it before scoring, which loads the best checkpoint's loss state."""
    device = trainer.strategy.root_device
    epoch_count = len(model.history.rows)
    # A subclass may set these two outside the config.
    architecture = {f"model.{name}": model.architecture[name] for name in ("backbone", "frozen")}
    libraries = {name: str(import_module(name).__version__) for name in _LIBRARIES}
    device_name = get_device_name(device)
    return RunDescription(
        format_version=RESULT_VERSION,
        task=model.task.name,
        loss=get_loss_name(config),
        seed=config["seed_everything"],
        epochs=epoch_count,
        monitor=model.monitor,
        data=describe_data(data),
        noise=describe_noise(data, get_noise_name(config)),
        loss_diagnostics=_encode_diagnostics(model.diagnostics(epoch_count - 1)),
        settings=architecture | _describe_decoding(data, model.provenance) | get_experiment_settings(config),
        hardware=Hardware(type=device.type, name=device_name, devices=trainer.world_size, precision=trainer.precision),
        versions={"python": platform.python_version(), "noisyderm": __version__, **libraries},
    )
