"""The scores, against scikit-learn and torchmetrics."""

import tracemalloc

import numpy as np
import pytest
import torch
from sklearn import metrics
from torchmetrics.functional import classification

from lightning_modules.tasks import MultiLabel, SingleLabel
from noisyderm.statistics.matrices import decode_matrix
from noisyderm.statistics.metrics import compute_scores

RNG = np.random.default_rng(0)
TARGET = RNG.integers(4, size=120)
ONE_HOT = np.eye(4)[TARGET]
MULTI_TARGET = RNG.random((120, 4)) < 0.3
NOISE = RNG.random((120, 4))
WEIGHTS = RNG.random((120, 2)) * RNG.integers(3, size=(120, 2)) / 100  # fractional, with zeros


def assert_scores_equal(scores, expected, column):
    for name, value in expected.items():
        np.testing.assert_allclose(scores[name][..., column], value, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(("weights", "column"), [(None, 0), (WEIGHTS, 0), (WEIGHTS, 1)])
def test_single_label_scores_match_scikit_learn(weights, column):
    probabilities = (0.3 * ONE_HOT + 0.7 * NOISE).round(1)  # with ties
    prior = np.array([0.5, 0.25, 0.125, 0.125])
    options = {"sample_weight": None if weights is None else weights[:, column]}
    scores = compute_scores(probabilities, TARGET, prior, weights)
    for rule_scores, values in ((scores, probabilities), (scores["balanced_rule"], probabilities / prior)):
        predicted = values.argmax(1)
        expected = {
            "accuracy": metrics.accuracy_score(TARGET, predicted, **options),
            "balanced_accuracy": metrics.balanced_accuracy_score(TARGET, predicted, **options),
            "recall": metrics.recall_score(TARGET, predicted, average=None, **options),
        }
        assert_scores_equal(rule_scores, expected, column)
        assert (rule_scores["confusion"].toarray() == metrics.confusion_matrix(TARGET, predicted)).all()
    for name, average in (("auroc", None), ("auroc_macro", "macro"), ("auroc_micro", "micro")):
        auroc = metrics.roc_auc_score(ONE_HOT, probabilities, average=average, **options)
        assert_scores_equal(scores, {name: auroc}, column)


@pytest.mark.parametrize(("weights", "column"), [(None, 0), (WEIGHTS, 0), (WEIGHTS, 1)])
def test_multi_label_scores_match_scikit_learn(weights, column):
    probabilities = (0.3 * MULTI_TARGET + 0.7 * NOISE).round(1) * [1, 1, 1, 0.4]  # the last class is never predicted
    options = {"sample_weight": None if weights is None else weights[:, column]}
    predicted = probabilities > 0.5
    expected = {
        "mean_average_precision": metrics.average_precision_score(MULTI_TARGET, probabilities, **options),
        "average_precision": metrics.average_precision_score(MULTI_TARGET, probabilities, average=None, **options),
        "precision": metrics.precision_score(MULTI_TARGET, predicted, average=None, zero_division=0, **options),
        "recall": metrics.recall_score(MULTI_TARGET, predicted, average=None, **options),
    }
    for suffix, average in (("", None), ("_macro", "macro"), ("_micro", "micro")):
        expected["f1" + suffix] = metrics.f1_score(MULTI_TARGET, predicted, average=average, **options)
        expected["auroc" + suffix] = metrics.roc_auc_score(MULTI_TARGET, probabilities, average=average, **options)
    scores = compute_scores(probabilities, MULTI_TARGET, weights=weights)
    assert scores.keys() == expected.keys()
    assert_scores_equal(scores, expected, column)


def test_stored_scores_match_torchmetrics():
    logits = torch.tensor(ONE_HOT + 4 * NOISE - 2).float()
    target = torch.tensor(TARGET)
    scores = SingleLabel("abcd").score_logits(logits, target, torch.ones(4))
    expected = {
        "accuracy": classification.multiclass_accuracy(logits, target, 4, average="micro").item(),
        "balanced_accuracy": classification.multiclass_accuracy(logits, target, 4, average="macro").item(),
        "auroc_macro": classification.multiclass_auroc(logits, target, 4).item(),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert scores["confusion"] == classification.multiclass_confusion_matrix(logits, target, 4).tolist()
    target = torch.tensor(MULTI_TARGET).long()
    scores = MultiLabel("abcd").score_logits(logits, target, torch.ones(4))
    expected = {
        "mean_average_precision": classification.multilabel_average_precision(logits, target, 4).item(),
        "f1_macro": classification.multilabel_f1_score(logits, target, 4).item(),
        "auroc_micro": classification.multilabel_auroc(logits, target, 4, average="micro").item(),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_multi_label_class_without_positives_or_negatives_is_excluded_from_averages():
    target = torch.tensor([[1, 0, 1], [0, 0, 1]])
    scores = MultiLabel("abc").score_logits(torch.tensor([[1.0, 1, 1], [-1, 1, 1]]), target, torch.ones(3))
    assert scores["auroc"] == {"a": 1, "b": None, "c": None}
    assert scores["f1"] == scores["precision"] == scores["average_precision"] == {"a": 1, "b": None, "c": 1}
    assert scores["auroc_macro"] == scores["f1_macro"] == scores["mean_average_precision"] == 1


def test_memory_is_not_quadratic_in_class_count():
    class_count = 2000
    task = SingleLabel([str(index) for index in range(class_count)])
    tracemalloc.start()
    scores = task.score_logits(torch.eye(10, class_count), torch.arange(10), torch.ones(class_count))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < class_count**2
    assert decode_matrix(scores["confusion"]).trace() == 10
