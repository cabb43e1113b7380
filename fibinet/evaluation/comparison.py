"""Evaluates every model on the same test rows, and selects the winner by validation log loss."""

import logging
from collections.abc import Iterable

import polars as pl

from fibinet import metrics
from fibinet.artifacts.training_run import TrainingRun, load_finished_runs, save_failure
from fibinet.config.params import BLEND
from fibinet.config.schema import FILE, LINE
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.errors import FibinetError
from fibinet.evaluation.baseline import evaluate_baseline
from fibinet.evaluation.ensemble import create_blend
from fibinet.evaluation.held_out_rows import HeldOutRows
from fibinet.evaluation.leaderboard import (
    Leaderboard,
    LeaderboardEntry,
    format_leaderboard,
    write_leaderboard,
)
from fibinet.evaluation.report import write_model_report
from fibinet.filesystem import replace_atomically, write_json, write_text
from fibinet.project import Project
from fibinet.simulation.demo import TRUE_PROBABILITY, is_simulated, read_true_probabilities

logger = logging.getLogger(__name__)

_CURVE_COLUMNS = ("epoch", "train_loss", "validation_loss")


def compare_models(project: Project) -> None:
    """Write the leaderboard, DVC's metrics and plots, and the model report."""
    dataset = EncodedDataset(project.dataset_directory)
    save_failure(project, BLEND, "comparison.blend is false, or no blend beats the best model.")
    runs, failures = load_finished_runs(project, dataset)
    if not runs:
        raise FibinetError("\n".join(["No model was trained.", *failures.values()]))
    if project.params.comparison.blend and (blend := create_blend(project, dataset, runs)):
        runs[BLEND] = blend
    ranked_runs = sorted(runs.values(), key=lambda run: run.metrics["validation_log_loss"])
    rows, baseline = HeldOutRows.from_dataset(dataset), None
    if column := project.params.schema.baseline_score:
        baseline = evaluate_baseline(column, rows, ranked_runs[0].load_logits("test"))
    leaderboard = Leaderboard(
        winner=ranked_runs[0].name,
        models=_create_entries(rows, ranked_runs),
        failed=failures,
        split=dataset.metadata.split,
        best_possible=_compute_oracle_metrics(project, dataset),
        baseline=baseline,
    )
    write_leaderboard(project, leaderboard)
    _write_dvc_outputs(project, ranked_runs)
    write_model_report(project, dataset, {run.name: run for run in ranked_runs}, leaderboard)
    logger.info("%s", format_leaderboard(leaderboard))


def _create_entries(
    rows: HeldOutRows, ranked_runs: list[TrainingRun]
) -> dict[str, LeaderboardEntry]:
    logits = {run.name: run.load_logits("test") for run in ranked_runs}
    intervals = rows.estimate_intervals(ranked_runs[0].name, logits)
    entries = {}
    for run in ranked_runs:
        group_metrics = rows.compute_group_metrics(logits[run.name])
        members = None
        if run.name == BLEND:
            members = {member.name: member.weight for member in run.bundle.manifest.members}
        entries[run.name] = LeaderboardEntry(
            auc=run.metrics["auc"],
            log_loss=run.metrics["log_loss"],
            normalised_entropy=run.metrics["normalised_entropy"],
            calibration=run.metrics["calibration"],
            validation_auc=run.metrics["validation_auc"],
            validation_log_loss=run.metrics["validation_log_loss"],
            parameters=run.stats.parameters,
            dense_parameters=run.stats.dense_parameters,
            train_rows_per_s=run.stats.train_rows_per_s,
            score_rows_per_s=run.stats.score_rows_per_s,
            train_seconds=run.stats.train_seconds,
            hardware=run.stats.hardware,
            user_auc=group_metrics.get("user_auc"),
            request_auc=group_metrics.get("request_auc"),
            request_ndcg=group_metrics.get("request_ndcg"),
            test_rows=len(rows.labels),
            minus_winner=intervals[run.name],
            members=members,
        )
    return entries


def _compute_oracle_metrics(project: Project, dataset: EncodedDataset) -> dict[str, float] | None:
    """Return the metrics of the true click probabilities, if all test rows are simulated."""
    index = dataset.load_test_index()
    file_names = index[FILE].unique().to_list()
    if not all(is_simulated(project.data_directory, name) for name in file_names):
        return None
    knows_position = project.params.schema.position is None
    simulated_rows = pl.concat(
        read_true_probabilities(project.data_directory / name, knows_position)
        .to_frame()
        .with_row_index(LINE, offset=2)
        .with_columns(pl.col(LINE).cast(pl.Int64), pl.lit(name).alias(FILE))
        for name in file_names
    )
    test_rows = index.join(simulated_rows, [FILE, LINE], "left", maintain_order="left")
    logits = metrics.convert_to_logits(test_rows[TRUE_PROBABILITY].to_numpy())
    rows = dataset.load_rows("test")
    return metrics.compute_metrics(rows.labels, logits, rows.sample_weights)


def _write_dvc_outputs(project: Project, runs: Iterable[TrainingRun]) -> None:
    """Write separate, small files, since `dvc metrics show` prints a column for every number."""
    summary = {}
    with replace_atomically(project.learning_curves_directory) as temp_directory:
        for run in runs:
            summary[run.name] = {key: round(run.metrics[key], 5) for key in ("auc", "log_loss")}
            if run.stats.curve:
                curve = pl.DataFrame(run.stats.curve, _CURVE_COLUMNS, orient="row")
                write_text(temp_directory / f"{run.name}.csv", curve.write_csv(float_precision=5))
    write_json(project.metrics_path, summary)
