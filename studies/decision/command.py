"""``calibrate``: fit a run's probabilities, and a threshold for a target sensitivity, on its validation images."""

import argparse
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_modules.checkpoints import read_checkpoint
from lightning_modules.tasks import create_task
from noisyderm.errors import InputError
from noisyderm.io.outputs import check_replaceable, lock_output
from noisyderm.labels import SingleLabelEncoder
from noisyderm.statistics import operating_point
from noisyderm.statistics.metrics import build_class_mask
from noisyderm.statistics.operating_point import OperatingPoint, compute_min_positive_count, fit_calibration
from studies.arguments import CommandParser
from studies.decision import scores
from studies.decision.scores import DecisionResult, SensitivityTarget
from studies.report.forms.figures import save_figure
from studies.runs.run_directory import RunDirectory
from studies.runs.stored.predictions import read_predictions

logger = logging.getLogger(__name__)


@dataclass
class _Split:
    probabilities: Tensor
    is_class: np.ndarray
    positive: np.ndarray
    groups: np.ndarray
    verified: np.ndarray

    def count_groups(self, mask: np.ndarray) -> int:
        return len(set(self.groups[mask]))


def _read_split(run: RunDirectory, split: str, point: OperatingPoint) -> _Split:
    """Read the given labels: an experiment's true labels must not affect the fit, and equal them in the test split."""
    rows, probabilities = read_predictions(run, split, point.classes)
    target = create_task(point.classes, point.multi_label).encoder.encode(rows["given_label"], point.classes)
    is_class = build_class_mask(target, len(point.classes))
    positive = is_class[:, np.isin(point.classes, point.positive)].any(1)
    verified = np.array(rows["verified"] == "1") if "verified" in rows else np.zeros(len(rows), bool)
    return _Split(torch.tensor(probabilities), is_class, positive, rows["group"].to_numpy(), verified)


def _parse_fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number between 0 and 1, such as 0.9")


def _create_uncalibrated_point(run: RunDirectory, positive_names: list[str]) -> OperatingPoint:
    run.check_finished()
    if not run.get_predictions_path("val").exists():
        raise InputError(f"{run.path} has no val_predictions.csv, which release 0.1.0 did not write; train it again")
    result = run.read_result()
    classes = result.data.classes
    point = OperatingPoint(
        format_version=OperatingPoint.supported_version,
        classes=classes,
        positive=[classes[code] for code in np.unique(SingleLabelEncoder().encode(pd.Series(positive_names), classes))],
        scale=1,
        shifts=[0] * len(classes),
        threshold=0.5,
        multi_label=result.task == "multi_label",
        weights=operating_point.hash_last_layer(read_checkpoint(run.get_checkpoint_path())["state_dict"], "network."),
    )
    if point.positive == classes and point.activation.is_exclusive:
        raise InputError(f"--positive names every class ({', '.join(classes)}), so no image is negative")
    return point


def _calibrate_point(point: OperatingPoint, val: _Split, mask: np.ndarray) -> OperatingPoint:
    """Fit to the rows in ``mask``, weighted to the class mix of all labels: histology is done on suspicious lesions."""
    is_class = val.is_class[mask]
    class_weights = val.is_class.sum(0) / is_class.sum(0).clip(1)
    weights = torch.tensor(is_class @ class_weights if point.activation.is_exclusive else np.ones(len(is_class)))
    scale, shifts = fit_calibration(val.probabilities[mask], torch.tensor(is_class), weights, point.activation)
    return point.model_copy(update={"scale": scale, "shifts": shifts})


