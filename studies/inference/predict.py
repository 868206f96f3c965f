"""``predict``: write class probabilities in the ISIC submission format."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightning.pytorch import Trainer

from lightning_modules.checkpoints import Checkpoint, get_configured_precision, read_checkpoint
from noisyderm.io.files import list_images
from noisyderm.io.image_lookup import get_image_names
from noisyderm.io.outputs import reserve_new_file
from noisyderm.io.spreadsheets import write_csv
from noisyderm.statistics.operating_point import read_operating_point
from studies.arguments import parse_positive_int
from studies.inference.running import create_file_loader, create_inference_parser, load_model, predict_probabilities
from studies.machine.process import prepare_process
from studies.machine.trainer import create_trainer
from studies.runs.restore import restore_run
from studies.runs.stored.predictions import build_prediction_table

logger = logging.getLogger(__name__)


def _write_predictions(checkpoint: Checkpoint, trainer: Trainer, options: Namespace, overrides: list[str]) -> None:
    unscored: Sequence[str] = ()
    if options.images:
        files, notes = list_images(options.images)
        if notes and trainer.is_global_zero:
            logger.info(" ".join(notes))
        model = load_model(checkpoint, options.config, "predict")
        names = get_image_names(files, options.images)
        inputs: dict[str, Any] = {"dataloaders": create_file_loader(files, model, trainer)}
    else:
        trusted = ["--config", options.config] if options.config else []
        _, model, data = restore_run(checkpoint, options.ckpt_path, [*trusted, *overrides], "predict")
        names = data.part("test")["image"].tolist()
        inputs = {"datamodule": data}
        unscored = data.unscored_images
    if options.balanced:
        model.task.check_single_label("--balanced")
    decision = read_operating_point(options.decision, model.network) if options.decision else None
    probabilities = predict_probabilities(trainer, model, **inputs)
    if not trainer.is_global_zero:
        return
    if options.balanced:
        probabilities = model.task.balance_probabilities(probabilities, model.class_prior.cpu())
    extra_columns = {}
    if decision:
        probabilities, referred = decision(probabilities)
        extra_columns["refer"] = np.where(referred.numpy(), "true", "false")
        print(f"To refer: {int(referred.sum()):,} images")
    table = build_prediction_table(names, probabilities, model, unscored)
    write_csv(pd.concat([table, pd.DataFrame(extra_columns)], axis=1), options.out)
    logger.info(f"Wrote {len(names):,} predictions to {options.out}")


def main(arguments: Sequence[str]) -> None:
    parser = create_inference_parser("predict", __doc__, "predictions.csv")
    parser.add_argument("--images", type=Path, help="a directory, searched recursively; by default the test split")
    parser.add_argument("--balanced", action="store_true", help="weight all classes equally")
    parser.add_argument("--trainer.devices", dest="devices", type=parse_positive_int, default=1)
    parser.add_argument("--trainer.num_nodes", dest="num_nodes", type=parse_positive_int, default=1)
    parser.add_argument("--trainer.accelerator", dest="accelerator", default="auto")
    parser.add_argument("--trainer.precision", dest="precision", choices=("32-true", "bf16-mixed", "16-mixed"))
    options, overrides = parser.parse_known_args(arguments)
    if options.images and overrides:
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    if options.balanced and options.decision:
        parser.error("--decision calibrates the probabilities, and --balanced would undo that")
    prepare_process()
    checkpoint = read_checkpoint(options.ckpt_path)
    devices = {"devices": options.devices, "num_nodes": options.num_nodes, "accelerator": options.accelerator}
    trainer = create_trainer(**devices, precision=options.precision or get_configured_precision(checkpoint))
    with reserve_new_file(options.out) if trainer.is_global_zero else nullcontext():
        _write_predictions(checkpoint, trainer, options, overrides)
