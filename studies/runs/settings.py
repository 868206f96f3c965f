"""A config as plain data: which of its keys and of the user's files make the experiment, and names for its parts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lightning_modules.checkpoints import DEFAULT_MODEL, migrate_config
from noisyderm.io.files import DataFile, compute_file_digests
from noisyderm.io.user_code import hash_user_code

Config = dict[str, Any]

SEED = "seed_everything"
SEED_RANGE = range(2**32)
AS_GIVEN = "given labels"  # the noise of labels whose truth is unknown

_CLEAN_DATA_SETS = ("datamodules.ISIC2018DataModule", "datamodules.DemoDataModule")

_KEYS = yaml.safe_load(Path(__file__).with_name("config_keys.yaml").read_bytes())


def read_config(path: Path) -> Config:
    """Read and migrate a run's config.yaml."""
    return migrate_config(yaml.load(path.read_bytes(), yaml.CSafeLoader))


def is_nested_key(key: str, *parents: str) -> bool:
    return any(key == parent or key.startswith(parent + ".") for parent in parents)


def _flatten_node(node: Any, key: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(node, dict):
        yield key, node
    elif "class_path" in node:
        yield key, node["class_path"]
        yield from _flatten_node({**node.get("init_args", {}), **node.get("dict_kwargs", {})}, key)
    else:
        for name, value in node.items():
            yield from _flatten_node(value, f"{key}.{name}" if key else name)


def get_experiment_settings(config: Config) -> dict[str, Any]:
    """Return the settings that decide the result, with keys spelt as on the command line."""
    settings = {key: value for key, value in _flatten_node(config, "") if not is_nested_key(key, *_KEYS["operational"])}
    if settings.get("model") == DEFAULT_MODEL:
        del settings["model"]
    return {key: value for key, value in settings.items() if value or key not in _KEYS["optional"]}


def list_changed_settings(stored: Config, given: Config) -> list[str]:
    unset = dict.fromkeys(_KEYS["optional"], "none") | {"model": DEFAULT_MODEL}
    old = unset | get_experiment_settings(stored)
    new = unset | get_experiment_settings(given)
    # A setting that only one side has came with a changed class, which is listed, or with a library's release.
    return [f"{key}: {new[key]}, but the run has {old[key]}" for key in new if old.get(key, new[key]) != new[key]]


def _find_module_names(config: Config) -> Iterator[str]:
    """Yield each dotted prefix of each string, because any string may be the path of a class or function."""
    for value in walk_config(get_experiment_settings(config)):
        while isinstance(value, str) and (value := value.rpartition(".")[0]):
            yield value


def merge_file_digests(previous: dict[str, str], current: dict[str, str]) -> dict[str, str]:
    """Append the digests that changed before a resume: each version of a file has affected the run."""
    changed = [kind for kind in previous if not previous[kind].endswith(current.get(kind, ""))]
    return current | previous | {kind: f"{previous[kind]} then {current[kind]}" for kind in changed}


def hash_user_files(config: Config) -> dict[str, str]:
    """Hash the weights file, if any, and the user's code, which parsing has imported. Both decide the result."""
    weights = get_model_arguments(config).get("pretrained")
    digests = {}
    if isinstance(weights, str) and Path(weights).is_file():
        digests["weights file"] = compute_file_digests([DataFile(weights)])[0][:8]
    if code_digest := hash_user_code(_find_module_names(config)):
        digests["own code"] = code_digest[:8]
    return digests


def remove_logger(config: Config) -> Config:
    """Remove the logger's settings, which may hold an API key, from a config that will be shared."""
    return config | {"trainer": config["trainer"] | {"logger": False}}


def get_model_arguments(config: Config) -> dict[str, Any]:
    return config["model"].get("init_args", {})


def walk_config(node: Any) -> Iterator[Any]:
    """Yield ``node`` and every value nested in it, outermost first."""
    yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from walk_config(child)


def get_loss_name(config: Config) -> str:
    """Name the loss with its nested losses, inside the method's name unless that is the default."""
    default = "BCELoss" if config["data"]["init_args"].get("multi_label") else "CrossEntropyLoss"
    loss = get_model_arguments(config).get("loss", "its own loss") or default
    paths = [node["class_path"] for node in walk_config(loss) if isinstance(node, dict) and "class_path" in node]
    outer, *inner = (path.rpartition(".")[2] for path in paths or [loss])
    name = f"{outer}({', '.join(inner)})" if inner else outer
    method = config["model"]["class_path"]
    return name if method == DEFAULT_MODEL else f"{method.rpartition('.')[2]}({name})"


def get_noise_type_and_rate(config: Config) -> tuple[str, float | None]:
    noise = config["data"]["init_args"].get("noise")
    if noise is None:
        return "none", 0.0
    noise_type = noise["class_path"].rpartition(".")[2].removesuffix("Noise").lower()
    return noise_type, noise.get("init_args", {}).get("rate")


def get_noise_name(config: Config) -> str:
    noise_type, rate = get_noise_type_and_rate(config)
    data = config["data"]["init_args"]
    names = []
    if data.get("true_label_column"):  # real noise
        names.append(data["label_column"] if isinstance(data["label_column"], str) else AS_GIVEN)
    if noise_type != "none":
        names.append(noise_type if rate is None else f"{noise_type} {rate:g}")
    return " + ".join(names) or ("clean" if config["data"]["class_path"] in _CLEAN_DATA_SETS else AS_GIVEN)
