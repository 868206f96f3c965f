"""The rule on output files."""

import io

import pytest
from matplotlib.figure import Figure

from noisyderm.errors import InputError
from noisyderm.io.outputs import FIGURE_SIGNATURE, check_replaceable, replace_directory, reserve_new_file


def render_png(**metadata):
    png = io.BytesIO()
    Figure((1, 1)).savefig(png, format="png", metadata=metadata)
    return png.getvalue()


def test_figure_is_recognised_by_signature_and_not_by_mtime(tmp_path):
    record = tmp_path / "decision.json"
    figure = tmp_path / "decision.png"
    figure.write_bytes(render_png(Software=FIGURE_SIGNATURE))
    record.write_text('{"threshold": 0.5}')
    check_replaceable(record, {"threshold"}, figures=True)
    figure.write_bytes(render_png())
    record.touch()
    with pytest.raises(InputError, match=r"decision\.png"):
        check_replaceable(record, {"threshold"}, figures=True)


def test_new_file_has_one_writer(tmp_path):
    path = tmp_path / "new/table.csv"
    with reserve_new_file(path):
        with pytest.raises(InputError, match="Another process"), reserve_new_file(path):
            pass
        path.write_text("first")
    with pytest.raises(InputError, match="exists"), reserve_new_file(path):
        pass
    assert list(path.parent.iterdir()) == [path]


def test_directory_has_one_writer_and_keeps_modified_files(tmp_path):
    stale = tmp_path / ".partial-outputs/stale.csv"
    stale.parent.mkdir()
    stale.write_text("of a killed process")
    with replace_directory(tmp_path, "files.json") as staging:
        (staging / "index.html").write_text("first")
        with pytest.raises(InputError, match="Another process"), replace_directory(tmp_path, "files.json"):
            pass
    assert {path.name for path in tmp_path.iterdir()} == {"files.json", "index.html"}
    (tmp_path / "index.html").write_text("modified")
    with pytest.raises(InputError, match=r"index\.html"), replace_directory(tmp_path, "files.json"):
        pass
