"""Restoring a run's model and data from a checkpoint, and checking that the data are unchanged."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch.utilities import rank_zero_warn

import datamodules
from datamodules import ImageFolderDataModule, ImageTableDataModule, NoisyDataModule
from lightning_modules import NoisyClassifier
from lightning_modules.checkpoints import TABLE_RULES, Checkpoint, get_configured_precision, get_metadata
from noisyderm.errors import InputError
from noisyderm.io.files import list_files
from noisyderm.io.image_lookup import ImageIndex
from noisyderm.io.spreadsheets import read_output_csv
from noisyderm.provenance import Provenance
from noisyderm.tables.label_table import LabelTable
from noisyderm.tables.normalization import Placeholders
from noisyderm.tables.schema import TableSchema
from studies.runs.experiment import Experiment, encode_config_arguments, has_config_flag
from studies.runs.run_directory import RunDirectory
from studies.runs.settings import SEED, Config

_UNUSED_KEYS = ("train_transforms", "eval_transforms", "sampler", "download", "mirror", "num_workers", "dict_kwargs")
_BUILTIN_CLASSES = [f"datamodules.{name}" for name in datamodules.__all__]


def _sanitize_node(node: Any, include_noise: bool = False) -> Config:
    """Return a stored built-in class with the arguments that inference needs, none of which can name another class."""
    name = node.get("class_path") if isinstance(node, dict) else node
    if not isinstance(node, dict) or name not in _BUILTIN_CLASSES:
        hint = "If you trust the run, add --config RUN/config.yaml"
        raise InputError(f"The checkpoint names {name}, which is not imported automatically. {hint}")
    # The parser would resolve a key such as "noise.class_path" or "train_transforms+" to a class.
    stored = node.get("init_args", {})
    arguments = {key: value for key, value in stored.items() if key.isidentifier() and key not in _UNUSED_KEYS}
    noise = arguments.pop("noise", None)
    if include_noise and noise is not None:
        arguments["noise"] = _sanitize_node(noise, include_noise)
    return {"class_path": name, "init_args": arguments}


def _parse_stored_config(checkpoint: Checkpoint, overrides: Sequence[str], command: str, split: str) -> Experiment:
    config = get_metadata(checkpoint).config
    if config is None:
        raise InputError("The checkpoint was not written by `noisyderm fit`, so its split is unknown")
    stored: Config = {SEED: int(config[SEED]), "trainer": {"precision": get_configured_precision(checkpoint)}}
    if not has_config_flag(overrides):
        stored["data"] = _sanitize_node(config["data"], include_noise=split == "val")
    return Experiment([*encode_config_arguments(stored), *overrides], command)


def build_stored_datamodule(checkpoint: Checkpoint) -> NoisyDataModule:
    """Build the data module of the checkpoint's config, without its noise."""
    data = _parse_stored_config(checkpoint, [], "test", "test").build_data()
    _restore_schema(checkpoint, data)
    return data


def _restore_schema(checkpoint: Checkpoint, data: NoisyDataModule) -> None:
    """Make ``data`` read its table by the columns that the run resolved."""
    schema = get_metadata(checkpoint).table_schema
    if schema is not None and isinstance(data, ImageTableDataModule):
        data.stored_schema = TableSchema.model_validate(schema)


def get_table_schema(data: NoisyDataModule) -> TableSchema | None:
    """Return the schema by which ``data`` has read its table, if it has read one."""
    table = getattr(data, "label_table", None)
    return table.schema if isinstance(table, LabelTable) else None


def _check_identity(provenance: Provenance, data: NoisyDataModule, check_given_labels: bool) -> None:
    if data.clean_split.identity != provenance.data_identity:
        raise InputError("The images, labels or split are not the ones that this checkpoint was trained with")
    if check_given_labels and data.split_table.labels_identity != provenance.labels_identity:
        raise InputError("The noisy labels are not the ones that this checkpoint was trained with")


def _load_recorded_rows(data: NoisyDataModule, labels_path: Path, classes: list[str]) -> NoisyDataModule:
    recorded = read_output_csv(labels_path)
    matches = ImageIndex(list_files(data.root), data.root).find_files(recorded["image"].tolist())
    if any(len(match) != 1 for match in matches):
        raise InputError(f"Not all images of {labels_path} are under {data.root}")
    files = pd.Series([match[0] for match in matches])
    rows = recorded[["group", "split"]].assign(file=files, label=recorded["original_label"])
    rows["verified"] = recorded.get("verified") == "1"
    if data.noise is None and not recorded["given_label"].equals(recorded["original_label"]):
        rows["given_label"] = recorded["given_label"]
    if isinstance(data, ImageTableDataModule):  # labels.csv has no ratings
        data.table_options = replace(data.table_options, placeholders=Placeholders(classes), group="", split="")
        with suppress(InputError):
            if "ratings" in (current := data.read_rows()):
                rows["ratings"] = rows["file"].map(dict(zip(current["file"], current["ratings"], strict=True)).get)
    data.notes = [f"The labels and the split are those of {labels_path}."]
    return data.with_rows(rows)


def restore_datamodule(
    checkpoint: Checkpoint, path: Path, data: NoisyDataModule, check_given_labels: bool
) -> NoisyDataModule:
    """Return ``data`` or, if this release reads the table differently than the run did, the rows of its labels.csv."""
    provenance = Provenance.model_validate(checkpoint)
    _restore_schema(checkpoint, data)
    data.recall(checkpoint)
    try:
        _check_identity(provenance, data, check_given_labels)
    except InputError as mismatch:
        labels_path = RunDirectory(path.absolute().parent.parent).labels
        is_user_data = isinstance(data, ImageTableDataModule | ImageFolderDataModule)
        if get_metadata(checkpoint).table_rules == TABLE_RULES or not is_user_data or not labels_path.exists():
            raise
        data = _load_recorded_rows(data, labels_path, checkpoint["hyper_parameters"]["classes"])
        _check_identity(provenance, data, check_given_labels)
        rank_zero_warn(
            f"This run keeps the labels and split in {labels_path}. This release reads its data differently, so check"
            f" for leakage and train again before you rely on its scores: {mismatch}"
        )
    return data


def restore_run(
    checkpoint: Checkpoint, path: str | Path, overrides: Sequence[str], command: str, split: str = "test"
) -> tuple[Experiment, NoisyClassifier, NoisyDataModule]:
    """Build a checkpoint's model and its data. ``overrides`` may relocate the data or select devices."""
    if model_flags := [argument for argument in overrides if argument.startswith("--model")]:
        raise InputError(f"{model_flags[0]} has no effect: the model comes from the checkpoint")
    experiment = _parse_stored_config(checkpoint, overrides, command, split)
    model = experiment.load_model(checkpoint)
    data = experiment.build_data()
    if data.size != model.image_size:
        raise InputError(f"data.image_size is {data.size}, but the checkpoint takes images of size {model.image_size}")
    return experiment, model, restore_datamodule(checkpoint, Path(path), data, check_given_labels=split == "val")
