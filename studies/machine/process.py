"""Process-wide setup: warning filters, threads, Slurm, SIGTERM, and exiting with the parent process.

Lightning assumes one task per device in a Slurm job, and loads any ``hpc_ckpt`` file in default_root_dir, whichever
experiment wrote it. So the job is hidden from Lightning, and srun's tasks are described as torchrun would.
"""

import logging
import os
import signal
import threading
import time
import warnings
from pathlib import Path

import torch
import yaml
from joblib import cpu_count
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_modules.hardware import reuse_freed_memory
from noisyderm.errors import InputError
from noisyderm.io.progress import configure_logging
from noisyderm.io.storage import get_cache_root

_LAUNCHER_VARIABLE = "NOISYDERM_LAUNCHER_PID"
_INDUCTOR_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def _count_srun_tasks() -> int:
    """Count the processes that srun has started with this one. A batch script or an interactive shell counts as one."""
    if "SLURM_PTY_PORT" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def configure_slurm_environment() -> None:
    os.environ.pop("SLURM_NTASKS", None)  # Lightning detects a job by this variable alone
    if _count_srun_tasks() > 1:
        os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
        os.environ["NODE_RANK"] = os.environ["SLURM_NODEID"]
        first_node = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
        step = 100 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])
        os.environ.setdefault("MASTER_ADDR", first_node)
        os.environ.setdefault("MASTER_PORT", str(15_000 + step % 14_999))


def check_task_count(trainer: Trainer) -> None:
    """Require one task per device: extra tasks would each train the same run, and missing ones would be awaited."""
    if (task_count := _count_srun_tasks()) == 1:
        return
    node_count = int(os.environ["SLURM_STEP_NUM_NODES"])
    if trainer.num_devices * trainer.num_nodes != task_count or trainer.num_nodes != node_count:
        started = f"srun has started {task_count} tasks on {node_count} nodes"
        flags = f"--trainer.devices {task_count // node_count} --trainer.num_nodes {node_count}"
        raise InputError(f"{started}, and each needs exactly one device: give {flags}")


def prepare_process() -> None:
    configure_logging()
    configure_slurm_environment()
    reuse_freed_memory()
    torch.set_flush_denormal(True)  # a saturated softmax gives gradients so small that a CPU is slow on them
    torch.set_num_threads(min(torch.get_num_threads(), cpu_count()))  # torch ignores a container's quota
    # Importing torch has set it to a temporary directory, which a cluster empties after each job.
    if os.path.basename(os.environ.get(_INDUCTOR_VARIABLE, "torchinductor_")).startswith("torchinductor_"):
        os.environ[_INDUCTOR_VARIABLE] = str(get_cache_root() / "torch-compiled")
    for message in yaml.safe_load(Path(__file__).with_name("ignored_warnings.yaml").read_bytes()):
        warnings.filterwarnings("ignore", message)
    for name in ("lightning.pytorch", "lightning.fabric", "huggingface_hub"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if "LOCAL_RANK" not in os.environ:
        os.environ[_LAUNCHER_VARIABLE] = str(os.getpid())  # a rank's parent may exit while the rank imports torch
    elif "TORCHELASTIC_RUN_ID" in os.environ or _LAUNCHER_VARIABLE not in os.environ:
        _exit_with_parent(os.getppid())
    elif int(os.environ[_LAUNCHER_VARIABLE]) != os.getpid():
        _exit_with_parent(int(os.environ[_LAUNCHER_VARIABLE]))


def _exit_with_parent(parent_pid: int) -> None:
    """Exit when process ``parent_pid`` exits. A rank would otherwise wait for it, holding its GPU."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()


class StopOnSigterm(Callback):
    """Restores the SIGTERM handler that Lightning replaces: the default one, or that of a launcher such as submitit.

    All files are written atomically, so there is nothing to clean up. Lightning's handler exits with status 0 or hangs
    in a collective, and under DDP it is polled with a broadcast and a host synchronisation in every step.
    """

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.handler)
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    on_validation_start = on_test_start = on_predict_start = on_train_start
