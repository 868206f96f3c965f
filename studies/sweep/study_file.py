"""A study file: a base config and axes, expanded into trials."""

import copy
import inspect
import itertools
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lightning_modules import NoisyClassifier
from lightning_modules.checkpoints import DEFAULT_MODEL
from noisyderm.errors import InputError
from studies.attack.record import AttackSettings
from studies.runs.settings import Config
from studies.yaml_files import normalize_yaml

MAX_TRIALS = 10_000

Selection = dict[str, list[str]]  # labels by axis

_KEYS = ("base", "set", "axes", "attack", "slurm")


def _read_mapping(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(normalize_yaml(path.read_bytes()))
    except (yaml.YAMLError, ValueError) as error:  # `!!int abc` raises a ValueError
        raise InputError(f"{path} cannot be read: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a mapping of keys to values")
    return content


def _convert_to_node(value: Any, key: str) -> Config:
    if not isinstance(value, str | dict | None):
        raise InputError(f"{key} cannot be set: expected a mapping or a class, not the single value {value!r}")
    return {"class_path": value} if isinstance(value, str) else value or {}


def _change_model_class(base: Config, model: Config) -> Config:
    """Return ``model`` with the base settings that all model classes have, as on the command line."""
    kept = base.get("init_args", {} if "class_path" in base else base)
    # If the base names no class, a setting that NoisyClassifier lacks can only be meant for the other classes.
    if model["class_path"] == DEFAULT_MODEL or base.get("class_path") not in (None, DEFAULT_MODEL, model["class_path"]):
        kept = {name: value for name, value in kept.items() if name in inspect.signature(NoisyClassifier).parameters}
    return model | {"init_args": kept | model.get("init_args", {})}


def _is_class_node(path: list[str], base: Any) -> bool:
    """Return whether a mapping at ``path`` holds a class's arguments, and is not one value such as a noise matrix."""
    has_class = isinstance(base, str) or (isinstance(base, dict) and "class_path" in base)
    return has_class or len(path) == 1 or path == ["model", "optimizer"]  # these have a default class


def set_node(config: Config, key: str, value: Any) -> None:
    """Set a dotted key. Arguments without a ``class_path`` update the base node; any other value replaces it."""
    path = [name for name in key.split(".") if name != "init_args"] or [key]
    *parents, name = path
    node = config
    for parent in parents:
        node[parent] = _convert_to_node(node.get(parent), key)
        node = node[parent]
        if "class_path" in node or "init_args" in node:
            node["init_args"] = _convert_to_node(node.get("init_args"), key)
            node = node["init_args"]
    if key == "model" and not value:
        value = DEFAULT_MODEL
    if isinstance(value, dict) and "class_path" not in value and _is_class_node(path, node.get(name)):
        node[name] = _convert_to_node(node.get(name), key)
        for argument, setting in value.items():
            if argument == "dict_kwargs":
                node[name][argument] = node[name].get(argument, {}) | setting
            else:
                set_node(config, f"{key}.{argument}", setting)
        return
    if key == "model":
        value = _change_model_class(_convert_to_node(node.get(name), key), _convert_to_node(value, key))
    node[name] = copy.deepcopy(value)


def _label_values(key: str, values: Any) -> dict[str, Any]:
    if not values or not isinstance(values, dict | list) or "class_path" in values:
        raise InputError(f"The axis {key} must be a list of values, or a mapping from names to values")
    if isinstance(values, dict):
        return {str(label): value for label, value in values.items()}
    if any(isinstance(value, dict) for value in values) or len(set(map(str, values))) < len(values):
        raise InputError(f"The axis {key} needs a name for each value, and no duplicate value")
    return {str(value): value for value in values}


class TrialSpec(NamedTuple):
    labels: dict[str, str]  # by axis
    config: Config
    attack: AttackSettings | None


class Study(NamedTuple):
    name: str
    trials: list[TrialSpec]
    slurm: dict[str, Any]


def _match_labels(axis: dict[str, Any], requested: Any) -> list[str]:
    """Return the axis labels that ``requested`` names. YAML has parsed some: 0.10 as 0.1, and no as False."""
    names = []
    for value in requested if isinstance(requested, list) else [requested]:
        plain = [name for name in axis if re.fullmatch(r"[\w.+~]+", name) and not isinstance(value, str)]
        names += [name for name in plain if repr(yaml.safe_load(name)) == repr(value)] or [str(value)]
    return names


def _parse_attack(section: Any, axes: dict[str, dict[str, Any]]) -> tuple[list[Selection], AttackSettings | None]:
    if section is None:
        return [], None
    try:
        settings = AttackSettings(**{key: value for key, value in section.items() if key != "cells"})
        selections = [
            {axis: _match_labels(axes.get(axis, {}), labels) for axis, labels in selection.items()}
            for selection in section.get("cells", [{}])
        ]
    except (TypeError, AttributeError) as error:
        raise InputError(f"attack takes cells (a list of mappings), subset, seed and epsilons: {error}") from error
    for axis, labels in (item for selection in selections for item in selection.items()):
        if unknown := [label for label in labels if label not in axes.get(axis, ())]:
            raise InputError(f"attack.cells names {axis}: {unknown[0]}, which is on no axis")
    return selections, settings


def read_study(path: Path) -> Study:
    content = _read_mapping(path)
    if unknown := [key for key in content if key not in _KEYS]:
        raise InputError(f"{path} has the key {unknown[0]!r}; a study file takes {', '.join(_KEYS)}")
    if not isinstance(content.get("base"), str) or not isinstance(content.get("axes"), dict):
        raise InputError(f"{path} needs base (a config's path) and axes (a mapping from config keys to values)")
    for key in ("set", "slurm"):
        if not isinstance(content.get(key), dict | None):
            raise InputError(f"In {path}, {key} must be a mapping: one `key: value` a line, without dashes")
    base = _read_mapping(path.parent / content["base"])
    for key, value in (content.get("set") or {}).items():
        set_node(base, key, value)
    axes = {key: _label_values(key, values) for key, values in content["axes"].items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_TRIALS:
        raise InputError(f"{path} has {count:,} trials, and the limit is {MAX_TRIALS:,}")
    selections, attack = _parse_attack(content.get("attack"), axes)
    trials = []
    for combination in itertools.product(*axes.values()):
        labels = dict(zip(axes, combination, strict=True))
        config = copy.deepcopy(base)
        for key in sorted(axes, key=lambda key: key.count(".")):  # a class before its arguments
            set_node(config, key, axes[key][labels[key]])
        is_attacked = any(all(labels[axis] in selection[axis] for axis in selection) for selection in selections)
        trials.append(TrialSpec(labels, config, attack if is_attacked else None))
    return Study(path.stem, trials, content.get("slurm") or {})
