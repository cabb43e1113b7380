"""Decides whether a column of integers identifies things or measures them.

Neighbouring values of a quantity have similar click rates and frequencies, and its values thin out
towards the end of their range. Each id has a click rate of its own, and ids fill their range.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtrc

from fibinet.scaffold.names import ID_WORDS, QUANTITY_WORDS, get_entity_role, split_words

type Floats = NDArray[np.float64]

_MAX_QUANTITY = 1e11
_MIN_DISTINCT_COUNT = 6
"""With fewer values, a category loses nothing."""
_MIN_SHAPE_DISTINCT_COUNT = 31
_MAX_CODE_COUNT = 200
"""Up to this many values can each be learned, even if they are sparse within their range."""
_TREND_DEGREE = 4
_TREND_P_VALUE = 1e-3
_HALF_WEIGHT_COUNT = 30
"""A value's weight saturates beyond this many rows, so that no single value decides."""
_MIN_Z_SCORE = 5
_MAX_SMOOTH_LOG_RATIO = 0.6


class IntegerDecision(NamedTuple):
    """Whether integers are a quantity, and the evidence in words."""

    is_quantity: bool
    reason: str


@dataclass(frozen=True)
class _ClickEvidence:
    """How the click rate varies with the value.

    Attributes:
        has_trend: It varies smoothly, and that is a material part of its variation.
        has_value_effects: It differs between neighbouring values, beyond chance and any trend.
    """

    has_trend: bool = False
    has_value_effects: bool = False


def classify_integers(
    name: str,
    numbers: Floats,
    click_rates: Floats,
    is_attribute: Callable[[], bool],
    is_declared_float: bool = False,
) -> IntegerDecision:
    """Decide whether `numbers` are a quantity.

    Args:
        name: The column's name, which decides only where the evidence does not.
        numbers: The finite values of the sampled rows.
        click_rates: Each row's label or click rate; NaN where it is unknown.
        is_attribute: Returns whether another column determines this one. The click rate of a
            value is then that of a few entities, which is no evidence against a quantity.
        is_declared_float: Whether the file gives these whole numbers a type for fractions.
    """
    words = set(split_words(name))
    distinct, counts = np.unique(numbers, return_counts=True)
    is_sequence = len(distinct) > 0.98 * len(numbers) and np.mean(np.diff(numbers) > 0) > 0.9
    if (
        is_sequence
        or np.median(np.abs(numbers)) > _MAX_QUANTITY
        or len(distinct) < _MIN_DISTINCT_COUNT
    ):
        return IntegerDecision(False, "")
    has_quantity_name = bool(words & QUANTITY_WORDS) and split_words(name)[-1] != "id"
    if not has_quantity_name and ("id" in words or get_entity_role(name)):
        return IntegerDecision(False, "named like an id")

    is_known = np.isfinite(click_rates)
    clicks = _measure_click_evidence(numbers[is_known], click_rates[is_known])
    if clicks.has_trend:
        return IntegerDecision(True, "neighbouring values have similar click rates")
    is_dense = counts[:-1][np.diff(distinct) == 1].sum() > len(numbers) / 2
    can_be_codes = is_dense or len(distinct) <= _MAX_CODE_COUNT
    if clicks.has_value_effects and can_be_codes and not (has_quantity_name and is_attribute()):
        return IntegerDecision(False, "neighbouring values have unrelated click rates")
    if has_quantity_name:
        return IntegerDecision(True, "named like a quantity")
    if is_declared_float and not words & ID_WORDS:
        return IntegerDecision(True, "declared as floats")
    if words & ID_WORDS or len(distinct) < _MIN_SHAPE_DISTINCT_COUNT:
        return IntegerDecision(False, "")
    return _classify_by_distribution(numbers, distinct, counts, can_be_codes)


def _classify_by_distribution(
    numbers: Floats, distinct: Floats, counts: NDArray[np.intp], can_be_codes: bool
) -> IntegerDecision:
    log_ratios = np.abs(np.diff(np.log(counts)))[counts[:-1] + counts[1:] >= 30]
    is_rough = len(log_ratios) >= 4 and np.median(log_ratios) > _MAX_SMOOTH_LOG_RATIO
    if is_rough and can_be_codes:
        return IntegerDecision(False, "neighbouring values have unrelated frequencies")
    low, width = distinct[0], distinct[-1] - distinct[0]
    has_thin_tail = (
        np.median(distinct) - low < 0.42 * width and np.median(numbers) - low < width / 4
    )
    first_decile, last_decile = (np.quantile(numbers, [0.04, 0.96]) - low) / width
    is_bell_shaped = not is_rough and first_decile > 0.1 and last_decile < 0.9
    if has_thin_tail or is_bell_shaped:
        return IntegerDecision(True, "the values thin out towards the end of their range")
    return IntegerDecision(False, "the values fill their range, with no trend in the click rate")


def _measure_click_evidence(numbers: Floats, click_rates: Floats) -> _ClickEvidence:
    """Split the variance of the values' click rates into a polynomial trend and the rest."""
    distinct, indices, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    if len(distinct) < 2 * (_TREND_DEGREE + 1) or not click_rates.std():
        return _ClickEvidence()
    targets = (click_rates - click_rates.mean()) / click_rates.std()
    means, weights = np.bincount(indices, targets) / counts, counts / (counts + _HALF_WEIGHT_COUNT)
    ranks = weights.cumsum() - weights / 2
    trend = np.polynomial.Polynomial.fit(ranks, means, _TREND_DEGREE, w=np.sqrt(weights))(ranks)

    # The F test takes each value as one observation, so it holds when each has its own effect.
    degrees_of_freedom = len(distinct) - _TREND_DEGREE - 1
    explained = weights @ (trend - np.average(means, weights=weights)) ** 2 / _TREND_DEGREE
    unexplained = max(1e-12, float(weights @ (means - trend) ** 2 / degrees_of_freedom))
    p_value = fdtrc(_TREND_DEGREE, degrees_of_freedom, explained / unexplained)
    trend_variance = _TREND_DEGREE * (explained - unexplained) / weights.sum()

    # The products of two residuals with the same value estimate the variance of its own effect.
    residuals = targets - trend[indices]
    products = np.bincount(indices, residuals) ** 2 - np.bincount(indices, residuals**2)
    pair_weights, pair_counts = (weights / counts) ** 2, counts * (counts - 1.0)
    total = pair_weights @ products
    value_variance = total / max(1e-12, float(pair_weights @ pair_counts))
    z_score = total / max(1e-12, float(np.sqrt(2 * pair_weights**2 @ pair_counts)))

    has_effects = z_score > _MIN_Z_SCORE
    has_trend = p_value < _TREND_P_VALUE and not (
        has_effects and value_variance > 3 * trend_variance
    )
    return _ClickEvidence(bool(has_trend), bool(has_effects and not has_trend))
