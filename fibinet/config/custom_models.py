"""Hashes the code of a custom model, which is part of that model's identity."""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

from fibinet.hashing import compute_fingerprint


def hash_model_code(kind: str) -> str | None:
    """Return the code hash of the imported custom model `module:Class`; None for a built-in one."""
    module_name, separator, _ = kind.partition(":")
    return _hash_module(sys.modules[module_name]) if separator else None


@cache  # The hash must describe the code that this process imported, even after a later edit.
def _hash_module(module: ModuleType) -> str:
    """Hash `module` and the user's modules that it imports, without comments and formatting."""
    path = Path(str(module.__file__))
    import_root = path.parents[module.__name__.count(".") + (path.stem == "__init__")]
    top_level_name = module.__name__.partition(".")[0]
    sources: dict[str, str] = {}
    pending_names = [module.__name__]
    while pending_names:
        name = pending_names.pop()
        package_name = name.partition(".")[0]
        is_library = package_name == "fibinet" or import_root.name == "site-packages"
        if name in sources or (is_library and package_name != top_level_name):
            continue
        if parent_name := name.rpartition(".")[0]:
            pending_names.append(parent_name)
        base_path = import_root.joinpath(*name.split("."))
        candidates = {base_path / "__init__.py": name, base_path.with_suffix(".py"): parent_name}
        if source_path := next(filter(Path.is_file, candidates), None):
            tree = ast.parse(source_path.read_bytes(), source_path)
            sources[name] = ast.unparse(tree)
            pending_names.extend(_list_imports(tree, candidates[source_path]))
    return compute_fingerprint(sorted(sources.items()))


def _list_imports(tree: ast.Module, package_name: str) -> Iterator[str]:
    """Yield the absolute name of everything that `tree` imports and that may be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package_name or not node.level):
            parent_name = resolve_name("." * node.level + (node.module or ""), package_name)
            yield from (f"{parent_name}.{alias.name}" for alias in node.names)
