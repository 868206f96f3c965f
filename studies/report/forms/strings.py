"""The titles and captions in strings.toml."""

import tomllib
from pathlib import Path

_TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
METRIC_TITLES: dict[str, str] = _TABLES["metric_titles"]
METRIC_DEFINITIONS: dict[str, str] = _TABLES["metric_definitions"]
ATTACK_NAMES: dict[str, str] = _TABLES["attack_names"]
CAPTIONS: dict[str, str] = _TABLES["captions"]
CURVES: dict[str, dict[str, str]] = _TABLES["curves"]
