"""Parsing shared by the commands that do not use LightningCLI."""

import argparse
from typing import NoReturn


class CommandParser(argparse.ArgumentParser):
    """Accepts no abbreviations, and reports an error without the usage text."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"noisyderm {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def parse_positive_int(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
