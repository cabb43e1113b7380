"""Atomic writes, file locks, and JSON documents with a format version."""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fibinet.errors import FibinetError

logger = logging.getLogger(__name__)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, and rename it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{path.name}.partial")
    backup_path = path.with_name(f".{path.name}.old")
    remove_path(temp_path)
    remove_path(backup_path)
    try:
        yield temp_path
        if path.is_dir():  # A directory cannot be renamed over another.
            path.replace(backup_path)
        temp_path.replace(path)
    finally:
        remove_path(temp_path)
        remove_path(backup_path)


@contextmanager
def acquire_lock(path: Path) -> Iterator[None]:
    """Hold the lock file `path`, waiting for it if necessary. A killed process releases it."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.info("Another process is running `%s` in this project. Waiting for it.", path.name)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_durably(path: Path, data: bytes) -> None:
    """Write `data`, and flush it to the disk."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    """Replace the file at `path` atomically with UTF-8 `text`."""
    with replace_atomically(path) as temp_path:
        write_durably(temp_path, text.encode())


def format_json(value: object) -> str:
    """Serialize `value` as indented JSON that ends with a newline."""
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, value: object) -> None:
    """Replace the file at `path` atomically with `value` as JSON."""
    write_text(path, format_json(value))


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write each of `files` under its name in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (directory / name).write_bytes(data)


def read_files(directory: Path, pattern: str = "*") -> dict[str, bytes]:
    """Return the contents of the files in `directory` that match `pattern`, by name."""
    return {path.name: path.read_bytes() for path in sorted(directory.glob(pattern))}


def read_json(path: Path, made_by: str | None = None) -> Any:
    """Parse a JSON file. `made_by` is the subcommand to suggest if the file does not exist."""
    if made_by and not path.exists():
        raise FibinetError(f"{path} does not exist yet. Run `fibinet {made_by}` or `dvc repro`.")
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise FibinetError(f"{path} is not valid JSON: {error}.") from error


def check_format_version(
    document: dict[str, Any], max_version: int, source: object
) -> dict[str, Any]:
    """Return a stored document without its `format` key, or refuse one from a later release.

    Args:
        document: Parsed JSON with an integer `format`.
        max_version: The highest format that this release reads.
        source: Names the document in the error message.
    """
    if document["format"] > max_version:
        raise FibinetError(
            f"{source} has format {document['format']}, and this release reads up to "
            f"{max_version}. Upgrade fibinet."
        )
    return {key: value for key, value in document.items() if key != "format"}
