"""The leakage tests on simulated columns: leaks are detected, and honest columns are not."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars import col
from scipy.special import expit

from fibinet import sql
from fibinet.config.schema import DAY, LABEL
from fibinet.quality.leakage.table_columns import detect_leaking_columns, join_snapshot_sql
from fibinet.quality.leakage.values import detect_leakage, name_evidence
from fibinet.quality.value_counts import count_values_sql, list_counted_fields, stack_counts_sql
from fibinet.resources import Resources

ROW_COUNT = 20_000
SEEDS = st.integers(0, 2**32)


def get_value_types(frame):
    return {
        name: "number" if dtype.is_float() else "list" if dtype == pl.List else "category"
        for name, dtype in frame.schema.items()
    }


def detect_in_fields(labels, **columns):
    frame = pl.DataFrame(columns, nan_to_null=True)
    fields = list_counted_fields(get_value_types(frame))
    with sql.connect(Resources()) as connection:
        rows = frame.with_columns(pl.Series(LABEL, labels.astype(int)))
        connection.register("sample", rows)
        counts = stack_counts_sql([count_values_sql("sample", *field) for field in fields])
        value_types = {index: value_type for index, (_, value_type) in enumerate(fields)}
        return name_evidence(detect_leakage(connection, counts, value_types), fields)


def list_leaks(evidence):
    return sorted(name for name, item in evidence.items() if item.is_conclusive)


def test_post_click_fields_are_detected():
    rng = np.random.default_rng(0)
    labels, uniform = rng.random(ROW_COUNT) < 0.2, rng.random(ROW_COUNT)
    is_bought = labels & (uniform < 0.05)
    columns = {
        "twelve_rows": (labels & (labels.cumsum() <= 12)).astype(int),
        "order_total": is_bought * rng.lognormal(3, 3, ROW_COUNT),
        "order_id": np.where(labels & (uniform < 0.01), np.arange(ROW_COUNT), 0),
        "present_on_clicks": np.where(is_bought, uniform, np.nan),
        "with_lost_clicks": (is_bought | (np.arange(ROW_COUNT) == labels.argmin())).astype(int),
        "dismissed": (~labels & (uniform < 0.02)).astype(int),
        "dwell_time": 30.0 * labels + uniform,
        "overwritten_site": np.where(is_bought, 9, rng.integers(4, size=ROW_COUNT)),
        "events": [["view", "buy"] if bought else ["view"] for bought in is_bought],
    }
    assert list_leaks(detect_in_fields(labels, **columns)) == sorted(columns)


@settings(max_examples=15)
@given(SEEDS, st.floats(-12, 1), st.floats(0, 6), st.floats(0, 6))
def test_honest_fields_never_block_however_strong(seed, bias, id_weight, score_weight):
    rng = np.random.default_rng(seed)
    ids, score = rng.integers(300, size=ROW_COUNT), rng.normal(size=ROW_COUNT)
    logits = bias + id_weight * rng.normal(size=300)[ids] / 2 + score_weight * score
    labels = rng.random(ROW_COUNT) < expit(logits)
    noise = rng.zipf(1.5, ROW_COUNT).clip(max=25)
    evidence = detect_in_fields(labels, id=ids, score=score, exp_score=np.exp(score), noise=noise)
    assert list_leaks(evidence) == []


def test_strength_alone_is_inconclusive_and_is_measured_out_of_sample():
    rng = np.random.default_rng(0)
    score = rng.normal(size=ROW_COUNT)
    labels = rng.random(ROW_COUNT) < expit(5 * score - 12)
    evidence = detect_in_fields(labels, score=score, sparse_id=rng.integers(3000, size=ROW_COUNT))
    assert list(evidence) == ["score"]
    assert not evidence["score"].is_conclusive


def test_small_pure_placements_of_a_heterogeneous_field_are_no_evidence():
    rng = np.random.default_rng(0)
    placements = rng.choice(5, ROW_COUNT, p=[0.2, 0.69, 0.1, 0.005, 0.005])
    labels = rng.random(ROW_COUNT) < np.array([0.08, 0.5, 0.6, 1, 0])[placements]
    assert detect_in_fields(labels, placement=placements) == {}


def simulate_table_logs(rng, key_count, bias=-1.5):
    """Return a week of impressions, and each key's click probability."""
    keys = (key_count * rng.random(ROW_COUNT) ** 1.5).astype(int)
    # Popular keys have higher click rates.
    rates = expit(bias + rng.normal(0, 0.8, key_count) - np.arange(key_count) / key_count)
    days = pl.date_range(date(2025, 3, 1), date(2025, 3, 7), eager=True)
    days = days.gather(rng.integers(7, size=ROW_COUNT))
    return pl.DataFrame({"key": keys, DAY: days, LABEL: rng.binomial(1, rates[keys])}), rates


