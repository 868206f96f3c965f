"""Finding edited copies of a model's training images in another set."""

import pandas as pd

from lightning_modules.checkpoints import Checkpoint, get_metadata
from noisyderm.errors import InputError, format_list, raise_if_any
from noisyderm.images.near_duplicates import find_near_duplicates
from noisyderm.provenance import Provenance
from studies.runs.restore import build_stored_datamodule

_COPY_SIMILARITY = 0.9  # below it, a second photograph of the lesion may be as similar


def _read_seen_rows(checkpoint: Checkpoint) -> pd.DataFrame | None:
    """Read the run's training and validation rows, or return None if they are no longer at the stored location."""
    provenance = Provenance.model_validate(checkpoint)
    if get_metadata(checkpoint).config is None or provenance.seen_images is None:
        return None
    try:
        rows = build_stored_datamodule(checkpoint).image_list.rows
    except (InputError, OSError):
        return None
    seen = rows[provenance.find_seen_rows(rows)]
    return seen if len(seen) else None


def check_training_duplicates(rows: pd.DataFrame, checkpoint: Checkpoint) -> str:
    """Raise if ``rows`` hold copies of training images; otherwise return a note on the comparison."""
    if (seen := _read_seen_rows(checkpoint)) is None:
        return "The training images are not available, so edited copies of them cannot be detected."
    combined = pd.concat([seen, rows], ignore_index=True)
    pairs = find_near_duplicates(combined)
    seen_indices = pairs[["first", "second"]].min(axis=1)
    new_indices = pairs[["first", "second"]].max(axis=1)
    across = (seen_indices < len(seen)) & (new_indices >= len(seen))
    names = combined["image"].to_numpy()
    lines = pd.Series(names[new_indices[across]] + ", like " + names[seen_indices[across]], dtype=str)
    raise_if_any(
        lines[(pairs["similarity"][across] >= _COPY_SIMILARITY).to_numpy()].tolist(),
        "Copies of images that the model was trained or validated on",
        "Remove them, or pass --data.join_copies false to score them anyway.",
    )
    heading = "Near-duplicates of training images, which inflate the scores if they show one lesion"
    return format_list(lines.tolist(), heading) if len(lines) else "No image is a near-duplicate of a training image."
