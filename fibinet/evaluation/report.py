"""The model report, `reports/index.html`."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
from markupsafe import Markup

from fibinet import metrics
from fibinet.artifacts.scorer import Scorer
from fibinet.artifacts.training_run import TrainingRun
from fibinet.config.params import BLEND
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.evaluation import importance
from fibinet.evaluation.leaderboard import Leaderboard
from fibinet.evaluation.slices import list_slices
from fibinet.metrics import Array
from fibinet.model.rows import EncodedRows
from fibinet.project import Project
from fibinet.reporting import plots, write_page

_MAX_IMPORTANCE_ROWS = 10_000
_IMPORTANCE_ROW_BUDGET = 150_000
"""Permutation importance scores the sample once per field, so more fields get fewer rows."""
_INTERACTION_ROWS = 1000
_INTERACTION_FIELDS = 8
_MAX_PAIRS, _MAX_SLICES = 10, 40
_TITLES = {
    "auc": "AUC",
    "user_auc": "Per-user AUC",
    "request_auc": "Per-request AUC",
    "request_ndcg": "NDCG",
    "log_loss": "Log loss",
    "normalised_entropy": "Normalised entropy",
    "calibration": "Predicted ÷ observed clicks",
}


@dataclass(frozen=True)
class _SliceMetrics:
    name: str
    row_count: int
    click_rate: float
    winner_auc: float | None
    log_losses: dict[str, float]


@dataclass(frozen=True)
class _ImportancePlots:
    model_name: str
    permutation: Markup
    pairs: Markup | None
    senet_model_name: str | None = None
    senet: Markup | None = None


def write_model_report(
    project: Project,
    dataset: EncodedDataset,
    runs: Mapping[str, TrainingRun],
    leaderboard: Leaderboard,
) -> None:
    """Write the report. `runs` must be in the leaderboard's order."""
    rows = dataset.load_rows("test")
    logits = {name: run.load_logits("test") for name, run in runs.items()}
    curves = {name: np.array(run.stats.curve) for name, run in runs.items() if run.stats.curve}
    learning_curves = {name: (curve[:, 0], curve[:, 2]) for name, curve in curves.items()}
    calibration_curves = {
        name: metrics.compute_calibration_curve(rows.labels, values, rows.sample_weights)
        for name, values in logits.items()
    }
    winner = leaderboard.models[leaderboard.winner]
    write_page(
        project.model_report_path,
        "models.html",
        leaderboard=leaderboard,
        summary=_format_summary(leaderboard),
        dataset=dataset.metadata,
        schema=project.params.schema,
        columns={key: title for key, title in _TITLES.items() if getattr(winner, key) is not None},
        learning_plot=plots.plot_lines(
            learning_curves, "Epoch", "Validation log loss", order=list(runs)
        ),
        calibration_plot=plots.plot_lines(
            calibration_curves, "Predicted click rate", "Observed click rate", diagonal=True
        ),
        slices=_compute_slice_metrics(project, dataset, logits),
        importance=_plot_importance(project, dataset, runs),
    )


def _format_summary(leaderboard: Leaderboard) -> str:
    others = dict(leaderboard.models)
    winner = others.pop(leaderboard.winner)
    summary = (
        f"{leaderboard.winner} has the lowest validation log loss. On the test rows, it has "
        f"AUC {winner.auc:.4f} and log loss {winner.log_loss:.4f}."
    )
    if not others:
        return summary
    name, runner_up = min(others.items(), key=lambda item: item[1].log_loss)
    lower_bound, upper_bound = runner_up.minus_winner.get("log_loss", (0, 0))
    significance = "not significant" if lower_bound <= 0 <= upper_bound else "significant"
    return (
        f"{summary} The best other model there is {name}, with {runner_up.log_loss:.4f}; "
        f"the difference is {significance}."
    )


def _compute_slice_metrics(
    project: Project, dataset: EncodedDataset, logits: Mapping[str, Array]
) -> list[_SliceMetrics]:
    rows, winner_logits = dataset.load_rows("test"), next(iter(logits.values()))
    losses = {
        name: metrics.compute_row_losses(rows.labels, values) for name, values in logits.items()
    }
    results = []
    slices = list_slices(dataset.encoder, project.params.schema, rows)
    for name, mask in islice(slices, _MAX_SLICES):
        labels, weights = rows.labels[mask], metrics.select_weights(rows.sample_weights, mask)
        auc = metrics.compute_auc(labels, winner_logits[mask], weights) if np.ptp(labels) else None
        log_losses = {
            model: metrics.compute_mean(values[mask], weights) for model, values in losses.items()
        }
        row_count = round(metrics.sum_weights(labels, weights if rows.has_counts else None))
        click_rate = metrics.compute_mean(labels, weights)
        results.append(_SliceMetrics(name, row_count, click_rate, auc, log_losses))
    return results


def _sample_rows(rows: EncodedRows, max_count: int) -> EncodedRows:
    rng = np.random.default_rng(0)
    if rows.sample_weights is not None:
        return rows.sample_by_weight(max_count, rng)
    return rows[rng.permutation(len(rows))[:max_count]]


def _plot_importance(
    project: Project, dataset: EncodedDataset, runs: Mapping[str, TrainingRun]
) -> _ImportancePlots:
    """Explain the best single model, and the SENET weights of the best model that has them."""

    def create_scorer(name: str) -> Scorer:
        training = project.params.training
        return Scorer(runs[name].bundle, project.root, training, _IMPORTANCE_ROW_BUDGET)

    model_names = [name for name in runs if name != BLEND]
    slots = importance.get_field_slots(dataset.encoder, project.params.schema)
    row_count = np.clip(
        _IMPORTANCE_ROW_BUDGET // len(slots), _INTERACTION_ROWS, _MAX_IMPORTANCE_ROWS
    )
    rows = _sample_rows(dataset.load_rows("validation"), row_count)
    scorer = create_scorer(model_names[0])

    loss_increases = importance.compute_permutation_importance(scorer, rows, slots)
    permutation_plot = plots.plot_bars(loss_increases, "Increase in log loss when permuted")

    rows = _sample_rows(dataset.load_rows("validation"), _INTERACTION_ROWS)
    top_slots = {name: slots[name] for name in islice(loss_increases, _INTERACTION_FIELDS)}
    pairs_plot = None
    if pairs := importance.compute_pair_interactions(scorer, rows, top_slots):
        top_pairs = dict(islice(pairs.items(), _MAX_PAIRS))
        pairs_plot = plots.plot_bars(top_pairs, "Interaction strength, in logits")

    for name in model_names:
        if weights := importance.compute_senet_weights(create_scorer(name), rows):
            senet_plot = plots.plot_bars(weights, "Mean weight")
            return _ImportancePlots(model_names[0], permutation_plot, pairs_plot, name, senet_plot)
    return _ImportancePlots(model_names[0], permutation_plot, pairs_plot)
