"""Compares the winner with the production model, whose scores are a column of the logs."""

import numpy as np

from fibinet import metrics
from fibinet.config.schema import BASELINE_SCORE
from fibinet.evaluation.held_out_rows import HeldOutRows
from fibinet.evaluation.leaderboard import BaselineEntry
from fibinet.metrics import Array

_RANKING_METRICS = {"auc", "user_auc", "request_auc", "request_ndcg"}


def evaluate_baseline(column: str, rows: HeldOutRows, winner_logits: Array) -> BaselineEntry:
    """Evaluate the baseline and the winner on those of `rows` that have a baseline score.

    Args:
        column: The scores' column in the logs. They are probabilities if all lie from 0 to 1.
        rows: The test rows.
        winner_logits: The winner's logit for each of `rows`.
    """
    has_score = rows.index[BASELINE_SCORE].is_not_null().to_numpy()
    rows = rows.select_rows(has_score)
    if rows.labels.all() or not rows.labels.any():
        return BaselineEntry(column, len(rows.labels), {}, {}, {})
    scores = rows.index[BASELINE_SCORE].to_numpy()
    is_probability = np.all((scores >= 0) & (scores <= 1))
    convert_scores = metrics.convert_to_logits if is_probability else metrics.compute_dense_ranks
    logits = {"baseline": convert_scores(scores), "winner": winner_logits[has_score]}

    def select_metrics[Value](values: dict[str, Value]) -> dict[str, Value]:
        return {key: v for key, v in values.items() if is_probability or key in _RANKING_METRICS}

    def compute_all_metrics(name: str) -> dict[str, float]:
        row_metrics = metrics.compute_metrics(rows.labels, logits[name], rows.sample_weights)
        return select_metrics(row_metrics | rows.compute_group_metrics(logits[name]))

    return BaselineEntry(
        column=column,
        test_rows=len(scores),
        metrics=compute_all_metrics("baseline"),
        winner_metrics=compute_all_metrics("winner"),
        minus_winner=select_metrics(rows.estimate_intervals("winner", logits)["baseline"]),
    )
