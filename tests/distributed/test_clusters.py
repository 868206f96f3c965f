"""Slurm's environment, signals and DDP settings."""

import multiprocessing
import shutil
import signal

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from support import (
    FROZEN,
    INTERRUPT,
    assert_same_run,
    build_fit_arguments,
    find_only_run,
    get_last_checkpoint,
    read_result,
    run_cli,
    run_fit,
    start_cli,
    wait_for_exit,
)

from datamodules import ISIC2018DataModule
from datamodules.inputs import loaders
from lightning_modules import NoisyClassifier
from lightning_modules.callbacks import ddp
from lightning_modules.callbacks.ddp import prepare_ddp
from studies.machine.trainer import create_trainer

BATCH_SCRIPT = {"SLURM_JOB_ID": 4711, "SLURM_JOB_NAME": "job", "SLURM_NTASKS": 1, "SLURM_NNODES": 1, "SLURM_PROCID": 0,
                "SLURM_LOCALID": 0, "SLURM_NODEID": 0, "SLURM_NODELIST": "localhost"}  # fmt: skip
TWO_TASKS = BATCH_SCRIPT | {"SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1, "SLURM_STEP_ID": 0,
                            "SLURM_STEP_NODELIST": "localhost"}  # fmt: skip


@pytest.fixture
def set_job_environment(monkeypatch):
    def set_variables(job):
        for name, value in job.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


def test_sigusr1_stops_run_without_hpc_checkpoint(isic, tmp_path):
    process = start_cli(
        *build_fit_arguments(isic, tmp_path, *FROZEN, INTERRUPT), STOP_AT="SIGUSR1 2 3 0", **BATCH_SCRIPT
    )
    process.communicate(timeout=120)
    assert process.returncode == -signal.SIGUSR1 and not list(tmp_path.rglob("hpc_ckpt*"))


def test_stale_hpc_checkpoint_is_not_loaded(isic, frozen_run, tmp_path, set_job_environment, monkeypatch):
    expected = run_fit(isic, tmp_path / "elsewhere", *FROZEN)
    (tmp_path / "runs").mkdir()
    shutil.copy(get_last_checkpoint(frozen_run), tmp_path / "runs/hpc_ckpt_1.ckpt")
    monkeypatch.chdir(tmp_path)
    set_job_environment(BATCH_SCRIPT | {"SLURM_NTASKS": 8})  # sbatch -n 8, and one device
    assert_same_run(run_fit(isic, tmp_path / "runs", *FROZEN), expected)
    set_job_environment(BATCH_SCRIPT)
    run_cli("predict", "--ckpt_path", get_last_checkpoint(expected))
    assert (tmp_path / "predictions.csv").read_text() == (expected / "test_predictions.csv").read_text()


def test_two_devices_are_two_ranks_under_sbatch_and_srun(isic, tmp_path):
    def build_arguments(name):
        return build_fit_arguments(isic, tmp_path / name, *FROZEN, "--trainer.devices=2")

    wait_for_exit(start_cli(*build_arguments("sbatch"), **BATCH_SCRIPT))
    for task in [
        start_cli(*build_arguments("srun"), **TWO_TASKS | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in (0, 1)
    ]:
        wait_for_exit(task)
    assert read_result(find_only_run(tmp_path / "sbatch"))["hardware"]["devices"] == 2
    assert_same_run(find_only_run(tmp_path / "srun"), find_only_run(tmp_path / "sbatch"))


def test_more_tasks_than_devices_are_rejected(isic, tmp_path):
    process = start_cli(*build_fit_arguments(isic, tmp_path), **TWO_TASKS)
    assert "--trainer.devices 2" in process.communicate(timeout=120)[0] and process.returncode == 1


def test_task_keeps_cores_assigned_by_srun(monkeypatch, set_job_environment):
    monkeypatch.setattr(loaders, "cpu_count", lambda: 12)
    assert loaders.get_rank_core_count(devices=2) == 6
    set_job_environment(TWO_TASKS | {"SLURM_CPUS_PER_TASK": 12})
    assert loaders.get_rank_core_count(devices=2) == 12


def test_workers_fork_under_any_start_method(isic, monkeypatch):
    default = multiprocessing.context._default_context
    monkeypatch.setattr(default, "_actual_context", multiprocessing.get_context("forkserver"))
    batches = iter(ISIC2018DataModule(str(isic), image_size=32, num_workers=1).train_dataloader())
    assert type(batches._workers[0]).__name__ == "ForkProcess"


def test_launcher_sigterm_handler_is_kept(isic):
    class Preempt(Callback):
        def on_train_batch_start(self, *_):
            signal.raise_signal(signal.SIGTERM)

    received = []
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    try:
        trainer = create_trainer(max_steps=2, callbacks=[Preempt()])
        data = ISIC2018DataModule(str(isic), image_size=32)
        trainer.fit(NoisyClassifier(data.classes, data.size, backbone="test_resnet", pretrained=False), datamodule=data)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert len(received) == trainer.global_step == 2


def test_sync_batchnorm_keeps_densenet_activations():
    model = NoisyClassifier(["a", "b"], (32, 32), backbone="densenet121", pretrained=False).eval()
    images = torch.rand(2, 3, 32, 32)
    expected = model(images)
    trainer = Trainer(accelerator="cpu", devices=2, sync_batchnorm=True, logger=False)
    prepare_ddp(trainer.strategy, model)
    for _ in range(2):  # a second fit converts again
        converted = trainer.strategy._layer_sync.apply(model)
        assert any(isinstance(module, torch.nn.SyncBatchNorm) for module in converted.modules())
        torch.testing.assert_close(converted(images), expected)


def test_ddp_is_built_on_training_stream(monkeypatch):
    model = NoisyClassifier(["a", "b"], (32, 32), backbone="test_resnet", pretrained=False)
    strategy = Trainer(accelerator="cpu", devices=2, logger=False).strategy
    prepare_ddp(strategy, model)
    monkeypatch.setattr(strategy, "determine_ddp_device_ids", lambda: [0])  # as on a GPU
    monkeypatch.setattr(torch.cuda, "Stream", lambda: pytest.fail("a side stream was made"))
    monkeypatch.setattr(ddp, "DistributedDataParallel", lambda *arguments, **options: (arguments, options))
    assert strategy._setup_model(model) == ((model, [0]), strategy._ddp_kwargs)
