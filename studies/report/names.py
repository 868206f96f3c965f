"""Readable names for the runs' data sets, methods and noise settings. Equal names mean equal settings."""

from collections import Counter, defaultdict
from pathlib import PurePath

from studies.report.run import Run
from studies.runs.settings import SEED, is_nested_key

_NOISE = "data.noise"
_GIVEN_LABELS = "data.label_column"  # selects the noise, if the true labels are known
_TRUE_LABELS = "data.true_label_column"
_BUILTIN_DATA = {"datamodules.ISIC2018DataModule": "ISIC 2018", "datamodules.DemoDataModule": "synthetic lesions"}


def _get_short_and_long_name(run: Run) -> tuple[str, str]:
    data = run.config["data"]
    settings = data.get("init_args", {})
    path = PurePath(settings.get("table") or settings.get("root") or data["class_path"])
    if name := _BUILTIN_DATA.get(data["class_path"]):
        return name, f"{name} in {path.name}" if "root" in settings else name
    return path.name, f"{path.parent.name}/{path.name}"


def name_datasets(identities: dict[Run, str]) -> dict[Run, str]:
    """Name each run's data after its table or directory. Two runs share a name only if they share the identity."""
    pairs = defaultdict(list)
    for run, identity in identities.items():
        pairs[identity].append(_get_short_and_long_name(run))
    candidates = {}
    for identity, run_pairs in pairs.items():
        candidates[identity] = [" or ".join(list(dict.fromkeys(names))[:3]) for names in zip(*run_pairs, strict=True)]
    use_counts = Counter(name for pair in candidates.values() for name in set(pair))
    versions = Counter[str]()
    names = {}
    for identity, (short, long) in candidates.items():
        versions[short] += 1
        unique_names = (name for name in (short, long) if use_counts[name] == 1)
        names[identity] = next(unique_names, f"{short} (version {versions[short]})")
    return {run: names[identity] for run, identity in identities.items()}


def _select_keys(run: Run, values: dict[str, str], of_noise: bool) -> dict[str, str]:
    """Return the entries that describe the noise if ``of_noise``, and otherwise those that describe the method."""
    noise_keys = (_NOISE, _GIVEN_LABELS, "labels of") if _TRUE_LABELS in run.result.settings else (_NOISE,)
    return {key: value for key, value in values.items() if key != SEED and is_nested_key(key, *noise_keys) == of_noise}


def _collect_settings(run: Run, dataset: str, labelled_dataset: str) -> dict[str, str]:
    settings = {key: str(value) for key, value in (run.result.settings | run.result.user_files).items()}
    settings |= {"on": dataset, "labels of": labelled_dataset} if _TRUE_LABELS in settings else {"on": labelled_dataset}
    return settings | ({"release": "0.1.0"} if run.result.legacy_defect else {})


def _find_varying_keys(settings: list[dict[str, str]]) -> set[str]:
    return {key for key in set().union(*settings) if len({values.get(key) for values in settings}) > 1}


def _format_base_name(run: Run, of_noise: bool) -> str:
    parts = [
        label if axis in (_NOISE, _GIVEN_LABELS, "model", "model.loss") else f"{axis.rpartition('.')[2]} {label}"
        for axis, label in _select_keys(run, run.labels, of_noise).items()
    ]
    return ", ".join(parts) or (run.result.noise.name if of_noise else run.result.loss)


def _name_runs(all_settings: dict[Run, dict[str, str]], of_noise: bool) -> list[str]:
    """Name each run's method or noise, and append the settings that distinguish runs of the same name."""
    names = [_format_base_name(run, of_noise) for run in all_settings]
    settings = [_select_keys(run, values, of_noise) for run, values in all_settings.items()]
    settings_by_name = defaultdict(list)
    for name, values in zip(names, settings, strict=True):
        settings_by_name[name].append(values)
    always_shown = set()
    if not of_noise and not any(run.labels for run in all_settings):  # a reader would assume that only the loss varies
        always_shown = {key for key in _find_varying_keys(settings) - {"model"} if not is_nested_key(key, "model.loss")}
    shown = {name: sorted(_find_varying_keys(group) | always_shown) for name, group in settings_by_name.items()}
    return [
        ", ".join([name, *(f"{key.partition('.')[2] or key} {values[key]}" for key in shown[name] if key in values)])
        for name, values in zip(names, settings, strict=True)
    ]


def name_methods_and_noises(datasets: dict[Run, str]) -> list[tuple[str, str]]:
    """Return each run's method and noise setting. ``datasets`` names its images with their true labels."""
    labelled_datasets = name_datasets({run: run.result.data.source_identity for run in datasets})
    settings = {run: _collect_settings(run, datasets[run], labelled_datasets[run]) for run in datasets}
    return list(zip(_name_runs(settings, of_noise=False), _name_runs(settings, of_noise=True), strict=True))
