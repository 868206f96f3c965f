"""LightningCLI, split into steps so that a sweep can check a config without running it."""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import yaml
from jsonargparse import Namespace, _typehints, get_loader, set_loader
from jsonargparse.typing import register_type
from lightning.pytorch import Trainer, callbacks, seed_everything
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from datamodules import NoisyDataModule
from lightning_modules import NoisyClassifier
from lightning_modules.checkpointable import get_class_path, get_user_arguments
from lightning_modules.checkpoints import DEFAULT_MODEL, Checkpoint, get_metadata
from noisyderm.errors import InputError
from studies.machine.process import prepare_process
from studies.machine.trainer import TRAINER_DEFAULTS, check_trainer_options, create_trainer
from studies.runs.settings import SEED_RANGE, Config
from studies.yaml_files import normalize_yaml

_MONITORS = (callbacks.LearningRateMonitor, callbacks.DeviceStatsMonitor)
_RUN_CALLBACKS = (callbacks.Checkpoint, callbacks.EarlyStopping, *_MONITORS)

_BOILERPLATE_PATTERN = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>|Type <class 'collections"
)


@dataclass
class WandbSettings:
    """Where a run is logged. WANDB_MODE and the client's other variables apply too.

    Args:
        project: The W&B project; by default WANDB_PROJECT, or noisyderm.
        entity: The team or user.
        group: The W&B group; a sweep sets its own.
        labels: Further top-level config keys to group by; a sweep adds its axes.
    """

    project: str | None = None
    entity: str | None = None
    group: str | None = None
    labels: dict[str, str] = field(default_factory=dict)


def _convert_tuple(setting: Any) -> Any:
    return list(setting) if isinstance(setting, tuple) else setting


def _reset_changed_class(parser: Any, previous: Any, value: Any, mode: str | None = None) -> None:
    """Start a new class from its defaults; jsonargparse 4 would pass SR's ``tau`` on to SPLC.

    Only data modules and models keep their arguments, because a name has one meaning in all of them.
    """
    if mode is None and previous and previous["class_path"] not in (None, value["class_path"]):
        new_class = _typehints.import_object(value["class_path"])
        keeps_settings = isinstance(new_class, type) and issubclass(new_class, NoisyDataModule | NoisyClassifier)
        mode = "keep" if keeps_settings else "discard"
        if keeps_settings and previous.get("init_args"):  # an unset argument must not hide the new class's default
            defaults = _typehints.ActionTypeHint.get_class_parser(previous["class_path"]).get_defaults()
            for name, default in vars(defaults).items():
                if _convert_tuple(previous["init_args"].get(name)) == _convert_tuple(default):
                    previous["init_args"].pop(name, None)
    _discard_prior_init_args(parser, previous, value, mode)


_discard_prior_init_args = _typehints.discard_prior_init_args
_typehints.discard_prior_init_args = _reset_changed_class  # type: ignore[assignment]


class _ConfigSyntaxError(Exception):
    """Not a ValueError, after which jsonargparse would parse the text as another type."""


_load_yaml = get_loader("yaml")


def _load_config(text: str) -> Any:
    try:
        return _load_yaml(normalize_yaml(text) if ":" in text else text)
    except InputError as error:
        raise _ConfigSyntaxError(error) from None


set_loader("yaml", _load_config, exceptions=(yaml.YAMLError,))


def _parse_tensor(numbers: Any) -> torch.Tensor:
    return torch.tensor(yaml.safe_load(numbers) if isinstance(numbers, str) else numbers, dtype=torch.float32)


register_type(torch.Tensor, torch.Tensor.tolist, _parse_tensor)  # for class weights


def _summarize_error(error: Exception) -> InputError:
    """Keep the lines that give the cause; jsonargparse reports a failure for each member of a union type."""
    lines = (line.strip().removeprefix("- ").partition(". Got value: Namespace")[0] for line in str(error).splitlines())
    causes = dict.fromkeys(line for line in lines if line and not _BOILERPLATE_PATTERN.match(line))
    return InputError("\n  ".join(causes))


def encode_config_arguments(config: Config) -> list[str]:
    return ["--config", json.dumps(config)]


def has_config_flag(arguments: Sequence[str]) -> bool:
    return any(argument.startswith(("-c", "--config")) for argument in arguments)


