"""``sweep``: check every trial of a study, then run those that are not done."""

import copy
import logging
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from datamodules import NoisyDataModule
from lightning_modules.networks.backbones import check_backbone_name
from lightning_modules.tasks import create_task
from losses.base import LossInputError
from losses.calling import HELD_OUT_KEYS, LossCall
from noisyderm.errors import InputError, raise_if_any
from noisyderm.io.array_cache import compute_digest
from noisyderm.io.outputs import check_replaceable
from noisyderm.io.progress import track_progress
from studies.arguments import CommandParser, parse_positive_int
from studies.runs.experiment import Experiment, encode_config_arguments, has_config_flag
from studies.runs.results.manifest import MANIFEST, StudyManifest, TrialEntry
from studies.runs.settings import SEED, SEED_RANGE, Config, get_experiment_settings, hash_user_files, is_nested_key
from studies.sweep.launchers import Trial, get_default_job_count, run_local_trials, run_slurm_trials
from studies.sweep.study_file import Study, TrialSpec, read_study

_logger = logging.getLogger(__name__)

_LABEL_KEYS = {"model.loss": "loss", "data.noise": "noise", "model": "method", "data": "data_set"}
_CACHE_INDEPENDENT_KEYS = (SEED, "data.noise", "model.loss", "model.optimizer", "model.scheduler")


class _CheckedConfig(NamedTuple):
    config: Config  # with all defaults
    data: NoisyDataModule
    file_digests: dict[str, str]
    estimates_noise: bool


class TrialBuilder:
    """Checks and builds trials, doing the expensive steps once for all the trials that have them in common."""

    def __init__(self, study: Study, overrides: Sequence[str], out: Path) -> None:
        self.study = study
        self.overrides = overrides
        self.out = out
        self.experiment: Experiment | None = None
        self.data_by_source: dict[str, NoisyDataModule] = {}
        self.checked_configs: dict[str, _CheckedConfig] = {}

    def _parse_config(self, arguments: Sequence[str]) -> tuple[Experiment, Config, NoisyDataModule]:
        if self.experiment is None:
            self.experiment = Experiment(arguments, "sweep")
        else:
            self.experiment.parse_arguments(self.experiment.parser, arguments)
        config = self.experiment.dump_config()
        data = self.experiment.build_data()
        source = {**config["data"], "init_args": {**config["data"]["init_args"], "noise": None}}
        first = self.data_by_source.setdefault(compute_digest(source), data)
        _ = first.clean_split.identity  # read once, for all the trials on these data
        return self.experiment, config, first.with_noise(data.noise, data.seed)

    def _check_config(self, settings: Config) -> _CheckedConfig:
        experiment, config, data = self._parse_config([*encode_config_arguments(settings), *self.overrides])
        arguments = experiment.build_model_arguments()  # builds the loss, but not the network
        if "backbone" in arguments:
            check_backbone_name(arguments["backbone"])
        loss = None if arguments.get("loss") is None else LossCall(arguments["loss"])
        if loss is not None:
            create_task(data.classes, data.multi_label).check_loss(loss)
        experiment.build_trainer(accelerator="cpu", devices=1)
        if config["trainer"]["fast_dev_run"] or config["trainer"]["devices"] != 1:
            raise InputError("A sweep needs trainer.devices=1 and trainer.fast_dev_run=false")
        return _CheckedConfig(config, data, hash_user_files(config), loss is not None and loss.needs(*HELD_OUT_KEYS))

    def build_trial(self, spec: TrialSpec) -> Trial:
        # Parsing takes most of the time, so trials that differ only in the seed are parsed once.
        seed = spec.config.get(SEED)
        may_override_seed = has_config_flag(self.overrides) or any(SEED in flag for flag in self.overrides)
        reuses_config = type(seed) is int and seed in SEED_RANGE and not may_override_seed
        cache_key = compute_digest(spec.config | {SEED: None} if reuses_config else spec.config)
        if cache_key not in self.checked_configs:
            self.checked_configs[cache_key] = self._check_config(spec.config)
        config, data, file_digests, estimates_noise = self.checked_configs[cache_key]
        config = copy.deepcopy(config | {SEED: seed} if reuses_config else config)
        data = data.with_noise(data.noise, config[SEED])
        _ = data.table  # checks the split and the noise
        if spec.attack:
            create_task(data.classes, data.multi_label).check_single_label("attack")
        name = re.sub(r"[^\w.]+", "-", "_".join(spec.labels.values()))[:80]
        digest = compute_digest([get_experiment_settings(config) | file_digests, data.clean_split.source_identity])
        directory = self.out / "cells" / f"{name}-{digest[:10]}"
        config["data"]["init_args"] |= data.resolve_paths()
        config["trainer"]["default_root_dir"] = str(directory)
        labels = {_LABEL_KEYS.get(key, key.replace(".", "_")): spec.labels[key] for key in spec.labels if key != SEED}
        if "given_label" in data.rows and "data_label_column" in labels:  # real noise
            labels["noise"] = ", ".join(labels.pop(key) for key in ("data_label_column", "noise") if key in labels)
        config["wandb"]["labels"] |= labels
        config["wandb"]["group"] = config["wandb"]["group"] or f"{self.study.name}-{compute_digest(str(self.out))[:6]}"
        return Trial(spec.labels, config, directory, spec.attack, estimates_noise)

    def build_all_trials(self) -> list[Trial]:
        """Build every trial of the study, or raise the errors of all together."""
        trials_by_digest: dict[str, Trial] = {}
        titles_by_error: dict[str, list[str]] = {}
        with track_progress("Checking trials", len(self.study.trials), "trial") as progress:
            for spec in self.study.trials:
                try:
                    trial = self.build_trial(spec)
                    if (first := trials_by_digest.setdefault(trial.directory.name[-10:], trial)) is not trial:
                        raise InputError(f"the same experiment as {first.title}; does a flag override an axis?")
                except (InputError, LossInputError) as error:
                    titles_by_error.setdefault(str(error), []).append(", ".join(spec.labels.values()))
                progress.update()
        errors = []
        for message, (title, *others) in titles_by_error.items():
            errors.append(f"{title} and {len(others)} more: {message}" if others else f"{title}: {message}")
        raise_if_any(errors, "Nothing was run, because of invalid trials")
        return list(trials_by_digest.values())

    def build_caches(self, trials: Sequence[Trial]) -> None:
        """Build the caches here, with all cores and a progress bar, rather than inside the first trial."""
        trials_by_cache = {}
        # The last trial of each key stays, and noise estimation may need more features.
        for trial in sorted(trials, key=lambda trial: trial.estimates_noise):
            settings = get_experiment_settings(trial.config)
            settings = {key: settings[key] for key in settings if not is_nested_key(key, *_CACHE_INDEPENDENT_KEYS)}
            trials_by_cache[compute_digest(settings)] = trial
        for trial in trials_by_cache.values():
            experiment, _, data = self._parse_config(encode_config_arguments(trial.config))
            model = experiment.build_model(data)
            trainer = experiment.build_trainer()
            data.build_caches(model.build_input_request(trainer))
            if trial.estimates_noise:
                data.open_embedding_reader(model.get_estimator(trainer).features, data.table.query("split == 'train'"))


