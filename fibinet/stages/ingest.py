"""The `ingest` stage: convert the archived logs to typed Parquet partitions."""

import logging
from datetime import UTC, datetime

from fibinet.ingestion.ingest import ingest_project
from fibinet.ingestion.staleness import get_staleness_alert
from fibinet.project import Project

logger = logging.getLogger(__name__)


def ingest_logs(project: Project) -> None:
    """Read the new and changed files of `data/` into `work/partitions`."""
    if not project.data_version_path.exists():  # A new project, in which `collect` has not run.
        from fibinet.stages.collect import collect_logs

        collect_logs(project)
    ingest_project(project, project.params.schema, project.partitions_directory)
    if alert := get_staleness_alert(project, datetime.now(UTC)):
        logger.warning("%s", alert)
