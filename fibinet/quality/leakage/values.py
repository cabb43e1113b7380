"""Tests whether the values of a field determine the label, from the field's value counts.

A value is *pure* if all of its rows have the same label. It is evidence of leakage if that is
improbable at the most extreme click rate among the field's other values. With a strong but honest
field, other values are nearly pure too, so its pure values are expected. So are small ones in a
*heterogeneous* field, whose values' click rates differ widely: on some placements, such as a page
that plays a video by itself, every impression counts as a click.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fibinet import sql
from fibinet.metrics import compute_dense_ranks, compute_weighted_auc
from fibinet.quality.value_counts import NUMERIC_TYPES, SUM_OF_COUNTS

RECENT_DAY_COUNTS = (3, 1)
"""The lengths of the short windows, in which a leak that began recently is undiluted."""
_SIGNIFICANCE = 1e-3
"""The family-wise error rate over all values of all fields (Bonferroni)."""
_MIN_ROW_COUNT = 5
"""Rarer values are tested only as a pool."""
_MIN_REFERENCE_ROW_COUNT = 20
_MIN_NULL_CLICK_RATE = 0.1
"""Clicks come in bursts, so a run of them is more probable than a tiny base rate implies."""
_MAX_DEFAULT_COUNT = 3
_MIN_ID_VALUE_COUNT = 30
_MIN_HETEROGENEOUS_LOG_ODDS = 1.5
_MIN_CONCLUSIVE_FRACTION, _MIN_SUSPICIOUS_FRACTION = 0.2, 0.02
"""Of a label's rows, for the pure values of an id or of a heterogeneous field."""
_NEARLY_PURE_RATE, _MIN_NEARLY_PURE_ROW_COUNT = 0.98, 50
_MAX_TRANSITION_RATIO = 0.15
_STRONG_AUC, _MIN_AUC_CLICK_COUNT = 0.97, 50

type _Floats = NDArray[np.float64]
type _Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Evidence:
    """Why a field is suspected of leakage.

    Attributes:
        description: A clause that describes the observation.
        is_conclusive: False if an honest field can also explain it. It then only warns.
        is_on_clicks: Whether the values in question occur on clicks, rather than on non-clicks.
    """

    description: str
    is_conclusive: bool
    is_on_clicks: bool = True


def detect_leakage(
    connection: sql.Connection,
    counts: str,
    value_types: Mapping[int, str],
    earlier_counts: str | None = None,
    field_count: int | None = None,
) -> dict[int, Evidence]:
    """Return the strongest evidence against each field that has any, by `field_index`.

    Args:
        connection: Runs the queries.
        counts: A table expression with stacked value counts.
        value_types: The value type of each `field_index` to test.
        earlier_counts: The counts of the preceding days. A value that was already nearly pure
            then is no evidence.
        field_count: The number of fields that are tested in all; by default, those of this call.
    """
    earlier = f"(FROM {counts} LIMIT 0)" if earlier_counts is None else earlier_counts
    sums = SUM_OF_COUNTS.format("c.*")
    is_rare = f"c.row_count < {_MIN_ROW_COUNT} AND c.value IS NOT NULL"
    frame = connection.sql(f"""
        SELECT c.field_index, {is_rare} AS is_pool, bool_and(c.value IS NULL) AS is_missing,
            bool_and(c.is_single_value) AS is_single_value, count(*) AS value_count, {sums},
            coalesce(sum(e.row_count), 0)::DOUBLE AS earlier_row_count,
            coalesce(sum(e.click_count), 0)::DOUBLE AS earlier_click_count
        FROM {counts} c LEFT JOIN {earlier} e
            ON c.field_index = e.field_index AND c.value IS NOT DISTINCT FROM e.value
        WHERE c.field_index IN {[-1, *value_types]}
        GROUP BY c.field_index, is_pool, if({is_rare}, NULL, c.value)
        ORDER BY is_pool, row_count DESC, min(c.value)
    """).pl()
    significance = _SIGNIFICANCE / (field_count or max(1, len(value_types)))
    evidence = {
        index: _FieldTest(values, value_types[index] in NUMERIC_TYPES, significance).find_evidence()
        for (index,), values in frame.group_by("field_index", maintain_order=True)
    }
    return {index: item for index, item in sorted(evidence.items()) if item}