class Experiment(LightningCLI):
    """Parses on construction; ``build_data``, ``build_model`` and ``build_trainer`` instantiate."""

    def __init__(self, arguments: Sequence[str], command: str = "fit") -> None:
        prepare_process()
        super().__init__(
            parser_kwargs={"prog": f"noisyderm {command}", "exit_on_error": False, "allow_abbrev": False},
            args=list(arguments),
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--seed_everything", type=int, default=0, help="Seed of all but the split.")
        parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint to resume from or to evaluate.")
        parser.add_argument("--wandb", type=WandbSettings, default=WandbSettings())

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
        set_by_data = {"classes", "image_size", "multi_label"}
        default = {"class_path": DEFAULT_MODEL}
        parser.add_subclass_arguments(
            NoisyClassifier, "model", skip=set_by_data, instantiate=False, fail_untyped=False, default=default
        )
        parser.add_subclass_arguments(NoisyDataModule, "data", skip={"seed"}, required=True, fail_untyped=False)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(args)
        except argparse.ArgumentError as error:
            raise _summarize_error(error) from error
        except _ConfigSyntaxError as error:
            raise InputError(f"In the config, {error}") from None
        if not isinstance(self.config.trainer, Namespace):
            raise InputError(f"trainer must hold settings such as `max_epochs: 10`, not {self.config.trainer!r}")
        if (seed := self.config.seed_everything) is not None and seed not in SEED_RANGE:
            raise InputError(f"seed_everything must be in [0, {SEED_RANGE[-1]}], not {seed}")
        if self.config.trainer.max_epochs is None:
            self.config.trainer.max_epochs = 10 if self.config.trainer.max_steps == -1 else -1
        check_trainer_options(vars(self.config.trainer))

    def instantiate_classes(self) -> None:
        """Do nothing; the ``build`` methods instantiate."""

    def dump_config(self) -> Config:
        config = yaml.safe_load(self.parser.dump(self.config, skip_unset=False, skip_validation=True))
        del config["ckpt_path"]
        return config

    def _instantiate_section(self, key: str) -> Any:
        """Build a section's objects. A constructor's ValueError means that it rejects its arguments."""
        try:
            return self.parser.instantiate(Namespace({key: self.config[key]}))[key]
        except ValueError as error:
            raise _summarize_error(error) from error

    def build_data(self) -> NoisyDataModule:
        data = self._instantiate_section("data")
        return data.with_noise(data.noise, self.config.seed_everything)

    @property
    def classifier_class(self) -> type[NoisyClassifier]:
        return _typehints.import_object(self.config.model.class_path)

    def build_model_arguments(self) -> dict[str, Any]:
        model = self._instantiate_section("model")
        return {**vars(model.get("init_args", Namespace())), **model.get("dict_kwargs", {})}

    def build_model(self, data: NoisyDataModule) -> NoisyClassifier:
        seed_everything(self.config.seed_everything, verbose=False)
        arguments = self.build_model_arguments()
        if data.multi_label:  # a single-label subclass need not accept the argument
            arguments["multi_label"] = True
        try:
            model = self.classifier_class(classes=data.classes, image_size=data.size, **arguments)
        except ValueError as error:
            raise InputError(str(error)) from error
        if not self.config.ckpt_path:
            model.check_network_settings()
        return model

    def load_model(self, checkpoint: Checkpoint) -> NoisyClassifier:
        """Load a model for inference. If it predicts as a user's class, that must be this config's class."""
        if get_metadata(checkpoint).predicts_as != get_class_path(self.classifier_class):
            return NoisyClassifier.from_checkpoint(checkpoint)
        user_arguments = get_user_arguments(self.classifier_class)
        arguments = {name: value for name, value in self.build_model_arguments().items() if name in user_arguments}
        return self.classifier_class.from_checkpoint(checkpoint, **arguments)

    def build_trainer_options(self) -> dict[str, Any]:
        options = vars(self._instantiate_section("trainer"))
        for name in ("callbacks", "plugins"):
            value = options[name] or []
            options[name] = list(value) if isinstance(value, list) else [value]
        return options

    def build_trainer(self, **overrides: Any) -> Trainer:
        """Build a Trainer for work outside a run: it writes no log or checkpoint, and validates on every image."""
        options = self.build_trainer_options()
        options["callbacks"] = [item for item in options["callbacks"] if not isinstance(item, _RUN_CALLBACKS)]
        options |= {"logger": False, "limit_val_batches": None, "fast_dev_run": False}
        return create_trainer(**options | overrides)
