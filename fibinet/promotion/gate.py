"""Decides, from scores on the same rows, whether a challenger may replace the champion.

The challenger must pass each floor, which is an absolute requirement, and then a paired comparison
of log loss. A floor never refuses a challenger that beats the champion on the floor's measure.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from fibinet import metrics
from fibinet.config.params import PromotionConfig
from fibinet.evaluation.slices import MIN_SLICE_ROWS
from fibinet.evaluation.statistics import Estimate, estimate_clustered_mean
from fibinet.metrics import Array

_MIN_CLASS_COUNT = 10


class GateDecision(NamedTuple):
    """Whether to promote the challenger, and the measurements that decided it."""

    promote: bool
    reason: str


@dataclass(frozen=True)
class GateInputs:
    """Test rows that neither model was trained or validated on. Arrays have the shape (rows,).

    Attributes:
        labels: 0 or 1 for each row.
        groups: Each row's user, as a non-negative integer. Standard errors are clustered by it.
        challenger: The challenger's logits.
        champion: The champion's logits, or None if there is no champion to compare with.
        refresh: Whether the challenger is the champion's model config, trained on newer data.
        slices: A boolean row mask for each slice, by name.
        past_click_rates: The click rates of the challenger's training and validation rows.
        latency_ms: The time that the challenger takes to score one request.
        champion_latency_ms: The same for the champion, if it was measured.
        sample_weights: The effective number of impressions of each row, if it is not always 1.
    """

    labels: Array
    groups: Array
    challenger: Array
    champion: Array | None = None
    refresh: bool = False
    slices: Mapping[str, Array] = field(default_factory=dict)
    past_click_rates: Sequence[float] = ()
    latency_ms: float = 0.0
    champion_latency_ms: float | None = None
    sample_weights: Array | None = None

    def compute_mean(self, values: Array, mask: Array | None = None) -> float:
        """Return the weighted mean of `values` over all rows, or over those in `mask`."""
        if mask is None:
            return metrics.compute_mean(values, self.sample_weights)
        return metrics.compute_mean(values[mask], metrics.select_weights(self.sample_weights, mask))

    def estimate_mean(self, values: Array, mask: Array | None = None) -> Estimate:
        """Return the result of `compute_mean` with its standard error."""
        if mask is None:
            return estimate_clustered_mean(values, self.groups, self.sample_weights)
        sample_weights = metrics.select_weights(self.sample_weights, mask)
        return estimate_clustered_mean(values[mask], self.groups[mask], sample_weights)

    def count_rows(self, mask: Array) -> int:
        """Return the number of rows in `mask` or, with weights, their effective impressions."""
        if self.sample_weights is None:
            return int(np.count_nonzero(mask))
        return round(self.sample_weights[mask].sum(dtype=np.float64))

    @cached_property
    def row_count(self) -> int:
        return round(metrics.sum_weights(self.labels, self.sample_weights))

    @property
    def unit(self) -> str:
        """What `row_count` counts."""
        return "rows" if self.sample_weights is None else "effective impressions"

    @cached_property
    def click_rate(self) -> float:
        return self.compute_mean(self.labels)

    @cached_property
    def challenger_losses(self) -> Array:
        return metrics.compute_row_losses(self.labels, self.challenger)

    @cached_property
    def champion_losses(self) -> Array | None:
        if self.champion is None:
            return None
        return metrics.compute_row_losses(self.labels, self.champion)

    @cached_property
    def baseline_losses(self) -> Array:
        """The losses of the constant prediction `click_rate`."""
        logits = np.full(len(self.labels), metrics.logit(self.click_rate))
        return metrics.compute_row_losses(self.labels, logits)

    @cached_property
    def shifted_challenger(self) -> Array:
        """The challenger's logits at the level of `click_rate`, which the baseline also knows."""
        return _shift_to_click_rate(self.challenger, self)

    @cached_property
    def shifted_losses(self) -> Array:
        return metrics.compute_row_losses(self.labels, self.shifted_challenger)


def evaluate_gate(inputs: GateInputs, config: PromotionConfig) -> GateDecision:
    """Apply the floors in order, and then compare the challenger with the champion."""
    floors = (
        _check_sample_size,
        _check_latency,
        _check_base_rate,
        _check_predicted_click_rate,
        _check_calibration_slope,
        _check_slices,
    )
    for check_floor in floors:
        if refusal := check_floor(inputs, config):
            return GateDecision(False, refusal)
    return _compare_log_loss(inputs, config)


