"""The Trainer of every command."""

import sys
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_modules import hardware
from noisyderm.errors import InputError
from studies.machine.process import StopOnSigterm, check_task_count

_OPTIONS = yaml.safe_load(Path(__file__).with_name("trainer_options.yaml").read_bytes())
TRAINER_DEFAULTS = _OPTIONS["defaults"]
_PRECISIONS = ("32", "32-true", "16", "16-mixed", "bf16", "bf16-mixed")


def check_trainer_options(options: dict[str, Any]) -> None:
    for name, restriction in _OPTIONS["restricted"].items():
        if str(options[name]) not in restriction["allowed"]:
            raise InputError(f"trainer.{name}={options[name]} is not supported: {restriction['reason']}")
    if options["max_epochs"] < 1 and options["max_steps"] < 1:
        raise InputError("trainer.max_epochs or trainer.max_steps must be at least 1")
    if options["max_epochs"] == 0 or options["max_steps"] == 0 or options["limit_train_batches"] == 0:
        raise InputError("trainer.max_epochs, trainer.max_steps and trainer.limit_train_batches must not be 0")
    if (precision := options["precision"]) is not None and str(precision) not in _PRECISIONS:
        raise InputError(f"trainer.precision={precision} lacks float32 losses: use 32-true, bf16-mixed or 16-mixed")


def create_trainer(**options: Any) -> Trainer:
    """Create a Trainer with the fastest precision for its device, which saves checkpoints only by given callbacks."""
    options = {**TRAINER_DEFAULTS, **options}
    if options.get("precision") is None:
        on_cpu = options.get("accelerator") == "cpu"
        options["precision"] = hardware.select_precision("cpu" if on_cpu else hardware.select_device().type)
    if options.get("benchmark") is None:
        options["benchmark"] = not options.get("deterministic")
    if options.get("enable_progress_bar") is None:
        options["enable_progress_bar"] = sys.stdout.isatty()
    for callback in options.get("callbacks", []):
        if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
            name = type(callback).__name__
            raise InputError(f"With {name}, the scored weights would differ from the saved ones; use model.ema_decay")
    options["callbacks"] = [*options.get("callbacks", []), StopOnSigterm()]
    options["enable_checkpointing"] = any(isinstance(callback, Checkpoint) for callback in options["callbacks"])
    try:
        trainer = Trainer(**options)
    except (MisconfigurationException, ValueError) as error:  # such as an unknown accelerator or strategy
        raise InputError(str(error)) from error
    check_task_count(trainer)
    return trainer
