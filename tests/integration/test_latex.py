"""The report's LaTeX tables, compiled with pdflatex."""

import re
import shutil
import subprocess

import pytest

from studies.report.forms.tables import Table


@pytest.fixture
def large_table(tmp_path):
    names = [
        "Focal γ = 0.5, λ₀ Ω",
        "[a] 100% & $x_1^2$ #{\\end}~",
        "Größe é č ą 損失 😀",
        "*" + "long " * 20,
        *"x" * 50,
    ]
    rows = [[name, *["80.9 ± 0.4 (−80.9)"] * 9] for name in names]
    Table("a_b", "Accuracy", "In %; ε.", ["", *(f"noise {n}" for n in range(9))], rows, {(0, 1)}).write_files(tmp_path)
    return tmp_path / "a_b.tex"


def test_latex_contains_caption_and_every_cell(large_table):
    text = large_table.read_text()
    assert r"\caption{Accuracy. In \%; $\varepsilon$.}" in text and r"$\gamma$" in text
    assert text.count(r"80.9 $\pm$ 0.4") == 54 * 9


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
@pytest.mark.parametrize("columns", ["onecolumn", "twocolumn"])
def test_latex_compiles_without_overfull_boxes(large_table, columns):
    paper = large_table.with_name("paper.tex")
    paper.write_text(
        rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}\input{{a_b}}\end{{document}}"
    )
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", paper], cwd=paper.parent, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0 and not re.search("Overfull|too large", process.stdout), process.stdout
