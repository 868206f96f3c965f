"""The review page in Chromium, and merging what it saves."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import (
    FROZEN,
    HELD_OUT,
    PREFIX,
    build_label_table,
    build_table_options,
    get_cli_error,
    run_cli,
    run_fit,
    write_isic,
)

from datamodules import ImageTableDataModule
from noisyderm.io.spreadsheets import read_output_csv

SCRIPT = "</script><script>alert(1)</script>"
FORMULA = "=1+1"
LONG_NAME = "Actinic keratosis or intraepithelial carcinoma (Bowen's disease)"


def run_audit(root, table, out, *options):
    run_cli("audit", *build_table_options(root, table), *FROZEN, "--out", out, *options)
    return read_output_csv(out / "suspects.csv").set_index("image")


@pytest.fixture(scope="module")
def audit_workspace(tmp_path_factory):
    """A directory with images, labels.csv and its audit. A fifth of the labels are wrong, and text needs escaping."""
    directory = tmp_path_factory.mktemp("clinic")
    isic = write_isic(directory / "isic", lesions=280, tests=10)
    rng = np.random.default_rng(0)
    root = (isic / f"{PREFIX}Training_Input").rename(directory / "images")
    table = build_label_table(isic)
    table["label"] = (
        table["label"].mask(rng.random(350) < 0.2, rng.choice(table["label"], 350)).mask(table.index == 7, "")
    )
    table["label"] = table["label"].replace({"MEL": SCRIPT, "NV": FORMULA, "AKIEC": LONG_NAME})
    for row, name in enumerate(["=cmd()", "<img src=x onerror=alert(1)>"]):
        Image.open(root / f"{table['image'][row]}.jpg").resize((1200, 900)).save(root / f"{name}.jpg")
        table.loc[row, "image"] = name
    table.assign(note=SCRIPT, offset=-5, code="007").to_csv(directory / "labels.csv")
    run_audit(root, directory / "labels.csv", directory / "audit", "--show=350")
    return directory


@pytest.fixture
def review_page(audit_workspace, page):
    page.goto((audit_workspace / "audit/index.html").as_uri())
    page.keyboard.press("Enter")
    return page


def press_keys(page, *keys):
    names = []
    for key in keys:
        names.append(page.inner_text("#name"))
        page.keyboard.press(key)
    return names


def save_choices(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)
    return {
        choice["image"]: (choice["decision"], choice["label"]) for choice in json.loads(path.read_text())["choices"]
    }


def run_in_menu(page, action):
    page.click("#open-menu")
    action()
    page.click("#close-menu")


def show_image(page, name):
    page.click("#open-menu")
    page.evaluate("document.getElementById('overview').open = true")
    page.locator("#tiles").get_by_title(name, exact=True).click()


def test_page_shows_instructions_progress_and_flagged_boundary(audit_workspace, page):
    flagged = json.loads((audit_workspace / "audit/audit.json").read_text())["flagged"]
    page.goto((audit_workspace / "audit/index.html").as_uri())
    assert "choose its class" in page.inner_text("#menu") and "held-out models agree" in page.inner_text("#menu")
    press_keys(page, "Enter")
    page.locator("dialog :focus").wait_for(state="detached")  # the focus leaves it in the next frame
    press_keys(page, "Enter")
    assert page.inner_text("#progress") == f"1 of {flagged} flagged decided" and page.is_hidden("#boundary")
    for _ in range(flagged - 1):
        page.keyboard.press("ArrowRight")
    assert "flagged images end here" in page.inner_text("#boundary") and "not flagged" in page.inner_text("#badges")


def test_single_key_decision_can_be_undone_after_reload(review_page, audit_workspace, tmp_path):
    issues = read_output_csv(audit_workspace / "audit/suspects.csv").set_index("image")
    names = press_keys(review_page, "Enter", "Delete", "4", "5")
    assert issues["priority"][names].tolist() == ["1", "2", "3", "4"]
    review_page.reload()
    review_page.keyboard.press("Backspace")
    assert review_page.inner_text("#name") == names[3]
    choices = save_choices(review_page, tmp_path / "a.json")
    assert [choices[name] for name in names[:2]] == [("keep", issues["given_label"][names[0]]), ("drop", "")]
    assert (choices[names[2]][1], choices[names[3]][0]) == ("BCC", "none")


def test_accidental_input_records_no_decision(review_page, tmp_path):
    run_in_menu(review_page, lambda: review_page.check("#undecided"))
    first = review_page.inner_text("#name")
    press_keys(review_page, "ArrowDown", "b", "Enter")  # BCC or BKL
    assert review_page.inner_text("#progress").startswith("0 of")
    review_page.keyboard.type("kl\n")
    second = review_page.inner_text("#name")
    review_page.wait_for_timeout(400)
    review_page.get_by_text("Drop the image").dblclick()
    third = review_page.inner_text("#name")
    for _ in range(3):  # held down, and after a click on Drop
        review_page.keyboard.down("Enter")
    review_page.keyboard.up("Enter")
    choices = save_choices(review_page, tmp_path / "a.json")
    assert list(choices) == [first, second, third]
    assert (choices[first][1], choices[second][0], choices[third][0]) == ("BKL", "drop", "keep")


def test_choices_are_shared_between_tabs_and_isolated_between_audits(review_page, audit_workspace, tmp_path):
    second = review_page.context.new_page()
    second.goto(review_page.url)
    names = press_keys(review_page, "Delete") + press_keys(second, "ArrowRight", "Delete")[1:]
    review_page.wait_for_function("() => document.getElementById('progress').textContent.startsWith('2 of')")
    assert list(save_choices(review_page, tmp_path / "a.json")) == names
    run_audit(audit_workspace / "images", audit_workspace / "labels.csv", tmp_path / "again", "--show=350")
    second.goto((tmp_path / "again/index.html").as_uri())
    assert second.inner_text("#progress").startswith("0 of")
    second.set_input_files("#load", tmp_path / "a.json")
    second.wait_for_selector("text=another audit")
    assert "another audit" in get_cli_error(
        "review", tmp_path / "again", "--choices", tmp_path / "a.json", "--out", tmp_path / "t.csv"
    )


def test_reload_and_back_restore_position_and_filter(review_page):
    run_in_menu(review_page, lambda: review_page.select_option("#class", "BKL"))
    names = press_keys(review_page, "ArrowRight", "ArrowRight", "+")
    review_page.go_back()
    assert review_page.is_hidden("#zoom") and review_page.inner_text("#name") == names[2]
    review_page.reload()
    assert review_page.inner_text("#name") == names[2] and review_page.inner_text("#progress").endswith("BKL")
    review_page.go_back()
    assert (review_page.inner_text("#name"), review_page.inner_text("#prompt")) == (names[1], "Is this BKL?")


def test_page_shows_full_image_group_metadata_and_examples(review_page):
    show_image(review_page, "=cmd()")
    assert review_page.locator("#metadata dd").all_text_contents() == ["000", SCRIPT, "-5", "007"]
    sections = {
        part.locator("h2").inner_text(): part.locator("img") for part in review_page.locator("#context section").all()
    }
    lesion_images = sections.get("Same lesion or patient") or sections["Near-duplicates"]
    assert lesion_images.get_attribute("alt") == "<img src=x onerror=alert(1)>"
    assert [images.count() for title, images in sections.items() if title.startswith("Similar images of")] == [3, 3]
    review_page.keyboard.press("+")
    review_page.wait_for_function("() => document.querySelector('#zoom img').naturalWidth === 1200")


def test_narrow_viewport_has_no_overflow(review_page):
    review_page.set_viewport_size({"width": 360, "height": 700})
    assert review_page.locator("nav").bounding_box()["height"] < 0.08 * 700
    assert review_page.evaluate("document.documentElement.scrollWidth") <= 360 and LONG_NAME in review_page.inner_text(
        "#answers"
    )
    count_overflowing = (
        "all => all.filter(it => it.scrollWidth > it.clientWidth || it.scrollHeight > it.clientHeight).length"
    )
    assert review_page.locator("#answers button, nav button").evaluate_all(count_overflowing) == 0


def test_choices_of_two_reviewers_merge_into_verified_labels(review_page, audit_workspace, tmp_path, capsys):
    run_in_menu(review_page, lambda: review_page.fill("#reviewer", "Ann"))
    kept, dropped, changed, disputed = press_keys(review_page, "Enter", "Delete", "6", "Delete")
    save_choices(review_page, tmp_path / "a.json")
    second_page = review_page.context.browser.new_page()
    second_page.goto(review_page.url.partition("#")[0])
    second_page.set_input_files("#load", tmp_path / "a.json")
    second_page.wait_for_selector("text=Choices loaded: 4.")
    second_page.select_option("#queue", "unlabelled")
    second_page.click("#close-menu")
    (labelled,) = press_keys(second_page, "5")
    run_in_menu(second_page, lambda: second_page.select_option("#queue", "labels"))
    show_image(second_page, disputed)
    assert "dropped, by Ann" in second_page.inner_text("#reason")
    press_keys(second_page, "Enter")
    save_choices(second_page, tmp_path / "b.json")

    before = (audit_workspace / "labels.csv").read_bytes()
    command = ["review", audit_workspace / "audit", "--choices", tmp_path / "a.json", tmp_path / "b.json", "--out"]
    run_cli(*command, tmp_path / "corrected.csv")
    assert f"Conflict, left as it was: {disputed} (Ann: drop; reviewer-" in capsys.readouterr().out
    assert (
        "exists" in get_cli_error(*command, audit_workspace / "labels.csv")
        and (audit_workspace / "labels.csv").read_bytes() == before
    )
    old, new = (
        read_output_csv(path).set_index("image")
        for path in (audit_workspace / "labels.csv", tmp_path / "corrected.csv")
    )
    old.loc[[changed, labelled], "label"] = ["DF", "BKL"]
    pd.testing.assert_frame_equal(new[old.columns], old)
    assert new["review_decision"][[kept, dropped, labelled, disputed]].tolist() == [
        "keep",
        "drop",
        "relabel",
        "conflict",
    ]
    cells = pd.read_csv(tmp_path / "corrected.csv", header=None, dtype=str, keep_default_na=False).to_numpy().ravel()
    assert "-5" in cells and not any(cell.startswith("=") for cell in cells)

    first = read_output_csv(audit_workspace / "audit/suspects.csv").set_index("image")
    second = run_audit(audit_workspace / "images", tmp_path / "corrected.csv", tmp_path / "second")
    assert (
        set(second.index[second["status"] == "verified"]) == {kept, changed, labelled} and dropped not in second.index
    )
    assert second["split"].equals(first["split"][second.index]) and not second["priority"][[kept, changed]].any()
    run_cli(
        "review",
        tmp_path / "second",
        "--choices",
        write_choices(tmp_path / "second", {disputed: "BCC"}),
        "--out",
        tmp_path / "third.xlsx",
    )
    third = pd.read_excel(tmp_path / "third.xlsx", dtype=str, keep_default_na=False).set_index("image")
    assert third.drop(disputed).equals(new[third.columns].drop(disputed)) and third["reviewed_by"][disputed].endswith(
        " / Cy"
    )
    run = run_fit(
        ".",
        tmp_path / "runs",
        *build_table_options(audit_workspace / "images", tmp_path / "third.xlsx")[2:],
        *FROZEN,
        HELD_OUT,
    )
    assert read_output_csv(run / "labels.csv")["verified"].astype(int).sum() == 4


def write_choices(directory, labels, name="Cy", time=0):
    choices = [
        {"image": image, "asked": "", "decision": "relabel", "label": label, "reviewer": name, "time": time}
        for image, label in labels.items()
    ]
    content = {
        "format": "noisyderm-choices",
        "version": 1,
        "audit": json.loads((directory / "audit.json").read_text())["id"],
    }
    (path := directory / f"{name}{time}.json").write_text(json.dumps(content | {"choices": choices}))
    return path


LAYOUTS = {
    "given test set": (
        lambda table: table.assign(split=np.where(table["patient"] >= "120", "Test", ""), ulcer="-"),
        {},
    ),
    "one-hot": (lambda table: pd.get_dummies(table, columns=["label"], prefix="", prefix_sep="", dtype=int), {}),
    "raters": (
        lambda table: table.rename(columns={"label": "a"}).assign(b=table["label"]),
        {"rater_columns": ["a", "b"]},
    ),
    "ratings": (lambda table: pd.concat([table.assign(by=name) for name in "ab"]), {"rater_id_column": "by"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_latest_choice_is_applied_to_each_table_layout(isic, tmp_path, layout):
    arrange, options = LAYOUTS[layout]
    table = build_label_table(isic)
    out = tmp_path / "audit"
    arrange(table).to_csv(tmp_path / "labels.csv", index=False)
    issues = run_audit(
        isic, tmp_path / "labels.csv", out, *(f"--data.{name}={value}" for name, value in options.items())
    )
    image = table["image"][0]
    run_cli(
        "review",
        out,
        "--choices",
        write_choices(out, {image: "DF"}, time=2),
        write_choices(out, {image: "NV"}, time=1),
        "--out",
        tmp_path / "new.csv",
    )
    rows = ImageTableDataModule(str(isic), str(tmp_path / "new.csv"), **options).rows
    assert rows["split"].replace("", "train").tolist() == issues["split"][rows["image"]].tolist()
    assert "'" not in (tmp_path / "new.csv").read_text()
    assert rows["label"].tolist() == ["DF", *table["label"][1:]] and rows["verified"].tolist() == [True] + [False] * 174
    assert {label for _, label in rows["ratings"][0]} == {"MEL"}


def test_label_edited_since_audit_is_not_overwritten(audit_workspace, tmp_path, capsys):
    directory = shutil.copytree(audit_workspace / "audit", tmp_path / "audit")
    table = read_output_csv(audit_workspace / "labels.csv")
    table.loc[20, "label"] = "edited"
    table.iloc[::-1].to_csv(tmp_path / "edited.csv", index=False)
    choices = write_choices(directory, dict.fromkeys(table["image"][20:22], "DF"))
    run_cli(
        "review", directory, "--choices", choices, "--table", tmp_path / "edited.csv", "--out", tmp_path / "new.csv"
    )
    assert read_output_csv(tmp_path / "new.csv").set_index("image")["label"][table["image"][20:22]].tolist() == [
        "edited",
        "DF",
    ]
    assert "has changed since the audit" in capsys.readouterr().out


def test_digit_keys_select_numeric_classes_and_name_applies_to_earlier_choices(isic, tmp_path, page):
    table = build_label_table(isic)
    table.assign(label=pd.factorize(table["label"])[0] % 3).to_csv(tmp_path / "labels.csv", index=False)
    run_audit(isic, tmp_path / "labels.csv", tmp_path / "audit")
    page.goto((tmp_path / "audit/index.html").as_uri())
    _, zero, two = press_keys(page, "Enter", "0", "2")
    assert [label for _, label in save_choices(page, tmp_path / "a.json").values()] == ["0", "2"]
    run_in_menu(page, lambda: page.fill("#reviewer", "Ann"))
    press_keys(page, "Backspace")
    save_choices(page, tmp_path / "b.json")
    run_cli(
        "review",
        tmp_path / "audit",
        "--choices",
        tmp_path / "a.json",
        tmp_path / "b.json",
        "--out",
        tmp_path / "new.csv",
    )
    assert read_output_csv(tmp_path / "new.csv").set_index("image")["reviewed_by"][[zero, two]].tolist() == ["Ann", ""]
