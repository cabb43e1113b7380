"""Keeps per-day results between runs, so that a night's cost follows the data that changed."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
from pydantic import TypeAdapter

from fibinet.filesystem import read_json, write_json
from fibinet.hashing import compute_fingerprint, hash_code

_get_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class ResultCache:
    """Files in `directory`, each named by a hash of its key, of `context` and of the code."""

    def __init__(self, directory: Path, context: object) -> None:
        self._directory = directory
        # Value counts hold DuckDB's hashes, which are stable only within a release.
        self._context = compute_fingerprint([context, hash_code("quality"), duckdb.__version__])
        self._used_paths = set[Path]()

    def get_path(self, key: object, suffix: str = "json") -> Path:
        """Return the file for `key`, and protect it from `prune`."""
        path = self._directory / f"{compute_fingerprint([key, self._context])}.{suffix}"
        self._used_paths.add(path)
        return path

    def get_or_compute[Result](
        self, key: object, result_type: type[Result], compute: Callable[[], Result]
    ) -> Result:
        """Return the stored result for `key`, after calling `compute` if there is none."""
        if not (path := self.get_path(key)).exists():
            write_result(path, result_type, compute)
        return read_result(path, result_type)

    def prune(self) -> None:
        """Delete the files that this run did not use."""
        for path in set(self._directory.glob("*")) - self._used_paths:
            path.unlink()


def write_result[Result](
    path: Path, result_type: type[Result], compute: Callable[[], Result]
) -> None:
    """Call `compute`, and store its result at `path` as JSON."""
    write_json(path, _get_adapter(result_type).dump_python(compute(), mode="json"))


def read_result[Result](path: Path, result_type: type[Result]) -> Result:
    """Read what `write_result` stored."""
    return _get_adapter(result_type).validate_python(read_json(path))
