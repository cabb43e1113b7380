"""Detects that logs have stopped arriving."""

from datetime import datetime, timedelta

from fibinet.filesystem import read_json, write_json
from fibinet.ingestion.attribution.accounting import describe_lagging_streams
from fibinet.ingestion.partitions import Partitions
from fibinet.project import Project


def record_collect(project: Project, first_delivery: int) -> None:
    """Record the index of the first delivery that the current collect may add."""
    write_json(project.collect_record_path, {"first_delivery": first_delivery})


def get_staleness_alert(project: Project, now: datetime) -> str | None:
    """Return an alert if the last run found no new impressions and the watermark is too old.

    An event stream that is too far behind the impressions also gives an alert.
    There is no alert for simulated logs, for logs without times, or for a run with an as-of day.

    Args:
        project: The project, after its ingest stage.
        now: The current time, with a time zone.
    """
    logs, record_path = project.params.logs, project.collect_record_path
    has_run = record_path.exists() and Partitions.exists(project.partitions_directory)
    if logs.simulate or project.as_of or not has_run:
        return None
    partitions = Partitions.open(project.partitions_directory)
    if not partitions.watermark or partitions.as_of:
        return None
    if messages := describe_lagging_streams(partitions, timedelta(hours=logs.stale_after_hours)):
        return f"{' '.join(messages)} logs.stale_after_hours is {logs.stale_after_hours:g}."
    age_hours = (now - partitions.watermark) / timedelta(hours=1)
    first_delivery = read_json(record_path)["first_delivery"]
    has_new_rows = any(
        entry.delivery >= first_delivery and entry.days
        for entry in partitions.list_files().values()
    )
    if has_new_rows or age_hours <= logs.stale_after_hours:
        return None
    return (
        f"No new impressions have arrived at {logs.path}. The logs end at "
        f"{partitions.watermark:%Y-%m-%d %H:%M} UTC, {age_hours:,.0f} hours ago, and "
        f"logs.stale_after_hours is {logs.stale_after_hours:g}."
    )
