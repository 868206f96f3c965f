"""``audit``: find wrong or missing labels, near-duplicates, and outliers."""

import secrets
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules import NoisyDataModule
from noisyderm.errors import InputError
from noisyderm.images.embeddings import OUTLIER_THRESHOLD, EmbeddingIndex
from noisyderm.io.outputs import INDEX_PAGE, replace_directory
from noisyderm.io.spreadsheets import write_csv
from studies.arguments import CommandParser, parse_positive_int
from studies.audit.label_issues import find_label_issues
from studies.audit.missing_labels import find_missing_labels
from studies.audit.result import FLAG_THRESHOLD, AuditResult, AuditSummary, Status
from studies.audit.review_page import ReviewPage
from studies.review.source import SOURCE_FILE, describe_source
from studies.runs.experiment import Experiment
from studies.runs.results.description import describe_data
from studies.runs.results.formatting import format_data

ORDERS = ("useful", "suspect", "random")
_TABLES = ("suspects", "duplicates", "outliers")
_OPTIONAL_TABLES = ("noise_matrix", "raters", "rater_matrices", "missing_rates", "left_out")
_FILES = (INDEX_PAGE, "audit.json", SOURCE_FILE, *(f"{name}.csv" for name in _TABLES + _OPTIONAL_TABLES))
_UNFINISHED_RECORD = ".unfinished-audit.json"  # lists the files that a rerun may replace


def _rank_label_issues(data: NoisyDataModule, result: AuditResult, order: str) -> pd.DataFrame:
    """Sort by descending score. ``priority`` numbers the reviewable labels in the ``order`` of the page."""
    issues = result.label_issues.assign(split=data.table["split"][result.label_issues.index].to_numpy())
    issues.insert(4, "flagged", issues["score"] > FLAG_THRESHOLD)
    is_unflagged = ~issues["flagged"]
    # np.lexsort sorts by its last key first. Training gains nothing from the review of an unflagged test label.
    keys = {
        "useful": [-result.acquisition_scores, (issues["split"] == "test") & is_unflagged, is_unflagged],
        "suspect": [-issues["score"].fillna(0)],
        "random": [],
    }[order]
    tie_breaker = np.random.default_rng(data.seed).random(len(issues))
    is_excluded = issues["status"].isin([Status.VERIFIED, Status.UNLABELLED]).to_numpy()
    priority = pd.array(np.lexsort([tie_breaker, *keys, is_excluded]).argsort() + 1, "Int64")
    priority[is_excluded] = pd.NA
    return issues.assign(priority=priority).sort_values("score", ascending=False, kind="stable")


def _build_duplicate_table(data: NoisyDataModule) -> pd.DataFrame:
    """List the pairs across splits, then between groups, then the rest. ``first`` and ``second`` are table rows."""
    no_pairs = pd.DataFrame(columns=["first", "second", "similarity"])
    duplicates = no_pairs if data.join_copies is False else data.image_list.near_duplicates
    rows = duplicates[["first", "second"]].to_numpy(int)
    groups = data.image_list.rows["group"].to_numpy()[rows]
    labels = np.array(data.decode_labels("given"))
    pairs = pd.DataFrame(data.table["image"].to_numpy()[rows], columns=["image_a", "image_b"])
    pairs["similarity"] = duplicates["similarity"].to_numpy(float).round(3)
    pairs[["split_a", "split_b"]] = data.table["split"].to_numpy()[rows]
    pairs[["label_a", "label_b"]] = labels[rows]
    pairs["same_group"] = groups[:, 0] == groups[:, 1]
    pairs[["first", "second"]] = rows
    return pairs.iloc[np.lexsort([-pairs["similarity"], pairs["same_group"], pairs["split_a"] == pairs["split_b"]])]


