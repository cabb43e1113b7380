"""The append-only archive of raw files in `data/`.

The newest version of each file is at `data/NAME`. Earlier versions are at
`data/_archive/DELIVERY/NAME`, and `data/_archive/index.json` lists all of them. The index changes
only when a file does, so DVC skips the later stages on a night without new data.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path

from fibinet.filesystem import check_format_version, read_json, write_json
from fibinet.ingestion.digests import DigestCache
from fibinet.ingestion.manifest import Delivery
from fibinet.ingestion.partitions import get_natural_sort_key
from fibinet.ingestion.sources import list_data_files

logger = logging.getLogger(__name__)

FORMAT = 1
INDEX_NAME = "_archive/index.json"
_COMPARISON_BYTES = 1 << 20


@dataclass
class FileVersion:
    """The contents that a file had in one delivery."""

    name: str
    delivery: int
    md5: str
    is_current: bool = True
    """Whether `data/NAME` holds this version."""
    is_truncated: bool = False
    """Whether it is only the first bytes of the previous version. It is then not ingested."""
    is_simulated: bool = False
    """Whether it belongs to the demo, whose files can be recreated and so need not be kept."""

    @property
    def archived_path(self) -> str:
        return f"_archive/{self.delivery}/{self.name}"

    @property
    def path(self) -> str:
        """Relative to `data/`."""
        return self.name if self.is_current else self.archived_path


@dataclass
class Archive:
    """The index of `data/`.

    Attributes:
        directory: The `data/` directory.
        deliveries: Oldest first. A watermark is stored only once files that determined it are gone.
        versions: Oldest first.
        expired: The digests, by file name, that `logs.retention_days` deleted.
    """

    directory: Path
    deliveries: list[Delivery] = field(default_factory=list)
    versions: list[FileVersion] = field(default_factory=list)
    expired: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def open(cls, directory: Path) -> Archive:
        """Read the index in `directory`. Without one, the archive is empty."""
        if not (path := directory / INDEX_NAME).exists():
            return cls(directory)
        index = check_format_version(read_json(path), FORMAT, path)
        return cls(
            directory,
            [Delivery.from_json(delivery) for delivery in index["deliveries"]],
            [FileVersion(**version) for version in index["versions"]],
            index["expired"],
        )

    def save(self) -> None:
        """Write the index, if it changed."""
        index = {
            "format": FORMAT,
            "deliveries": [delivery.to_json() for delivery in self.deliveries],
            "versions": [asdict(version) for version in self.versions],
            "expired": self.expired,
        }
        path = self.directory / INDEX_NAME
        if not path.exists() or read_json(path) != index:
            write_json(path, index)

    def get_path(self, version: FileVersion) -> Path:
        """Return the file that holds `version`."""
        return self.directory / version.path

    def get_current_versions(self) -> dict[str, FileVersion]:
        """Return the versions at `data/NAME`, by name."""
        return {version.name: version for version in self.versions if version.is_current}

    def list_usable_versions(self) -> dict[str, FileVersion]:
        """Return the versions to ingest, in the natural order of their names and then by age.

        A file's newest version has the file's name as its key, and the others their archived path.
        """
        usable = [version for version in self.versions if not version.is_truncated]
        usable.sort(key=lambda version: (get_natural_sort_key(version.name), version.delivery))
        newest = {version.name: version for version in usable}
        return {
            version.name if version is newest[version.name] else version.archived_path: version
            for version in usable
        }

    def is_expired(self, name: str, md5: str) -> bool:
        """Return whether retention deleted these contents of the file `name`."""
        return md5 in self.expired.get(name, ())

    def add_delivery(self, digests: dict[str, str], received_at: datetime | None) -> None:
        """Append a delivery of the files in `digests`, which maps names to MD5 digests."""
        delivery = len(self.deliveries)
        self.versions += [FileVersion(name, delivery, md5) for name, md5 in digests.items()]
        self.deliveries.append(Delivery(received_at, None))

    def hash_current_files(self, digest_cache: DigestCache) -> dict[str, str]:
        """Return the digest of each file outside `_archive/`, by name."""
        paths = list_data_files(self.directory)
        return dict(zip(paths, digest_cache.get_digests(list(paths.values())), strict=True))

    def index_unregistered_files(self, digest_cache: DigestCache) -> None:
        """Match the index to the directory in memory only, for an ingest without a collect."""
        digests = self.hash_current_files(digest_cache)
        self.versions = [
            version
            for version in self.versions
            if (digests.get(version.name) == version.md5 or not version.is_current)
            and self.get_path(version).exists()
        ]
        current = self.get_current_versions()
        if unregistered := {name: md5 for name, md5 in digests.items() if name not in current}:
            self.add_delivery(unregistered, None)

    def register_changes(
        self,
        digest_cache: DigestCache,
        restore: Callable[[str, Path], bool],
        received_at: datetime | None,
    ) -> list[FileVersion]:
        """Record the new and changed files as one delivery, and keep the replaced versions.

        Args:
            digest_cache: Avoids reading unchanged files.
            restore: Writes the contents with an MD5 digest to a path, and returns whether it could.
            received_at: The time of the delivery.

        Returns:
            The new versions.
        """
        digests = self.hash_current_files(digest_cache)
        newest = {version.name: version for version in self.versions}
        changed = {}
        for name, md5 in digests.items():
            if name in newest and newest[name].md5 == md5:
                self._delete_file(newest[name].archived_path)
                newest[name].is_current = True
            elif self.is_expired(name, md5):
                self._delete_file(name)
            else:
                changed[name] = md5
        for version in list(self.versions):
            version.is_current &= digests.get(version.name) == version.md5
            if (path := self.get_path(version)).exists():
                continue
            if restore(version.md5, path):
                if version.name not in digests:
                    logger.info(
                        "data/%s was deleted, and is kept as data/%s. To stop using it, add it to "
                        "logs.exclude.",
                        version.name,
                        version.path,
                    )
            else:
                logger.warning(
                    "data/%s was replaced or deleted, and DVC's cache does not have its contents "
                    "from delivery %d. Their rows are no longer used.",
                    version.name,
                    version.delivery,
                )
                self.versions.remove(version)
        if not changed:
            return []
        previous = self.list_usable_versions()
        self.add_delivery(changed, received_at)
        new_versions = self.versions[-len(changed) :]
        for version in new_versions:
            if version.name in previous:
                previous_path = self.get_path(previous[version.name])
                version.is_truncated = _is_prefix(self.get_path(version), previous_path)
        return new_versions

    def list_extended_versions(self, new_versions: Iterable[FileVersion]) -> list[FileVersion]:
        """Return the earlier versions to which one of `new_versions` only appended bytes."""
        by_name = {version.name: version for version in new_versions}
        return [
            version
            for version in self.versions
            if (newer := by_name.get(version.name))
            and version.delivery < newer.delivery
            and _is_prefix(self.get_path(version), self.get_path(newer))
        ]

    def store_watermarks(self, deliveries: Sequence[Delivery]) -> None:
        """Store the watermarks of the first deliveries, before some of their files are deleted."""
        for index, delivery in enumerate(deliveries):
            self.deliveries[index] = replace(
                delivery, received_at=self.deliveries[index].received_at
            )

    def delete_versions(self, versions: Sequence[FileVersion]) -> None:
        """Delete these versions from the index and from the disk."""
        paths = {version.path for version in versions}
        self.versions = [version for version in self.versions if version.path not in paths]
        # After a crash, an indexed version without a file is restored and can be deleted again.
        for path in paths:
            self._delete_file(path)
        self.save()

    def forget_versions(self, versions: Sequence[FileVersion]) -> None:
        """Remove outdated versions, and the last deliveries if that leaves them without files."""
        for version in versions:
            self._delete_file(version.archived_path)
            self.versions.remove(version)
        if versions:
            del self.deliveries[max((kept.delivery + 1 for kept in self.versions), default=0) :]

    def expire_versions(self, versions: Sequence[FileVersion]) -> None:
        """Delete these versions, and remember not to accept them again."""
        for version in versions:
            self.expired.setdefault(version.name, []).append(version.md5)
        self.delete_versions(versions)

    def _delete_file(self, relative_path: str) -> None:
        with suppress(FileNotFoundError):
            (self.directory / relative_path).unlink()
            for parent in Path(relative_path).parents[:-1]:
                if any((self.directory / parent).iterdir()):
                    break
                (self.directory / parent).rmdir()


def _is_prefix(path: Path, longer_path: Path) -> bool:
    if path.stat().st_size >= longer_path.stat().st_size:
        return False
    with path.open("rb") as file, longer_path.open("rb") as longer_file:
        while chunk := file.read(_COMPARISON_BYTES):
            if chunk != longer_file.read(len(chunk)):
                return False
    return True