def main(arguments: Sequence[str]) -> None:
    parser = CommandParser("sweep", f"{__doc__} Other options, such as --data.root, apply to every trial.")
    parser.add_argument("study", type=Path, help="a study file")
    parser.add_argument("--out", type=Path, required=True, help="the study's directory")
    parser.add_argument("--jobs", type=parse_positive_int, help="parallel trials; by default one per GPU, or per core")
    parser.add_argument("--slurm", action="store_true", help="submit the trials to Slurm, and wait for them")
    parser.add_argument("--check", action="store_true", help="check the trials, and run none")
    options, overrides = parser.parse_known_args(arguments)
    study = read_study(options.study)
    out = options.out.resolve()
    check_replaceable(out / MANIFEST, {"name", "cells"})
    builder = TrialBuilder(study, overrides, out)
    trials = builder.build_all_trials()
    pending = [trial for trial in trials if not trial.is_done]
    print(f"{len(trials)} trials, {len(trials) - len(pending)} done, {len(pending)} to run", flush=True)
    if options.check:
        return
    out.mkdir(parents=True, exist_ok=True)
    entries = [
        TrialEntry(labels=trial.labels, directory=f"cells/{trial.directory.name}", attack=bool(trial.attack))
        for trial in trials
    ]
    StudyManifest(name=study.name, trials=entries).write(out / MANIFEST)
    if not pending:
        return
    # Worker processes start with `python -c` or `-m`, which would put the user's losses.py before the package.
    os.environ["PYTHONSAFEPATH"] = "1"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    if options.slurm:
        outcomes = run_slurm_trials(pending, study.slurm, out / "slurm")
    else:
        builder.build_caches(pending)
        outcomes = run_local_trials(pending, options.jobs or get_default_job_count())
    start_time = time.monotonic()
    failures = []
    for count, (trial, error) in enumerate(outcomes, start=1):
        remaining = tqdm.format_interval((time.monotonic() - start_time) / count * (len(pending) - count))
        status = "FAILED" if error else "done"
        _logger.info("[%d/%d, about %s left] %s: %s", count, len(pending), remaining, status, trial.title)
        if error:
            failures.append(f"{trial.title}: {error}")
    raise_if_any(failures, "Failed trials")
    _logger.info("Next: noisyderm report %s", options.out)
