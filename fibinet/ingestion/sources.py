"""Lists the raw files at a source: a file, a directory, a glob, or the same on S3."""

import glob
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NoReturn

from fibinet import s3
from fibinet.config.schema import matches_glob
from fibinet.errors import FibinetError
from fibinet.ingestion.digests import get_file_signature
from fibinet.ingestion.partitions import get_natural_sort_key

_IGNORED_PATTERNS = (
    *("readme*", "licen[cs]e*", "*.md", "*.crc", "*.tmp", "*.part"),
    *("~$*", "thumbs.db", "*_$folder$"),
)


class EmptySourceError(FibinetError):
    """The source exists, but holds no data files."""


@dataclass(frozen=True)
class RawFile:
    """A file at the source.

    Attributes:
        signature: Changes whenever the contents do.
        fetch: Copies the file to the given path.
        path: Where the file can be read without fetching it, if it is local.
    """

    signature: str
    fetch: Callable[[Path], object]
    path: Path | None = None


def list_source(location: str, root: Path) -> dict[str, RawFile]:
    """Return the data files at `location`, by the names that they get under `data/`.

    Args:
        location: The value of `logs.path`.
        root: The directory that a relative `location` starts from.
    """
    files = _list_s3(location) if s3.is_url(location) else _list_local(location, root)
    if not files:
        raise EmptySourceError(f"There are no log files at {location}.")
    return {name: files[name] for name in sorted(files, key=get_natural_sort_key)}


def list_data_files(directory: Path) -> dict[str, Path]:
    """Return the data files under `directory`, by relative path, in natural order."""
    files = {}
    if directory.exists():
        for parent, subdirectories, names in os.walk(
            directory, onerror=_raise_error, followlinks=True
        ):
            subdirectories[:] = [name for name in subdirectories if not _is_hidden(name)]
            for path in (Path(parent, name) for name in names):
                files[path.relative_to(directory).as_posix()] = path
    names = sorted(filter(is_data_file, files), key=get_natural_sort_key)
    return {name: files[name] for name in names}


def _raise_error(error: OSError) -> NoReturn:
    raise error


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))


def is_data_file(name: str) -> bool:
    """Return False for hidden files, markers such as _SUCCESS, notes, and unfinished uploads."""
    path = PurePosixPath(name)
    is_ignored = any(matches_glob(path.name, pattern) for pattern in _IGNORED_PATTERNS)
    return not is_ignored and not any(map(_is_hidden, path.parts))


def _split_glob(location: str) -> tuple[str, str]:
    """Split `location` before its first component with a wildcard."""
    components = location.split("/")
    fixed = list(takewhile(lambda component: not glob.has_magic(component), components))
    return "/".join(fixed), "/".join(components[len(fixed) :])


def _list_local(location: str, root: Path) -> dict[str, RawFile]:
    path = root / Path(location).expanduser()
    if path.is_dir():
        paths = list_data_files(path)
    elif path.is_file():
        paths = {path.name.lstrip("._"): path}
    else:
        prefix, pattern = _split_glob(location)
        directory = root / Path(prefix).expanduser()
        if not pattern or not directory.is_dir():
            raise FibinetError(f"The path of the logs, {location}, does not exist.")
        matches = {
            match.relative_to(directory).as_posix(): match for match in directory.glob(pattern)
        }
        paths = {
            name: match for name, match in matches.items() if match.is_file() and is_data_file(name)
        }
    return {
        name: RawFile(get_file_signature(path), partial(shutil.copyfile, path), path)
        for name, path in paths.items()
    }


def _list_s3(url: str) -> dict[str, RawFile]:
    prefix, pattern = _split_glob(url.removeprefix("s3://"))
    prefix, filesystem = prefix.rstrip("/"), s3.open_filesystem()
    with s3.translate_errors(url):
        objects = filesystem.find(prefix, detail=True)

    def download(key: str, path: Path) -> None:
        with s3.translate_errors(f"s3://{key}"):
            filesystem.get_file(key, str(path))

    keys: dict[str, str] = {}
    for key, details in objects.items():
        if key.endswith("/") or details["type"] != "file":
            continue
        # Keys may hold `//`, which a path cannot. PurePosixPath collapses it.
        relative_key = key.removeprefix(prefix).lstrip("/") or PurePosixPath(key).name.lstrip("._")
        path = PurePosixPath(relative_key)
        if is_data_file(name := str(path)) and (not pattern or path.full_match(pattern)):
            if name in keys:
                raise FibinetError(
                    f"s3://{keys[name]} and s3://{key} would both be stored as data/{name}. "
                    "Rename one of them."
                )
            keys[name] = key
    # Some tools mark a directory with an empty object that has the directory's name.
    directories = {str(parent) for name in keys for parent in PurePosixPath(name).parents}
    return {
        name: RawFile(objects[key]["ETag"], partial(download, key))
        for name, key in keys.items()
        if name not in directories or objects[key]["size"]
    }
