"""Storing a frozen backbone once per run, or once per study."""

import shutil
from pathlib import Path

from filelock import FileLock
from torch import Tensor

from lightning_modules.checkpoints import BACKBONE_FILE, Checkpoint
from noisyderm.io.array_cache import compute_digest
from noisyderm.io.storage import write_atomically
from studies.runs.stored.checkpointing import write_checkpoint


def embed_backbone(checkpoint: Checkpoint, frozen_state: dict[str, Tensor]) -> None:
    checkpoint["state_dict"] |= {name: value.cpu() for name, value in frozen_state.items()}
    checkpoint["frozen_backbone"]["tensors"] = list(frozen_state)


def link_backbone(checkpoint: Checkpoint, frozen_state: dict[str, Tensor], directory: Path, store: Path) -> None:
    """Write the backbone to ``store`` once. A hard link in ``directory`` keeps the run complete if it is moved."""
    backbone = {name: checkpoint[name] for name in ("format_version", "frozen_backbone")}
    backbone["state_dict"] = {}
    embed_backbone(backbone, frozen_state)
    digests = [[name, compute_digest(value.numpy().tobytes())] for name, value in backbone["state_dict"].items()]
    stored_path = store / f"{compute_digest(digests)}.ckpt"
    store.mkdir(exist_ok=True)
    with FileLock(store / ".lock"):
        if not stored_path.exists():
            write_checkpoint(backbone, stored_path)
    with write_atomically(directory / BACKBONE_FILE) as link:
        try:
            link.hardlink_to(stored_path)
        except OSError:  # the file system has no hard links
            shutil.copy(stored_path, link)