def _compare_log_loss(inputs: GateInputs, config: PromotionConfig) -> GateDecision:
    losses, champion_losses = inputs.challenger_losses, inputs.champion_losses
    loss, size = inputs.compute_mean(losses), f"{inputs.row_count:,} {inputs.unit}"
    if champion_losses is None:
        return GateDecision(True, f"it passes every floor, with log loss {loss:.4f} on {size}")
    champion_loss = inputs.compute_mean(champion_losses)
    difference = inputs.estimate_mean(losses - champion_losses)
    upper_bound = difference.get_upper_bound(_get_z(config.significance)) / champion_loss
    comparison = f"log loss {loss:.4f} against the champion's {champion_loss:.4f} on {size}"
    bound = f"the upper bound of the difference, {upper_bound:+.2%},"
    if upper_bound < 0:
        return GateDecision(True, f"better by a paired test: {comparison}; {bound} is below 0")
    if not inputs.refresh:
        setting = f"promotion.significance ({config.significance:g})"
        return GateDecision(False, f"{comparison}; {bound} is not below 0 at {setting}")
    refresh = f"the champion's model config on newer data: {comparison}"
    setting = f"promotion.refresh_margin ({_format_percent(config.refresh_margin)})"
    if upper_bound <= config.refresh_margin:
        return GateDecision(True, f"{refresh}; {bound} is within {setting}")
    # On a small test set the bound is always wider than the margin, and would block every refresh.
    if difference.value <= 0:
        return GateDecision(True, refresh)
    return GateDecision(False, f"{comparison}; {bound} exceeds {setting}")


def _check_sample_size(inputs: GateInputs, config: PromotionConfig) -> str | None:
    row_count, click_count = inputs.row_count, inputs.count_rows(inputs.labels > 0)
    rows = "test rows" if inputs.sample_weights is None else "effective test impressions"
    if inputs.champion is not None:
        rows += " that the champion has not seen"
    if row_count < config.min_rows:
        return (
            f"there are {row_count:,} {rows}, fewer than promotion.min_rows ({config.min_rows:,})"
        )
    if min(click_count, row_count - click_count) < _MIN_CLASS_COUNT:
        return (
            f"the {row_count:,} {rows} have {click_count:,} clicks; the gate requires "
            f"{_MIN_CLASS_COUNT} clicks and {_MIN_CLASS_COUNT} non-clicks"
        )
    return None


def _check_latency(inputs: GateInputs, config: PromotionConfig) -> str | None:
    limit_ms, champion_ms = config.max_latency_ms, inputs.champion_latency_ms
    if not limit_ms or inputs.latency_ms <= max(limit_ms, champion_ms or 0):
        return None
    refusal = f"latency {inputs.latency_ms:.1f} ms exceeds promotion.max_latency_ms ({limit_ms:g})"
    return f"{refusal} and the champion's {champion_ms:.1f} ms" if champion_ms else refusal


def _check_base_rate(inputs: GateInputs, config: PromotionConfig) -> str | None:
    champion_losses = inputs.champion_losses
    loss = inputs.compute_mean(inputs.challenger_losses)
    if champion_losses is not None and loss < inputs.compute_mean(champion_losses):
        return None
    loss, baseline_loss = map(inputs.compute_mean, (inputs.shifted_losses, inputs.baseline_losses))
    comparison = f"log loss {loss:.4f} against {baseline_loss:.4f} for predicting the base rate"
    if loss >= baseline_loss:
        return comparison
    # This score test needs about a quarter of the rows that a test of the two losses would need.
    centered_logits = inputs.shifted_challenger - inputs.compute_mean(inputs.shifted_challenger)
    products = centered_logits * (inputs.labels - inputs.click_rate)
    covariance = inputs.estimate_mean(products)
    if covariance.get_lower_bound(_get_z(config.significance)) > 0:
        return None
    return (
        f"{comparison}; on {inputs.row_count:,} {inputs.unit}, the scores' correlation with the "
        f"labels is not significant at promotion.significance ({config.significance:g})"
    )


def _check_predicted_click_rate(inputs: GateInputs, config: PromotionConfig) -> str | None:
    probabilities, click_rate = metrics.sigmoid(inputs.challenger), inputs.click_rate
    predicted_rate = inputs.compute_mean(probabilities)
    # No model can anticipate a shift in the click rate, so the earlier rates are correct as well.
    rates = [click_rate, *inputs.past_click_rates]
    nearest_rate = float(np.clip(predicted_rate, min(rates), max(rates)))
    standard_error = inputs.estimate_mean(probabilities - inputs.labels).error
    tolerance = _get_z(config.significance) * standard_error
    tolerance += config.calibration_margin * nearest_rate
    if abs(predicted_rate - nearest_rate) <= tolerance:
        return None
    refusal = f"the predicted click rate is {predicted_rate:.2%}, against {click_rate:.2%} observed"
    if inputs.champion is not None:
        champion_rate = inputs.compute_mean(metrics.sigmoid(inputs.champion))
        if abs(predicted_rate - click_rate) <= abs(champion_rate - click_rate) + tolerance:
            return None
        refusal += f" and the champion's {champion_rate:.2%}"
    return _format_calibration_refusal(refusal, config)


