"""A table of text, and its terminal, Markdown, LaTeX and CSV forms. Each form escapes the user's text."""

import html
import re
import textwrap
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

import pandas as pd

from noisyderm.io.spreadsheets import write_csv
from noisyderm.io.storage import write_text
from studies.report.forms import latex

_CELL_WIDTH = 24  # all three in characters
_PAGE_WIDTH = 80
_TERMINAL_WIDTH = 130


def _escape_markdown(text: str) -> str:
    return html.escape(re.sub(r"([\\`*_\[\]|$~])", r"\\\1", " ".join(text.split())), quote=False)


def _wrap_cell(text: str) -> list[str]:
    return [line for part in text.split("\n") for line in textwrap.wrap(part, _CELL_WIDTH)] or [""]


@dataclass
class Table:
    name: str
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    bold: set[tuple[int, int]] = field(default_factory=set)  # row and column

    @cached_property
    def wrapped_rows(self) -> latex.Rows:
        return [list(map(_wrap_cell, row)) for row in (self.header, *self.rows)]

    def split_columns(self, width: int = _PAGE_WIDTH) -> list[list[int]]:
        """Split the column indices into blocks that fit ``width``. Each block starts with the row names."""
        columns = zip(*self.wrapped_rows, strict=True)
        widths = [3 + max(len(line) for cell in column for line in cell) for column in columns]
        blocks = [[0]]
        for column in range(1, len(widths)):
            if len(blocks[-1]) > 1 and sum(widths[index] for index in [*blocks[-1], column]) > width:
                blocks.append([0])
            blocks[-1].append(column)
        return blocks

    def format_text(self) -> str:
        blocks = []
        for columns in self.split_columns(_TERMINAL_WIDTH):
            rows = [[row[column] for column in columns] for row in self.wrapped_rows]
            lines = [line for row in rows for line in zip_longest(*row, fillvalue="")]
            widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
            blocks.append("".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines))
        return "\n".join(blocks)

    def format_markdown(self) -> str:
        header, *rows = (list(map(_escape_markdown, row)) for row in (self.header, *self.rows))
        for row, column in self.bold:
            rows[row][column] = f"**{rows[row][column]}**"
        return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *rows])

    def write_files(self, directory: Path) -> None:
        caption = f"{self.title}. {self.caption}"
        write_text(directory / f"{self.name}.md", f"{self.format_markdown()}\n{_escape_markdown(caption)}\n")
        floats = latex.format_floats(self.name, caption, self.wrapped_rows, self.split_columns(), self.bold)
        write_text(directory / f"{self.name}.tex", floats)
        rows = [[text.replace("\n", " ") for text in row] for row in self.rows]
        write_csv(pd.DataFrame(rows, columns=self.header), directory / f"{self.name}.csv")
