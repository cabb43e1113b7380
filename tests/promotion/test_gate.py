"""The gate's error rates, on simulated impressions."""

import numpy as np
import pytest

from fibinet import metrics
from fibinet.config.params import PromotionConfig
from fibinet.promotion.gate import GateInputs, evaluate_gate

TRIAL_COUNT, SHORT_TRIAL_COUNT = 200, 30
CONFIG = PromotionConfig()


class SimulatedDay:
    """Users with many rows each. A model's errors are correlated within a user.

    `logits` are the true logits of the previous days; `shift` is added to them on this day.
    """

    def __init__(self, seed, row_count=10_000, shift=0.0):
        self.rng = rng = np.random.default_rng(seed)
        self.users = (row_count // 10 * rng.random(row_count) ** 2).astype(int)
        self.effects = [self.draw_effect(0.35), self.draw_effect(0.35)]
        self.logits = self.draw_effect(0.8) + sum(self.effects) - 1.2
        self.labels = (rng.random(row_count) < metrics.sigmoid(self.logits + shift)).astype(
            np.uint8
        )
        self.small_slice = rng.random(row_count) < 0.06

    def draw_effect(self, std):
        per_user, per_row = self.rng.normal(size=(2, len(self.users)))
        return std * (0.5 * per_user[self.users] + 0.75**0.5 * per_row)

    def omit_effect(self, index):
        return self.logits - self.effects[index]

    def get_weak_logits(self):
        """Return a calibrated model that knows only one small effect."""
        return 0.87 * self.effects[0] - 1.04

    def evaluate(self, challenger, champion, config=CONFIG, **options):
        inputs = GateInputs(
            self.labels,
            self.users,
            challenger,
            champion,
            slices={"small": self.small_slice, "rest": ~self.small_slice},
            past_click_rates=[metrics.sigmoid(self.logits).mean()],
            **options,
        )
        return evaluate_gate(inputs, config)


def measure_promotion_rate(evaluate, trial_count=TRIAL_COUNT, **options):
    return np.mean([evaluate(SimulatedDay(seed, **options)).promote for seed in range(trial_count)])


def test_equally_good_challenger_is_rarely_promoted():
    rate = measure_promotion_rate(lambda day: day.evaluate(day.omit_effect(0), day.omit_effect(1)))
    assert rate <= 0.05


def test_challenger_one_percent_better_on_50_000_rows_is_promoted():
    gains = []

    def evaluate(day):
        champion = day.logits - 0.72 * day.effects[0]
        loss, champion_loss = (
            metrics.compute_log_loss(day.labels, logits) for logits in (day.logits, champion)
        )
        gains.append(1 - loss / champion_loss)
        return day.evaluate(day.logits, champion)

    assert measure_promotion_rate(evaluate, row_count=50_000) >= 0.9
    assert np.mean(gains) == pytest.approx(0.01, abs=0.001)


@pytest.mark.parametrize(("error_std", "min_rate", "max_rate"), [(0.04, 0.9, 1), (0.25, 0, 0.01)])
def test_refresh_is_promoted_unless_it_is_worse(error_std, min_rate, max_rate):
    def evaluate(day):
        challenger, champion = (day.logits + day.draw_effect(std) for std in (error_std, 0.04))
        return day.evaluate(challenger, champion, refresh=True)

    assert min_rate <= measure_promotion_rate(evaluate) <= max_rate


def test_refresh_with_a_lower_loss_on_few_rows_is_promoted():
    day = SimulatedDay(0, 1000)
    better, worse = sorted(
        (day.logits + day.draw_effect(0.15) for _ in range(2)),
        key=lambda logits: metrics.compute_log_loss(day.labels, logits),
    )
    assert day.evaluate(better, worse, refresh=True).promote
    assert "promotion.refresh_margin" in day.evaluate(worse, better, refresh=True).reason
    assert "promotion.significance" in day.evaluate(better, worse).reason


@pytest.mark.parametrize(
    ("get_broken_logits", "reason"),
    [
        (lambda day: day.logits + 0.45, "predicted click rate"),
        (lambda day: (day.logits + 1) * 1.5 - 1.1, "overconfident"),
        (lambda day: day.rng.permutation(day.logits), "base rate"),
        (lambda day: np.full(len(day.logits), -1.0), "base rate"),
        (lambda day: np.where(day.small_slice, -2.4 - day.logits, day.logits), 'slice "small"'),
    ],
)
@pytest.mark.parametrize("has_champion", [False, True])
def test_broken_model_is_refused_with_a_weak_champion_or_none(
    get_broken_logits, reason, has_champion
):
    for seed in range(TRIAL_COUNT):
        day = SimulatedDay(seed)
        champion = day.get_weak_logits() if has_champion else None
        decision = day.evaluate(get_broken_logits(day), champion)
        assert not decision.promote
    assert reason in decision.reason


def test_uninformative_first_model_is_rarely_promoted():
    rate = measure_promotion_rate(
        lambda day: day.evaluate(day.draw_effect(0.02) - 1, None), row_count=2000
    )
    assert rate <= 0.05


@pytest.mark.parametrize("shift", [-1.0, 0.4, 1.0])
def test_shift_in_the_click_rate_does_not_block_the_first_champion(shift):
    def evaluate(day):
        return day.evaluate(day.logits, None)

    assert measure_promotion_rate(evaluate, SHORT_TRIAL_COUNT, shift=shift) == 1


def test_shift_in_the_click_rate_does_not_admit_a_miscalibrated_model():
    day = SimulatedDay(0, shift=0.4)
    assert "promotion.calibration_margin" in day.evaluate(day.logits - 0.45, None).reason


@pytest.mark.parametrize(
    "distort",
    [
        lambda day, size: day.logits + 0.45 * size,
        lambda day, size: (day.logits + 1) * (1 + 0.5 * size) - 1.1,
        lambda day, size: -1 - 0.1 * size * (day.logits + 1.2),
        lambda day, size: np.where(day.small_slice, -1.2 - size * (day.logits + 1.2), day.logits),
    ],
    ids=["click rate", "slope", "base rate", "slice"],
)
def test_floor_does_not_refuse_a_challenger_that_beats_the_champion_on_its_measure(distort):
    day = SimulatedDay(0)
    assert not day.evaluate(distort(day, 1), None).promote
    assert day.evaluate(distort(day, 1), distort(day, 2)).promote


def test_underconfident_model_is_refused_only_in_favor_of_a_champion():
    day = SimulatedDay(0)
    challenger = 0.5 * day.logits - 0.45
    assert day.evaluate(challenger, None).promote
    assert "underconfident" in day.evaluate(challenger, day.get_weak_logits()).reason


def test_too_few_rows_are_refused():
    day = SimulatedDay(0, 150)
    assert "promotion.min_rows" in day.evaluate(day.logits, None).reason


@pytest.mark.parametrize(
    ("latency_ms", "champion_latency_ms", "is_promoted"),
    [(9, 5, True), (12, 5, False), (12, None, False), (12, 15, True)],
)
def test_latency_limit_applies_unless_the_champion_is_slower(
    latency_ms, champion_latency_ms, is_promoted
):
    day = SimulatedDay(0, 5000)
    decision = day.evaluate(
        day.logits,
        day.get_weak_logits(),
        PromotionConfig(max_latency_ms=10),
        latency_ms=latency_ms,
        champion_latency_ms=champion_latency_ms,
    )
    assert decision.promote == is_promoted
    assert is_promoted or "promotion.max_latency_ms" in decision.reason
