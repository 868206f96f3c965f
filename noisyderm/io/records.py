"""The base class of the typed records that commands store as JSON files."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from noisyderm.errors import InputError
from noisyderm.io.storage import write_text


def write_json(content: Any, path: Path) -> None:
    """Write ``content`` atomically; NaN is an error."""
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


class Record(BaseModel):
    """The content of one stored file. A subclass migrates older formats in a ``model_validator(mode="before")``."""

    model_config = ConfigDict(frozen=True, defer_build=True, serialize_by_alias=True, validate_by_name=True)

    file_kind: ClassVar[str]  # for error messages, such as "run result"
    supported_version: ClassVar[int] = 1
    version_key: ClassVar[str] = "format_version"

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Read, migrate and validate the file at ``path``."""
        try:
            content = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is not a valid {cls.file_kind}: {error}") from error
        version = content.get(cls.version_key) if isinstance(content, dict) else None
        if isinstance(version, int) and version > cls.supported_version:
            expected = f"expected at most {cls.supported_version}"
            raise InputError(f"{path} has format version {version}; {expected}: upgrade noisyderm")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"])) or "content"
            raise InputError(f"{path} is not a valid {cls.file_kind}: {field}: {first['msg']}") from error

    def write(self, path: Path) -> None:
        """Write the fields that were set, atomically."""
        write_json(self.model_dump(exclude_unset=True), path)
