"""Standard errors. One user's or request's rows are not independent, so they are clustered."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from fibinet import metrics
from fibinet.config.schema import LINE, REQUEST
from fibinet.dataset.encoded_dataset import USER
from fibinet.evaluation.request_metrics import compute_request_values
from fibinet.ingestion.row_ids import is_second_row
from fibinet.metrics import Array

_MIN_RESAMPLES, _MAX_RESAMPLES = 30, 200
_RESAMPLED_ROW_BUDGET = 20_000_000
"""Large test sets are resampled fewer times, so that a model costs about this many rows."""


class Estimate(NamedTuple):
    """A point estimate and its standard error."""

    value: float
    error: float

    def get_lower_bound(self, z: float) -> float:
        """Return the value less `z` standard errors."""
        return self.value - z * self.error

    def get_upper_bound(self, z: float) -> float:
        """Return the value plus `z` standard errors."""
        return self.value + z * self.error


def get_group_ids(index: pl.DataFrame) -> Array:
    """Return an integer for each row's user, or else its request, or else its logged row."""
    row_ids = pl.int_range(len(index), eager=True)
    if LINE in index.columns:  # The clicks and non-clicks of a row of counts are one observation.
        row_ids -= is_second_row(index[LINE]).cast(pl.Int64)
    for name in (REQUEST, USER):
        if name in index.columns:
            row_ids = index[name].rank("dense").cast(pl.Int64).fill_null(row_ids + len(index) + 1)
    return row_ids.to_numpy()


def get_user_weights(index: pl.DataFrame, sample_weights: Array | None) -> Array | None:
    """Return the rows' weights in the per-user AUC, which are 0 for a row without a user."""
    if sample_weights is None:
        if REQUEST not in index.columns:
            return None  # Such a row is then alone in its group, which has no AUC.
        sample_weights = np.ones(len(index))
    return sample_weights * (USER in index.columns and index[USER].is_not_null().to_numpy())


def estimate_clustered_mean(
    values: Array, groups: Array, sample_weights: Array | None = None
) -> Estimate:
    """Return the mean of `values`, with its cluster-robust standard error."""
    mean = metrics.compute_mean(values, sample_weights)
    group_count = np.count_nonzero(np.bincount(groups))
    if group_count < 2:
        return Estimate(mean, float("inf"))
    if sample_weights is not None:
        # A heavy group pulls the mean toward itself, so the jackknife leaves each group out.
        group_weights = np.bincount(groups, sample_weights)
        residuals = np.bincount(groups, sample_weights * (values - mean))
        changes = residuals / (group_weights.sum() - group_weights)
        return Estimate(mean, float(np.linalg.norm(changes)))
    sum_of_squares = np.square(np.bincount(groups, values - mean)).sum()
    variance_of_sum = sum_of_squares * group_count / (group_count - 1)
    return Estimate(mean, float(np.sqrt(variance_of_sum) / len(values)))


def bootstrap_differences(
    winner: str,
    logits: Mapping[str, Array],
    labels: Array,
    groups: Array,
    sample_weights: Array | None = None,
    user_weights: Array | None = None,
    requests: Array | None = None,
) -> dict[str, dict[str, Estimate]]:
    """Return each model's metrics less the winner's, with errors from a paired bootstrap.

    Args:
        winner: The key of the reference model in `logits`.
        logits: Each model's logits, of shape (rows,), by name.
        labels: 0 or 1 for each row.
        groups: Each row's group. Groups are resampled whole.
        sample_weights: Each row's weight; by default, 1.
        user_weights: The result of `get_user_weights`; by default, `sample_weights`.
        requests: The result of `get_request_ids`, for the metrics within each request.
    """
    count = int(np.clip(_RESAMPLED_ROW_BUDGET // len(labels), _MIN_RESAMPLES, _MAX_RESAMPLES))
    if user_weights is None:
        user_weights = sample_weights
    samples = {
        name: _resample_metrics(
            labels, logits[name], groups, count, sample_weights, user_weights, requests
        )
        for name in logits
    }

    def estimate_difference(name: str, metric: str) -> Estimate:
        differences = samples[name][metric] - samples[winner][metric]
        resampled = differences[1:][np.isfinite(differences[1:])]
        error = float(resampled.std()) if len(resampled) else float("nan")
        return Estimate(float(differences[0]), error)

    return {
        name: {metric: estimate_difference(name, metric) for metric in samples[name]}
        for name in logits
    }


def _resample_metrics(
    labels: Array,
    logits: Array,
    groups: Array,
    resample_count: int,
    sample_weights: Array | None,
    user_weights: Array | None,
    requests: Array | None,
) -> dict[str, Array]:
    """Compute each metric on the original rows, and then under each Poisson weighting of groups."""
    rng = np.random.default_rng(0)
    ranks = metrics.compute_dense_ranks(logits)
    aucs, sizes = metrics.compute_group_aucs(labels, logits, groups, user_weights)
    row_terms: Sequence[Array] = (
        np.ones(len(labels)),
        labels,
        metrics.compute_row_losses(labels, logits),
        metrics.sigmoid(logits),
    )
    if sample_weights is not None:
        row_terms = [term * sample_weights for term in row_terms]
    group_sums = np.stack([*(np.bincount(groups, term) for term in row_terms), aucs * sizes, sizes])
    request_sums = {}
    if requests is not None:
        request_groups = np.zeros(requests.max() + 1, np.int64)
        request_groups[requests] = groups
        request_values = compute_request_values(labels, logits, requests, sample_weights)
        request_sums = {
            metric: [np.bincount(request_groups, term, len(sizes)) for term in (values * n, n)]
            for metric, (values, n) in request_values.items()
        }
    samples = []
    with np.errstate(all="ignore"):
        for index in range(resample_count + 1):
            weights = rng.poisson(1, len(sizes)).astype(float) if index else np.ones(len(sizes))
            row_count, click_count, loss, predicted, user_auc, user_row_count = group_sums @ weights
            rate = click_count / row_count
            entropy = -click_count * np.log(rate) - (row_count - click_count) * np.log1p(-rate)
            row_weights = weights[groups]
            if sample_weights is not None:
                row_weights *= sample_weights
            samples.append(
                {
                    "auc": metrics.compute_weighted_auc(labels, ranks, row_weights),
                    "user_auc": user_auc / user_row_count,
                    "log_loss": loss / row_count,
                    "normalised_entropy": loss / entropy,
                    "calibration": predicted / click_count,
                }
                | {name: (s @ weights) / (n @ weights) for name, (s, n) in request_sums.items()}
            )
    return {metric: np.array([sample[metric] for sample in samples]) for metric in samples[0]}
