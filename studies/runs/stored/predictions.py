"""Tables of predicted probabilities, in the ISIC submission format."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_modules import NoisyClassifier
from noisyderm.io.spreadsheets import read_output_csv
from studies.runs.run_directory import RunDirectory


def build_prediction_table(
    images: list[str], probabilities: Tensor, model: NoisyClassifier, unscored: Sequence[str] = ()
) -> pd.DataFrame:
    """Build the table, with the training table's class columns if it had any. ``unscored`` images get uniform rows."""
    uniform = np.full((len(unscored), len(model.classes)), 1 / len(model.classes), np.float32)
    table = pd.DataFrame(np.concatenate([probabilities.numpy(), uniform]), columns=model.classes)
    table = table.reindex(columns=model.provenance.prediction_columns or model.classes, fill_value=0.0)
    return pd.concat([pd.DataFrame({"image": [*images, *unscored]}), table], axis=1)


def read_predictions(run: RunDirectory, split: str, classes: list[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """Read the rows of labels.csv that were scored, and their probabilities."""
    labels = read_output_csv(run.labels).set_index("image")
    predictions = read_output_csv(run.get_predictions_path(split))
    predictions = predictions[predictions.iloc[:, 0].isin(labels.index)]
    table = predictions.iloc[:, 1:].rename(columns={"image.1": "image"})  # pandas' name for a class "image"
    return labels.loc[predictions.iloc[:, 0]], table[classes].to_numpy(np.float32)
