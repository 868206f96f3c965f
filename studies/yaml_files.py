"""Normalising configs and study files, and rejecting valid YAML that would mislead or expand without bound."""

import yaml
from yaml import MappingNode, Node, ScalarNode

from noisyderm.errors import InputError

MAX_ALIASED_VALUES = 100_000  # values that aliases may add to those that are written out

_TEXT, _NULL, _MERGE, _DATE = (f"tag:yaml.org,2002:{name}" for name in ("str", "null", "merge", "timestamp"))
_SECTIONS = ("trainer", "model", "data", "wandb")


def _check_keys(node: MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, ScalarNode):
            raise InputError(f"line {line}: a key must be a scalar")
        if key.value in seen:
            raise InputError(f"line {line}: {key.value!r} is a duplicate key; YAML would drop its first value")
        seen.add(key.value)


def _normalize_node(node: Node, sizes: dict[Node, float], sections: tuple[str, ...] = ()) -> float:
    """Normalise ``node`` in place, and return its number of values with aliases expanded."""
    if node in sizes:
        return sizes[node]
    sizes[node] = float("inf")  # if it contains itself
    children = [] if isinstance(node, ScalarNode) else node.value
    if isinstance(node, ScalarNode):  # JSON escapes an emoji as a surrogate pair, which YAML does not join
        node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    if node.tag == _DATE:
        node.tag = _TEXT
    if isinstance(node, MappingNode):
        _check_keys(node)
        optional_keys = (*sections, "init_args")
        node.value = [(key, value) for key, value in node.value if value.tag != _NULL or key.value not in optional_keys]
        for key, _ in node.value:
            _normalize_node(key, sizes)
            key.tag = key.tag if key.tag == _MERGE else _TEXT
        children = [value for _, value in node.value]
    sizes[node] = 1 + sum(_normalize_node(child, sizes) for child in children)
    return sizes[node]


def normalize_yaml(source: str | bytes) -> str:
    """Return the YAML with dates and keys as strings (0.10 is not 0.1), and without empty sections."""
    try:
        root = yaml.compose(source, yaml.SafeLoader)
        if root is None:
            return ""
        sizes: dict[Node, float] = {}
        if _normalize_node(root, sizes, _SECTIONS) > len(sizes) + MAX_ALIASED_VALUES:
            raise InputError(f"its aliases expand to more than {MAX_ALIASED_VALUES:,} values")
        return yaml.serialize(root, allow_unicode=True)
    except RecursionError:
        raise InputError("it is nested too deeply") from None
