"""Loading the model that a command's arguments name, and running it over files on any number of devices."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from datamodules.inputs.batches import FileBatches
from datamodules.inputs.loaders import create_loader, get_rank_and_world_size
from datamodules.inputs.samplers import EvaluationBatchSampler
from lightning_modules import NoisyClassifier, hardware
from lightning_modules.callbacks.evaluation import check_finite_outputs
from lightning_modules.checkpoints import Checkpoint
from lightning_modules.distributed import gather_rows
from noisyderm.io.files import DataFile
from studies.arguments import CommandParser
from studies.prediction import Predictor
from studies.runs.experiment import Experiment

CONFIG_HELP = "the run's config.yaml, if it names custom classes that you trust"


def create_inference_parser(command: str, description: str | None, default_out: str) -> CommandParser:
    parser = CommandParser(command, description)
    parser.add_argument("--ckpt_path", required=True, help="the checkpoint")
    parser.add_argument("--out", type=Path, default=Path(default_out), help="a new file (%(default)s)")
    parser.add_argument("-c", "--config", help=CONFIG_HELP)
    parser.add_argument("--decision", type=Path, help="from calibrate: calibrates the probabilities, and adds `refer`")
    return parser


def load_model(checkpoint: Checkpoint, config: str | None, command: str) -> NoisyClassifier:
    if config is None:
        return NoisyClassifier.from_checkpoint(checkpoint)
    return Experiment(["--config", config], command).load_model(checkpoint)


class _PredictionCollector(Callback):
    def __init__(self) -> None:
        self.batches: list[tuple[Tensor, Tensor]] = []

    def on_predict_batch_end(self, trainer: Trainer, module: Any, outputs: Tensor, batch: Any, *_: Any) -> None:
        self.batches.append((batch["index"], outputs))

    def on_predict_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        index, probabilities = (torch.cat(column) for column in zip(*self.batches, strict=True))
        (self.probabilities,) = gather_rows(index, [probabilities], trainer.world_size)


def predict_probabilities(trainer: Trainer, model: NoisyClassifier, **inputs: Any) -> Tensor:
    """Return all ranks' predictions in the order of the images. ``inputs`` are passed to ``trainer.predict``."""
    collector = _PredictionCollector()
    trainer.callbacks.append(collector)  # type: ignore[attr-defined]
    trainer.predict(model, **inputs, return_predictions=False)
    check_finite_outputs(collector.probabilities)
    return collector.probabilities


def create_file_loader(files: list[DataFile], model: NoisyClassifier, trainer: Trainer) -> DataLoader:
    batches = FileBatches(np.zeros(len(files), int), files, Predictor(model).pipeline)
    batch_size = hardware.get_inference_batch_size(trainer.strategy.root_device, model.image_size)
    sampler = EvaluationBatchSampler(len(files), batch_size, *get_rank_and_world_size(trainer), even=False)
    return create_loader(batches, sampler, trainer, workers=None, max_workers=16)
