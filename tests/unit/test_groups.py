"""The inference of patients from unused columns and from paths."""

import uuid

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from noisyderm.errors import InputError
from noisyderm.groups import infer_groups
from noisyderm.tables.groups_and_splits import infer_group_columns
from noisyderm.tables.schema import TableOptions, resolve_schema

FIRST_NAMES = ["Anna", "Ben", "Carla", "Deniz", "Eva", "Farid", "Greta", "Hugo", "Ines", "Jon", "Kira", "Luis"]
LAST_NAMES = ["Weber", "Silva", "Kaya", "Novak", "Rossi", "Berg", "Haddad", "Moreau", "Ito", "Okafor", "Lind"]
SITES = ["back", "lower leg", "trunk", "upper arm", "abdomen", "face", "chest", "foot", "neck", "scalp", "hand", "ear"]

# From a generator and a patient count to distinct IDs.
ID_FORMATS = {
    "counter": lambda rng, count: np.arange(count) + 1,
    "counter from 101": lambda rng, count: np.arange(count) + 101,
    "counter as floats": lambda rng, count: np.arange(count) + 5001.0,
    "padded": lambda rng, count: [f"{number:04}" for number in rng.choice(900, count, replace=False)],
    "record number": lambda rng, count: 10**6 + rng.choice(9 * 10**6, count, replace=False),
    "prefixed": lambda rng, count: [f"K-{number}" for number in rng.choice(900, count, replace=False)],
    "year and number": lambda rng, count: [f"{2015 + index % 7}/{index + 40:03}" for index in range(count)],
    "UUID": lambda rng, count: [uuid.UUID(bytes=rng.bytes(16)) for _ in range(count)],
    "DICOM UID": lambda rng, count: [f"1.2.840.113619.{number}" for number in rng.choice(10**9, count, replace=False)],
    "name": lambda rng, count: rng.permutation([f"{a} {b}" for a in FIRST_NAMES for b in LAST_NAMES])[:count],
}
GROUP_SIZES = {
    "equal": lambda rng, count: np.full(count, 3),
    "geometric": lambda rng, count: rng.geometric(0.5, count),
    "few pairs": lambda rng, count: 1 + (rng.permutation(count) < 4),
}


def draw_metadata(rng, patients):
    """Return columns that identify nobody, under headers that give no hint."""
    count = patients.max() + 1
    row_count = len(patients)
    frequencies = 1 / np.arange(1, len(SITES) + 1)
    ages = rng.integers(18, 90, count)[patients]
    dates = pd.Timestamp("2019-01-01") + pd.to_timedelta(rng.integers(0, 400, count)[patients], "D")
    columns = {
        "Alter": ages,
        "Alter (DICOM)": [f"{age:03}Y" for age in ages],
        "Altersgruppe": [f"{age // 5 * 5}-{age // 5 * 5 + 4}" for age in ages],
        "Geburtsjahr": 2020 - ages,
        "Geschlecht": rng.choice(["m", "w"], count)[patients],
        "Körpergröße": rng.integers(150, 200, count)[patients],
        "Stelle": rng.choice(SITES, row_count, p=frequencies / frequencies.sum()),
        "Datum": dates.strftime("%d.%m.%Y"),
        "Aufnahmetag": dates.strftime("%Y%m%d"),
        "Durchmesser": rng.gamma(4, 2, row_count).round(1),
        "Dicke": [f"{value} mm" for value in rng.integers(1, 30, row_count)],
        "Punkte": rng.integers(0, 11, row_count),
        "Breite": rng.choice([640, 800, 1024, 1280, 1872, 2048, 2592, 3024, 3264, 4288, 6000], row_count),
        "Gerät": rng.choice(["D200", "EOS 5D", "DL4", "iPhone 12"], row_count),
        "Klinik": rng.choice([f"H{number:02}" for number in range(9)], row_count),
        "Befund": [f"seen again after {value} weeks, no change" for value in rng.integers(1, 40, row_count)],
    }
    return pd.DataFrame(columns)


def draw_table(rng, patients):
    labels = rng.choice(["mel", "nv", "bcc"], patients.max() + 1)[patients]
    return draw_metadata(rng, patients).assign(image=[f"{index}.jpg" for index in range(len(patients))], label=labels)


def infer_columns(table, splits=""):
    cells = table.astype(str)
    schema = resolve_schema(cells, "image", TableOptions())
    return infer_group_columns(cells, schema, pd.Series(splits, cells.index), [])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(ID_FORMATS)),
    st.sampled_from(list(GROUP_SIZES)),
    st.sampled_from(["Fallnummer", "患者番号", "Номер карты", "Hospital No.", "column 3"]),
    st.integers(30, 120),
    st.booleans(),
    st.integers(0, 999),
)
def test_only_identifier_column_is_inferred(id_format, group_sizes, header, patient_count, is_shuffled, seed):
    rng = np.random.default_rng(seed)
    patients = np.arange(patient_count).repeat(GROUP_SIZES[group_sizes](rng, patient_count))
    table = draw_table(rng, patients)
    table[header] = np.asarray(ID_FORMATS[id_format](rng, patient_count))[patients]
    if is_shuffled:
        table = table.sample(frac=1, random_state=seed)
    assert infer_columns(table) == [header]
    assert infer_columns(table.drop(columns=header)) == []


