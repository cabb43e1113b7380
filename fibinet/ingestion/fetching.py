"""Copies new and changed files from the source into the archive."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fibinet.config.schema import Schema
from fibinet.console import format_count, track_progress
from fibinet.errors import FibinetError
from fibinet.filesystem import read_json, remove_path, write_json
from fibinet.ingestion.archive import Archive
from fibinet.ingestion.digests import DigestCache, compute_digest
from fibinet.ingestion.sources import EmptySourceError, RawFile, list_source
from fibinet.parallel import map_in_threads
from fibinet.project import Project

logger = logging.getLogger(__name__)

_DOWNLOAD_THREAD_COUNT = 8


def fetch_new_files(
    project: Project, archive: Archive, schemas: Sequence[Schema], digest_cache: DigestCache
) -> None:
    """Fetch the files at `logs.path` that changed since the last fetch. Nothing is deleted.

    Args:
        project: The project.
        archive: Its index must match `data/`. The caller registers the fetched files.
        schemas: The project's schema, then those of its champions. A file must match one of them.
        digest_cache: Receives the digests of the fetched files.
    """
    source = _list_matching_files(project, schemas, is_first_fetch=not archive.versions)
    record_path, current = project.fetch_record_path, archive.get_current_versions()
    # Each record is the signature at the source, then the digest of what was fetched.
    records: dict[str, list[str]] = read_json(record_path) if record_path.exists() else {}
    records = {name: record for name, record in records.items() if name in source}

    def is_up_to_date(name: str) -> bool:
        signature, md5 = records.get(name, ["", ""])
        is_stored = name in current and (current[name].md5 == md5 or _is_legacy_record(md5))
        return signature == source[name].signature and (is_stored or archive.is_expired(name, md5))

    names = [name for name in source if not is_up_to_date(name)]
    # Downloads go to data/'s file system, so that moving them is atomic.
    download_directory = archive.directory / ".downloads"

    def download(index: int) -> str:
        source[names[index]].fetch(download_directory / str(index))
        return compute_digest(download_directory / str(index))

    remove_path(download_directory)
    download_directory.mkdir(parents=True)
    digests = map_in_threads(download, range(len(names)), _DOWNLOAD_THREAD_COUNT)
    try:
        for index, md5 in enumerate(track_progress(digests, "Fetching", "files", total=len(names))):
            name, path = names[index], archive.directory / names[index]
            is_unchanged = name in current and current[name].md5 == md5
            if is_unchanged or archive.is_expired(name, md5):
                (download_directory / str(index)).unlink()
            else:
                if name in current:
                    _move_file(path, archive.directory / current[name].archived_path)
                _move_file(download_directory / str(index), path)
                digest_cache.set_digest(path, md5)
            records[name] = [source[name].signature, md5]
    finally:
        write_json(record_path, records)
    remove_path(download_directory)


def _is_legacy_record(digest: str) -> bool:
    """Release 0.1 recorded a file signature, which has hyphens, in place of the digest."""
    return "-" in digest


def _list_matching_files(
    project: Project, schemas: Sequence[Schema], is_first_fetch: bool
) -> dict[str, RawFile]:
    location, schema = project.params.logs.path, schemas[0]
    try:
        files = list_source(location, project.root)
    except EmptySourceError as error:
        if is_first_fetch:
            raise
        logger.warning("%s The archive in data/ is used as it is.", error)
        return {}
    if is_first_fetch and not any(
        schema.matches_file(name) and schema.can_be_log(name) for name in files
    ):
        raise FibinetError(
            f"None of the {format_count(len(files), 'file')} at {location} is a log that matches "
            f"schema.files ({schema.files})."
        )
    return {
        name: file
        for name, file in files.items()
        if any(candidate.matches_file(name) for candidate in schemas)
    }


def _move_file(path: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    path.replace(destination)
