"""The `materialize` stage: write the changed features to the online store."""

import logging
from datetime import date

from fibinet.errors import FibinetError
from fibinet.features.feature_sets import build_main_feature_set
from fibinet.features.materialization import materialize_features
from fibinet.filesystem import write_text
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.quarantine import apply_quarantine
from fibinet.project import PUBLISH_VARIABLE, Project
from fibinet.registry.model_registry import Registry

logger = logging.getLogger(__name__)


def refresh_online_store(
    project: Project, as_of: date | None = None, *, validation_failed: bool = False
) -> None:
    """Materialize the features of the project's schema and of the registry's serving schemas.

    Args:
        project: The project. Unless `project.is_live`, only an explicit `as_of` changes its store.
        as_of: Write the values at the end of this day instead of the current values.
        validation_failed: The `features` stage will not run, so first build the features from the
            files and days that validation did not quarantine.
    """
    if as_of and not project.params.schema.time:
        raise FibinetError("--as-of needs schema.time.")
    if not (as_of or project.is_live):
        logger.info(
            "The online store is unchanged, because %s. Set %s=1 to change it.",
            f"the last run was as of {project.as_of}" if project.as_of else "this is an experiment",
            PUBLISH_VARIABLE,
        )
    else:
        # Read first: if the registry is unreadable, nothing is written or dropped.
        serving_schemas = Registry.from_project(project).list_serving_schemas()
        if validation_failed:
            partitions = apply_quarantine(project, Partitions.open(project.partitions_directory))
            # A store that was never written cannot be stale, and no rows would empty the store.
            is_in_use = serving_schemas or project.online_records_directory.exists()
            if not (is_in_use and partitions.count_rows_by_day()):
                return
            logger.info(build_main_feature_set(project, partitions))
        if not as_of and project.as_of:
            as_of = date.fromisoformat(project.as_of)
        materialize_features(project, serving_schemas, as_of)
    write_text(project.materialization_path, project.params.schema.fingerprint())
