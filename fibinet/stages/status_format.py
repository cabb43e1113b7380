"""The text and JSON output of `fibinet status`."""

from dataclasses import asdict
from datetime import UTC, datetime

from fibinet.console import escape_control_characters, format_count
from fibinet.filesystem import format_json
from fibinet.stages.status import ProjectStatus

_MAX_LISTED_ITEMS = 10
_LABEL_WIDTH = 15


def format_status_json(status: ProjectStatus) -> str:
    """Format `status` as a JSON object, with times in ISO 8601 format."""
    document = {
        key: value.isoformat() if isinstance(value, datetime) else value
        for key, value in asdict(status).items()
    }
    return format_json(document).rstrip()


def format_status_text(status: ProjectStatus) -> str:
    """Format `status` as labelled lines, omitting those that have no value."""
    sections = {
        "Champion": [status.champion or "none"],
        "Trained on": _format_training_days(status.training_days),
        "Logs": [_format_logs(status)],
        "Watermark": [_format_time(status.watermark)] if status.watermark else [],
        "Features": _format_features(status),
        "Quarantined": _format_quarantine(status),
        "Last decision": _format_decision(status),
        "Alerts": status.alerts,
        "Next": status.next_steps or ["Nothing needs attention."],
    }
    lines = [
        f"{'' if index else label:{_LABEL_WIDTH}}{' '.join(value.split())}"
        for label, values in sections.items()
        for index, value in enumerate(values)
    ]
    return escape_control_characters("\n".join(lines))


def _format_training_days(days: list[str]) -> list[str]:
    return [f"{format_count(len(days), 'day')}, {days[0]} to {days[-1]}"] if days else []


def _format_logs(status: ProjectStatus) -> str:
    if not status.rows:
        return "none ingested in this directory"
    counts = f"{format_count(status.rows, 'impression')}, {format_count(status.clicks, 'click')}"
    return f"{counts}; the last run was as of {status.as_of}" if status.as_of else counts


def _format_features(status: ProjectStatus) -> list[str]:
    if status.features_refreshed_at is None or status.feature_age_seconds is None:
        return []
    hours = status.feature_age_seconds / 3600
    age = f"{hours:.1f} hours" if hours < 48 else f"{hours / 24:,.0f} days"
    return [f"{age} old, refreshed at {_format_time(status.features_refreshed_at)}"]


def _format_quarantine(status: ProjectStatus) -> list[str]:
    items = status.quarantined
    lines = [f"{item.kind} {item.name}: {item.reason}" for item in items[:_MAX_LISTED_ITEMS]]
    if len(items) > _MAX_LISTED_ITEMS:
        lines.append(f"and {len(items) - _MAX_LISTED_ITEMS:,} more; --json lists all of them")
    return lines or ["nothing"]


def _format_decision(status: ProjectStatus) -> list[str]:
    if not (decision := status.last_decision):
        return []
    return [f"{_format_time(datetime.fromisoformat(decision.time))}: {decision.summary}"]


def _format_time(instant: datetime) -> str:
    return f"{instant.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
