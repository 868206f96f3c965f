"""The typed record of a choices file, and merging such files into one decision for each image."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from noisyderm.errors import InputError
from noisyderm.io.records import Record
from noisyderm.labels import SEPARATOR
from noisyderm.tables.ratings import CONFLICT, DROP
from studies.review.source import AuditSource


class ReviewDecision(Record):
    image: str
    asked: str  # multi-label only: the suggested class
    decision: Literal["keep", "relabel", "drop", "none"]  # none: undone
    label: str
    reviewer: str
    time: float

    def format_answer(self) -> str:
        answers = {"keep": f"not {self.asked}" if self.asked else self.label or "keep", DROP: DROP}
        return f"{self.reviewer}: {answers.get(self.decision, self.label)}"


class ChoicesFile(Record):
    file_kind = "choices file"
    version_key = "version"

    format: Literal["noisyderm-choices"]
    version: int
    audit: str
    names: dict[str, str] = Field(default={})  # by the anonymous ID that a reviewer used before giving a name
    choices: list[ReviewDecision]


class MergedDecision(NamedTuple):
    decision: str  # "" if some of an image's suggestions have no answer
    label: str
    reviewers: str


def _read_choices(path: Path, source: AuditSource) -> ChoicesFile:
    file = ChoicesFile.read(path)
    if file.audit != source.audit:
        raise InputError(f"{path} is of another audit: it has audit ID {file.audit!r}; expected {source.audit!r}")
    for choice in file.choices:
        if choice.image not in source.images:
            raise InputError(f"{path} has a choice for image {choice.image!r}, which is not in this audit")
        if choice.decision == "relabel" and choice.label not in source.classes:
            raise InputError(f"{path} relabels {choice.image!r} as {choice.label!r}, which is no class of this audit")
    return file


def _merge_image_choices(image: str, choices: list[ReviewDecision], source: AuditSource) -> MergedDecision:
    old_label = source.images[image].label
    reviewers = {choice.reviewer for choice in choices}
    names = "; ".join(sorted(reviewers))
    dropped_by = {choice.reviewer for choice in choices if choice.decision == DROP}
    if dropped_by == reviewers:
        return MergedDecision(DROP, old_label, names)
    questions = {choice.asked for choice in choices}
    answers = {(choice.asked, choice.decision, choice.label) for choice in choices}
    if dropped_by or len(answers) > len(questions):
        return MergedDecision(CONFLICT, old_label, "; ".join(sorted(choice.format_answer() for choice in choices)))
    new_labels = sorted({choice.label for choice in choices if choice.decision == "relabel"})
    decision = "relabel" if new_labels else "keep"
    if not source.multi_label:
        return MergedDecision(decision, new_labels[0] if new_labels else old_label, names)
    suggestions = source.suggestions.get(image)
    is_complete = suggestions and questions.issuperset(suggestions)
    label = SEPARATOR.join(filter(None, [old_label, *new_labels]))
    return MergedDecision(decision if is_complete else "", label, names)


def merge_choices(paths: Sequence[Path], source: AuditSource) -> dict[str, MergedDecision]:
    """Merge each reviewer's latest answers. Disagreement is a conflict, which changes no label."""
    files = [_read_choices(path, source) for path in paths]
    names = {anonymous_id: name for file in files for anonymous_id, name in file.names.items()}
    latest = {}
    for choice in sorted((choice for file in files for choice in file.choices), key=lambda choice: choice.time):
        reviewer = names.get(choice.reviewer, choice.reviewer)
        latest[choice.image, choice.asked, reviewer.casefold()] = choice.model_copy(update={"reviewer": reviewer})
    choices_by_image = defaultdict(list)
    for choice in latest.values():
        if choice.decision != "none":
            choices_by_image[choice.image].append(choice)
    return {image: _merge_image_choices(image, choices_by_image[image], source) for image in sorted(choices_by_image)}
