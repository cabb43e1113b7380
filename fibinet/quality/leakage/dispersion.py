"""Tests whether a side table's column was computed from the labels that it is joined to.

An honest column can at best know each key's click probability, so the keys' click counts vary
around its prediction at least as much as binomial samples do. A counter or a rate that includes
these clicks also knows the sampling noise, and the counts vary less. That is *underdispersion*.
The *dispersion* is the observed variance divided by the binomial variance.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, chdtr

type Floats = NDArray[np.float64]

_SIGNIFICANCE = 1e-7
"""For each test. A table takes a few hundred."""
_MAX_PAIRED_DISPERSION = 0.9
_MAX_RESIDUAL_DISPERSION = 0.2
_MIN_EXPECTED_COUNT = 5
_MIN_REGRESSION_KEY_COUNT = 12


class DispersionTest:
    """The test on one range of days.

    Args:
        row_counts: (K,). The impressions of each key, in random order.
        click_counts: (K,). Their clicks.
    """

    def __init__(self, row_counts: Floats, click_counts: Floats) -> None:
        self._has_rows = row_counts > 0
        self._rows, self._clicks = row_counts[self._has_rows], click_counts[self._has_rows]
        # Popular keys may have other click rates, so only keys with similar counts are paired.
        self._strata = np.floor(4 * np.log2(self._rows))
        baseline = self._compare_neighbors(np.zeros(len(self._rows)))
        # With a fixed number of clicks per key, as after negative sampling, every column is
        # underdispersed.
        self._is_applicable = _compute_paired_p_value(*baseline) > 1e-3

    def find_underdispersion(self, values: Floats, is_ordered: bool) -> float | None:
        """Return the dispersion given a column if it is significantly below 1, and else None.

        Args:
            values: (K,). The column's number, or a code for its category; NaN if it is missing.
            is_ordered: Whether `values` are numbers.
        """
        if not self._is_applicable:
            return None
        values = values[self._has_rows]
        statistic, pair_count = self._compare_neighbors(values)
        if (
            statistic < _MAX_PAIRED_DISPERSION * pair_count
            and _compute_paired_p_value(statistic, pair_count) < _SIGNIFICANCE
        ):
            return statistic / pair_count
        for statistic, degrees in self._fit_regressions(values) if is_ordered else ():
            is_small = statistic < _MAX_RESIDUAL_DISPERSION * degrees
            if is_small and chdtr(degrees, statistic) < _SIGNIFICANCE:
                return statistic / degrees
        return None

    def _compare_neighbors(self, values: Floats) -> tuple[float, int]:
        """Return a chi-squared statistic and its degrees of freedom, from pairs of similar keys.

        Given the clicks of a pair with equal click probabilities, those of its first key are
        hypergeometric. Unequal probabilities only increase the statistic.
        """
        order = np.lexsort((values, self._strata))
        first, second = order[:-1:2], order[1::2]
        rows = self._rows[first] + self._rows[second]
        clicks = self._clicks[first] + self._clicks[second]
        is_informative = np.minimum(clicks, rows - clicks) >= 2
        is_informative &= self._strata[first] == self._strata[second]
        is_informative &= ~np.isnan(values[second])  # NaN sorts last.
        first, rows, clicks = first[is_informative], rows[is_informative], clicks[is_informative]
        fractions = self._rows[first] / rows
        variances = fractions * (1 - fractions) * clicks * (rows - clicks) / (rows - 1)
        return float(((self._clicks[first] - fractions * clicks) ** 2 / variances).sum()), len(rows)

    def _fit_regressions(self, values: Floats) -> list[tuple[float, int]]:
        """Return the same from cubic fits of the click count, its logarithm, and the click rate.

        With few keys, neighbors differ too much for `_compare_neighbors`.
        """
        base_rate = self._clicks.sum() / max(1, self._rows.sum())
        expected_counts = self._rows * min(base_rate, 1 - base_rate)
        is_used = np.isfinite(values) & (expected_counts >= 2 * _MIN_EXPECTED_COUNT)
        values, rows, clicks = values[is_used], self._rows[is_used], self._clicks[is_used]
        if len(values) < _MIN_REGRESSION_KEY_COUNT or values.min() == values.max():
            return []
        weights = np.sqrt((rows + 1) ** 2 / (rows * (clicks + 0.5) * (rows - clicks + 0.5)))
        fits = []
        for transformed in (values, np.arcsinh(values)):
            scaled = transformed / np.abs(transformed).max()
            powers = np.vander((scaled - scaled.mean()) / max(scaled.std(), 1e-12), 4)
            fits += [
                _fit_least_squares(powers, clicks, weights),
                rows * _fit_least_squares(powers, clicks / rows, weights * rows),
                np.expm1(
                    _fit_least_squares(powers, np.log1p(clicks), weights * (clicks + 1)).clip(
                        max=50
                    )
                ),
            ]
        results = []
        for fitted in fits:
            # The chi-squared approximation needs enough expected clicks and non-clicks.
            is_valid = np.minimum(fitted, rows - fitted) >= _MIN_EXPECTED_COUNT
            if is_valid.sum() >= _MIN_REGRESSION_KEY_COUNT:
                residuals = ((clicks - fitted) * weights)[is_valid]
                results.append((float(residuals @ residuals), len(residuals) - 4))
        return results


def _compute_paired_p_value(statistic: float, pair_count: int) -> float:
    """Return the lower tail probability of the result of `_compare_neighbors`.

    The chi-squared approximation fails for small counts. In the most discrete case, two keys with
    two rows each and two clicks in all, a pair adds 3 with probability 1/3, and else 0.
    """
    if statistic >= pair_count:
        return 1.0
    return float(max(chdtr(pair_count, statistic), bdtr(statistic // 3, pair_count, 1 / 3)))


def _fit_least_squares(design: Floats, targets: Floats, weights: Floats) -> Floats:
    """Return the fitted values. `design` is (K, P), and `weights` are inverse deviations."""
    return design @ np.linalg.lstsq(design * weights[:, None], targets * weights)[0]