def _write_audit(
    data: NoisyDataModule, result: AuditResult, embeddings: EmbeddingIndex, options: Namespace, directory: Path
) -> AuditSummary:
    issues = _rank_label_issues(data, result, options.order)
    pairs = _build_duplicate_table(data)
    outlier_scores = embeddings.compute_outlier_scores().sort_values(ascending=False, kind="stable")
    between_groups = (~pairs["same_group"]).sum()
    across_splits = (pairs["split_a"] != pairs["split_b"]).sum()
    summary = AuditSummary(
        **dict(result.summary),
        id=secrets.token_hex(8),
        images=len(data.table),
        flagged=issues["flagged"].sum(),
        flagged_in_test=(issues["flagged"] & (issues["split"] == "test")).sum(),
        judged=(issues["status"] == Status.SCORED).sum(),
        duplicates={"pairs": len(pairs), "between_groups": between_groups, "across_splits": across_splits},
        unusual_images=(outlier_scores > OUTLIER_THRESHOLD).sum(),
        data=describe_data(data),
    )
    outliers = data.table.loc[outlier_scores.index].assign(score=outlier_scores.round(3))
    same_group = np.where(pairs["same_group"], "true", "false")
    write_csv(issues.assign(flagged=np.where(issues["flagged"], "true", "false")), directory / "suspects.csv")
    write_csv(pairs.drop(columns=["first", "second"]).assign(same_group=same_group), directory / "duplicates.csv")
    write_csv(outliers[["image", "score", "split"]], directory / "outliers.csv")
    if data.image_list.skipped:
        write_csv(pd.DataFrame({"fault": data.image_list.skipped}), directory / "left_out.csv")
    for name, table in result.tables.items():
        write_csv(table, directory / name)
    summary.write(directory / "audit.json")
    page = ReviewPage(data, result, embeddings, issues, pairs, outlier_scores, options.show)
    describe_source(data, summary.id, page.suggestions, options.fit_arguments).write(directory / SOURCE_FILE)
    page.write_html(summary, options.order, directory / INDEX_PAGE)
    return summary


def _print_summary(data: NoisyDataModule, summary: AuditSummary) -> None:
    if summary.against_truth:
        print("Against the truth:", ", ".join(f"{name} {value:.3f}" for name, value in summary.against_truth.items()))
    if data.join_copies is not False:
        counts = "{pairs:,}; between groups: {between_groups:,}; across splits: {across_splits:,}"
        print(f"Pairs of near-duplicates: {counts.format(**summary.duplicates)}.")
    print(f"Outlier images: {summary.unusual_images:,}.")
    print(f"Flagged {summary.flagged:,} labels of {summary.images:,} images,", end=" ")
    print(f"{summary.flagged_in_test:,} of them in the test split.")


def _check_no_finished_audit(directory: Path) -> None:
    """Protect a finished audit, since reviewers' choices belong to its ID."""
    if (directory / INDEX_PAGE).exists():
        raise InputError(f"{directory} already holds an {INDEX_PAGE}; choose another --out")


def main(arguments: Sequence[str]) -> None:
    parser = CommandParser("audit", f"{__doc__} It takes --config and all other options of fit.")
    parser.add_argument("--out", type=Path, required=True, help="a directory without a finished audit")
    parser.add_argument("--folds", type=parse_positive_int, help="held-out models; 5, or 3 if they train from scratch")
    parser.add_argument("--show", type=parse_positive_int, help="labels on the page; default: flagged + 200, max 1,000")
    parser.add_argument("--order", choices=ORDERS, default=ORDERS[0], help="of the page; default: useful to training")
    options, fit_arguments = parser.parse_known_args(arguments)
    options.fit_arguments = fit_arguments
    _check_no_finished_audit(options.out)
    experiment = Experiment(fit_arguments, "audit")
    if experiment.config.ckpt_path:
        raise InputError("audit takes no checkpoint (--ckpt_path): it needs out-of-fold predictions")
    data = experiment.build_data()
    find_issues = find_missing_labels if data.multi_label else find_label_issues
    trainer = experiment.build_trainer()
    output = replace_directory(options.out, _UNFINISHED_RECORD, reserved=_FILES)
    with output if trainer.is_global_zero else nullcontext(options.out) as staging:
        _check_no_finished_audit(options.out)  # again, under the lock
        if trainer.is_global_zero:
            print(format_data(data), flush=True)
        model = experiment.build_model(data)
        rows = data.table.sort_values("split", key=lambda split: split == "test", kind="stable")
        result = find_issues(experiment, data, model, rows, options.folds)
        if result is None:
            return
        print(*result.terminal_lines, sep="\n")
        embeddings = EmbeddingIndex(data.open_embedding_reader(model.get_estimator(trainer).features, rows), rows)
        summary = _write_audit(data, result, embeddings, options, staging)
    (options.out / _UNFINISHED_RECORD).unlink()
    _print_summary(data, summary)
    print(f"Open {options.out / INDEX_PAGE} to review them.")
