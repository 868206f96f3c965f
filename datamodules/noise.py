"""Label noise models. Each defines a distribution over given labels for each image, which ``corrupt`` samples."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray
from numpy.random import Generator

from noisyderm.errors import InputError

Pairs = dict[str, str | int | list[str | int]]  # YAML parses class names such as 1 as integers
Pixels = Callable[[], ndarray]  # lazily computes a flattened thumbnail of each image

_ONE_TO_ONE_PAIRS: Pairs = {"NV": ["MEL"], "MEL": ["NV"], "BCC": ["BKL"], "BKL": ["BCC"]}
DEFAULT_PAIRS: Pairs = {**_ONE_TO_ONE_PAIRS, "VASC": ["DF"], "AKIEC": ["DF"], "DF": ["VASC", "AKIEC"]}


class Noise:
    """Base class of all noise models.

    Args:
        exact: Flip, in each class, the expected number of labels (rounded), instead of one draw per image.
            With ``per_group``, it counts groups.
        per_group: Make one draw for all images of a group that share a true label, as a misdiagnosis does.
    """

    per_group = False
    multi_label = False  # whether ``corrupt`` takes and returns multi-hot rows

    def __init__(self, exact: bool = False, per_group: bool = False) -> None:
        self.exact = exact
        self.per_group = per_group

    def transition_matrix(self, classes: Sequence[str]) -> ndarray:
        """Return a matrix whose entry ``[j, k]`` is the probability that true class ``j`` is labelled ``k``."""
        raise NotImplementedError

    def label_probabilities(self, labels: ndarray, classes: Sequence[str], pixels: Pixels, rng: Generator) -> ndarray:
        """Return each image's distribution over given labels. Override it for instance-dependent noise."""
        return self.transition_matrix(classes)[labels]

    def corrupt(self, labels: ndarray, classes: Sequence[str], pixels: Pixels, rng: Generator) -> ndarray:
        flip_probs = self.label_probabilities(labels, classes, pixels, rng).astype(float)
        flip_probs[np.arange(len(labels)), labels] = 0
        rates = flip_probs.sum(1)
        is_flipped = _draw_exact_flips(labels, rates, rng) if self.exact else rng.random(len(labels)) < rates
        new_labels = (flip_probs.cumsum(1) > (rng.random(len(labels)) * rates)[:, None]).argmax(1)
        return np.where(is_flipped, new_labels, labels)


def corrupt_labels(
    noise: Noise, labels: ndarray, groups: ndarray, classes: Sequence[str], pixels: Pixels, rng: Generator
) -> ndarray:
    """Apply ``noise``. With ``per_group``, each case (a group and a true label) takes its first image's draw."""
    if not noise.per_group:
        return noise.corrupt(labels, classes, pixels, rng)
    cases = np.column_stack([np.unique(groups, return_inverse=True)[1], labels])
    _, first_rows, case_indices = np.unique(cases, axis=0, return_index=True, return_inverse=True)
    if noise.exact:  # it then counts cases
        drawn = noise.corrupt(labels[first_rows], classes, lambda: pixels()[first_rows], rng)
    else:  # a model that is fitted to the images gets all of them, so that its rate holds per image
        drawn = noise.corrupt(labels, classes, pixels, rng)[first_rows]
    return drawn[case_indices.ravel()]


def _draw_exact_flips(labels: ndarray, rates: ndarray, rng: Generator) -> ndarray:
    is_flipped = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        if count := round(rates[rows].sum()):
            is_flipped[rng.choice(rows, count, replace=False, p=rates[rows] / rates[rows].sum())] = True
    return is_flipped


def _validate_rate(rate: float) -> float:
    if not 0 <= rate <= 1:
        raise InputError(f"The noise rate must be in [0, 1]; got {rate}")
    return rate


def _get_class_index(name: str | float, classes: Sequence[str]) -> int:
    normalized_names = [known.casefold() for known in classes]
    if str(name).strip().casefold() not in normalized_names:
        raise InputError(f"The noise refers to the unknown class {name!r}; the classes are {', '.join(classes)}")
    return normalized_names.index(str(name).strip().casefold())


