"""The `collect` stage: add new raw files to the archive in `data/`, and version it with DVC."""

import logging
from dataclasses import dataclass
from datetime import UTC, date, datetime

from fibinet.config.loading import hash_custom_models
from fibinet.console import format_count
from fibinet.errors import FibinetError
from fibinet.filesystem import write_text
from fibinet.hashing import compute_fingerprint, hash_code
from fibinet.ingestion.archive import INDEX_NAME, Archive, FileVersion
from fibinet.ingestion.digests import DigestCache
from fibinet.ingestion.fetching import fetch_new_files
from fibinet.ingestion.ingest import ingest_project
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.retention import delete_expired_files
from fibinet.ingestion.schedule import read_schedule
from fibinet.ingestion.staleness import get_staleness_alert, record_collect
from fibinet.ingestion.versioning import DataRepository, open_data_repository
from fibinet.project import Project
from fibinet.promotion.cache_pruning import evict_retryable_failures
from fibinet.registry.model_registry import Registry
from fibinet.simulation.demo import list_simulated_files, write_simulated_logs

logger = logging.getLogger(__name__)


def collect_logs(project: Project, as_of: date | None = None) -> None:
    """Update the archive, and write the files in `work/versions` that the later stages depend on.

    Args:
        project: The project.
        as_of: The last day of logs that the later stages use.
    """
    if as_of and not project.params.schema.time:
        raise FibinetError("An as-of day needs schema.time.")
    write_text(project.as_of_path, str(as_of))
    with open_data_repository(project) as repository:
        archive, digest_cache = repository.open_archive(), DigestCache(project.digests_path)
        first_delivery = len(archive.deliveries)
        _Collector(project, repository, archive, digest_cache).update_archive()
        record_collect(project, first_delivery)
        if project.params.logs.retention_days and project.is_live and not as_of:
            _apply_retention(project, repository, archive, digest_cache)
        version = repository.commit_archive(archive, digest_cache)
    evict_retryable_failures(project)  # This is the only stage that precedes every training.
    write_text(project.data_version_path, version.md5)
    write_text(project.code_version_path, f"{hash_code()}-{_hash_hidden_settings(project)}")
    write_text(project.custom_models_version_path, hash_custom_models(project.params))
    logger.info(
        "The archive holds %s (%s new), as version %s in data.dvc.",
        format_count(len(archive.versions), "file"),
        f"{sum(version.delivery >= first_delivery for version in archive.versions):,}",
        version.md5[:8],
    )
    # After a delivery, only ingest can tell whether it has new rows.
    has_delivery = len(archive.deliveries) > first_delivery
    if not has_delivery and (alert := get_staleness_alert(project, datetime.now(UTC))):
        logger.warning("%s", alert)


@dataclass(frozen=True)
class _Collector:
    project: Project
    repository: DataRepository
    archive: Archive
    digest_cache: DigestCache

    def update_archive(self) -> None:
        project, logs = self.project, self.project.params.logs
        is_fetching = (project.root / logs.path).resolve() != project.data_directory.resolve()
        self._update_simulated_files(is_fetching)
        if is_fetching:
            schemas = [
                project.params.schema,
                *Registry.from_project(project).list_serving_schemas(),
            ]
            if self.archive.versions:  # Fetching must not overwrite files that are not indexed.
                self._register_changes()
            else:
                self.archive.index_unregistered_files(self.digest_cache)
            fetch_new_files(project, self.archive, schemas, self.digest_cache)
        self.repository.check_nothing_is_lost()
        self._register_changes()
        if not self.archive.versions:
            raise FibinetError(
                f"{project.data_directory} is empty. Put logs there, or set logs.path."
            )

    def _update_simulated_files(self, is_fetching: bool) -> None:
        """Simulate the logs, and forget simulated files that are outdated or replaced."""
        archive, directory = self.archive, self.project.data_directory
        simulation = self.project.params.logs.simulate
        if not (directory / INDEX_NAME).exists():  # Release 0.1 kept no index.
            self._mark_simulated_versions()
        written_names = write_simulated_logs(directory, simulation) if simulation else set()
        if not (versions := [version for version in archive.versions if version.is_simulated]):
            return
        digests = archive.hash_current_files(self.digest_cache)
        for version in versions if is_fetching else []:
            if digests.get(version.name) == version.md5:
                (directory / version.name).unlink()
                del digests[version.name]
        # While the demo runs, a file that the user edits is a correction or a new snapshot.
        if simulation:
            edited_names = digests.keys() - written_names
        else:
            edited_names = {
                version.name for version in versions if version.md5 == digests.get(version.name)
            }
        archive.forget_versions(
            [
                version
                for version in versions
                if version.md5 != digests.get(version.name) and version.name not in edited_names
            ]
        )

    def _mark_simulated_versions(self) -> None:
        names = list_simulated_files(self.project.data_directory)
        for version in self.archive.versions:
            version.is_simulated = version.name in names

    def _register_changes(self) -> None:
        is_simulated = self.project.params.logs.simulate is not None
        received_at = None if is_simulated else datetime.now(UTC).replace(microsecond=0)
        restore = self.repository.restore_file
        new_versions = self.archive.register_changes(self.digest_cache, restore, received_at)
        for version in new_versions:
            if version.is_truncated:
                logger.warning(
                    "%s is now only the beginning of its previous version, which stays in use.",
                    version.name,
                )
        if is_simulated:
            self._mark_simulated_versions()
        if self.archive.versions:
            self.archive.save()
        self._delete_extended_versions(new_versions)

    def _delete_extended_versions(self, new_versions: list[FileVersion]) -> None:
        """Keep one version of a log that only grows, so that the archive grows linearly."""
        schema, directory = self.project.params.schema, self.project.partitions_directory
        new_logs = [version for version in new_versions if not schema.find_table(version.name)]
        versions = self.archive.list_extended_versions(new_logs)
        if versions and Partitions.exists(directory):
            partitions = Partitions.open(directory)
            if (
                not partitions.as_of
                and len(partitions.deliveries) == len(self.archive.deliveries) - 1
            ):
                self.archive.store_watermarks(partitions.deliveries)
                self.archive.delete_versions(versions)


def _apply_retention(
    project: Project, repository: DataRepository, archive: Archive, digest_cache: DigestCache
) -> None:
    """Ingest ahead of its stage, because what expires depends on the new watermark."""
    schema = project.params.schema
    digest_cache.save(map(archive.get_path, archive.get_current_versions().values()))
    partitions = ingest_project(project, schema, project.partitions_directory)
    delete_expired_files(archive, partitions, schema, repository)


def _hash_hidden_settings(project: Project) -> str:
    """Hash the settings that ingest follows and that DVC does not track.

    DVC compares parameters without regard to order, and an old `dvc.yaml` lacks newer settings.
    """
    params, schedule = project.params, read_schedule(project.deployments_path)
    return compute_fingerprint(
        [params.schema.fingerprint(), params.logs.exclude, params.logs.retention_days, schedule]
    )
