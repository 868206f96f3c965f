"""The digest of the user's Python code, so that an edit invalidates caches and finished runs."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from noisyderm.errors import InputError
from noisyderm.io.array_cache import compute_digest

_BUILTIN_PACKAGES = ("cli", "datamodules", "lightning_modules", "losses", "noisyderm", "studies")
_LIBRARY_PATHS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def _find_user_file(name: str) -> Path | None:
    """Return the source file of a user's module, without importing it: the user's code may import it lazily."""
    package, *submodules = name.split(".")
    try:
        if package in _BUILTIN_PACKAGES or (spec := find_spec(package)) is None:
            return None
    except (ImportError, ValueError):
        return None
    if submodules:
        stems = [Path(directory).joinpath(*submodules) for directory in spec.submodule_search_locations or ()]
        files = [file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py"))]
    else:
        files = [Path(spec.origin or "")]
    sources = (file for file in files if file.suffix == ".py" and not any(map(file.is_relative_to, _LIBRARY_PATHS)))
    return next(filter(Path.is_file, sources), None)


def _list_imports(name: str, path: Path, tree: ast.AST) -> Iterable[str]:
    name_parts = [*name.split("."), "__init__"] if path.stem == "__init__" else name.split(".")
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = [*(name_parts[: -node.level] if node.level else []), *filter(None, [node.module])]
            yield ".".join(source)
            yield from (".".join([*source, alias.name]) for alias in node.names)


def hash_user_code(modules: Iterable[str]) -> str:
    """Hash the user's modules among the loaded ``modules``, and the user's modules that they import; "" if none.

    Comments and formatting do not affect the digest.
    """
    sources: dict[str, str] = {}
    pending = [name for name in modules if name in sys.modules]
    while pending:
        name = pending.pop()
        if name and name not in sources and (path := _find_user_file(name)):
            try:
                tree = ast.parse(path.read_bytes())
            except SyntaxError as error:
                raise InputError(f"{path}, line {error.lineno}: {error.msg}") from error
            sources[name] = ast.unparse(tree)
            pending += _list_imports(name, path, tree)
    return compute_digest(sources) if sources else ""
