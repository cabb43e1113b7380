"""Decides which schemas' features are online. Feast is imported only when there are views."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING

from fibinet import sql
from fibinet.config.schema import Schema
from fibinet.console import format_count
from fibinet.features.feature_sets import (
    FeatureBuildError,
    FeatureSet,
    StaleFeaturesError,
    prune_feature_sets,
    refresh_feature_set,
    refresh_separate_feature_set,
)
from fibinet.features.manifest import read_manifest
from fibinet.features.online import StoreError, translate_store_errors
from fibinet.features.online.state import (
    PACKED_TABLE_PREFIX,
    get_record_directory,
)
from fibinet.features.views import list_views
from fibinet.filesystem import acquire_lock
from fibinet.ingestion.days import get_day_end
from fibinet.project import Project

if TYPE_CHECKING:
    from feast import FeatureView

    from fibinet.features.online.writer import OnlineWriter

logger = logging.getLogger(__name__)


def materialize_features(
    project: Project, serving_schemas: Sequence[Schema], as_of: date | None = None
) -> None:
    """Refresh the online features of the project's schema and of `serving_schemas`.

    Args:
        project: The project whose online store is written.
        serving_schemas: The schemas of the versions that may be serving, with the champion's last.
            The tables of all other schemas are dropped, unless this is empty.
        as_of: Write the values at the end of this day instead of the current values.
    """
    schemas = {
        get_record_directory(project, schema): schema
        for schema in [project.params.schema, *serving_schemas]
        if schema.has_views
    }
    if not schemas:
        return
    from fibinet.features.definitions import apply_definitions

    row_count = 0
    with _open_writer(project) as writer:
        store = apply_definitions(project)
        for schema in schemas.values():
            is_main = schema == project.params.schema
            try:
                feature_set = refresh_feature_set(project, schema)
            except FeatureBuildError as error:
                if is_main:
                    raise
                # Training must go on, so that a new model can replace this champion.
                owner = "champion" if schema == serving_schemas[-1] else "previous champion"
                logger.warning("The %s's online features are stale: %s", owner, error.cause)
                if not isinstance(error, StaleFeaturesError):
                    continue
                feature_set = error.feature_set
            views = list_views(schema, feature_set.directory) if is_main else []
            plain_views = [store.get_feature_view(view.name) for view in views]
            row_count += _write_feature_set(writer, feature_set, plain_views, as_of)
        # An unmounted registry would also yield no schemas, so that is no ground for deletion.
        if serving_schemas:
            for directory in project.online_records_directory.glob(f"{PACKED_TABLE_PREFIX}*"):
                if directory not in schemas:
                    writer.drop_table(directory)
            prune_feature_sets(project, serving_schemas)
    logger.info("Materialized %s to the online store.", format_count(row_count, "changed key"))


def ensure_features_online(project: Project, schema: Schema) -> None:
    """Write the features of `schema` to the online store, unless they are already intact there.

    No other schema's features are changed.

    Raises:
        FeatureBuildError: If the features cannot be built from the logs.
        StoreError: If the online store cannot be written.
    """
    if not schema.has_views:
        return
    from fibinet.features.online.table import PackedTable

    with _open_writer(project) as writer:
        with suppress(StoreError):
            PackedTable(project, schema).verify()
            return
        # After a run with an as-of day, the main feature set lacks the later days.
        refresh = refresh_separate_feature_set if project.as_of else refresh_feature_set
        try:
            feature_set = refresh(project, schema)
        except StaleFeaturesError as error:
            logger.warning("This version's online features are stale: %s", error.cause)
            feature_set = error.feature_set
        row_count = _write_feature_set(writer, feature_set, plain_views=[], as_of=None)
    logger.info("Materialized %s to the online store.", format_count(row_count, "key"))


@contextmanager
def _open_writer(project: Project) -> Iterator[OnlineWriter]:
    from fibinet.features.definitions import load_store_config
    from fibinet.features.online.writer import OnlineWriter

    project.feast_directory.mkdir(parents=True, exist_ok=True)
    with (
        acquire_lock(project.get_lock_path("online")),
        translate_store_errors(),
        sql.connect(project.resources) as connection,
    ):
        yield OnlineWriter(connection, load_store_config(project))


def _write_feature_set(
    writer: OnlineWriter,
    feature_set: FeatureSet,
    plain_views: Sequence[FeatureView],
    as_of: date | None,
) -> int:
    from fibinet.features.online.writer import TableUpdate

    schema, directory = feature_set.schema, feature_set.directory
    manifest = read_manifest(directory)
    assert manifest is not None
    # The logs' clock may be ahead of the wall clock.
    cutoff = max(filter(None, [datetime.now(UTC), manifest.last_delivery_at, manifest.watermark]))
    if as_of and schema.time:
        cutoff = min(cutoff, get_day_end(as_of, schema.time.zone))
    update = TableUpdate(
        views=list_views(schema, directory),
        plain_views=plain_views,
        record_directory=get_record_directory(feature_set.project, schema),
        cutoff=cutoff,
        watermark=min(manifest.watermark, cutoff) if manifest.watermark else None,
    )
    return writer.write_table(update)
