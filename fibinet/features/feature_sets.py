"""Finds or builds the partitions and the features for a schema.

A champion keeps the schema that it was trained with. If `params.yaml` has a different one, the
champion's features are built from the same raw logs in a *separate feature set*. A separate set
always covers all days, so a run with an as-of day does not change it.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path

from fibinet.config.schema import Schema
from fibinet.errors import FibinetError
from fibinet.features.build import build_features
from fibinet.features.manifest import read_manifest
from fibinet.features.online.state import read_online_state
from fibinet.filesystem import acquire_lock, remove_path
from fibinet.ingestion.ingest import ingest_project
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.quarantine import apply_quarantine
from fibinet.project import Project

logger = logging.getLogger(__name__)

_LOCK_NAME = "feature-sets"


class FeatureBuildError(FibinetError):
    """The logs no longer hold what an earlier schema needs."""

    def __init__(self, cause: object) -> None:
        super().__init__(f"The champion's own features cannot be built: {cause}")
        self.cause = str(cause)


class StaleFeaturesError(FeatureBuildError):
    """The features were built into `feature_set`, but without the newest logs."""

    def __init__(self, cause: str, feature_set: FeatureSet) -> None:
        super().__init__(cause)
        self.feature_set = feature_set


@dataclass(frozen=True)
class FeatureSet:
    """The locations of one schema's partitions and features."""

    project: Project
    schema: Schema
    partitions_directory: Path
    directory: Path

    def open_partitions(self) -> Partitions:
        """Open the partitions, without the quarantined files and days."""
        return apply_quarantine(self.project, Partitions.open(self.partitions_directory))

    def is_built(self) -> bool:
        """Return whether `directory` holds features for `schema` in the current format."""
        return read_manifest(self.directory, self.schema) is not None


def build_main_feature_set(project: Project, partitions: Partitions) -> str:
    """Build the features of the schema in `params.yaml`, and return a summary of the work done."""
    with acquire_lock(project.get_lock_path(_LOCK_NAME)):
        return build_features(
            partitions, project.params.schema, project.features_directory, project.resources
        )


def refresh_feature_set(project: Project, schema: Schema) -> FeatureSet:
    """Return features for `schema` that are as fresh as those of the current run.

    Raises:
        FeatureBuildError: If `schema` cannot read the logs, or cannot read the newest of them.
    """
    main_set = _get_main_set(project, schema)
    if schema == project.params.schema and main_set.is_built():
        return main_set
    return refresh_separate_feature_set(project, schema)


def load_serving_feature_set(project: Project, schema: Schema) -> FeatureSet:
    """Return the last built features for `schema` that are not older than the online store's."""
    # After a run with an as-of day, the main feature set may lack days that are online.
    state = read_online_state(project, schema) if project.as_of else None
    min_watermark = state.watermark if state else None
    for feature_set in (_get_main_set(project, schema), _get_separate_set(project, schema)):
        if not (manifest := read_manifest(feature_set.directory, schema)):
            continue
        if not (min_watermark and manifest.watermark) or manifest.watermark >= min_watermark:
            return feature_set
    try:
        return refresh_separate_feature_set(project, schema)
    except StaleFeaturesError as error:
        return error.feature_set


def refresh_separate_feature_set(project: Project, schema: Schema) -> FeatureSet:
    """Ingest all days of the logs with `schema`, and build its separate feature set."""
    feature_set = _get_separate_set(project, schema)
    location = feature_set.directory.parent.relative_to(project.root)
    logger.info("Updating the features of a model's own schema, in %s.", location)
    main_manifest = read_manifest(project.features_directory, project.params.schema)
    with acquire_lock(project.get_lock_path(_LOCK_NAME)):
        try:
            ingest_project(project, schema, feature_set.partitions_directory, use_as_of=False)
        except FibinetError as error:
            raise FeatureBuildError(error) from error
        partitions = feature_set.open_partitions()
        cause = _find_unreadable_file(project, partitions)
        if not (days := partitions.count_rows_by_day()):
            raise FeatureBuildError(cause or "its schema reads no line of the logs.")
        has_same_time = schema.time == project.params.schema.time
        if main_manifest and main_manifest.watermark and partitions.watermark:
            # data/ may already hold newer logs, which have not been validated.
            if has_same_time and not project.as_of:
                watermark = min(partitions.watermark, main_manifest.watermark)
                partitions = replace(partitions, watermark=watermark)
            last_day, expected_day = max(days), max(main_manifest.join_days, default=max(days))
            lag = date.fromisoformat(expected_day) - date.fromisoformat(last_day)
            if not cause and lag > timedelta(days=0 if has_same_time else 1):
                cause = (
                    f"its schema reads rows until {last_day}, but the logs reach {expected_day}."
                )
        if schema.has_views:
            build_features(partitions, schema, feature_set.directory, project.resources)
    if cause:
        raise StaleFeaturesError(cause, feature_set)
    return feature_set


def prune_feature_sets(project: Project, schemas: Iterable[Schema]) -> None:
    """Delete the separate feature sets, except those that `schemas` need."""
    required_names = {schema.fingerprint() for schema in schemas}
    if _get_main_set(project, project.params.schema).is_built():
        required_names.discard(project.params.schema.fingerprint())
    with acquire_lock(project.get_lock_path(_LOCK_NAME)):
        for directory in project.feature_sets_directory.glob("*"):
            if directory.name not in required_names:
                remove_path(directory)


def _find_unreadable_file(project: Project, partitions: Partitions) -> str | None:
    """Return the error of a file in the newest delivery of the logs or of a table, if any.

    Quarantined files, and files that are not logs by the schema in `params.yaml`, do not count.
    """
    entries = [
        entry
        for name, entry in partitions.files.items()
        if name not in partitions.excluded_files
        and (entry.table or project.params.schema.matches_file(name))
    ]
    entries.sort(key=lambda entry: entry.delivery)
    last_deliveries = {entry.table: entry.delivery for entry in entries}
    for entry in entries:
        if entry.error and entry.delivery == last_deliveries[entry.table]:
            return entry.error
    return None


def _get_main_set(project: Project, schema: Schema) -> FeatureSet:
    return FeatureSet(project, schema, project.partitions_directory, project.features_directory)


def _get_separate_set(project: Project, schema: Schema) -> FeatureSet:
    directory = project.feature_sets_directory / schema.fingerprint()
    return FeatureSet(project, schema, directory / "partitions", directory / "features")
