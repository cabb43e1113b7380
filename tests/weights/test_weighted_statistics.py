"""Integer weights equal repeated rows, and standard errors hold under any weights."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from fibinet import metrics
from fibinet.config.params import PromotionConfig
from fibinet.config.schema import LINE
from fibinet.evaluation.ensemble import select_blend_weights
from fibinet.evaluation.statistics import (
    bootstrap_differences,
    estimate_clustered_mean,
    get_group_ids,
    get_user_weights,
)
from fibinet.ingestion.row_ids import split_row_ids
from fibinet.model import Field
from fibinet.model.rows import EncodedRows
from fibinet.model.settings import ARCHITECTURES, TrainingConfig
from fibinet.model.training.trainer import train_predictor
from fibinet.promotion.gate import GateInputs, evaluate_gate


def simulate_rows(seed, row_count=300):
    """Return labels, logits with ties, other logits and groups; and integer weights."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(-1, 1, row_count).round(1)
    labels = (rng.random(row_count) < metrics.sigmoid(logits)).astype(np.uint8)
    other_logits = logits + rng.normal(0, 0.3, row_count)
    columns = labels, logits, other_logits, rng.integers(20, size=row_count)
    return columns, rng.integers(1, 9, row_count)


@pytest.mark.parametrize("seed", range(5))
def test_integer_weights_equal_repeated_rows_in_every_metric(seed):
    def measure(labels, logits, other_logits, groups, weights):
        both_logits = {"first": logits, "second": other_logits}
        differences = bootstrap_differences("first", both_logits, labels, groups, weights)
        return np.hstack(
            [
                *metrics.compute_metrics(labels, logits, weights).values(),
                metrics.compute_log_loss(labels, logits, weights),
                *metrics.compute_group_aucs(labels, logits, groups, weights),
                *metrics.fit_calibration(labels, logits, weights),
                *metrics.compute_calibration_curve(labels, logits, weights),
                *select_blend_weights(labels, both_logits, weights).values(),
                *differences["second"].values(),
            ]
        )

    columns, counts = simulate_rows(seed)
    expected = measure(*(column.repeat(counts) for column in columns), None)
    assert measure(*columns, counts.astype(np.float32)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("keep_negatives", [1, 0.5])
def test_integer_weights_train_like_repeated_rows(keep_negatives):
    """The counts are small, so the L2 penalty has a large effect on the result."""
    rng = np.random.default_rng(0)
    ids = rng.integers(1, 40, (1500, 1), np.int32)
    labels = (rng.random(len(ids)) < metrics.sigmoid(ids[:, 0] / 20 - 1)).astype(np.uint8)
    counts = rng.integers(1, np.where(labels, 3, 9))
    weighted = EncodedRows(ids, None, labels, counts.astype(np.float32), has_counts=True)
    repeated = replace(weighted[np.arange(len(ids)).repeat(counts)], sample_weights=None)

    def fit_logits(rows):
        training = TrainingConfig(
            epochs=12, patience=100, checks_per_epoch=1, batch_size=len(rows) // 8, linear_l2=30,
            table_learning_rate=0.3, keep_negatives=keep_negatives, calibrate=False,
            precision="float32",
        )  # fmt: skip
        settings, fields = ARCHITECTURES["lr"].settings(), [Field("id", 40)]
        result = train_predictor("lr", settings, training, fields, rows, rows)
        return result.model.score(weighted, result.hardware)

    logits, expected = fit_logits(weighted), fit_logits(repeated)
    assert logits.mean() == pytest.approx(expected.mean(), abs=0.05)
    assert logits.std() == pytest.approx(expected.std(), rel=0.1)


def test_coarse_counts_are_divided_into_many_rows_with_the_same_totals():
    ids, labels = np.arange(4, dtype=np.int32)[:, None], np.array([1, 0, 1, 0], np.uint8)
    counts = np.array([1e5, 1e7, 1, 3], np.float32)
    rows = EncodedRows(ids, None, labels, counts, has_counts=True).divide_heavy_rows()
    assert len(rows) > 100_000
    assert np.bincount(rows.ids[:, 0], rows.sample_weights) == pytest.approx(counts)
    assert (rows.labels == labels[rows.ids[:, 0]]).all()


def test_the_design_effect_of_equal_weights_is_the_weight():
    (labels, *_), _ = simulate_rows(0)
    assert metrics.compute_design_effect(labels, np.full(len(labels), 7.0)) == pytest.approx(7)


def test_a_sample_by_weight_keeps_the_weighted_click_rate():
    rng = np.random.default_rng(0)
    weights = rng.pareto(0.8, 20_000).astype(np.float32) + 1
    labels = (rng.random(len(weights)) < 1 / weights).astype(np.uint8)
    sample = EncodedRows(labels[:, None], None, labels, weights).sample_by_weight(5000, rng)
    rate = metrics.compute_mean(sample.labels, sample.sample_weights)
    assert len(sample) == 5000
    assert rate == pytest.approx(metrics.compute_mean(labels, weights), rel=0.1)


def test_a_row_of_counts_is_one_group_and_no_user():
    first_ids, second_ids = split_row_ids(pl.Series([2, 3, 4]))
    index = pl.DataFrame({LINE: [first_ids[0], second_ids[0], *first_ids[1:], second_ids[2]]})
    assert get_group_ids(index).tolist() == [0, 0, 2, 3, 3]
    assert not get_user_weights(index, np.ones(len(index))).any()


def simulate_sampled_day(rng):
    """Return labels, weights, groups and two equally good models, with 5% of the non-clicks."""
    effects = rng.normal(0, 0.4, (2, 20_000))
    labels = rng.random(20_000) < metrics.sigmoid(effects.sum(0) - 3)
    is_kept = labels | (rng.random(len(labels)) < 0.05)
    labels = labels[is_kept].astype(np.uint8)
    return labels, np.where(labels, 1.0, 20.0), np.arange(len(labels)), effects[:, is_kept] - 2.92


def simulate_counted_day(rng):
    """The same for 60 rows whose counts follow Zipf's law."""
    effects, counts = rng.normal(0, 0.4, (2, 60)), 100_000 // np.arange(1, 61)
    clicks = rng.binomial(counts, metrics.sigmoid(effects.sum(0) - 3))
    labels, weights = np.repeat([1, 0], 60), np.concatenate([clicks, counts - clicks]).astype(float)
    return labels, weights, np.tile(np.arange(60), 2), np.tile(effects, 2) - 2.92


@pytest.mark.parametrize("simulate_day", [simulate_sampled_day, simulate_counted_day])
def test_an_equally_good_model_is_significantly_better_at_the_nominal_rate(simulate_day):
    upper_bounds = []
    for seed in range(400):
        labels, weights, groups, logits = simulate_day(np.random.default_rng(seed))
        differences = np.subtract(*(metrics.compute_row_losses(labels, row) for row in logits))
        estimate = estimate_clustered_mean(differences, groups, weights)
        upper_bounds.append(estimate.get_upper_bound(1.645))
    assert 0.01 < np.mean(np.array(upper_bounds) < 0) < 0.075


@pytest.mark.parametrize("simulate_day", [simulate_sampled_day, simulate_counted_day])
def test_the_gate_promotes_the_true_model_and_refuses_one_with_twice_its_odds(simulate_day):
    def count_promotions(shift):
        promotion_count = 0
        for seed in range(20):
            labels, weights, groups, logits = simulate_day(np.random.default_rng(seed))
            challenger = logits.sum(0) + 2.84 + shift
            inputs = GateInputs(labels, groups, challenger, sample_weights=weights)
            promotion_count += evaluate_gate(inputs, PromotionConfig()).promote
        return promotion_count

    assert count_promotions(0) >= 18
    assert count_promotions(np.log(2)) == 0
