"""Scoring a checkpoint on all images of an external labelled data set."""

from argparse import Namespace
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from datamodules import NoisyDataModule
from lightning_modules import NoisyClassifier
from lightning_modules.checkpoints import Checkpoint, get_configured_precision
from lightning_modules.tasks import Task
from noisyderm.errors import InputError, format_list
from noisyderm.labels import SEPARATOR
from noisyderm.provenance import UNKNOWN_TRAINING_IMAGES
from noisyderm.splits import merge_groups
from noisyderm.statistics.intervals import bootstrap_metrics, compute_proportion_interval
from noisyderm.statistics.metrics import Scores, build_class_mask, predict_class_mask
from noisyderm.statistics.operating_point import read_operating_point
from studies.decision.scores import format_decision_scores, score_decision
from studies.inference.leakage import check_training_duplicates
from studies.inference.running import create_file_loader, load_model, predict_probabilities
from studies.runs.experiment import Experiment, encode_config_arguments
from studies.runs.results.formatting import format_untested


def rename_labels(labels: pd.Series, renames: Sequence[str], task: Task) -> pd.Series:
    new_names = {}
    for rename in renames:
        old_name, separator, new_name = rename.rpartition("=")
        if not separator:
            raise InputError(f"--rename takes OLD=NEW, or OLD= to exclude a class; got {rename!r}")
        new_names[old_name.strip().casefold()] = new_name.strip()
    distinct = pd.Series(labels.unique(), labels.unique(), dtype=str)
    names = task.encoder.explode_names(distinct).map(lambda name: new_names.get(name.casefold(), name))
    renamed = names[names != ""].groupby(level=0).agg(SEPARATOR.join).to_dict()
    renamed_labels = labels.map({label: renamed.get(label, "") for label in distinct})
    return renamed_labels.where(task.encoder.is_labelled(labels), labels)


def _read_labelled_rows(
    data: NoisyDataModule, renames: Sequence[str], model: NoisyClassifier
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the rows that have a label, and those labels encoded with the model's classes."""
    listed = data.image_list.rows
    labels = rename_labels(listed["label"], renames, model.task)
    rows = listed.assign(label=labels, group=merge_groups(listed["group"], listed["digest"]))
    rows = rows[data.encoder.is_labelled(labels)]
    if rows.empty:
        raise InputError(f"None of the {len(listed):,} images has a label of an included class")
    if len(rows) < len(listed):
        data.notes.append(f"Images without a label, or of an excluded class: {len(listed) - len(rows):,}.")
    try:
        target = data.encoder.encode(rows["label"], model.classes)
    except InputError as error:
        raise InputError(f"{error}\n--rename OLD=NEW maps a class, and OLD= excludes its images") from error
    model.provenance.check_unseen_images(rows)
    if model.provenance.seen_images is None:
        data.notes.append(UNKNOWN_TRAINING_IMAGES)
    return rows, target


def _score_predictions(model: NoisyClassifier, probabilities: Tensor, target: np.ndarray, groups: np.ndarray) -> Scores:
    logits = model.task.activation.compute_logits(probabilities)
    scores = model.task.score_logits(logits, torch.tensor(target), model.class_prior.cpu())
    scores = model.task.mark_untested_classes(scores)
    intervals: Scores = {}
    for name, distribution in bootstrap_metrics(probabilities.numpy(), target, groups.tolist()).items():
        if scores[name] is not None and np.isfinite(interval := distribution.compute_interval()).all():
            intervals[name] = interval
    is_class = build_class_mask(target, len(model.classes))
    is_predicted = predict_class_mask(probabilities.numpy(), target)
    intervals["recall"] = {
        name: compute_proportion_interval(predicted[members], groups[members].tolist())
        for name, members, predicted in zip(model.classes, is_class.T, is_predicted.T, strict=True)
        if members.any()
    }
    counts = dict(zip(model.classes, is_class.sum(0).tolist(), strict=True))
    return scores | {"images": len(target), "groups": len(set(groups)), "counts": counts, "intervals": intervals}


def _format_scores(scores: Scores, task: Task) -> str:
    intervals = scores["intervals"]
    missing = [None, None]
    rows = {name: [scores[name], *intervals.get(name, missing)] for name in task.headline}
    for name, count in scores["counts"].items():
        rows[f"recall of {name} ({count:,})"] = [scores["recall"][name], *intervals["recall"].get(name, missing)]
    table = pd.DataFrame(rows, ["score", "95% from", "to"], dtype=float).T
    heading = f"On all {scores['images']:,} images, in {scores['groups']:,} groups:"
    lines = [heading, table.to_string(float_format="{:.4f}".format, na_rep="–"), *format_untested(scores, type(task))]
    return "\n".join(lines)


def score_external_dataset(checkpoint: Checkpoint, options: Namespace, overrides: Sequence[str]) -> Scores | None:
    """Print and return the scores on rank 0; other ranks return None. ``overrides`` name columns or select devices."""
    model = load_model(checkpoint, options.config, "test")
    decision = read_operating_point(options.decision, model.network) if options.decision else None
    settings = {"root": str(options.images), "multi_label": model.multi_label, "keep_labels": model.classes}
    if options.table:
        settings |= {"table": str(options.table), "split_column": "", "val_table": "", "test_table": ""}
    class_path = "datamodules.ImageTableDataModule" if options.table else "datamodules.ImageFolderDataModule"
    data_config = {"class_path": class_path, "init_args": settings}
    config = {"data": data_config, "trainer": {"precision": get_configured_precision(checkpoint)}}
    experiment = Experiment([*encode_config_arguments(config), *overrides], "test")
    data = experiment.build_data()
    rows, target = _read_labelled_rows(data, options.rename, model)
    if data.join_copies is not False:
        data.notes.append(check_training_duplicates(rows, checkpoint))
    trainer = experiment.build_trainer()
    loader = create_file_loader(rows["file"].tolist(), model, trainer)
    probabilities = predict_probabilities(trainer, model, dataloaders=loader)
    if not trainer.is_global_zero:
        return None
    if data.image_list.skipped:
        data.notes.append(format_list(data.image_list.skipped, "Left out as unusable"))
    groups = rows["group"].to_numpy()
    scores = _score_predictions(model, probabilities, target, groups)
    print(*data.notes, _format_scores(scores, model.task), sep="\n")  # the notes qualify the scores
    if decision:
        is_positive = decision.compute_risks(model.task.encode_soft_targets(torch.tensor(target))).numpy() > 0
        decision_scores = score_decision(decision(probabilities)[1].numpy(), is_positive, groups)
        scores["decision"] = decision_scores.model_dump()
        print(format_decision_scores({"decision": decision_scores}))
    return scores
