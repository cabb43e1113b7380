"""`fibinet status`: a project's state, from its local records and its registry.

It imports neither torch nor Feast, takes no lock, and does not contact the online store.
"""

from dataclasses import dataclass, field
from datetime import datetime

from fibinet.config.schema import Schema
from fibinet.errors import FibinetError
from fibinet.features.online.state import read_online_state
from fibinet.ingestion.partitions import UNDATED, Partitions
from fibinet.ingestion.quarantine import QuarantinedItem, read_quarantine
from fibinet.ingestion.staleness import get_staleness_alert
from fibinet.project import Project
from fibinet.promotion.decision import read_decision
from fibinet.quality.verdict import read_verdict
from fibinet.registry.model_registry import Registry


@dataclass(frozen=True)
class DecisionSummary:
    """A decision's action ("promoted", "kept" or "rolled back"), sentence and ISO 8601 time."""

    action: str
    summary: str
    time: str


@dataclass
class ProjectStatus:
    """The state of a project. The attributes are the keys of `fibinet status --json`.

    Attributes:
        champion: The champion's version.
        trained_through: The champion's last training day, as YYYY-MM-DD.
        training_days: All of its training days.
        watermark: The instant before which the ingested logs are complete.
        as_of: The as-of day of the last run, if it had one.
        rows: The number of ingested impressions, including quarantined ones.
        clicks: How many of them were clicked.
        features_refreshed_at: When this project last refreshed the champion's online features.
        feature_age_seconds: The time since the watermark of that refresh.
        quarantined: What the last validation quarantined.
        last_decision: The registry's newest event.
        alerts: What is wrong.
        next_steps: What to do, most urgent first.
    """

    champion: str | None = None
    trained_through: str | None = None
    training_days: list[str] = field(default_factory=list)
    watermark: datetime | None = None
    as_of: str | None = None
    rows: int = 0
    clicks: int = 0
    features_refreshed_at: datetime | None = None
    feature_age_seconds: int | None = None
    quarantined: list[QuarantinedItem] = field(default_factory=list)
    last_decision: DecisionSummary | None = None
    alerts: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)

    def add_alert(self, alert: str, next_step: str) -> None:
        """Record a problem and its remedy."""
        self.alerts.append(alert)
        self.next_steps.append(next_step)


def get_status(project: Project, now: datetime) -> ProjectStatus:
    """Return the state of `project` at `now`. An unreadable registry is an alert, not an error."""
    status = ProjectStatus(as_of=project.as_of, quarantined=read_quarantine(project))
    champion_schema = _read_champion(project, status)
    _read_online_features(project, champion_schema or project.params.schema, now, status)
    _read_logs(project, now, status)
    _check_last_run(project, status)
    _check_schedule(project, now, status)
    if not status.alerts:
        _suggest_next_step(status)
    return status


def _read_champion(project: Project, status: ProjectStatus) -> Schema | None:
    """Fill in the champion and the last decision, and return the champion's schema."""
    try:
        registry = Registry.from_project(project)
        event = registry.get_latest_event()
    except (FibinetError, OSError) as error:
        alert = f"The registry cannot be read: {error}"
        if project.decision_path.exists():
            decision = read_decision(project)
            status.champion = decision.champion_version
            status.last_decision = DecisionSummary(decision.action, decision.summary, decision.time)
            alert += " The champion shown is the one after this project's last run."
        status.add_alert(alert, "Restore access to promotion.registry.")
        return None
    if not event:
        return None
    status.champion = event.champion
    status.last_decision = DecisionSummary(event.action, event.format_summary(), event.time)
    if not event.champion:
        return None
    try:
        dataset = registry.load_manifest(event.champion).dataset
    except (FibinetError, OSError) as error:
        status.add_alert(str(error), "Restore the champion's files, or run `fibinet rollback`.")
        return None
    schema = Schema.from_dict(dataset.schema)
    if schema.time:
        status.training_days = sorted(dataset.days["train"].keys() - {UNDATED})
        status.trained_through = max(status.training_days, default=None)
    return schema


def _read_online_features(
    project: Project, schema: Schema, now: datetime, status: ProjectStatus
) -> None:
    if state := read_online_state(project, schema):
        status.features_refreshed_at = state.refreshed_at
        age = now - (state.watermark or state.refreshed_at)
        status.feature_age_seconds = max(0, round(age.total_seconds()))


def _read_logs(project: Project, now: datetime, status: ProjectStatus) -> None:
    if not Partitions.exists(project.partitions_directory):
        return
    partitions = Partitions.open(project.partitions_directory)
    status.watermark = partitions.watermark
    status.rows, status.clicks = partitions.count_impressions()
    if alert := get_staleness_alert(project, now):
        status.add_alert(alert, "Check the job that delivers the logs.")


def _check_last_run(project: Project, status: ProjectStatus) -> None:
    verdict = read_verdict(project)
    if verdict and verdict.blocking:
        report_path = project.quality_report_path.relative_to(project.root)
        status.add_alert(
            f"Validation failed. {' '.join(verdict.blocking)}",
            f"Open {report_path}, correct or exclude the files that it names, and run `dvc repro`.",
        )
    elif stage := _find_unfinished_stage(project):
        status.add_alert(
            f"The last run failed, or is still running, at or before the stage `{stage}`.",
            "Unless a run is in progress, run `dvc repro`, which resumes it or shows the error.",
        )


def _check_schedule(project: Project, now: datetime, status: ProjectStatus) -> None:
    logs = project.params.logs
    if logs.simulate or not status.watermark or not project.collect_record_path.exists():
        return
    idle_hours = (now.timestamp() - project.collect_record_path.stat().st_mtime) / 3600
    if idle_hours > logs.stale_after_hours:
        status.add_alert(
            f"The pipeline last ran {idle_hours:,.0f} hours ago, and logs.stale_after_hours is "
            f"{logs.stale_after_hours:g}.",
            "Start the nightly schedule with `fibinet up`, or run `dvc repro`.",
        )


def _find_unfinished_stage(project: Project) -> str | None:
    """Return the first stage that the last run in this directory is known not to have completed."""
    if not project.collect_record_path.exists():
        return None
    # DVC deletes these outputs before it runs their stage.
    outputs = {
        "collect": project.data_version_path,
        "validate": project.validation_path,
        "materialize": project.materialization_path,
        "dataset": project.dataset_directory,
        "compare": project.leaderboard_path,
        "promote": project.decision_path,
    }
    for stage, path in outputs.items():
        if not path.exists():
            return stage
    start_time = project.collect_record_path.stat().st_mtime
    return "promote" if project.decision_path.stat().st_mtime < start_time else None


def _suggest_next_step(status: ProjectStatus) -> None:
    if status.as_of:
        step = f"Run `dvc repro` to use the logs after {status.as_of} again."
    elif status.champion:
        return
    elif status.last_decision:
        step = "Run `dvc repro` with more logs, or bypass the gate with `fibinet promote NAME`."
    else:
        step = "Run `dvc repro` to train the first model."
    status.next_steps.append(step)
