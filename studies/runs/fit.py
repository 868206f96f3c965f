"""``fit``: train or resume, then score the last and the best checkpoint."""

import argparse
import logging
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from datamodules import NoisyDataModule
from lightning_modules import NoisyClassifier, checkpoints
from lightning_modules.checkpoints import CheckpointMetadata
from noisyderm.errors import InputError, raise_if_any
from noisyderm.io.spreadsheets import write_csv
from studies.machine.trainer import TRAINER_DEFAULTS, create_trainer
from studies.runs.experiment import Experiment, has_config_flag
from studies.runs.recording import Recorder, open_run_directory
from studies.runs.restore import get_table_schema, restore_datamodule
from studies.runs.results.description import describe_run
from studies.runs.results.formatting import format_data, format_result
from studies.runs.results.raters import describe_raters
from studies.runs.results.record import RunResult, Scores
from studies.runs.run_directory import RunDirectory
from studies.runs.settings import hash_user_files, list_changed_settings, merge_file_digests, remove_logger
from studies.runs.stored.backbones import embed_backbone, link_backbone
from studies.runs.stored.checkpointing import BestCheckpoint, CheckpointWriter, LastCheckpoint, write_checkpoint
from studies.runs.stored.predictions import build_prediction_table
from studies.runs.wandb_log import attach_loggers, log_result

_logger = logging.getLogger(__name__)


def _find_last_checkpoint(root: str) -> Path:
    """Find the checkpoint of the only unfinished run in ``root``, or else of its only run."""
    paths = sorted(Path(root).glob("*/checkpoints/last.ckpt"))
    paths = [path for path in paths if not RunDirectory(path.parent.parent).result.exists()] or paths
    if not paths:
        raise InputError(f"--ckpt_path last matches no run in {root}; pass --ckpt_path RUN/checkpoints/last.ckpt")
    if len(paths) > 1:
        raise_if_any([str(path) for path in paths], "--ckpt_path last is ambiguous; pass one of these paths")
    return paths[0]


def _locate_run(checkpoint_path: str | Path) -> RunDirectory:
    path = Path(checkpoint_path).absolute()
    run = RunDirectory(path.parent.parent)
    expected = "expected RUN/checkpoints/last.ckpt"
    if not path.exists():
        raise InputError(f"ckpt_path {checkpoint_path} does not exist; {expected}, written after the first epoch")
    if path != run.get_checkpoint_path() or not run.config.exists():
        raise InputError(f"Cannot resume from ckpt_path {checkpoint_path}; {expected}, inside its run directory")
    return run


