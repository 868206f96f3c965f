"""``configs``: write exp.yaml and configs/ into a directory. Existing files are kept."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from studies.arguments import CommandParser


def main(arguments: Sequence[str]) -> None:
    parser = CommandParser("configs", __doc__)
    parser.add_argument("directory", type=Path, nargs="?", default=Path(), help="by default the working directory")
    output_directory = parser.parse_args(arguments).directory
    wheel_directory = Path(__file__).parent / "shipped"
    source = wheel_directory if wheel_directory.is_dir() else Path(__file__).parent.parent
    for file in [source / "exp.yaml", *sorted((source / "configs").rglob("*.yaml"))]:
        destination = output_directory / file.relative_to(source)
        if destination.exists():
            print(f"kept   {destination}")
        else:
            destination.parent.mkdir(parents=True, exist_ok=True)
            print(f"wrote  {shutil.copyfile(file, destination)}")
