"""The registry: immutable versions, and a history of events whose newest names the champion.

    versions/VERSION/…      a bundle's files; the version's name ends with their checksum
    records/VERSION.json    that version's provenance record
    history/NUMBER.json     one event

An event is created only if its number is unused. That one write both changes the champion and
extends the history, so neither a crash nor a concurrent writer can do one without the other.
"""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any

from fibinet import s3
from fibinet.artifacts.bundle import MANIFEST_FILE, Bundle, BundleManifest
from fibinet.config.schema import Schema
from fibinet.errors import FibinetError, TransientError
from fibinet.filesystem import check_format_version, format_json, read_json
from fibinet.project import Project
from fibinet.registry.events import RegistryEvent
from fibinet.registry.stores import FileStore, RegistryStore, S3Store

logger = logging.getLogger(__name__)

FORMAT = 2
"""Format 2 adds the optional key `training_days` to the events of format 1."""
_READ_THREADS = 8


class DamagedVersionError(FibinetError):
    """The registry was read successfully, but a version's files are missing or corrupt."""

    def __init__(self, version: str, cause: str) -> None:
        super().__init__(
            f"Version {version} is damaged: {cause}. Restore it or, if it is the champion, run "
            "`fibinet rollback`."
        )


@dataclass(frozen=True)
class ProvenanceRecord:
    """What is needed to train a version again. The field names are stored keys.

    Attributes:
        name: The model's name in `params.yaml`.
        as_of: The run's as-of day, if it had one.
        code: The hash of fibinet's code.
        files: The text of the project's files that determine the result, by relative path.
    """

    name: str
    as_of: str | None
    code: str
    files: dict[str, str]