def _check_calibration_slope(inputs: GateInputs, config: PromotionConfig) -> str | None:
    slope = _estimate_calibration_slope(inputs.shifted_challenger, inputs)
    min_error = abs(slope.value - 1) - _get_z(config.significance) * slope.error
    if min_error <= config.calibration_margin:
        return None
    if slope.value > 1 and inputs.champion is None:
        # Regularization shrinks a model toward the base rate on few clicks. It still beats none.
        return None
    direction = "overconfident" if slope.value < 1 else "underconfident"
    refusal = f"it is {direction}, with a calibration slope of {slope.value:.2f} instead of 1"
    if inputs.champion is not None:
        champion_logits = _shift_to_click_rate(inputs.champion, inputs)
        champion_slope = _estimate_calibration_slope(champion_logits, inputs).value
        if min_error <= abs(champion_slope - 1):
            return None
        refusal += f" (the champion's is {champion_slope:.2f})"
    return _format_calibration_refusal(refusal, config)


def _check_slices(inputs: GateInputs, config: PromotionConfig) -> str | None:
    slices = {
        name: mask
        for name, mask in inputs.slices.items()
        if inputs.count_rows(mask) >= MIN_SLICE_ROWS
    }
    z = _get_z(config.significance / max(1, len(slices)))  # The Bonferroni correction.
    for name, mask in slices.items():
        comparisons = {"the base rate": (inputs.shifted_losses, inputs.baseline_losses)}
        if inputs.champion_losses is not None:
            losses, champion_losses = inputs.challenger_losses, inputs.champion_losses
            if inputs.compute_mean(losses, mask) <= inputs.compute_mean(champion_losses, mask):
                continue
            comparisons = {"the champion": (losses, champion_losses), **comparisons}
        for reference, (losses, reference_losses) in comparisons.items():
            difference = inputs.estimate_mean(losses - reference_losses, mask)
            reference_loss = inputs.compute_mean(reference_losses, mask)
            lower_bound = difference.get_lower_bound(z) / reference_loss
            if lower_bound > config.slice_margin:
                loss = inputs.compute_mean(losses, mask)
                return (
                    f'on the slice "{name}", log loss {loss:.4f} against {reference}\'s '
                    f"{reference_loss:.4f}; the lower bound of the difference, "
                    f"{lower_bound:+.2%}, exceeds promotion.slice_margin "
                    f"({_format_percent(config.slice_margin)})"
                )
    return None


def _shift_to_click_rate(logits: Array, inputs: GateInputs) -> Array:
    """Add the constant to `logits` that makes their mean probability the click rate."""
    logits, target = logits.astype(np.float64), metrics.logit(inputs.click_rate)
    shift = brentq(
        lambda shift: inputs.compute_mean(expit(logits + shift)) - inputs.click_rate,
        target - logits.max() - 1,
        target - logits.min() + 1,
        xtol=1e-6,
    )
    return logits + float(shift)


def _estimate_calibration_slope(logits: Array, inputs: GateInputs) -> Estimate:
    """Return the factor by which the logits should be scaled; 1 for a calibrated model."""
    slope, shift = metrics.fit_calibration(inputs.labels, logits, inputs.sample_weights)
    probabilities = expit(slope * logits + shift)
    variances = probabilities * (1 - probabilities)
    if inputs.sample_weights is not None:
        variances *= inputs.sample_weights
    centered_logits = logits - np.average(logits, weights=variances)
    if not (information := float((variances * centered_logits**2).sum())):
        return Estimate(slope, float("inf"))
    if inputs.sample_weights is None:
        return Estimate(slope, information**-0.5)
    # The information gives the variance only for equal weights, so use the sandwich estimator.
    score = inputs.estimate_mean(centered_logits * (inputs.labels - probabilities))
    return Estimate(slope, score.error * inputs.row_count / information)


def _format_calibration_refusal(measurement: str, config: PromotionConfig) -> str:
    margin = _format_percent(config.calibration_margin)
    return f"{measurement}; the error significantly exceeds promotion.calibration_margin ({margin})"


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:g}%"


def _get_z(significance: float) -> float:
    """Return the critical value of a one-sided normal test."""
    return NormalDist().inv_cdf(1 - significance)