def _parse_experiment(arguments: Sequence[str]) -> Experiment:
    """Parse ``arguments`` on top of the stored config of the run that ``--ckpt_path`` resumes."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--ckpt_path")
    parser.add_argument("--trainer.default_root_dir", dest="root", default=TRAINER_DEFAULTS["default_root_dir"])
    options = parser.parse_known_args(arguments)[0]
    path = options.ckpt_path
    if path == "last":
        root = Experiment(arguments).config.trainer.default_root_dir if has_config_flag(arguments) else options.root
        path = _find_last_checkpoint(root)
    if path:
        arguments = ["--config", str(_locate_run(path).config), *arguments, f"--ckpt_path={path}"]
    return Experiment(arguments)


def _build_trainer(
    experiment: Experiment, model: NoisyClassifier, recorder: Recorder, metadata: CheckpointMetadata
) -> Trainer:
    options = experiment.build_trainer_options()
    run = recorder.run
    for callback in options["callbacks"]:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:  # or all runs would share a directory
            callback.dirpath = str(run.checkpoints.resolve() / "own")
    if options["logger"] is True:
        options["logger"] = CSVLogger(run.path)
    # Best before last: a resume from the new last.ckpt would not write best.ckpt again.
    options["callbacks"] += [recorder, BestCheckpoint(run, model.monitor, model.monitor_mode), LastCheckpoint(run)]
    options["plugins"].append(CheckpointWriter(run, metadata, set(checkpoints.get_frozen_state(model))))
    return create_trainer(**options)


def _score_checkpoints(
    trainer: Trainer, model: NoisyClassifier, data: NoisyDataModule, run: RunDirectory, backbone_store: Path | None
) -> dict[str, dict[str, Scores]]:
    """Return the scores by split and checkpoint, and write the last checkpoint's predictions.

    A checkpoint whose epoch was not fully validated gets its class prior, and the last one a frozen backbone.
    """
    trainer.loggers = []  # these passes are not points of the training curves
    trainer.limit_val_batches = 1.0
    model.evaluation.updates_class_prior = True
    if trainer.is_global_zero and not run.get_checkpoint_path("best").exists():  # no epoch was validated
        shutil.copy(run.get_checkpoint_path(), run.get_checkpoint_path("best"))
    scores: dict[str, dict[str, Scores]] = {"val": {}, "test": {}}
    frozen_keys = set(checkpoints.get_frozen_state(model))
    last_step = None
    for name in ("last", "best"):
        path = run.get_checkpoint_path(name)
        checkpoint = checkpoints.read_checkpoint(path) if trainer.is_global_zero else {"state_dict": {}}
        state = {key: value for key, value in checkpoint["state_dict"].items() if key not in frozen_keys}
        # Other nodes may not see the file.
        epoch, step, state = trainer.strategy.broadcast((checkpoint.get("epoch"), checkpoint.get("global_step"), state))
        if step != last_step:
            model.load_state_dict(state, strict=False)
        for split, evaluate in (("val", trainer.validate), ("test", trainer.test)):
            if step == last_step:  # the best checkpoint is the last one
                scores[split][name] = scores[split]["last"]
                continue
            evaluate(model, datamodule=data, verbose=False)
            scores[split][name] = {"epoch": epoch, **model.evaluation.scores}
            if name == "last" and trainer.is_global_zero:
                images = data.part(split)["image"].tolist()
                unscored = data.unscored_images if split == "test" else ()
                table = build_prediction_table(images, model.evaluation.probabilities, model, unscored)
                write_csv(table, run.get_predictions_path(split))
        last_step = step
        needs_backbone = name == "last" and frozen_keys
        prior = model.class_prior.cpu()
        if trainer.is_global_zero and (needs_backbone or not state["class_prior"].equal(prior)):
            checkpoint["state_dict"] = state | {"class_prior": prior}
            if needs_backbone and backbone_store:
                link_backbone(checkpoint, checkpoints.get_frozen_state(model), path.parent, backbone_store)
            elif needs_backbone:
                embed_backbone(checkpoint, checkpoints.get_frozen_state(model))
            write_checkpoint(checkpoint, path)
    return scores


def run_fit(arguments: Sequence[str], backbone_store: Path | None = None) -> None:
    """Train and score one run. A frozen backbone is stored in ``backbone_store`` if given, or else in last.ckpt."""
    start_time = time.perf_counter()
    experiment = _parse_experiment(arguments)
    resume_path = experiment.config.ckpt_path
    data = experiment.build_data()
    config = experiment.dump_config()
    config["data"]["init_args"] |= data.resolve_paths()
    run = RunDirectory.create_unique(experiment.config.trainer.default_root_dir)
    previous = CheckpointMetadata()
    history = []
    if resume_path:
        run = _locate_run(resume_path)
        checkpoint = checkpoints.read_checkpoint(run.get_checkpoint_path())
        previous = checkpoints.get_metadata(checkpoint)
        raise_if_any(list_changed_settings(checkpoint["config"], config), "The config contradicts the checkpoint")
        data = restore_datamodule(checkpoint, run.get_checkpoint_path(), data, check_given_labels=True)
        history = checkpoints.get_checkpoint_history(checkpoint)
        del checkpoint  # Lightning reads it again
        if run.result.exists():
            print(f"{run.path} has already finished.\n{format_result(run.read_result())}")
            return
    data_summary = format_data(data)  # before the model, so that invalid data fail before its weights are downloaded
    schema = get_table_schema(data) if previous.table_rules == checkpoints.TABLE_RULES else None
    metadata = CheckpointMetadata(
        config=remove_logger(config),
        first_format=previous.first_format,
        table_rules=previous.table_rules,
        table_schema=schema.model_dump(mode="json") if schema else None,
        user_files=merge_file_digests(previous.user_files, hash_user_files(config)),
    )

    model = experiment.build_model(data)
    recorder = Recorder(run, model.history, model.monitor)
    if fast_dev_run := experiment.config.trainer.fast_dev_run:
        trainer = experiment.build_trainer(fast_dev_run=fast_dev_run)
    else:
        trainer = _build_trainer(experiment, model, recorder, metadata)
    if trainer.is_global_zero:
        print(data_summary, flush=True)
    # Before Lightning starts the other ranks, which would wait for it; and an unreadable image leaves no run directory.
    model.prepare_training(data, trainer)
    raters = describe_raters(data, model.noise_estimate) if model.noise_estimate else []
    if fast_dev_run:
        trainer.fit(model, datamodule=data)
        return

    with ExitStack() as stack:
        if trainer.is_global_zero:
            stack.enter_context(open_run_directory(run, config, data))
            if schema:
                schema.write(run.schema)
            _logger.info("Run directory: %s", run.path)
        with attach_loggers(trainer, run, config, history) as loggers:
            seconds = {"prepare": time.perf_counter() - start_time}
            trainer.fit(model, datamodule=data, ckpt_path=resume_path)
            seconds["train"] = time.perf_counter() - start_time - sum(seconds.values())
            fields = dict(describe_run(config, data, model, trainer))
            fields |= _score_checkpoints(trainer, model, data, run, backbone_store)
            seconds["test"] = time.perf_counter() - start_time - sum(seconds.values())
            if not trainer.is_global_zero:
                return
            fields |= {"first_format": metadata.first_format, "user_files": metadata.user_files}
            result = RunResult(**fields, raters=raters, seconds=seconds)
            for logger in loggers:
                log_result(logger, result)
        recorder.write_metrics()  # a run killed after its last checkpoint resumes with no epoch left to write them
        result.write(run.result)
    print(format_result(result))
