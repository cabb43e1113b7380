"""The test rows' labels with their users and requests, and the metrics that depend on those."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from fibinet import metrics
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.evaluation.request_metrics import compute_request_values, get_request_ids
from fibinet.evaluation.statistics import bootstrap_differences, get_group_ids, get_user_weights
from fibinet.metrics import Array

_Z_95_PERCENT = 1.96


@dataclass(frozen=True)
class HeldOutRows:
    """Some or all of a dataset's test rows: their labels, any weights, and their test index."""

    labels: Array
    sample_weights: Array | None
    index: pl.DataFrame

    @classmethod
    def from_dataset(cls, dataset: EncodedDataset) -> HeldOutRows:
        """Return all test rows."""
        rows = dataset.load_rows("test")
        return cls(rows.labels, rows.sample_weights, dataset.load_test_index())

    def select_rows(self, mask: Array) -> HeldOutRows:
        """Return the rows where the boolean `mask` is true."""
        sample_weights = metrics.select_weights(self.sample_weights, mask)
        return HeldOutRows(self.labels[mask], sample_weights, self.index.filter(mask))

    def compute_group_metrics(self, logits: Array) -> dict[str, float]:
        """Return those of `user_auc`, `request_auc` and `request_ndcg` that are defined."""
        labels, requests = self.labels, self._requests
        groups = {
            "user_auc": metrics.compute_group_aucs(labels, logits, self._groups, self._user_weights)
        }
        if requests is not None:
            groups |= compute_request_values(labels, logits, requests, self.sample_weights)
        return {
            metric: float(values @ weights / weights.sum())
            for metric, (values, weights) in groups.items()
            if weights.any()
        }

    def estimate_intervals(
        self, winner: str, logits: Mapping[str, Array]
    ) -> dict[str, dict[str, list[float]]]:
        """Return, by model and metric, the 95% interval of the difference from `winner`'s value."""
        differences = bootstrap_differences(
            winner,
            logits,
            self.labels,
            self._groups,
            self.sample_weights,
            self._user_weights,
            self._requests,
        )
        return {
            name: {
                metric: [value - _Z_95_PERCENT * error, value + _Z_95_PERCENT * error]
                for metric, (value, error) in estimates.items()
                if math.isfinite(value + error)
            }
            for name, estimates in differences.items()
        }

    @cached_property
    def _groups(self) -> Array:
        return get_group_ids(self.index)

    @cached_property
    def _user_weights(self) -> Array | None:
        return get_user_weights(self.index, self.sample_weights)

    @cached_property
    def _requests(self) -> Array | None:
        return get_request_ids(self.index)
