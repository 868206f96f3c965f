"""One data set, written in random forms, gives the same labels, groups and split, or an error that names an option."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import Phase, given, note, seed, settings
from hypothesis import strategies as st
from table_support import write_images, write_ods

from datamodules import ImageFolderDataModule, ImageTableDataModule
from noisyderm.errors import InputError

PATIENT_COUNT = 24
PATIENTS = np.repeat(np.arange(PATIENT_COUNT), [2, 3, 4] * (PATIENT_COUNT // 3))
IMAGE_COUNT = len(PATIENTS)
VIEW_NUMBERS = pd.Series(PATIENTS).groupby(PATIENTS).cumcount().to_numpy() + 1

RNG = np.random.default_rng(0)
CLASS_INDICES = RNG.permutation(IMAGE_COUNT) % 3
SPLIT_INDICES = RNG.permutation([0] * 16 + [1] * 4 + [2] * 4)[PATIENTS]
PATIENT_NUMBERS = RNG.choice(np.arange(1000, 9999), PATIENT_COUNT, replace=False)[PATIENTS]
IMAGE_NUMBERS = RNG.choice(np.arange(10_000, 99_999), IMAGE_COUNT, replace=False)
METADATA = {
    "age": RNG.integers(20, 90, PATIENT_COUNT)[PATIENTS],
    "sex": RNG.choice(["F", "M"], PATIENT_COUNT)[PATIENTS],
    "site": RNG.choice(["back", "face", "arm", "leg", "scalp"], IMAGE_COUNT),
    "diameter": RNG.uniform(2, 20, IMAGE_COUNT).round(1),
    "row": np.arange(1, IMAGE_COUNT + 1),
}


@dataclass(frozen=True)
class Language:
    """Class names, a title, a legacy encoding, and the spellings of each header, separated by ``|``."""

    encoding: str
    title: str
    classes: str
    image: str
    label: str
    patient: str
    split: str
    metadata: str  # one header for each column of METADATA


LANGUAGES = [
    Language(
        "cp1252",
        "Skin clinic export",
        "melanoma|nevus|keratosis",
        "image|File Name|Photo ref.",
        "label|Diagnosis|Histology result",
        "patient_id|Hospital No.|pat_id|Participant",
        "split|Usage",
        "age|sex|site|diameter_mm|No.",
    ),
    Language(
        "cp1252",
        "Übersicht der Hautklinik",
        "melanom|nävus|keratose",
        "Bild|Dateiname",
        "Befund|Diagnose",
        "Fallnummer|Pat.-Nr.",
        "Aufteilung",
        "Alter|Geschlecht|Körperstelle|Größe|Lfd. Nr.",
    ),
    Language(
        "cp1250",
        "Zestawienie zdjęć",
        "czerniak|znamię|rogowacenie",
        "Zdjęcie|Plik",
        "Rozpoznanie",
        "Nr historii choroby|Chory",
        "Zbiór",
        "Wiek|Płeć|Okolica|Średnica|Lp.",
    ),
    Language(
        "cp1251",
        "Журнал снимков",
        "меланома|невус|кератоз",
        "Снимок|Файл",
        "Диагноз|Заключение",
        "Пациент|Номер карты",
        "Выборка",
        "Возраст|Пол|Локализация|Диаметр|№",
    ),
    Language(
        "cp932",
        "皮膚科の画像一覧",
        "黒色腫|母斑|角化症",
        "画像|ファイル名",
        "診断",
        "患者番号",
        "区分",
        "年齢|性別|部位|直径|連番",
    ),
]

# By the location of the patient id: the template of an image's path, and the group_pattern that matches the id.
LAYOUTS = {
    "column": ("IMG_{image}.png", ""),
    "directory": ("K{patient}/IMG_{image}.png", r"K\d+"),
    "file_name": ("{patient}_{view}.png", r"(\d+)_\d"),
    "class_directories": ("{label}/K{patient}-{view}.png", r"K\d+"),
}


@dataclass(frozen=True)
class Form:
    """The choices with which the data set is written."""

    layout: str
    classes: list[str]
    headers: dict[str, str]  # by role, in column order
    has_indicator_columns: bool
    has_extensions: bool
    patient_template: str  # of an id, from the patient's number or from a consecutive index
    split_names: list[str]
    row_order_seed: int  # 0 keeps the rows sorted by patient
    file_format: str
    separator: str
    encoding: str
    title: str
    empty_row_indices: list[int]


@st.composite
def draw_form(draw):
    # Independent draws: Hypothesis otherwise mutates earlier examples, so that few distinct forms are tested.
    rng = draw(st.randoms(use_true_random=True))
    language = rng.choice(LANGUAGES)
    layout = rng.choice(["column", "column", *LAYOUTS])
    headers = dict(zip(METADATA, language.metadata.split("|"), strict=True))
    for role in ("image", "label", "patient", "split"):
        headers[role] = rng.choice([role, *getattr(language, role).split("|")])
    # An unknown label header beside a categorical column is ambiguous, and must not dominate the examples.
    headers["label"] = rng.choice(["label", headers["label"]])
    roles = ["image", "label", *rng.sample([*METADATA, "split"], rng.randint(0, 4))]
    if layout == "column":
        roles.append("patient")
    rng.shuffle(roles)
    return Form(
        layout=layout,
        classes=language.classes.split("|"),
        headers={role: headers[role] for role in roles},
        has_indicator_columns=rng.random() < 0.25,
        has_extensions=rng.random() < 0.5,
        patient_template=rng.choice(["P{number}", "{number}", "00{number}", "H-{number}/24", "{index}"]),
        split_names=rng.choice([["train", "val", "test"], ["Training", "Validation", "Test"]]),
        row_order_seed=rng.randint(0, 3),
        file_format=rng.choice(["csv", "csv", "csv", "txt", "xlsx", "ods", "parquet", "jsonl"]),
        separator=rng.choice(",;\t|"),
        encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16", language.encoding]),
        title=rng.choice(["", language.title]),
        empty_row_indices=rng.sample(range(IMAGE_COUNT), rng.randint(0, 2)),
    )


def get_labels(form):
    return [form.classes[index] for index in CLASS_INDICES]


def get_image_paths(form):
    template, _ = LAYOUTS[form.layout]
    fields = zip(IMAGE_NUMBERS, PATIENT_NUMBERS, VIEW_NUMBERS, get_labels(form), strict=True)
    return [
        template.format(image=image, patient=patient, view=view, label=label) for image, patient, view, label in fields
    ]


def build_table(form):
    values = METADATA | {
        "image": [path if form.has_extensions else path.removesuffix(".png") for path in get_image_paths(form)],
        "label": get_labels(form),
        "patient": [
            form.patient_template.format(number=number, index=index)
            for number, index in zip(PATIENT_NUMBERS, PATIENTS + 1, strict=True)
        ],
        "split": [form.split_names[index] for index in SPLIT_INDICES],
    }
    columns = {}
    for role, header in form.headers.items():
        if role == "label" and form.has_indicator_columns:
            columns |= {name: (index == CLASS_INDICES).astype(int) for index, name in enumerate(form.classes)}
        else:
            columns[header] = values[role]
    table = pd.DataFrame(columns)
    return table.sample(frac=1, random_state=form.row_order_seed) if form.row_order_seed else table


def write_xlsx(rows, path):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)


def write_table(form, directory):
    table = build_table(form)
    path = directory / f"labels.{form.file_format}"
    rows = [table.columns.tolist(), *table.to_numpy(object).tolist()]
    for index in form.empty_row_indices:
        rows.insert(index, [])
    if form.title:
        rows = [[form.title], [], *rows]
    if form.file_format == "parquet":
        table.to_parquet(path, index=False)
    elif form.file_format == "jsonl":
        table.to_json(path, orient="records", lines=True)
    elif form.file_format == "ods":
        write_ods(rows, path)
    elif form.file_format == "xlsx":
        write_xlsx(rows, path)
    else:
        with path.open("w", encoding=form.encoding, newline="") as file:
            csv.writer(file, delimiter=form.separator).writerows(rows)
    return path


def get_correct_options(form):
    """Return the value that the author of the data set would give to each option."""
    _, group_pattern = LAYOUTS[form.layout]
    return {
        "image_column": form.headers["image"],
        "label_column": form.classes if form.has_indicator_columns else form.headers["label"],
        "group_column": form.headers.get("patient", ""),
        "split_column": form.headers.get("split", ""),
        "group_pattern": group_pattern,
        "encoding": form.encoding,
    }


def load_with_named_options(data_class, arguments, correct_options):
    """Load the data, adding after each InputError the first option that it names. Return the data and the options."""
    options = {}
    while True:
        try:
            data = data_class(*map(str, arguments), join_copies=False, **options)
            _ = data.table
        except InputError as error:
            note(f"With the options {options}: {error}")
            named_options = re.findall(r"--data\.(\w+)", str(error))
            new_options = [name for name in named_options if name in correct_options and name not in options]
            assert new_options, f"The error names no option that resolves it: {error}"
            options[new_options[0]] = correct_options[new_options[0]]
        else:
            return data, options


def assert_expected_result(data, form):
    paths = [Path(str(file)).relative_to(data.root).as_posix() for file in data.table["file"]]
    assert sorted(paths) == sorted(get_image_paths(form))
    rows = data.table.set_axis(paths).loc[get_image_paths(form)]
    assert [data.classes[index] for index in rows["given"]] == get_labels(form)
    assert pd.factorize(rows["group"])[0].tolist() == PATIENTS.tolist()
    assert rows["split"].groupby(PATIENTS).nunique().max() == 1
    if "split" in form.headers and isinstance(data, ImageTableDataModule):
        assert rows["split"].tolist() == [("train", "val", "test")[index] for index in SPLIT_INDICES]


@pytest.fixture
def get_image_root(tmp_path):
    """A function that returns the directory of a form's images, which are written once for each list of paths."""
    roots = {}

    def get_root(form):
        paths = tuple(get_image_paths(form))
        if paths not in roots:
            roots[paths] = write_images(tmp_path / f"images{len(roots)}", paths)
        return roots[paths]

    return get_root


def test_every_form_gives_the_same_result_or_names_the_option(tmp_path, get_image_root):
    added_options = []

    @seed(0)
    @settings(max_examples=50, phases=[Phase.generate])
    @given(draw_form())
    def check_form(form):
        root = get_image_root(form)
        if form.layout == "class_directories":
            data, options = load_with_named_options(ImageFolderDataModule, [root], get_correct_options(form))
        else:
            arguments = [root, write_table(form, tmp_path)]
            data, options = load_with_named_options(ImageTableDataModule, arguments, get_correct_options(form))
        assert_expected_result(data, form)
        added_options.append(list(options))

    check_form()
    assert added_options.count([]) > len(added_options) / 2, added_options