class _RateNoise(Noise):
    def __init__(self, rate: float, exact: bool = False, per_group: bool = False) -> None:
        super().__init__(exact, per_group)
        self.rate = _validate_rate(rate)


class SymmetricNoise(_RateNoise):
    """A label moves to any other class with equal probability.

    Args:
        rate: The fraction of labels that become wrong.
        exact: Flip exactly that fraction of each class.
        per_group: Give all images of a lesion or patient the same wrong label.
    """

    def transition_matrix(self, classes: Sequence[str]) -> ndarray:
        return np.where(np.eye(len(classes)), 1 - self.rate, self.rate / (len(classes) - 1))


class AsymmetricNoise(_RateNoise):
    """A label moves to a class that it is easily confused with.

    Args:
        rate: The fraction of labels that become wrong, in each class that is a key of ``pairs``.
        pairs: From a true class to the class, or classes, among which its wrong labels are divided; directed.
            The default is NV↔MEL, BCC↔BKL, VASC↔DF and AKIEC↔DF.
        exact: Flip exactly that fraction of each class.
        per_group: Give all images of a lesion or patient the same wrong label.
    """

    def __init__(self, rate: float, pairs: Pairs | None = None, exact: bool = False, per_group: bool = False) -> None:
        super().__init__(rate, exact, per_group)
        self.pairs = DEFAULT_PAIRS if pairs is None else pairs

    def transition_matrix(self, classes: Sequence[str]) -> ndarray:
        matrix = np.eye(len(classes))
        for name, target_names in self.pairs.items():
            source = _get_class_index(name, classes)
            targets = [_get_class_index(target, classes) for target in np.atleast_1d(target_names).tolist()]
            if not targets or source in targets:
                raise InputError(f"noise.pairs must map {name} to other classes; got {target_names!r}")
            matrix[source] = np.bincount(targets, minlength=len(classes)) * self.rate / len(targets)
            matrix[source, source] = 1 - self.rate
        return matrix


class MatrixNoise(Noise):
    """Any transition matrix, by class name.

    Args:
        matrix: ``{true class: {given class: probability}}``. A row's remainder goes to the true label.
        exact: Flip exactly the expected number of each class.
        per_group: Give all images of a lesion or patient the same wrong label.
    """

    def __init__(self, matrix: dict[str, dict[str, float]], exact: bool = False, per_group: bool = False) -> None:
        super().__init__(exact, per_group)
        self.matrix = matrix

    def transition_matrix(self, classes: Sequence[str]) -> ndarray:
        matrix = np.eye(len(classes))
        for name, entries in self.matrix.items():
            source = _get_class_index(name, classes)
            row = {_get_class_index(given, classes): _validate_rate(rate) for given, rate in entries.items()}
            row.setdefault(source, max(0.0, 1 - sum(row.values())))
            if abs(sum(row.values()) - 1) > 1e-6:
                raise InputError(f"The noise.matrix row for {name} sums to {sum(row.values()):g}; expected 1")
            matrix[source] = [row.get(given, 0.0) for given in range(len(classes))]
        return matrix


