"""What a checkpoint holds, the migration of its older formats, and reading one without trusting it."""

import pickle
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, ValidationError
from torch import Tensor, nn

from lightning_modules.networks.network import find_networks
from noisyderm.errors import InputError
from noisyderm.io.records import Record

FORMAT_VERSION = 2
TABLE_RULES = 3  # the version of the rules by which tables and directories become labels, groups and a split
BACKBONE_FILE = "backbone.ckpt"
DEFAULT_MODEL = "lightning_modules.NoisyClassifier"

_BEST_ACCURACY_STATE_KEY = (
    "BestCheckpoint{'monitor': 'val/accuracy', 'mode': 'max', 'every_n_train_steps': 0, 'every_n_epochs': 1,"
    " 'train_time_interval': None}"
)

Checkpoint = dict[str, Any]  # Lightning's type, which its hooks receive


class FrozenBackbone(Record):
    pretrained: bool | str
    fingerprint: str
    tensors: list[str] = Field(default=[])  # its state_dict keys, once a finished run has stored it


class CheckpointMetadata(Record):
    """The keys that noisyderm adds to a checkpoint, except those of ``Provenance``. Defaults are those of a new run."""

    format_version: int = FORMAT_VERSION
    predicts_as: str = DEFAULT_MODEL  # the class path that inference needs
    frozen_backbone: FrozenBackbone | None = None
    # Only the fit command writes the rest.
    config: dict[str, Any] | None = None
    first_format: int = FORMAT_VERSION  # of the release that started the run
    table_rules: int = TABLE_RULES  # likewise
    user_files: dict[str, str] = Field(default={}, validation_alias="own_files", serialization_alias="own_files")
    table_schema: dict[str, Any] | None = None  # a TableSchema, as plain data
    stopped_early: bool = False

    @property
    def optimizes_loss_parameters(self) -> bool:
        return self.first_format > 1

    def dump_keys(self) -> Checkpoint:
        """Return the fields that were set, as the plain data that ``weights_only`` loads."""
        return self.model_dump(exclude_unset=True)


def get_metadata(checkpoint: Checkpoint) -> CheckpointMetadata:
    return CheckpointMetadata.model_validate(checkpoint)


def get_checkpoint_history(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    return checkpoint.get("callbacks", {}).get("History", {}).get("rows", [])


def get_configured_precision(checkpoint: Checkpoint) -> str | None:
    """Return the precision in the run's config, or ``None`` if the hardware determined it."""
    precision = (get_metadata(checkpoint).config or {}).get("trainer", {}).get("precision")
    return None if precision is None else str(precision)


def has_backbone(checkpoint: Checkpoint) -> bool:
    """Return whether the backbone's tensors are included. A frozen run stores them once, when it has finished."""
    return any(name.startswith("network.backbone.") for name in checkpoint["state_dict"])


def get_frozen_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the tensors of the module's networks that training does not change."""
    state: dict[str, Tensor] = {}
    for prefix, network in find_networks(module).items():
        trained = network.get_trained_state()
        state |= {f"{prefix}.{name}": value for name, value in network.state_dict().items() if name not in trained}
    return state


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a stored config in the current format. In format 1, ``model`` held the arguments without a class."""
    if "class_path" in config["model"]:
        return config
    return config | {"model": {"class_path": DEFAULT_MODEL, "init_args": config["model"]}}


def _migrate_checkpoint(checkpoint: Checkpoint) -> None:
    checkpoint.setdefault("first_format", 1)
    checkpoint.setdefault("table_rules", 1)
    if checkpoint["format_version"] > 1:
        return
    if "config" in checkpoint:
        checkpoint["config"] = migrate_config(checkpoint["config"])
    if scores := [row["val/accuracy"] for row in get_checkpoint_history(checkpoint) if "val/accuracy" in row]:
        checkpoint["callbacks"][_BEST_ACCURACY_STATE_KEY] = {"best_model_score": torch.tensor(max(scores))}


def _load_file(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(f"{path} holds more than tensors and plain data, so it is not loaded") from error
        except (RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
            raise InputError(f"{path} is truncated, damaged or not a checkpoint") from error
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} is not a noisyderm checkpoint")
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}; expected at most {FORMAT_VERSION}: upgrade noisyderm")
    try:
        get_metadata(checkpoint)
    except ValidationError as error:
        raise InputError(f"{path} has an invalid value for {error.errors()[0]['loc'][0]}") from error
    _migrate_checkpoint(checkpoint)
    return checkpoint


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Read and migrate a checkpoint. Nothing in the file is run or imported.

    An omitted frozen backbone is read from a sibling file that has the same fingerprint.
    """
    checkpoint = _load_file(Path(path))
    if "hyper_parameters" not in checkpoint:
        raise InputError(f"{path} is not a checkpoint; expected last.ckpt or best.ckpt")
    backbone = get_metadata(checkpoint).frozen_backbone
    resolved_path = Path(path).resolve()
    for sibling_path in map(resolved_path.with_name, (BACKBONE_FILE, "last.ckpt")):
        if backbone and not has_backbone(checkpoint) and sibling_path.exists() and sibling_path != resolved_path:
            sibling = _load_file(sibling_path)
            stored = get_metadata(sibling).frozen_backbone
            if stored and stored.fingerprint == backbone.fingerprint:
                state = {name: value for name, value in sibling["state_dict"].items() if name in stored.tensors}
                checkpoint["state_dict"] = state | checkpoint["state_dict"]
    return checkpoint
