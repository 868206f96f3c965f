"""Formula escaping in CSV output."""

from hypothesis import given
from hypothesis import strategies as st

from noisyderm.io import spreadsheets


@given(st.text("=+-@'a1 \t"))
def test_formula_escaping_is_reversible_and_complete(text):
    escaped = spreadsheets.escape_formula(text)
    assert spreadsheets.unescape_formula(escaped) == text and not escaped.startswith(tuple("=+-@\t"))
