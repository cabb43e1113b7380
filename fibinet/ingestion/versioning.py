"""Versions the archive in `data.dvc`, and reads from and prunes DVC's local cache."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo
from dvc_data.hashfile.hash_info import HashInfo

from fibinet.config.loading import read_yaml
from fibinet.console import format_count
from fibinet.errors import FibinetError
from fibinet.filesystem import read_json, replace_atomically
from fibinet.ingestion.archive import INDEX_NAME, Archive
from fibinet.ingestion.digests import DigestCache, compute_digest
from fibinet.ingestion.sources import is_data_file, list_data_files
from fibinet.project import Project

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataVersion:
    """The contents of `data.dvc`."""

    md5: str
    file_count: int


@contextmanager
def open_data_repository(project: Project) -> Iterator[DataRepository]:
    """Open the project's DVC repository, and report DVC's errors as `FibinetError`."""
    try:
        with Repo(str(project.root)) as repo:
            repo.scm_context.quiet = True
            yield DataRepository(project, repo)
    except DvcException as error:
        raise FibinetError(f"DVC could not version the logs: {error}") from error


class DataRepository:
    """DVC's view of `data/`."""

    def __init__(self, project: Project, repo: Repo) -> None:
        self._project, self._repo = project, repo
        self._cache_directory = Path(repo.cache.local.path)

    def read_version(self) -> DataVersion | None:
        """Return the version in `data.dvc`, if there is one."""
        if not self._project.data_dvc_path.exists():
            return None
        output = read_yaml(self._project.data_dvc_path)["outs"][0]
        return DataVersion(output["md5"], output["nfiles"])

    def open_archive(self) -> Archive:
        """Open the archive, after restoring it from DVC if `data/` is empty or lost its index."""
        directory, version = self._project.data_directory, self.read_version()
        if not version or (directory / INDEX_NAME).exists():
            return Archive.open(directory)
        if not list_data_files(directory):
            with suppress(DvcException):  # `check_nothing_is_lost` reports what is still missing.
                has_remote = self._repo.config["core"].get("remote")
                restore = self._repo.pull if has_remote else self._repo.checkout
                restore(targets=[str(self._project.data_dvc_path)])
        listing = self._read_listing(self._get_object_path(version.md5))
        if INDEX_NAME in listing:
            self.restore_file(listing[INDEX_NAME], directory / INDEX_NAME)
        archive = Archive.open(directory)
        if listing and not archive.deliveries:  # Release 0.1 kept no index.
            names = filter(is_data_file, listing)
            archive.add_delivery({name: listing[name] for name in names}, received_at=None)
        return archive

    def check_nothing_is_lost(self) -> None:
        """Refuse to overwrite a `data.dvc` that lists files which this clone does not have."""
        version, directory = self.read_version(), self._project.data_directory
        if not version or self._get_object_path(version.md5).exists():
            return
        if (directory / INDEX_NAME).exists() and self._project.digests_path.exists():
            return  # This clone wrote the archive, and only its cache is gone.
        file_count = sum(path.is_file() for path in directory.rglob("*"))
        index_count = 0 if (directory / INDEX_NAME).exists() else 1
        if file_count + index_count < version.file_count:
            raise FibinetError(
                f"data.dvc lists {format_count(version.file_count, 'file')}, and data/ has "
                f"{file_count:,}. Run `dvc pull data.dvc`, or delete data.dvc to start again."
            )

    def restore_file(self, md5: str, path: Path) -> bool:
        """Copy the object `md5` from the cache to `path`. Return False if it is not intact."""
        object_path = self._get_object_path(md5)
        if not object_path.exists() or compute_digest(object_path) != md5:
            return False
        with replace_atomically(path) as temp_path:
            shutil.copyfile(object_path, temp_path)
        return True

    def commit_archive(self, archive: Archive, digest_cache: DigestCache) -> DataVersion:
        """Record the archive in `data.dvc`, and return its version."""
        paths = [archive.get_path(version) for version in archive.versions]
        digests = dict(zip(paths, digest_cache.get_digests(paths), strict=True))
        sizes = {path: path.stat().st_size for path in paths}
        # DVC would hash each new file again, and miss a change that kept the size and the mtime.
        hashes = [(str(path), HashInfo("md5", md5), None) for path, md5 in digests.items()]
        self._repo.state.save_many(hashes, self._repo.fs)
        self._repo.add(str(archive.directory))
        for path, md5 in digests.items():  # With a `cache.type` of links, DVC replaced the files.
            if path.stat().st_size == sizes[path]:
                digest_cache.set_digest(path, md5)
        digest_cache.save(paths)
        version = self.read_version()
        assert version is not None
        return version

    def prune_cache(
        self, select_expired: Callable[[dict[str, str]], Iterable[str]], archive: Archive
    ) -> None:
        """Delete objects from the cache, unless other projects may share it.

        Args:
            select_expired: Receives the listing of each cached directory, which maps relative
                paths to digests, and returns the digests to delete.
            archive: Its expired files are deleted too, and its other files are always kept.
        """
        if not self._cache_directory.resolve().is_relative_to(self._project.root.resolve()):
            logger.warning(
                "DVC's cache.dir (%s) is outside the project and may serve other clones, so "
                "expired logs stay in it. `dvc gc --workspace --projects DIR...` removes them.",
                self._repo.cache.local_cache_dir,
            )
            return
        digests = {md5 for digests in archive.expired.values() for md5 in digests}
        for listing_path in self._cache_directory.glob("*/*.dir"):
            digests.update(select_expired(self._read_listing(listing_path)))
        for md5 in digests - {version.md5 for version in archive.versions}:
            self._get_object_path(md5).unlink(missing_ok=True)

    def _get_object_path(self, md5: str) -> Path:
        return Path(self._repo.cache.local.oid_to_path(md5))

    def _read_listing(self, path: Path) -> dict[str, str]:
        entries = read_json(path) if path.exists() else []
        return {entry["relpath"]: entry["md5"] for entry in entries}