INDICES = np.arange(80)
TABLE = pd.DataFrame({"image": INDICES, "label": np.where(INDICES // 4 % 3, "nv", "mel")})
RECORD_NUMBERS = [f"R{7001 + index // 4}" for index in INDICES]


def test_identifier_is_inferred_beside_lesion_column():
    assert infer_columns(TABLE.assign(lesion_id=INDICES // 2, Akte=RECORD_NUMBERS)) == ["lesion_id", "Akte"]
    assert infer_columns(TABLE.assign(lesion=INDICES % 2, Akte=RECORD_NUMBERS)) == ["Akte", "lesion"]


def test_columns_within_or_across_named_patients_are_ignored():
    table = TABLE.assign(patient=INDICES // 10, Besuch=INDICES % 10 + 1, Serie=[f"S{i // 2:05}" for i in INDICES])
    assert infer_columns(table) == ["patient"]


def test_class_number_is_no_identifier():
    assert infer_columns(TABLE.assign(label=[f"class {index // 4}" for index in INDICES], Nr=INDICES // 4 + 1)) == []


def test_given_split_through_inferred_column_is_an_error():
    with pytest.raises(InputError, match=r"Akte .* given split separates .* 'R7016'.* --data.group_column \"\""):
        infer_columns(TABLE.assign(Akte=RECORD_NUMBERS), np.where(INDICES < 62, "train", "test"))


def test_inferred_column_that_collapses_the_data_is_an_error():
    with pytest.raises(InputError, match=r"most images in one group.*--data.group_column"):
        infer_columns(TABLE.assign(Akte=[f"R{7000 + index // 2}" if index < 36 else "R9999" for index in INDICES]))


def infer_path_groups(template, pattern=None, splits="", patient_ids=""):
    """Return the groups of 30 patients with 4 images each, whose paths follow ``template``."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"patient": np.arange(120) // 4, "view": np.arange(120) % 4, "group": "", "split": splits})
    rows["label"] = np.where(rows["patient"] % 3, "nv", "mel")
    fields = rows.assign(
        index=rows.index,
        sparse=rows["patient"] * 3 + rows["patient"] % 2,
        side=np.array(["left", "right", "top", "bottom"])[rows["view"]],
        letter=np.array(list("LRTB"))[rows["view"]],
        number=rows.groupby("label").cumcount(),
        class_patient=rows.groupby("label").cumcount() // 4,
        name=[f"{FIRST_NAMES[patient % 12]} {LAST_NAMES[patient % 11]}" for patient in rows["patient"]],
        hash=[rng.bytes(5).hex() for _ in rows.index],
        uuid=[uuid.UUID(bytes=rng.bytes(16)) for _ in rows.index],
        day=rows.index // 5 + 1,
        batch=rows.index // 40,
        batch_number=rows.index % 40,
    )
    paths = pd.Series([template.format(**row) + ".jpg" for row in fields.to_dict("records")])
    return infer_groups(rows, paths, pd.Series(patient_ids, rows.index), pattern, [])


def assert_patient_groups(groups):
    assert pd.factorize(groups)[0].tolist() == (np.arange(120) // 4).tolist()


@pytest.mark.parametrize(
    "template",
    [
        "train/patient{patient:05}/study{view}/view1_frontal",
        "{label}/{sparse}_{side}",
        "{sparse}{letter}",
        "P{patient}_visit{view}_2",
        "{label}/{name}/{hash}",
        "{label}/{class_patient}/{view}",
        "{label}/{class_patient}_{view}",
        "{side}/{patient:03}",
        "{side}_{patient}",
        "{index}_K{patient}",
        "SOB_B-14-{sparse}AB-40-00{view}",
        "2020-03-{day:02}/Fall {patient} ({view})",
    ],
)
def test_patient_in_path_is_inferred(template):
    assert_patient_groups(infer_path_groups(template))


@pytest.mark.parametrize(
    "template",
    [
        "IMG_{index:04}",
        "{label}/{label} ({number})",
        "{label}/{number:04}",
        "{label}.{number}",
        "{number}_{label}",
        "{label}/img_{number}_resized",
        "batch{batch}/{batch_number:04}",
        "{hash}",
        "{hash:.1}/{hash}",
        "{uuid}",
        "IMG_202003{day:02}_10{view}{sparse:03}",
        "2020-03-{day:02}/{hash}",
        "{side}/{hash}",
    ],
)
def test_path_without_patient_gives_no_groups(template):
    assert (infer_path_groups(template) == "").all()


def test_prefix_of_another_naming_scheme_is_no_group():
    names = [f"person{index // 2}_virus_{index}" for index in range(80)]
    names += [f"{prefix}-{index // 2:04}-000{index % 2}" for prefix in ("IM", "NORMAL2-IM") for index in range(40)]
    rows = pd.DataFrame({"label": np.repeat(["pneumonia", "normal"], 80), "group": "", "split": ""})
    groups = infer_groups(rows, pd.Series(names) + ".jpeg", pd.Series("", rows.index), None, [])
    assert pd.factorize(groups)[0].tolist() == (np.arange(160) // 2).tolist()


def test_group_pattern_overrules_inference():
    assert (infer_path_groups("patient{patient}/{view}", "") == "").all()
    assert_patient_groups(infer_path_groups("{hash}x{patient}y", r"x(\d+)y"))
    for pattern, message in (("(", "not a regular expression"), ("case", "does not match")):
        with pytest.raises(InputError, match=message):
            infer_path_groups("patient{patient}/{view}", pattern)


def test_given_split_through_path_group_is_an_error():
    with pytest.raises(InputError, match=r"given split separates .* 'patient22'.*--data.group_pattern"):
        infer_path_groups("patient{patient}/{view}", splits=np.where(np.arange(120) < 90, "train", "test"))


def test_dicom_patient_ids_are_groups_unless_all_are_equal():
    assert_patient_groups(infer_path_groups("{hash}", patient_ids=(np.arange(120) // 4).astype(str)))
    assert (infer_path_groups("{hash}", patient_ids="ANONYMOUS") == "").all()
