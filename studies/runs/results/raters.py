"""Each rater's estimated error rate and confusions."""

import numpy as np
import pandas as pd
from scipy import stats

from datamodules import NoisyDataModule
from noisyderm.estimation.noise_estimate import NoiseEstimate
from noisyderm.statistics.matrices import rank_off_diagonal
from studies.runs.results.record import RaterConfusion, RaterSummary

_CONFUSION_COUNT = 3
_MAX_PRINTED_RATERS = 20


def describe_raters(data: NoisyDataModule, estimate: NoiseEstimate) -> list[RaterSummary]:
    """Summarize each rater, the highest error rate first."""
    raters = []
    names = data.split_table.raters
    for name, counts, matrix in zip(names, estimate.annotator_counts, estimate.annotator_matrices, strict=False):
        ratings = round(counts.sum())
        if not ratings or not estimate.is_conclusive:
            continue
        errors = (counts - np.diag(counts.diagonal())).sum()
        low, high = stats.binomtest(round(errors), ratings).proportion_ci(method="wilson")
        confusions = [
            RaterConfusion(true=data.classes[true], given=data.classes[given], rate=matrix[true, given])
            for true, given in rank_off_diagonal(counts, _CONFUSION_COUNT)
            if counts[true, given] >= 1
        ]
        rate = errors / counts.sum()
        rater = RaterSummary(rater=name, ratings=ratings, error_rate=rate, low=low, high=high, confusions=confusions)
        raters.append(rater)
    return sorted(raters, key=lambda rater: -rater.error_rate)


def build_rater_table(raters: list[RaterSummary]) -> pd.DataFrame:
    confusions = [[f"{pair.true} → {pair.given} {pair.rate:.0%}" for pair in rater.confusions] for rater in raters]
    return pd.DataFrame(map(dict, raters)).assign(confusions=["; ".join(texts) for texts in confusions])


def format_raters(raters: list[RaterSummary]) -> str:
    table = build_rater_table(raters[:_MAX_PRINTED_RATERS]).to_string(index=False, float_format="{:.1%}".format)
    subject = "The raters"
    if len(raters) > _MAX_PRINTED_RATERS:
        subject = f"The {_MAX_PRINTED_RATERS} of {len(raters):,} raters who err most"
    return f"{subject}, as estimated; a confusion is the fraction of a true class that gets another label:\n{table}"