def add_recent_evidence[Key](
    evidence: Mapping[Key, Evidence], recent_evidence: Mapping[Key, Evidence], first_day: str
) -> dict[Key, Evidence]:
    """Return `evidence` plus the leaks that only the window from `first_day` shows."""
    return dict(evidence) | {
        key: replace(item, description=f"from {first_day} on, {item.description}")
        for key, item in recent_evidence.items()
        if item.is_conclusive and not (key in evidence and evidence[key].is_conclusive)
    }


def name_evidence(
    evidence: Mapping[int, Evidence], fields: Sequence[tuple[str, str]]
) -> dict[str, Evidence]:
    """Key `evidence` by name, given the `list_counted_fields` that its indices refer to."""
    conclusive_last = sorted(evidence.items(), key=lambda item: item[1].is_conclusive)
    return {fields[index][0]: item for index, item in conclusive_last}


class _FieldTest:
    """The tests on one field. `values` has a row for each value, most frequent first."""

    def __init__(self, values: pl.DataFrame, is_numeric: bool, significance: float) -> None:
        self._values, self._is_numeric = values, is_numeric
        self._rows: _Floats = values["row_count"].to_numpy()
        self._clicks: _Floats = values["click_count"].to_numpy()
        self._is_mixed = (self._clicks > 0) & (self._clicks < self._rows)
        self._is_single_value: _Mask = (values["is_single_value"] & ~values["is_pool"]).to_numpy()
        self._base_rate = self._clicks.sum() / self._rows.sum()
        self._is_reference = self._is_mixed & (self._rows >= _MIN_REFERENCE_ROW_COUNT)
        self._pools = self._list_pools()
        self._significance = significance / (len(values) + len(self._pools))

    def find_evidence(self) -> Evidence | None:
        if not 0 < self._base_rate < 1:
            return None
        candidates = [
            self._test_pure_values(is_on_clicks=True),
            self._test_nearly_pure_values(),
            self._test_pure_values(is_on_clicks=False),
            self._test_strength(),
        ]
        return max(filter(None, candidates), key=lambda item: item.is_conclusive, default=None)

    def _list_pools(self) -> list[tuple[str, _Mask]]:
        """Return the sets of values that remain without the missing value or the commonest ones.

        A post-click field such as an order total has a default, and many rare values besides.
        """
        is_missing = self._values["is_missing"].to_numpy()
        pools = [("it is present", ~is_missing)] if is_missing.any() else []
        for default_count in range(1, min(_MAX_DEFAULT_COUNT + 1, len(self._rows))):
            if not self._is_single_value[default_count - 1]:
                break
            defaults = "value" if default_count == 1 else f"{default_count} values"
            is_other = np.arange(len(self._rows)) >= default_count
            pools.append((f"it differs from its most frequent {defaults}", is_other))
        return pools

    def _is_id_field(self) -> bool:
        """Return whether the field has so many values that one bot or dead item can be pure."""
        has_many_values = self._values["value_count"].sum() > _MIN_ID_VALUE_COUNT
        has_default = self._rows[0] >= self._rows.sum() / 2 and self._is_single_value[0]
        has_many_mixed_values = self._is_mixed.sum() > _MIN_ID_VALUE_COUNT
        return not self._is_numeric and bool(
            has_many_mixed_values or (has_many_values and not has_default)
        )

    def _is_heterogeneous(self) -> bool:
        """Return whether the log odds of three or more values span a wide range, beyond noise."""
        clicks = self._clicks[self._is_reference]
        non_clicks = self._rows[self._is_reference] - clicks
        log_odds, margins = np.log(clicks / non_clicks), 2 * np.sqrt(1 / clicks + 1 / non_clicks)
        return len(clicks) >= 3 and bool(
            (log_odds - margins).max() - (log_odds + margins).min() > _MIN_HETEROGENEOUS_LOG_ODDS
        )

    def _test_pure_values(self, is_on_clicks: bool) -> Evidence | None:
        is_pure = self._clicks == (self._rows if is_on_clicks else 0)
        null_rate = self._get_null_rate(is_on_clicks, is_pure)
        if null_rate is None or not is_pure.any():
            return None
        label_name = "clicks" if is_on_clicks else "non-clicks"
        rate_text = f"the overall click rate is {self._base_rate:.2%}"
        counts = self._values.select("unit_count", "earlier_row_count", "earlier_click_count")
        counts_array: _Floats = counts.to_numpy()

        def test(totals: _Floats, rate_scale: float = 1) -> _Mask:
            return self._is_improbable(totals, null_rate, is_on_clicks, rate_scale)

        # An honest value may have a very low click rate, so non-clicks need a margin.
        conclusive_scale = 1 if is_on_clicks else 0.5
        weak_evidence = None
        for description, mask in self._pools:
            totals = counts_array[mask].sum(axis=0, keepdims=True)
            if is_pure[mask].all() and test(totals)[0]:
                evidence = Evidence(
                    f"{description} only on {label_name} "
                    f"({self._rows[mask].sum():,.0f} rows; {rate_text})",
                    bool(test(totals, conclusive_scale)[0]),
                    is_on_clicks,
                )
                if evidence.is_conclusive:
                    return evidence
                weak_evidence = weak_evidence or evidence

        # A range of numbers without clicks is the tail of an honest score when clicks are rare.
        is_candidate = is_pure if is_on_clicks else is_pure & self._is_single_value
        is_significant = is_candidate & test(counts_array)
        if not is_significant.any():
            return weak_evidence
        is_conclusive = (is_candidate & test(counts_array, conclusive_scale)).any()
        label_counts = self._clicks if is_on_clicks else self._rows - self._clicks
        fraction = label_counts[is_significant].sum() / label_counts.sum()
        is_heterogeneous = self._is_heterogeneous()
        # Among many numbers, such as durations, a rare one may belong to a single dead item.
        may_be_item = self._is_numeric and not is_on_clicks and self._is_reference.sum() > 10
        if (is_heterogeneous or may_be_item) and fraction < _MIN_SUSPICIOUS_FRACTION:
            return weak_evidence
        if is_heterogeneous or self._is_id_field():
            is_conclusive &= is_on_clicks and fraction >= _MIN_CONCLUSIVE_FRACTION
        subject = "one of its values occurs" if is_significant.sum() == 1 else "some values occur"
        row_count = self._rows[is_significant].sum()
        description = f"{subject} only on {label_name} ({row_count:,.0f} rows; {rate_text})"
        return Evidence(description, bool(is_conclusive), is_on_clicks)

    def _get_null_rate(self, is_on_clicks: bool, is_pure: _Mask) -> float | None:
        """Return the click rate to test pure values against; None if they continue a trend."""
        rates = self._smooth_rate(self._clicks, self._rows)[self._is_reference]
        if not is_on_clicks:
            lowest_rate = float(rates.min(initial=self._base_rate))
            return lowest_rate if lowest_rate > self._base_rate / 10 else None
        highest_rate = float(rates.max(initial=max(self._base_rate, _MIN_NULL_CLICK_RATE)))
        return None if highest_rate >= 0.9 and self._has_transition(is_pure) else highest_rate

    def _is_improbable(
        self, counts: _Floats, null_rate: float, is_on_clicks: bool, rate_scale: float
    ) -> _Mask:
        """Return whether an exact binomial test rejects each pure value.

        Args:
            counts: (V, 3). The units, the earlier rows and the earlier clicks of each value.
            null_rate: The click rate under the null hypothesis.
            is_on_clicks: The label of the pure values.
            rate_scale: Multiplies the click rate.
        """
        unit_counts, earlier_rows, earlier_clicks = counts.T
        was_mixed = earlier_clicks < earlier_rows if is_on_clicks else earlier_clicks > 0
        earlier_rates = np.where(
            was_mixed, self._smooth_rate(earlier_clicks, earlier_rows), null_rate
        )
        if is_on_clicks:
            probabilities = np.maximum(null_rate, earlier_rates)
        else:
            probabilities = 1 - rate_scale * np.minimum(null_rate, earlier_rates)
        return unit_counts * np.log(probabilities) < np.log(self._significance)

    def _test_nearly_pure_values(self) -> Evidence | None:
        """Detect a post-click value that a few lost clicks keep from being pure."""
        if self._is_id_field():
            return None
        is_nearly_pure = self._is_single_value & (self._clicks >= _NEARLY_PURE_RATE * self._rows)
        candidates = list(self._pools)
        click_fraction = self._clicks[is_nearly_pure].sum() / self._clicks.sum()
        if (
            click_fraction >= _MIN_CONCLUSIVE_FRACTION
            or self._is_reference[~is_nearly_pure].sum() < 3
        ):
            candidates.append(("it has certain values", is_nearly_pure))
        for description, mask in candidates:
            totals = self._values.filter(mask).sum().row(0, named=True)
            row_count, click_count = totals["row_count"], totals["click_count"]
            if (
                totals["unit_count"] >= _MIN_NEARLY_PURE_ROW_COUNT
                and click_count >= _NEARLY_PURE_RATE * row_count
                # A value whose non-clicks are sampled more sparsely only appears to be nearly pure.
                and totals.get("click_weight", 1) >= _NEARLY_PURE_RATE * totals.get("row_weight", 1)
                and totals["earlier_click_count"] <= 0.8 * totals["earlier_row_count"]
                and self._clicks[~mask].sum() < self._rows[~mask].sum() / 2
                and not self._has_transition(mask)
            ):
                return Evidence(
                    f"{click_count:,.0f} of the {row_count:,.0f} rows in which {description} "
                    f"are clicks (the overall click rate is {self._base_rate:.2%})",
                    is_conclusive=True,
                )
        return None

    def _has_transition(self, is_clicked: _Mask) -> bool:
        """Return whether many rows have a click rate between that of `is_clicked` and the rest."""
        other_rate = self._clicks[~is_clicked].sum() / max(1, self._rows[~is_clicked].sum())
        is_between = ~is_clicked & (self._clicks > (1 + other_rate) / 2 * self._rows)
        min_row_count = _MAX_TRANSITION_RATIO * self._rows[is_clicked].sum()
        return bool(other_rate >= 0.9 or self._rows[is_between].sum() >= min_row_count)

    def _test_strength(self) -> Evidence | None:
        """Fit each value's click rate on half of the rows, and score the other half."""
        # Binomial thinning of the counts is equivalent to assigning each row to a random half.
        label_counts = np.array([self._clicks, self._rows - self._clicks], np.int64)
        clicks, non_clicks = np.random.default_rng(0).binomial(label_counts, 0.5)
        rows = clicks + non_clicks
        if min(clicks.sum(), non_clicks.sum()) < _MIN_AUC_CLICK_COUNT:
            return None
        ranks = compute_dense_ranks(self._smooth_rate(self._clicks - clicks, self._rows - rows))
        labels, weights = np.repeat([1, 0], len(rows)), np.concatenate([clicks, non_clicks])
        auc = compute_weighted_auc(labels, np.tile(ranks, 2), weights)
        if auc <= _STRONG_AUC:
            return None
        return Evidence(f"it alone has an out-of-sample AUC of {auc:.3f}", is_conclusive=False)

    def _smooth_rate(self, click_counts: _Floats, row_counts: _Floats) -> _Floats:
        return (click_counts + 2 * self._base_rate) / (row_counts + 2)
