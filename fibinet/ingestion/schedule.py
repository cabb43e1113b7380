"""Reads when the nightly run starts from the project's `prefect.yaml`."""

from pathlib import Path

from fibinet.config.loading import read_yaml
from fibinet.config.schema import Schema
from fibinet.ingestion.partitions import Schedule

_DEFAULT_CRON = "0 3 * * *"


def get_default_schedule(schema: Schema) -> tuple[Schedule, ...]:
    """Return 03:00 in the schema's time zone, or nothing for logs without times."""
    return (Schedule(_DEFAULT_CRON, schema.time.zone),) if schema.time else ()


def read_schedule(deployments_path: Path) -> tuple[Schedule, ...]:
    """Return the active cron schedules of the `nightly` deployment. There may be none."""
    document = read_yaml(deployments_path) if deployments_path.exists() else None
    return tuple(
        Schedule(str(schedule["cron"]), str(schedule.get("timezone") or "UTC"))
        for deployment in (document or {}).get("deployments") or []
        if deployment.get("name") == "nightly"
        for schedule in deployment.get("schedules") or [deployment.get("schedule") or {}]
        if schedule.get("cron") and schedule.get("active", True)
    )
