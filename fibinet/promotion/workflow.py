"""Promotion through the gate, manual promotion, and rollback."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime

from fibinet.artifacts.bundle import Bundle
from fibinet.artifacts.training_run import TrainingRun, load_finished_runs
from fibinet.config.params import BLEND
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.errors import FibinetError
from fibinet.evaluation.leaderboard import read_leaderboard
from fibinet.features.feature_sets import FeatureBuildError
from fibinet.features.materialization import ensure_features_online
from fibinet.hashing import compute_fingerprint
from fibinet.project import PUBLISH_VARIABLE, Project
from fibinet.promotion.champion_comparison import ChampionComparison
from fibinet.promotion.decision import write_decision
from fibinet.promotion.gate import GateDecision
from fibinet.promotion.provenance import create_provenance_record, get_git_commit
from fibinet.promotion.report import write_champions_report
from fibinet.promotion.smoke_test import run_smoke_test
from fibinet.registry.events import RegistryEvent
from fibinet.registry.model_registry import Registry

logger = logging.getLogger(__name__)


def promote_winner(project: Project) -> None:
    """Apply the gate to the leaderboard's winner, and promote it if it passes.

    A run that is not live reports the gate's decision and leaves the registry unchanged.
    """
    registry, dataset = Registry.from_project(project), EncodedDataset(project.dataset_directory)
    runs, _ = load_finished_runs(project, dataset)
    if (winner_name := read_leaderboard(project).winner) not in runs:
        raise FibinetError(
            f"The leaderboard's winner, {winner_name}, was not trained with the current settings "
            "and dataset. Run `dvc repro`."
        )
    events = registry.list_events()
    latest = events[-1] if events else None
    if latest and (skip_reason := _get_skip_reason(project, events, runs[winner_name].bundle)):
        _report_event(project, replace(latest, action="kept", reason=skip_reason), is_new=False)
        return

    champion = registry.load(latest.champion) if latest and latest.champion else None
    try:
        comparison = ChampionComparison.create(project, dataset, champion)
    except FeatureBuildError as error:
        raise FibinetError(
            f"{error} Restore the logs or, to replace the champion without a comparison, run "
            f"`fibinet promote {winner_name}`."
        ) from error
    challenger, decision = _select_challenger(comparison, runs, winner_name, events)
    if not project.is_live:
        _report_experiment(project, latest, challenger, decision)
        return
    event = _create_event(project, latest, challenger, decision)
    event = replace(event, champion_metrics=comparison.compute_champion_metrics())
    if decision.promote:
        registry.publish_version(challenger, create_provenance_record(project, challenger))
    _report_event(project, registry.append_event(event, latest), is_new=True)


def promote_manually(project: Project, name: str, reason: str) -> None:
    """Bypass the gate for `name`: a model of the last run, or a version in the registry."""
    registry = Registry.from_project(project)
    events = registry.list_events()
    latest = events[-1] if events else None
    is_version = any(event.subject == name for event in events)
    if is_version:
        bundle = registry.load(name)
    else:
        run = TrainingRun.open(project, name)
        run.require_current(project, EncodedDataset(project.dataset_directory))
        bundle = run.bundle
    if latest and latest.champion == bundle.version:
        raise FibinetError(f"{bundle.version} is the champion already.")
    _prepare_serving(project, bundle)
    if not is_version:
        run_smoke_test(project, bundle)
        registry.publish_version(bundle, create_provenance_record(project, bundle))
    event = _create_event(project, latest, bundle, GateDecision(True, f"by hand: {reason}"))
    _report_event(project, registry.append_event(event, latest), is_new=True)


def roll_back_champion(project: Project, reason: str) -> None:
    """Restore the previous champion. The gate will not promote the same training run again."""
    registry = Registry.from_project(project)
    events = registry.list_events()
    if not events or len(events[-1].champions) < 2:
        raise FibinetError("There is no earlier champion to roll back to.")
    *champions, subject = events[-1].champions
    bundle = registry.load(champions[-1])
    _prepare_serving(project, bundle)
    promotion = next(e for e in events if (e.action, e.subject) == ("promoted", subject))
    event = RegistryEvent(
        action="rolled back",
        reason=reason,
        champions=champions,
        subject=subject,
        metrics=bundle.manifest.metrics,
        data_version=bundle.manifest.dataset.data_version,
        training_days=_get_training_days(bundle),
        git_commit=get_git_commit(project),
        training_fingerprint=promotion.training_fingerprint,
    )
    _report_event(project, registry.append_event(event, events[-1]), is_new=True)


def _get_skip_reason(
    project: Project, events: Sequence[RegistryEvent], challenger: Bundle
) -> str | None:
    """Return why the gate need not be applied to `challenger`, or None if it must be."""
    latest = events[-1]
    if latest.champion == challenger.version:
        return "nothing new: the winner is the champion already"
    if _was_rolled_back(events, challenger):
        return f"nothing new: this {challenger.manifest.name} was rolled back"
    if latest.gate_fingerprint != _fingerprint_gate(project):
        return None
    if latest.subject == challenger.version:
        return f"nothing new since the last decision, which was: {latest.reason}"
    dataset_checksum = challenger.manifest.dataset.checksum
    if latest.action == "promoted" and latest.dataset_checksum == dataset_checksum:
        return "nothing new: the champion was promoted from this run, by hand or as a refresh"
    return None


def _select_challenger(
    comparison: ChampionComparison,
    runs: Mapping[str, TrainingRun],
    winner_name: str,
    events: Sequence[RegistryEvent],
) -> tuple[Bundle, GateDecision]:
    """Evaluate the winner and, if it is refused, a model that would refresh the champion."""
    winner, champion = runs[winner_name].bundle, comparison.champion
    winner_decision = comparison.evaluate_challenger(winner)
    if winner_decision.promote or champion is None:
        return winner, winner_decision
    for run in runs.values():
        if (
            run.name != winner_name
            and run.config_fingerprint == champion.manifest.config_fingerprint
            and comparison.is_refresh(run.bundle)
            and not _was_rolled_back(events, run.bundle)
            and (decision := comparison.evaluate_challenger(run.bundle)).promote
        ):
            return run.bundle, decision
    return winner, winner_decision


def _prepare_serving(project: Project, bundle: Bundle) -> None:
    """Make sure that a server can load `bundle` and find its features, before it is champion."""
    bundle.verify_code(project.root)
    ensure_features_online(project, bundle.schema)


def _was_rolled_back(events: Sequence[RegistryEvent], bundle: Bundle) -> bool:
    fingerprint = _fingerprint_training(bundle)
    return any(e.action == "rolled back" and e.training_fingerprint == fingerprint for e in events)


def _fingerprint_training(bundle: Bundle) -> str:
    manifest = bundle.manifest
    return compute_fingerprint([manifest.config_fingerprint, manifest.dataset.checksum])


def _fingerprint_gate(project: Project) -> str:
    path = project.custom_models_version_path
    candidates = project.params.fingerprint_config(BLEND), path.read_text() if path.exists() else ""
    return compute_fingerprint([asdict(project.params.promotion), candidates])


def _get_training_days(bundle: Bundle) -> list[str] | None:
    days = bundle.manifest.dataset.days["train"]
    return [min(days), max(days)] if bundle.schema.time else None


def _create_event(
    project: Project, latest: RegistryEvent | None, bundle: Bundle, decision: GateDecision
) -> RegistryEvent:
    champions = latest.champions if latest else []
    if decision.promote:
        champions = [*champions, bundle.version][-project.params.promotion.keep :]
    return RegistryEvent(
        action="promoted" if decision.promote else "kept",
        reason=decision.reason,
        champions=champions,
        subject=bundle.version,
        metrics=bundle.manifest.metrics,
        data_version=bundle.manifest.dataset.data_version,
        training_days=_get_training_days(bundle),
        git_commit=get_git_commit(project),
        training_fingerprint=_fingerprint_training(bundle),
        dataset_checksum=bundle.manifest.dataset.checksum,
        gate_fingerprint=_fingerprint_gate(project),
    )


def _report_experiment(
    project: Project, latest: RegistryEvent | None, bundle: Bundle, decision: GateDecision
) -> None:
    run = f"a run as of {project.as_of}" if project.as_of else "a DVC experiment"
    reason = (
        f"{run} changes the registry only with {PUBLISH_VARIABLE}=1. The gate would "
        f"{'promote' if decision.promote else 'refuse'} {bundle.version}: {decision.reason}"
    )
    event = replace(
        _create_event(project, latest, bundle, GateDecision(False, reason)),
        number=latest.number if latest else 0,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
    )
    _report_event(project, event, is_new=False)


def _report_event(project: Project, event: RegistryEvent, *, is_new: bool) -> None:
    write_decision(project, event, is_new=is_new)
    if is_new or not project.champions_report_path.exists():
        write_champions_report(project, Registry.from_project(project).list_events())
    logger.info("%s", event.format_summary())
