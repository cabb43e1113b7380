"""The registry's storage backends: a directory, or a prefix in S3."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from fibinet.errors import FibinetError
from fibinet.filesystem import write_durably
from fibinet.s3 import Bucket


class RegistryStore(Protocol):
    """A key-value store whose keys are relative paths. A failed read raises an error."""

    def list_names(self, prefix: str) -> list[str]:
        """Return the sorted names of the keys under `prefix`, which need not exist."""

    def read_object(self, key: str) -> bytes:
        """Return the value of an existing key."""

    def write_object(self, key: str, data: bytes) -> None:
        """Create or replace a key atomically."""

    def create_object(self, key: str, data: bytes) -> bool:
        """Create a key atomically, and return False if it exists already."""

    def delete_object(self, key: str) -> None:
        """Delete a key, if it exists."""


class FileStore(RegistryStore):
    """A registry in a local or mounted directory."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def list_names(self, prefix: str) -> list[str]:
        # Unlike `Path.glob`, `iterdir` does not report an unreadable directory as empty.
        with self._translate_read_errors():
            try:
                names = [path.name for path in (self._root / prefix).iterdir()]
            except FileNotFoundError:
                if self._root.is_symlink() and not self._root.exists():
                    raise
                return []
        return sorted(name for name in names if not name.startswith("."))

    def read_object(self, key: str) -> bytes:
        with self._translate_read_errors():
            return (self._root / key).read_bytes()

    def write_object(self, key: str, data: bytes) -> None:
        with self._write_temp_file(key, data) as temp_path:
            temp_path.replace(self._root / key)

    def create_object(self, key: str, data: bytes) -> bool:
        with self._write_temp_file(key, data) as temp_path, suppress(FileExistsError):
            (self._root / key).hardlink_to(temp_path)
            return True
        return False

    def delete_object(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)
        with suppress(OSError):
            (self._root / key).parent.rmdir()

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FibinetError(f"The registry at {self._root} cannot be read: {error}.") from error

    @contextmanager
    def _write_temp_file(self, key: str, data: bytes) -> Iterator[Path]:
        directory = (self._root / key).parent
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory, prefix=".") as temp_directory:
            temp_path = Path(temp_directory, "new")
            write_durably(temp_path, data)
            yield temp_path
        # Sync the directory, or a power failure could keep an event and lose its version's files.
        descriptor = os.open(directory, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


class S3Store(RegistryStore):
    """A registry under `s3://bucket/prefix`. The server must support conditional writes."""

    def __init__(self, url: str) -> None:
        self._bucket, prefix = Bucket.from_url(url)
        self._prefix = f"{prefix}/" if prefix else ""

    def list_names(self, prefix: str) -> list[str]:
        full_prefix = f"{self._prefix}{prefix}/"
        return sorted(key.removeprefix(full_prefix) for key, _ in self._bucket.list(full_prefix))

    def read_object(self, key: str) -> bytes:
        return self._bucket.read(self._prefix + key)

    def write_object(self, key: str, data: bytes) -> None:
        self._bucket.write(self._prefix + key, data)

    def create_object(self, key: str, data: bytes) -> bool:
        return self._bucket.create(self._prefix + key, data)

    def delete_object(self, key: str) -> None:
        self._bucket.delete(self._prefix + key)
