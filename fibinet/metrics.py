"""Metrics of binary `labels` and `logits`, both of shape (rows,), computed in float64.

Optional `sample_weights` have the same shape. A row of weight n counts as n equal rows.

scikit-learn and SciPy are imported on use, since serving needs only `sigmoid`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_CALIBRATION_PRIOR_PRECISION = 50.0
_CALIBRATION_BIN_COUNT = 10
_MIN_PROBABILITY = 1e-6
_CHUNK_ROWS = 1_000_000


def sigmoid(logits: Array) -> NDArray[np.float64]:
    """Convert logits to probabilities, without overflow."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def logit(probability: float) -> float:
    """Convert a probability to its log odds."""
    return float(np.log(probability / (1 - probability)))


def convert_to_logits(probabilities: Array) -> NDArray[np.float64]:
    """Convert probabilities to log odds, which are finite for 0 and 1 too."""
    clipped = probabilities.astype(np.float64).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.log(clipped / (1 - clipped))


def compute_mean(values: Array, sample_weights: Array | None) -> float:
    """Return the weighted mean of `values`."""
    if sample_weights is None:
        return float(values.mean())
    return float(np.einsum("i,i", values, sample_weights, dtype=np.float64)) / sum_weights(
        values, sample_weights
    )


def sum_weights(values: Array, sample_weights: Array | None) -> float:
    """Return the total weight of `values`, which without weights is their number."""
    return len(values) if sample_weights is None else float(sample_weights.sum(dtype=np.float64))


def select_weights(sample_weights: Array | None, index: Array) -> Array | None:
    """Return the weights of the rows that `index` selects, if there are weights."""
    return None if sample_weights is None else sample_weights[index]


def compute_design_effect(labels: Array, sample_weights: Array) -> float:
    """Return the total weight per effective impression. The rows must have both classes.

    The weighted click rate has the variance of the click rate of that many unweighted impressions.
    """
    rate, sum_of_squares = compute_mean(labels, sample_weights), 0.0
    for start in range(0, len(labels), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        sum_of_squares += np.square(sample_weights[chunk] * (labels[chunk] - rate)).sum()
    return float(sum_of_squares) / (sum_weights(labels, sample_weights) * rate * (1 - rate))


def compute_metrics(
    labels: Array, logits: Array, sample_weights: Array | None = None
) -> dict[str, float]:
    """Return the reported metrics, by the names under which they are stored.

    `normalised_entropy` is the log loss divided by that of predicting the rows' click rate, and
    `calibration` is the number of predicted clicks per observed click.
    """
    from sklearn.metrics import log_loss

    probabilities = sigmoid(logits)
    base_rates = np.full(len(labels), compute_mean(labels, sample_weights))
    weights = None if sample_weights is None else sample_weights.astype(np.float64)
    loss = float(log_loss(labels, probabilities, sample_weight=weights))
    base_rate_loss = float(log_loss(labels, base_rates, sample_weight=weights))
    calibration = (
        probabilities.sum() / labels.sum()
        if weights is None
        else (probabilities @ weights) / (labels @ weights)
    )
    return {
        "auc": compute_auc(labels, logits, weights),
        "log_loss": loss,
        "normalised_entropy": loss / base_rate_loss,
        "calibration": float(calibration),
    }


def compute_auc(labels: Array, logits: Array, sample_weights: Array | None = None) -> float:
    """Return the area under the ROC curve."""
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(labels, logits, sample_weight=sample_weights))


def compute_row_losses(labels: Array, logits: Array) -> NDArray[np.float64]:
    """Return each row's binary cross-entropy, for paired tests and bootstraps."""
    wide_logits = logits.astype(np.float64)
    return np.logaddexp(0, np.where(labels > 0, -wide_logits, wide_logits))


def compute_log_loss(labels: Array, logits: Array, sample_weights: Array | None = None) -> float:
    """Return the training objective. It is not clipped, so it shows a diverged model as such."""
    return compute_mean(compute_row_losses(labels, logits), sample_weights)


def compute_dense_ranks(logits: Array) -> Array:
    """Rank the logits from 0, with equal ranks for ties."""
    return np.unique(logits, return_inverse=True)[1]


