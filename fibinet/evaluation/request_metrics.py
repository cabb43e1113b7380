"""Metrics of the order within each request, which is all that a ranking changes."""

from typing import NamedTuple

import numpy as np
import polars as pl

from fibinet import metrics
from fibinet.config.schema import REQUEST
from fibinet.dataset.encoded_dataset import USER
from fibinet.metrics import Array


class RequestValues(NamedTuple):
    """A metric's value for each request, and the request's weight in the metric's mean."""

    values: Array
    weights: Array


def get_request_ids(index: pl.DataFrame) -> Array | None:
    """Return an integer for each row's request, from 1, or 0 for a row without one.

    Equal keys of two users are two requests. The result is None if the schema has no request key.
    """
    if REQUEST not in index.columns:
        return None
    keys = pl.struct(name for name in (REQUEST, USER) if name in index.columns)
    ids = pl.when(pl.col(REQUEST).is_not_null()).then(keys.rank("dense")).otherwise(0)
    return index.select(ids.cast(pl.Int64)).to_series().to_numpy()


def compute_request_values(
    labels: Array, scores: Array, requests: Array, sample_weights: Array | None = None
) -> dict[str, RequestValues]:
    """Return `request_auc` and `request_ndcg` for the requests with a click and a non-click.

    NDCG depends on the rank in the complete list, so weighted rows, which are a sample, have none.

    Args:
        labels: 0 or 1 for each row.
        scores: Each row's score.
        requests: The result of `get_request_ids`, which indexes the results.
        sample_weights: Each row's weight; by default, 1.
    """
    aucs, sizes = metrics.compute_group_aucs(labels, scores, requests, sample_weights)
    sizes[0] = 0
    results = {"request_auc": RequestValues(aucs, sizes)}
    if sample_weights is None:
        results["request_ndcg"] = RequestValues(compute_ndcgs(labels, scores, requests), sizes > 0)
    return results


def compute_ndcgs(gains: Array, scores: Array, requests: Array) -> Array:
    """Return each request's NDCG, or 0 if it has no gain. Tied scores share their discounts."""
    ideal = _compute_dcgs(gains, gains, requests)
    return _compute_dcgs(gains, scores, requests) / np.where(ideal > 0, ideal, 1)


def _compute_dcgs(gains: Array, scores: Array, requests: Array) -> Array:
    order = np.lexsort((-scores.astype(np.float64), requests))
    gains, scores, requests = gains[order], scores[order], requests[order]
    sizes = np.bincount(requests)
    ranks = np.arange(len(requests)) - (sizes.cumsum() - sizes)[requests]
    tie_ids = np.cumsum((ranks == 0) | (scores != np.roll(scores, 1))) - 1
    discounts = np.bincount(tie_ids, 1 / np.log2(ranks + 2)) / np.bincount(tie_ids)
    return np.bincount(requests, gains * discounts[tie_ids])
