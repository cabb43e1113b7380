"""Short, stable hashes of values and of source code."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parent
_SOURCE_SUFFIXES = (".py", ".html", ".css")


def compute_fingerprint(value: object) -> str:
    """Hash `repr(value)`. Fingerprints are stored, so this definition must not change."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def hash_code(*packages: str) -> str:
    """Hash the source of these subpackages of fibinet; by default, of all that stages run.

    Installed code is outside the project, so DVC can detect a change only through this hash.
    """
    directories = [_PACKAGE_DIRECTORY / package for package in packages] or [_PACKAGE_DIRECTORY]
    return hash_files(
        path
        for directory in directories
        for path in directory.rglob("*", recurse_symlinks=True)
        if path.suffix in _SOURCE_SUFFIXES and path.parent.name != "flows"
    )


def hash_files(paths: Iterable[Path]) -> str:
    """Hash the files' contents only, so that a checkout and a wheel of one commit agree."""
    digests = {hashlib.sha256(path.read_bytes()).digest() for path in paths}
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
