"""Reports the results of a run: as artifacts in Prefect's UI, and as webhook events."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

from prefect.artifacts import create_markdown_artifact, create_table_artifact

from fibinet.console import escape_control_characters, format_count
from fibinet.evaluation.leaderboard import read_leaderboard
from fibinet.filesystem import read_json, write_json
from fibinet.flows.webhook import post_event
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.quarantine import read_quarantine
from fibinet.ingestion.staleness import get_staleness_alert
from fibinet.project import Project
from fibinet.promotion.decision import read_decision
from fibinet.quality.verdict import read_verdict

_MAX_LISTED_ITEMS = 100


@dataclass
class _NotificationRecord:
    """What the webhook has accepted, so that it is not sent again."""

    quarantined: list[str] = field(default_factory=list)
    stale_watermark: str | None = None


@contextmanager
def report_stage(project: Project, stage: str) -> Iterator[None]:
    """Report the results of `stage` when the block ends; those of `validate` even if it fails."""
    try:
        yield
    finally:
        if stage == "validate":
            _report_verdict(project)
            notify_new_quarantine(project)
    if stage == "ingest":
        _report_stale_logs(project)
    elif stage == "compare":
        _report_leaderboard(project)
    elif stage == "promote":
        _report_decision(project)


def notify_new_quarantine(project: Project) -> None:
    """Report the quarantined items that no earlier run has reported."""
    record = _read_record(project)
    notified_keys = set(record.quarantined)
    items = {f"{item.kind} {item.name}": item for item in read_quarantine(project)}
    if project.as_of is None:  # A released item is reported anew if it is quarantined again.
        notified_keys &= items.keys()
    if new_keys := [key for key in items if key not in notified_keys]:
        listed_keys = new_keys[:_MAX_LISTED_ITEMS]
        lines = [
            f"Quarantined {format_count(len(new_keys), 'new item')}. See `fibinet status`.",
            *(f"{key}: {items[key].reason}" for key in listed_keys),
        ]
        _create_text_artifact("quarantine", lines)
        listed_items = [asdict(items[key]) for key in listed_keys]
        if post_event("quarantined", "\n".join(lines), items=listed_items):
            notified_keys.update(new_keys)  # Otherwise the next run sends them again.
    record.quarantined = sorted(notified_keys)
    write_json(project.notifications_path, asdict(record))


def notify_failure(flow: Any, flow_run: Any, state: Any) -> None:
    """Post a `failed` event. This is the flow's `on_failure` and `on_crashed` hook."""
    post_event("failed", f"The run {flow_run.name} failed. {state.message}")


def _read_record(project: Project) -> _NotificationRecord:
    path = project.notifications_path
    return _NotificationRecord(**read_json(path)) if path.exists() else _NotificationRecord()


def _report_stale_logs(project: Project) -> None:
    if alert := get_staleness_alert(project, datetime.now(UTC)):
        _create_text_artifact("stale-logs", [alert])
        record = _read_record(project)
        watermark = str(Partitions.open(project.partitions_directory).watermark)
        if record.stale_watermark != watermark and post_event("stale_logs", alert):
            record.stale_watermark = watermark
            write_json(project.notifications_path, asdict(record))


def _report_verdict(project: Project) -> None:
    if verdict := read_verdict(project):
        lines = [verdict.verdict, *verdict.blocking, *verdict.warnings]
        _create_text_artifact("data-quality", lines)


def _report_leaderboard(project: Project) -> None:
    leaderboard = read_leaderboard(project)
    description = format_literal_markdown(leaderboard.list_notes())
    create_table_artifact(leaderboard.to_table(), "leaderboard", description)


def _report_decision(project: Project) -> None:
    decision = read_decision(project)
    _create_text_artifact("decision", [decision.summary])
    if decision.is_new and decision.action == "promoted":
        post_event("promoted", decision.summary, version=decision.champion_version)


def _create_text_artifact(key: str, paragraphs: Sequence[str]) -> None:
    create_markdown_artifact(format_literal_markdown(paragraphs), key)


def format_literal_markdown(paragraphs: Sequence[str]) -> str:
    """Format each paragraph as a Markdown code span, in which no markup or URL is interpreted."""
    spans = []
    for paragraph in paragraphs:
        text = " ".join(escape_control_characters(paragraph).split())
        delimiter = "`" * (1 + max(map(len, re.findall("`*", text))))
        spans.append(f"{delimiter} {text} {delimiter}")
    return "\n\n".join(spans)
