"""Trials, each run in a separate process, locally or through Slurm. Both launchers yield (trial, error) pairs."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from joblib import cpu_count

from noisyderm.errors import InputError
from studies.attack.command import attack_run
from studies.attack.record import AttackResult, AttackSettings
from studies.runs.experiment import encode_config_arguments
from studies.runs.fit import run_fit
from studies.runs.run_directory import RunDirectory
from studies.runs.settings import Config

Outcomes = Iterator[tuple["Trial", str | None]]

_BYTES_PER_CPU_JOB = 4e9


class Trial(NamedTuple):
    """Its directory's name ends in a digest of its settings and data, so a changed trial gets a new directory."""

    labels: dict[str, str]  # by axis
    config: Config
    directory: Path
    attack: AttackSettings | None
    estimates_noise: bool

    @property
    def title(self) -> str:
        return ", ".join(self.labels.values())

    @property
    def log_path(self) -> Path:
        return self.directory / "log.txt"

    def _has_attack(self, run: RunDirectory) -> bool:
        return self.attack is None or (run.attacks.exists() and AttackResult.read(run.attacks).settings == self.attack)

    @property
    def is_done(self) -> bool:
        run = RunDirectory.find_finished(self.directory)
        return run is not None and self._has_attack(run)

    def run_remaining_steps(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        arguments = encode_config_arguments(self.config)
        with FileLock(self.directory / ".lock"):  # a second sweep waits here, and then finds the trial done
            if RunDirectory.find_finished(self.directory) is None:
                checkpoints = sorted(self.directory.glob("*/checkpoints/last.ckpt"))
                resume = [f"--ckpt_path={checkpoints[-1]}"] if checkpoints else []
                run_fit([*arguments, *resume], backbone_store=self.directory.parent.with_name("backbones"))
            run = RunDirectory.find_finished(self.directory)
            if run and self.attack and not self._has_attack(run):
                attack_run(run, self.attack, arguments)


def get_default_job_count() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return torch.cuda.device_count() or max(1, min(cpu_count(), int(memory / _BYTES_PER_CPU_JOB)))


def _describe_failure(trial: Trial, exit_code: int) -> str | None:
    if exit_code == 0:
        return None
    if exit_code < 0:
        return f"killed by signal {-exit_code}; see {trial.log_path}"
    lines = trial.log_path.read_text(errors="replace").strip().splitlines() or ["no message"]
    return f"{lines[-1]}; see {trial.log_path}"


def _exit_with_sweep() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _run_worker(trial: Trial, thread_count: int, gpu: str | None) -> None:
    threading.Thread(target=_exit_with_sweep, daemon=True).start()
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    os.environ["LOKY_MAX_CPU_COUNT"] = str(thread_count)  # what joblib.cpu_count reports in this trial
    torch.set_num_threads(thread_count)
    with trial.log_path.open("a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    trial.run_remaining_steps()


def run_local_trials(trials: Sequence[Trial], jobs: int) -> Outcomes:
    """Run ``jobs`` trials at a time, assigning the GPUs round-robin and dividing the cores equally."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # torch is imported once, not once per trial
    gpu_count = torch.cuda.device_count()
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))).split(",")
    free_gpus = [gpus[index % gpu_count] if gpu_count else None for index in range(jobs)]
    waiting = list(trials)
    running: dict[Any, Any] = {}  # by process sentinel
    try:
        while waiting or running:
            while waiting and free_gpus:
                trial = waiting.pop(0)
                gpu = free_gpus.pop()
                trial.directory.mkdir(parents=True, exist_ok=True)
                process = context.Process(target=_run_worker, args=(trial, max(1, cpu_count() // jobs), gpu))
                process.start()
                running[process.sentinel] = process, trial, gpu
            for sentinel in wait(list(running)):
                process, trial, gpu = running.pop(sentinel)
                process.join()
                free_gpus.append(gpu)
                yield trial, _describe_failure(trial, process.exitcode)
    finally:
        for process, _, _ in running.values():
            process.kill()


def run_slurm_trials(trials: Sequence[Trial], parameters: dict[str, Any], log_directory: Path) -> Outcomes:
    """Submit one job array. ``parameters`` are those of submitit's SlurmExecutor."""
    try:
        import submitit
    except ImportError:
        raise InputError("--slurm needs the slurm extra: pip install '.[slurm]' in the source directory") from None
    try:
        executor = submitit.SlurmExecutor(log_directory)
        executor.update_parameters(**{"job_name": "noisyderm", "time": 240, **parameters})
    except RuntimeError as error:
        raise InputError(f"Slurm is not available here: {error}") from error
    except ValueError as error:
        raise InputError(f"The study file's slurm section is invalid: {error}") from error
    try:
        jobs = dict(zip(executor.map_array(Trial.run_remaining_steps, trials), trials, strict=True))
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"Slurm rejected the jobs: {error}") from error
    for job in submitit.helpers.as_completed(list(jobs), poll_frequency=2):
        yield jobs[job], None if job.exception() is None else f"Slurm job {job.job_id} failed; see {job.paths.stderr}"