class InstanceNoise(_RateNoise):
    """Noise that depends on the image (Xia et al., NeurIPS 2020).

    Each image has a flip rate, and a random projection of its pixels determines the new label.

    Args:
        rate: Mean of the flip rates, which are normal and truncated to [0, 1].
        spread: Their standard deviation.
        exact: Flip exactly the expected number of each class.
        per_group: Give all images of a lesion or patient the same wrong label.
    """

    def __init__(self, rate: float, spread: float = 0.1, exact: bool = False, per_group: bool = False) -> None:
        super().__init__(rate, exact, per_group)
        if spread <= 0:
            raise InputError(f"InstanceNoise requires spread > 0; got {spread}")
        self.spread = spread

    def label_probabilities(self, labels: ndarray, classes: Sequence[str], pixels: Pixels, rng: Generator) -> ndarray:
        from scipy import special, stats  # deferred: the import takes half a second

        images = pixels()
        scores = np.empty((len(labels), len(classes)))
        for label in range(len(classes)):
            projection = rng.standard_normal((images.shape[1], len(classes)))  # one class at a time, to bound memory
            if (members := images[labels == label]).size:
                # Centred: otherwise the mean skin colour sends nearly all of a class to one label.
                scores[labels == label] = (members - members.mean(0)) @ projection / 255
        bounds = -self.rate / self.spread, (1 - self.rate) / self.spread
        rates = stats.truncnorm.rvs(*bounds, self.rate, self.spread, size=len(labels), random_state=rng)
        if self.rate == 0:  # truncation alone would leave 8% noise
            rates[:] = 0
        rows = np.arange(len(labels))
        scores[rows, labels] = -np.inf
        probabilities = rates[:, None] * special.softmax(scores, axis=1)
        probabilities[rows, labels] = 1 - rates
        return probabilities


class WeakClassifierNoise(_RateNoise):
    """Labels drawn from a weak classifier, whose errors are on images that resemble another class.

    The classifier is a logistic regression on the colour and contrast of a 4×4 grid, fitted to the split's true
    labels. One constant is added to each true class's logit, so that the expected fraction of wrong labels is ``rate``.

    Args:
        rate: The fraction of labels that become wrong, over all classes. Rare classes get more than common ones.
        exact: Flip exactly the expected number of each class.
        per_group: Give all images of a lesion or patient the same wrong label.
    """

    def label_probabilities(self, labels: ndarray, classes: Sequence[str], pixels: Pixels, rng: Generator) -> ndarray:
        from scipy import optimize, special
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import scale

        is_true = labels[:, None] == np.arange(len(classes))
        if self.rate == 0 or len(set(labels)) == 1:
            return is_true.astype(float)
        patches = pixels().reshape(len(labels), 4, 8, 4, 8, 3)
        features = scale(np.hstack([patches.mean((2, 4)), patches.std((2, 4))]).reshape(len(labels), -1))
        classifier = LogisticRegression(alpha=10, max_iter=1000).fit(features, labels)
        logits = np.full(is_true.shape, -np.inf)
        logits[:, classifier.classes_] = np.log(classifier.predict_proba(features).clip(1e-12))

        def compute_probs(logit_offset: float) -> ndarray:
            return special.softmax(logits + logit_offset * is_true, axis=1)

        rate = np.clip(self.rate, 1e-9, 1 - 1e-9)  # no finite logit_offset reaches either end
        logit_offset = optimize.brentq(lambda offset: 1 - compute_probs(offset)[is_true].mean() - rate, -100, 100)
        return compute_probs(logit_offset)


class MissingLabels(_RateNoise):
    """Multi-label noise: each positive label is dropped at random, so an image may lose them all.

    Args:
        rate: The fraction of labels that go missing.
        exact: Drop exactly that fraction of each class.
        per_group: Drop the same labels from all images of a group.
    """

    multi_label = True

    def corrupt(self, labels: ndarray, classes: Sequence[str], pixels: Pixels, rng: Generator) -> ndarray:
        rows, columns = np.nonzero(labels)
        rates = np.full(len(rows), self.rate)
        is_dropped = _draw_exact_flips(columns, rates, rng) if self.exact else rng.random(len(rows)) < rates
        given = labels.copy()
        given[rows[is_dropped], columns[is_dropped]] = 0
        return given


class SinglePositive(Noise):
    """Multi-label noise: each image keeps one of its labels, at random.

    Args:
        per_group: Keep the same label for all images of a group.
    """

    multi_label = True

    def __init__(self, per_group: bool = False) -> None:
        super().__init__(per_group=per_group)

    def corrupt(self, labels: ndarray, classes: Sequence[str], pixels: Pixels, rng: Generator) -> ndarray:
        kept_classes = (labels * (1 + rng.random(labels.shape))).argmax(1)
        return np.where(np.arange(len(classes)) == kept_classes[:, None], labels, 0)