class Registry:
    """The registry that a project's `promotion.registry` names."""

    def __init__(self, project: Project, store: RegistryStore) -> None:
        self._project, self._store = project, store

    @classmethod
    def from_project(cls, project: Project) -> Registry:
        """Open the project's registry. It need not exist yet."""
        location = project.params.promotion.registry
        store = S3Store(location) if s3.is_url(location) else FileStore(project.root / location)
        return cls(project, store)

    def list_events(self) -> list[RegistryEvent]:
        """Return the history, oldest first."""
        with ThreadPoolExecutor(_READ_THREADS) as pool:
            return list(pool.map(self._read_event, self._list_event_names()))

    def get_latest_event(self) -> RegistryEvent | None:
        """Return the newest event, or None for a new registry."""
        names = self._list_event_names()
        return self._read_event(names[-1]) if names else None

    def get_champion_version(self) -> str:
        """Return the champion's version, or raise `FibinetError` if there is none."""
        event = self.get_latest_event()
        if event and event.champion:
            return event.champion
        detail = f"The last run promoted nothing: {event.reason}." if event else "Run `dvc repro`."
        raise FibinetError(f"There is no champion yet. {detail}")

    def load_champion(self) -> Bundle:
        """Return the champion's bundle, or raise `FibinetError` if there is none."""
        return self.load(self.get_champion_version())

    def list_serving_schemas(self) -> list[Schema]:
        """Return the schemas of the previous and the current champion, in that order.

        The features of any other schema may be deleted, so a failed read raises an error. Only a
        previous champion that is damaged, and therefore cannot serve again, is omitted.
        """
        event, schemas = self.get_latest_event(), []
        for version in event.champions[-2:] if event else []:
            try:
                schemas.append(Schema.from_dict(self.load_manifest(version).dataset.schema))
            except DamagedVersionError:
                if event and version == event.champion:
                    raise
                logger.warning("The previous champion, %s, is damaged.", version)
        return schemas

    def load_manifest(self, version: str) -> BundleManifest:
        """Read a version's manifest without its weights, and so without verifying its checksum."""
        if MANIFEST_FILE not in self._store.list_names(f"versions/{version}"):
            raise DamagedVersionError(version, f"{MANIFEST_FILE} is missing")
        data = self._store.read_object(f"versions/{version}/{MANIFEST_FILE}")
        try:
            return BundleManifest.from_json(data)
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedVersionError(version, f"{MANIFEST_FILE} is invalid") from error

    def load(self, version: str) -> Bundle:
        """Read a version's bundle, and verify its checksum."""
        prefix = f"versions/{version}"
        if not (names := self._store.list_names(prefix)):
            raise FibinetError(f"The registry has no version {version}. See `fibinet history`.")
        bundle = Bundle({name: self._store.read_object(f"{prefix}/{name}") for name in names})
        if not version.endswith(f"-{bundle.checksum}"):
            raise DamagedVersionError(version, f"its files have the checksum {bundle.checksum}")
        return bundle

    def publish_version(self, bundle: Bundle, record: ProvenanceRecord) -> None:
        """Store a version, and verify it. Nothing uses it until an event names it."""
        for name, data in bundle.files.items():
            self._store.write_object(f"versions/{bundle.version}/{name}", data)
        self._store.write_object(
            f"records/{bundle.version}.json", _serialize_document(asdict(record))
        )
        self.load(bundle.version)

    def load_record(self, version: str) -> ProvenanceRecord:
        """Return a version's provenance record, which is kept after the version is pruned."""
        if f"{version}.json" not in self._store.list_names("records"):
            raise FibinetError(f"{version} was never promoted here. See `fibinet history`.")
        return ProvenanceRecord(**self._read_document(f"records/{version}.json"))

    def append_event(self, event: RegistryEvent, previous: RegistryEvent | None) -> RegistryEvent:
        """Append `event`, and return it with its number and time.

        Raises:
            TransientError: If `previous` is no longer the newest event.
        """
        now = datetime.now(UTC).isoformat(timespec="seconds")
        event = replace(event, number=previous.number + 1 if previous else 1, time=now)
        key = f"history/{event.number:08d}.json"
        if not self._store.create_object(key, _serialize_document(event.to_stored_dict())):
            raise TransientError(
                f"Another run added event {event.number} to the registry during this one, which "
                "therefore changed nothing. Run it again."
            )
        return event

    def prune_versions(self, keep_count: int) -> set[str]:
        """Delete old versions, and return those that remain.

        The last `keep_count` promoted versions remain, and all that rollbacks can reach.
        """
        events = self.list_events()
        promoted = [event.subject for event in events if event.action == "promoted"]
        retained = {*promoted[-keep_count:], *(events[-1].champions if events else [])}
        for version in set(promoted) - retained:
            for name in self._store.list_names(f"versions/{version}"):
                self._store.delete_object(f"versions/{version}/{name}")
        return retained

    def _list_event_names(self) -> list[str]:
        if not (names := self._store.list_names("history")):
            self._require_new_registry()
        return names

    def _require_new_registry(self) -> None:
        """Tell a new registry from an unmounted one, by the project's last decision."""
        path, location = self._project.decision_path, self._project.params.promotion.registry
        decision = read_json(path) if path.exists() else {}
        # Release 0.1 did not record the location.
        if decision.get("number") and decision.get("registry", location) == location:
            raise FibinetError(
                f"The registry ({location}, set by promotion.registry) is empty, but this project "
                f"has read event {decision['number']} from it. Mount or restore it. To start an "
                f"empty registry instead, delete {path}."
            )

    def _read_event(self, name: str) -> RegistryEvent:
        return RegistryEvent.from_stored_dict(self._read_document(f"history/{name}"))

    def _read_document(self, key: str) -> dict[str, Any]:
        try:
            document = json.loads(self._store.read_object(key))
        except ValueError as error:
            raise FibinetError(f"The registry's {key} is damaged: {error}.") from error
        return check_format_version(document, FORMAT, f"The registry's {key}")


def _serialize_document(document: dict[str, Any]) -> bytes:
    return format_json({"format": FORMAT} | document).encode()
