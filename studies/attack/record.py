"""The settings of an attack, and the record that is stored as attacks.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import model_validator

from noisyderm.errors import InputError
from noisyderm.io.records import Record


@dataclass(frozen=True)
class AttackSettings:
    subset: int | None = None
    seed: int = 0
    epsilons: Sequence[float] = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # in 255ths

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilons", tuple(self.epsilons))  # stored and parsed settings must compare equal
        if not all(0 < epsilon <= 255 for epsilon in self.epsilons):
            raise InputError(f"The attack's epsilons must be in (0, 255]; got {list(self.epsilons)}")
        if self.seed < 0:
            raise InputError(f"The attack's seed must not be negative; got {self.seed}")
        if self.subset is not None and self.subset < 1:
            raise InputError(f"The attack's subset must be positive; got {self.subset}")


class AttackResult(Record):
    """A run's test accuracy under each attack. The dictionaries are keyed by the attack's name."""

    file_kind = "attack result"

    images: int
    settings: AttackSettings
    strengths_in_255ths: dict[str, float]
    accuracy: dict[str, float]
    interval_95: dict[str, list[float]]
    curves: dict[str, list[tuple[float, float]]]  # (epsilon, accuracy)
    saturated_share: float
    gradient_masking: bool

    @model_validator(mode="after")
    def _discard_partial_worst_cases(self) -> Self:
        """Drop the worst cases that older releases stored at strengths where only some attacks were run."""
        points = self.curves.get("worst_case", [])
        points[:] = [point for point in points if point[0] in self.settings.epsilons]
        return self