def compute_weighted_auc(labels: Array, ranks: Array, weights: Array) -> float:
    """Return the AUC with a weight per row. It takes dense ranks, so a bootstrap sorts once."""
    positives = np.bincount(ranks, weights * labels)
    negatives = np.bincount(ranks, weights) - positives
    if not (pair_count := positives.sum() * negatives.sum()):
        return float("nan")
    return float((positives * (negatives.cumsum() - negatives / 2)).sum() / pair_count)


def compute_group_aucs(
    labels: Array, logits: Array, groups: Array, sample_weights: Array | None = None
) -> tuple[Array, Array]:
    """Return each group's AUC and weight: its total weight, or 0 if it has only one class.

    Args:
        labels: 0 or 1 for each row.
        logits: Each row's score.
        groups: Each row's group, as a non-negative integer that indexes the results.
        sample_weights: Each row's weight; by default, 1.
    """
    ranks = compute_dense_ranks(logits)
    rank_count = ranks.max() + 1
    # A bucket holds the rows of one group that have the same rank.
    buckets, bucket_ids = np.unique(
        groups.astype(np.int64) * rank_count + ranks, return_inverse=True
    )
    bucket_groups = buckets // rank_count
    weights = 1 if sample_weights is None else sample_weights
    positives = np.bincount(bucket_ids, labels * weights)
    negatives = np.bincount(bucket_ids, (labels == 0) * weights)
    group_positives = np.bincount(bucket_groups, positives)
    group_negatives = np.bincount(bucket_groups, negatives)
    earlier_negatives = (group_negatives.cumsum() - group_negatives)[bucket_groups]
    lower_negatives = negatives.cumsum() - negatives / 2 - earlier_negatives
    pair_counts = group_positives * group_negatives
    aucs = np.bincount(bucket_groups, positives * lower_negatives)
    aucs /= np.where(pair_counts > 0, pair_counts, 1)
    return aucs, np.where(pair_counts > 0, group_positives + group_negatives, 0)


def compute_calibration_curve(
    labels: Array, logits: Array, sample_weights: Array | None = None
) -> tuple[Array, Array]:
    """Return the predicted and the observed click rate in each decile of the predictions."""
    probabilities, levels = sigmoid(logits), np.linspace(0, 1, _CALIBRATION_BIN_COUNT + 1)[1:-1]
    if sample_weights is None:
        weights, edges = np.ones(len(labels)), np.quantile(probabilities, levels)
    else:
        weights = sample_weights.astype(np.float64)
        edges = np.quantile(probabilities, levels, method="inverted_cdf", weights=weights)
    bins = np.searchsorted(edges, probabilities)
    sums = np.array([np.bincount(bins, weights * term) for term in (1, probabilities, labels)])
    totals, predicted, observed = sums[:, sums[0] > 0]
    return predicted / totals, observed / totals


def fit_calibration(
    labels: Array, logits: Array, sample_weights: Array | None = None
) -> tuple[float, float]:
    """Return the slope and shift of the logits that minimize the log loss (Platt scaling).

    A Gaussian prior centered on (1, 0) keeps a few hundred rows from moving them far.
    """
    from scipy.optimize import minimize

    design = np.stack([logits.astype(np.float64), np.ones(len(logits))], axis=1)
    prior_mean, precision = np.array([1.0, 0.0]), _CALIBRATION_PRIOR_PRECISION
    weights = 1 if sample_weights is None else sample_weights
    total_weight = sum_weights(labels, sample_weights)

    def compute_loss_and_gradient(theta: Array) -> tuple[float, Array]:
        calibrated, offset = design @ theta, theta - prior_mean
        loss = (weights * compute_row_losses(labels, calibrated)).sum()
        loss += precision / 2 * offset @ offset
        gradient = design.T @ (weights * (sigmoid(calibrated) - labels)) + precision * offset
        return loss / total_weight, gradient / total_weight

    def compute_hessian(theta: Array) -> Array:
        probabilities = sigmoid(design @ theta)
        information = (design.T * (weights * probabilities * (1 - probabilities))) @ design
        return (information + precision * np.eye(2)) / total_weight

    result = minimize(
        compute_loss_and_gradient,
        prior_mean,
        method="trust-exact",
        jac=True,
        hess=compute_hessian,
        tol=1e-8,
    )
    return float(result.x[0]), float(result.x[1])