def _fit_operating_point(
    raw: OperatingPoint, val: _Split, sensitivity: float, confidence: float
) -> tuple[OperatingPoint, SensitivityTarget]:
    if val.positive.all() or not val.positive.any():
        raise InputError(f"The validation split needs images with and without {', '.join(raw.positive)}")
    min_count = compute_min_positive_count(sensitivity, confidence)
    threshold_on_verified = val.count_groups(val.verified & val.positive) >= min_count
    has_negatives = val.count_groups(val.verified & ~val.positive) >= min_count
    has_each_class = (val.is_class[val.verified].any(0) == val.is_class.any(0)).all()
    calibrate_on_verified = threshold_on_verified and has_negatives and has_each_class
    point = _calibrate_point(raw, val, val.verified if calibrate_on_verified else np.ones_like(val.verified))
    mask = val.positive & val.verified if threshold_on_verified else val.positive
    risks = point.compute_risks(point.calibrate_probabilities(val.probabilities)).numpy()
    threshold = operating_point.fit_threshold(risks[mask], val.groups[mask], sensitivity, confidence)
    return point.model_copy(update={"threshold": threshold}), SensitivityTarget(
        sensitivity=sensitivity,
        confidence=confidence,
        promised=val.count_groups(mask) >= min_count,
        positive_groups=val.count_groups(mask),
        threshold_from="verified labels" if threshold_on_verified else "given labels",
        calibration_from="verified labels" if calibrate_on_verified else "given labels",
    )


def _print_result(result: DecisionResult, val: _Split) -> None:
    target = result.target
    basis = f"{target.positive_groups:,} positive groups with {target.threshold_from}"
    print(f"Probabilities calibrated on the validation split's {target.calibration_from}.")
    print(f"Refer an image if the probability of {' or '.join(result.positive)} is at least {result.threshold:.3g}.")
    if target.promised:
        print(f"From {basis}, that finds at least {target.sensitivity:.0%}, with {target.confidence:.0%} confidence.")
        print("A lower --confidence, or more positives to fit on, would refer fewer images.")
    else:
        print(
            f"There are too few positives to promise a sensitivity of {target.sensitivity:.0%}: {basis}, and it takes"
            f" {compute_min_positive_count(target.sensitivity, target.confidence)}. This threshold refers them all,"
            f" which promises {(1 - target.confidence) ** (1 / target.positive_groups):.0%}."
            " Train with a larger --data.val_fraction, or add images."
        )
    if val.verified.any() and target.threshold_from == "given labels":
        print(f"Only {val.count_groups(val.verified & val.positive)} positive groups are verified; all labels count.")
    print(scores.format_decision_scores(result.scores))
    print("In brackets: 95% intervals. PPV holds only where positives are as common as here.")


def main(arguments: Sequence[str]) -> None:
    parser = CommandParser("calibrate", __doc__)
    parser.add_argument("run", type=Path, help="a run directory; the decision is for its last.ckpt")
    parser.add_argument("--positive", nargs="+", required=True, metavar="CLASS", help="the classes to refer")
    parser.add_argument("--sensitivity", type=_parse_fraction, required=True, help="the fraction to find, such as 0.9")
    parser.add_argument("--confidence", type=_parse_fraction, default=0.95, help="of that sensitivity (%(default)s)")
    parser.add_argument("--out", type=Path, help="by default RUN/decision.json; only an earlier decision is replaced")
    options = parser.parse_args(arguments)
    run = RunDirectory(options.run)
    output_path = options.out or run.path / "decision.json"
    if output_path.suffix.lower() in (".png", ".pdf"):
        parser.error(f"--out is {output_path}; expected the JSON file, beside which the figures are written")
    raw = _create_uncalibrated_point(run, options.positive)
    val = _read_split(run, "val", raw)
    point, target = _fit_operating_point(raw, val, options.sensitivity, options.confidence)
    split_scores = {}
    curves: dict[str, tuple[np.ndarray, ...]] = {}
    for name, split in (("validation", val), ("test", _read_split(run, "test", raw))):
        calibrated, referred = point(split.probabilities)
        columns = (referred.numpy(), split.positive, split.groups)
        split_scores[name] = scores.score_decision(*columns)
        if split.verified.any() and not split.verified.all():
            split_scores[f"{name}, verified"] = scores.score_decision(*(values[split.verified] for values in columns))
        raw_risks = raw.compute_risks(split.probabilities).numpy()
        curves[name] = (split.positive, point.compute_risks(calibrated).numpy(), raw_risks)
    result = DecisionResult(**dict(point), target=target, scores=split_scores)
    figure = scores.plot_decision_curves(curves, point.threshold, f"Referring {' or '.join(point.positive)}")
    with lock_output(output_path):
        check_replaceable(output_path, {"threshold", "wanted", "weights"}, figures=True)
        result.write(output_path)
        save_figure(figure, output_path)
    _print_result(result, val)
    logger.info(f"Wrote {output_path} and {output_path.with_suffix('.png').name}")
