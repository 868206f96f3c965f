"""The typed record of study.json, which lists the trials of a sweep."""

from pydantic import Field

from noisyderm.io.records import Record

MANIFEST = "study.json"


class TrialEntry(Record):
    labels: dict[str, str]  # by axis
    directory: str = Field(validation_alias="folder", serialization_alias="folder")  # relative to the manifest
    attack: bool


class StudyManifest(Record):
    file_kind = "study manifest"

    name: str
    trials: list[TrialEntry] = Field(validation_alias="cells", serialization_alias="cells")
