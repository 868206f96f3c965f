"""A table as a LaTeX float that compiles with pdflatex and fits the page."""

import tomllib
import unicodedata
from pathlib import Path

type Rows = list[list[list[str]]]  # the lines of each cell of each row, the header first

_CHARACTERS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
_GREEK_CAPITALS = "ΓΔΘΞΠΣΥΦΨΩ"  # the others look Latin, and have no command
_MAX_LINES = 36  # in one float


def _escape_character(character: str) -> str:
    if character in _CHARACTERS["replacements"] or " " <= character <= "~":
        return _CHARACTERS["replacements"].get(character, character)
    if "α" <= character <= "ω" or character in _GREEK_CAPITALS:
        name = unicodedata.name(character).split()[-1]
        return f"$\\{name.lower() if character.islower() else name.title()}$"
    decomposed = unicodedata.normalize("NFKD", character)
    if len(decomposed) == 2 and decomposed[0].isascii() and decomposed[1] in _CHARACTERS["accents"]:
        return f"\\{_CHARACTERS['accents'][decomposed[1]]}{{{decomposed[0]}}}"
    is_compatibility_form = unicodedata.normalize("NFC", decomposed) != character  # as for a subscript or a ligature
    return escape_text(decomposed) if is_compatibility_form else f"{{[}}U+{ord(character):04X}{{]}}"


def escape_text(text: str) -> str:
    """Escape ``text``, showing a character that LaTeX's default fonts lack by its code point."""
    return "".join(map(_escape_character, " ".join(unicodedata.normalize("NFC", text).split())))


def _format_cell(lines: list[str], column: int, is_bold: bool) -> str:
    text = r"\\".join(rf"\textbf{{{escape_text(line)}}}" if is_bold else escape_text(line) for line in lines)
    alignment = "c" if column else "l"
    return text if len(lines) == 1 else rf"\begin{{tabular}}[t]{{@{{}}{alignment}@{{}}}}{text}\end{{tabular}}"


def _format_tabular(rows: list[str], column_count: int) -> str:
    # The box shrinks the table only where a line is narrower than usual, as in a two-column paper.
    box = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    begin = rf"\begin{{tabular}}{{l{'c' * (column_count - 1)}}}"
    return "\n".join([box, begin, r"\toprule", rows[0], r"\midrule", *rows[1:], r"\bottomrule", r"\end{tabular}}"])


def _split_pages(rows: Rows, blocks: list[list[int]], bold: set[tuple[int, int]]) -> list[list[str]]:
    """Return the tabulars of each float. A block starts a new float unless all its rows fit the current one."""
    pages: list[list[str]] = []
    free_lines = 0
    for columns in blocks:
        header, *body = (
            " & ".join(_format_cell(row[column], column, (index, column) in bold) for column in columns) + r" \\"
            for index, row in enumerate(rows, start=-1)
        )
        header_height, *heights = (max(len(row[column]) for column in columns) for row in rows)
        while body:
            if header_height + 2 + sum(heights) > free_lines:
                pages.append([])
                free_lines = _MAX_LINES
            free_lines -= header_height + 2
            tabular = [header]
            while body and (len(tabular) == 1 or heights[0] <= free_lines):
                free_lines -= heights.pop(0)
                tabular.append(body.pop(0))
            pages[-1].append(_format_tabular(tabular, len(columns)))
    return pages


def format_floats(name: str, caption: str, rows: Rows, blocks: list[list[int]], bold: set[tuple[int, int]]) -> str:
    """Format ``rows`` with a tabular for each block of column indices."""
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    title = rf"\caption{{{escape_text(caption)}}}\label{{tab:{name}}}"
    for tabulars in _split_pages(rows, blocks, bold):
        body = "\n\\par\\medskip\n".join(tabulars)
        lines += [r"\begin{table}[htbp]", title, r"\centering\small\smallskip", body, r"\end{table}"]
        title = rf"\caption{{Table~\ref{{tab:{name}}}, continued.}}"
    return "\n".join([*lines, ""])
