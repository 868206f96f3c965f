"""Logging a run to W&B: numbers and the config, and nothing that names an image, a directory or a machine."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import wandb
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning_utilities import apply_to_collection

from noisyderm.io.array_cache import compute_digest
from noisyderm.io.storage import write_text
from noisyderm.statistics.matrices import MAX_DENSE_CLASSES, EncodedMatrix, decode_matrix
from studies.runs import settings
from studies.runs.results.record import RunResult
from studies.runs.run_directory import RunDirectory
from studies.runs.settings import SEED, Config

_logger = logging.getLogger(__name__)

CURVES = (
    *(f"val/{name}" for name in ("accuracy", "balanced_accuracy", "mean_average_precision")),
    *(f"train/{name}" for name in ("loss", "memorised", "restored", "restored_truly_missing")),
)
CONFUSION = "test/confusion"
CONFUSION_COLUMNS = ("Actual", "Predicted", "nPredictions")

_PRIVACY_SETTINGS: dict[str, Any] = {
    "console": "off",  # it may show patients' file names
    "host": "",
    "program": "noisyderm",
    "disable_git": True,
    "disable_code": True,
    "x_disable_meta": True,
    "x_disable_stats": True,  # each reading carries the host's name
    "x_save_requirements": False,
}
_LOCATION_KEYS = ("root", "table", "mirror")
# From a leading /, ./, ~, drive, share or URL scheme to the end of the text: a path may hold spaces.
_PATH_PATTERN = re.compile(r"""(?:^|(?<=[\s'"=\[(,]))(?:\.{0,2}/(?=\S)|~\w*/|[A-Za-z]:[\\/]|\\\\|\w+://).*""")


def remove_paths(content: Any) -> Any:
    return apply_to_collection(content, str | os.PathLike, lambda text: _PATH_PATTERN.sub("(path)", os.fspath(text)))


def format_noise_key(noise: str, key: str) -> str:
    """Prefix ``key`` with the noise setting, because a workspace's sections cannot filter runs."""
    return "noise_" + re.sub(r"\W+", "_", noise) + "/" + key.replace("/", "_")


def get_project_name(configured: str | None) -> str:
    return configured or os.environ.get("WANDB_PROJECT") or "noisyderm"


def get_run_id(directory: RunDirectory) -> str:
    return directory.wandb_id.read_text() if directory.wandb_id.exists() else re.sub(r"\W", "-", directory.path.name)


def get_grouping_keys(config: Config) -> dict[str, Any]:
    """Return the top-level config keys that a dashboard can group by."""
    noise_type, noise_rate = settings.get_noise_type_and_rate(config)
    experiment = settings.get_experiment_settings(config)
    names = {"loss": settings.get_loss_name(config), "noise": settings.get_noise_name(config)}
    keys = {"noise_type": noise_type, "noise_rate": noise_rate, "seed": experiment.pop(SEED)}
    return remove_paths(names | keys | {"recipe": compute_digest(experiment)[:8]} | config["wandb"]["labels"])


def build_logged_config(config: Config) -> dict[str, Any]:
    """Return the part of ``config`` that loggers receive: no locations, paths or logger credentials."""
    arguments = {name: value for name, value in config["data"]["init_args"].items() if name not in _LOCATION_KEYS}
    model = settings.get_model_arguments(config) | {"class_path": config["model"]["class_path"]}
    if isinstance(model.get("pretrained"), str):
        model["pretrained"] = "(path)"
    data = config["data"] | {"init_args": arguments}
    parts = {"model": model, "data": data, "trainer": settings.remove_logger(config)["trainer"]}
    return remove_paths(parts) | get_grouping_keys(config)


def is_logged_in() -> bool:
    return wandb.login(prompt=False, verify=False)


def _set_up_client() -> str:
    """Apply the privacy settings to every run of this process, a user's WandbLogger too; return the mode."""
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return wandb.setup(wandb.Settings(init_timeout=20, finish_timeout=30, **_PRIVACY_SETTINGS)).settings.mode


def _start_run(directory: RunDirectory, config: Config, offline: bool) -> wandb.Run:
    keys = get_grouping_keys(config)
    options: dict[str, Any] = {
        "project": get_project_name(config["wandb"]["project"]),
        "entity": config["wandb"]["entity"],
        "group": config["wandb"]["group"],
        "name": f"{keys['loss']}, {keys['noise']}, seed {keys['seed']}",
        "id": get_run_id(directory),
        "dir": directory.path,
        "config": build_logged_config(config),
    }
    if "WANDB_SWEEP_ID" in os.environ:  # the agent has chosen these
        os.environ.setdefault("WANDB_PROJECT", options.pop("project"))  # or the client takes the checkout's name
        del options["entity"], options["id"]
    mode = _set_up_client()
    if mode == "online" and not offline and is_logged_in():
        try:
            run = wandb.init(resume="allow", **options)
            _logger.info("W&B: %s", run.url)
            return run
        except wandb.errors.Error as error:
            _logger.warning("W&B cannot be reached, so this run is logged offline: %s", error)
            wandb.teardown()
            _set_up_client()
    return wandb.init(mode="disabled" if mode == "disabled" else "offline", **options)


class RunLogger(WandbLogger):
    """A WandbLogger that never prompts, falls back to offline mode, and logs the dashboard's keys.

    Args:
        directory: The run directory; only rank 0 passes it.
        config: The run's config.
        history: The epochs before a resume. Those that W&B lacks are logged again, as a new offline file needs.
        offline: Log into the run directory even if the user is logged in.
    """

    def __init__(
        self, directory: RunDirectory | None, config: Config, history: list[dict[str, Any]], offline: bool = False
    ) -> None:
        self.noise = get_grouping_keys(config)["noise"]
        super().__init__(experiment=None if directory is None else _start_run(directory, config, offline))
        if directory is None:
            return
        run = self.experiment
        if not run.disabled:
            write_text(directory.wandb_id, run.id)
        run.define_metric("*", step_metric="epoch")
        last_logged_epoch = run.summary.get("epoch", -1) if run.resumed else -1
        for row in history:
            if row["epoch"] > last_logged_epoch:
                self.log_metrics(row)

    @rank_zero_only
    def log_hyperparams(self, params: Any) -> None:
        super().log_hyperparams(remove_paths(dict(params)))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        dashboard_keys = [key for key in metrics if key in CURVES or key.startswith("test/")]
        copies = {format_noise_key(self.noise, key): metrics[key] for key in dashboard_keys}
        super().log_metrics({**metrics, **copies}, step)

    def log_confusion(self, confusion: EncodedMatrix, classes: list[str]) -> None:
        counts = decode_matrix(confusion)
        pairs = np.ndindex(counts.shape) if len(classes) <= MAX_DENSE_CLASSES else np.argwhere(counts)
        rows = [[classes[true], classes[predicted], int(counts[true, predicted])] for true, predicted in pairs]
        try:
            self.log_table(CONFUSION, list(CONFUSION_COLUMNS), rows)
        except Exception as error:  # unlike numbers, a table needs the server at once; the result must not be lost
            _logger.warning("W&B did not get the confusion matrix: %s", error)


def log_result(logger: Logger, result: RunResult) -> None:
    metrics = {
        f"{split}/{checkpoint}/{name}": value
        for split, by_checkpoint in result.scores_by_split.items()
        for checkpoint, scores in by_checkpoint.items()
        for name, value in scores.items()
        if isinstance(value, float)
    }
    logger.log_metrics(metrics)
    if isinstance(logger, RunLogger) and "confusion" in result.test["last"]:
        logger.log_confusion(result.test["last"]["confusion"], result.data.classes)


@contextmanager
def attach_loggers(
    trainer: Trainer, directory: RunDirectory, config: Config, history: list[dict[str, Any]]
) -> Iterator[list[Logger]]:
    """Add a ``RunLogger`` to the trainer's loggers, unless one of them is a WandbLogger."""
    if any(isinstance(logger, WandbLogger) for logger in trainer.loggers):
        _set_up_client()
    else:
        trainer.loggers = [*trainer.loggers, RunLogger(directory if trainer.is_global_zero else None, config, history)]
    loggers = trainer.loggers
    status = "failed"
    try:
        if trainer.is_global_zero:
            for logger in loggers:
                logger.log_hyperparams(build_logged_config(config))
        yield loggers
        status = "success"
    finally:
        for logger in loggers:
            logger.finalize(status)
        wandb.finish(exit_code=0 if status == "success" else 1)