def detect_in_table(rows, table):
    columns = get_value_types(table.drop("key"))
    with sql.connect(Resources()) as connection:
        connection.register("sample", rows)
        connection.register("snapshot", table)
        joined_counts = join_snapshot_sql("sample", "snapshot", "key", columns)
        return sorted(detect_leaking_columns(connection, joined_counts, "key", columns))


@pytest.mark.parametrize("key_count", [60, 600, 6000])
def test_table_columns_that_were_computed_from_the_labels_are_detected(key_count):
    rows, _ = simulate_table_logs(np.random.default_rng(0), key_count)
    clicks = col(LABEL).sum()
    table = rows.group_by("key").agg(
        total=clicks.cast(float),
        log_total=clicks.log1p(),
        rate=col(LABEL).mean(),
        smoothed_rate=(clicks + 1) / (pl.len() + 5),
        last_three_days=col(LABEL).filter(col(DAY) >= date(2025, 3, 5)).sum().cast(float),
    )
    assert detect_in_table(rows, table) == sorted(table.columns[1:])


def test_a_vector_with_a_component_computed_from_the_labels_is_detected():
    rng = np.random.default_rng(0)
    rows, _ = simulate_table_logs(rng, 600)
    table = rows.group_by("key").agg(rate=col(LABEL).mean()).sort("key")
    noise = pl.Series(rng.normal(size=len(table)))
    table = table.select(
        "key", honest=pl.concat_list(noise, -noise), leaky=pl.concat_list(noise, "rate")
    )
    with sql.connect(Resources()) as connection:
        connection.register("sample", rows)
        connection.register("snapshot", table)
        columns = {"honest": "vector", "leaky": "vector"}
        joined_counts = join_snapshot_sql("sample", "snapshot", "key", columns)
        assert list(detect_leaking_columns(connection, joined_counts, "key", columns)) == ["leaky"]


def test_a_counter_that_also_covers_earlier_days_is_detected():
    rng = np.random.default_rng(0)
    rows, rates = simulate_table_logs(rng, 3000)
    totals = rows.group_by("key").agg(col(LABEL).sum(), pl.len()).sort("key")
    keys, clicks, impressions = totals.to_numpy().T
    earlier_impressions = rng.poisson(impressions * rng.uniform(0, 2, len(keys)))
    clicks = clicks + rng.binomial(earlier_impressions, rates[keys])
    table = {"key": keys, "clicks": 1.0 * clicks, "views": 1.0 * impressions + earlier_impressions}
    assert detect_in_table(rows, pl.DataFrame(table)) == ["clicks"]


@settings(max_examples=10)
@given(SEEDS, st.sampled_from([20, 60, 600, 6000]), st.floats(-6, 1))
def test_honest_table_columns_are_kept(seed, key_count, bias):
    rng = np.random.default_rng(seed)
    rows, rates = simulate_table_logs(rng, key_count, bias)
    table = {
        "key": np.arange(key_count),
        "true_rate": rates,
        "quality_tier": (5 * rates.argsort().argsort()) // key_count,
        "earlier_clicks": 1.0 * rng.binomial(30, rates),
        "category": rng.integers(12, size=key_count),
        "price": rng.lognormal(size=key_count),
    }
    assert detect_in_table(rows, pl.DataFrame(table)) == []


def test_a_few_keys_with_equal_clicks_by_chance_are_no_evidence():
    labels = [1, 0, 1, 0, 1, 1, 0, 0, 1, 0, 1, 0, 1, 1, 0, 0]
    rows = pl.DataFrame({"key": np.arange(16) // 2, DAY: date(2025, 3, 1), LABEL: labels})
    table = {"key": [0, 1, 4, 5], "price": [1.0, 2.0, 3.0, 4.0]}
    assert detect_in_table(rows, pl.DataFrame(table)) == []


def test_a_fixed_number_of_clicks_per_key_is_no_evidence():
    index = np.arange(ROW_COUNT)
    rows = pl.DataFrame({"key": index // 10, DAY: date(2025, 3, 1), LABEL: 1 * (index % 5 == 0)})
    assert detect_in_table(rows, pl.DataFrame({"key": index, "price": np.sin(index)})) == []
