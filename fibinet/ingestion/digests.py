"""MD5 digests of raw files, which are computed again only for files that changed."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from fibinet.console import track_progress
from fibinet.filesystem import read_json, write_json
from fibinet.parallel import map_in_threads


def compute_digest(path: Path) -> str:
    """Return the MD5 of a file, which is also the file's name in DVC's cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def get_file_signature(path: Path) -> str:
    """Return a string that changes whenever the file's contents do."""
    # The ctime cannot be set, so it reveals a replacement that kept the size and the mtime.
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


class DigestCache:
    """Maps each path to its signature and digest. With a `record_path`, it persists."""

    def __init__(self, record_path: Path | None = None) -> None:
        self._record_path = record_path
        self._entries: dict[str, list[str]] = {}
        if record_path and record_path.exists():
            self._entries = read_json(record_path)

    def get_digest(self, path: Path) -> str:
        """Return the file's digest, and read the file only if its signature changed."""
        signature, entry = get_file_signature(path), self._entries.get(str(path))
        if not entry or entry[0] != signature:
            entry = self._entries[str(path)] = [signature, compute_digest(path)]
        return entry[1]

    def get_digests(self, paths: list[Path]) -> list[str]:
        """Return the digest of each file, computing the missing ones in parallel."""
        digests = map_in_threads(self.get_digest, paths, os.process_cpu_count() or 1)
        return list(track_progress(digests, "Hashing", "files", total=len(paths)))

    def set_digest(self, path: Path, digest: str) -> None:
        """Record the digest of a file that was moved or linked, which changes its signature."""
        self._entries[str(path)] = [get_file_signature(path), digest]

    def save(self, paths: Iterable[Path]) -> None:
        """Store the entries of `paths`."""
        if self._record_path:
            write_json(self._record_path, {str(path): self._entries[str(path)] for path in paths})
