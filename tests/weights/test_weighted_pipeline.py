"""Weighted logs from the features to a champion."""

import numpy as np
import polars as pl
import pytest
import support
from feature_projects import create_project, deliver_files, join_logs, select_features
from weighted_logs import (
    COUNT_SCHEMA,
    FIELDS,
    PLAIN_SCHEMA,
    WEIGHT_SCHEMA,
    aggregate_rows,
    name_files,
    sample_non_clicks,
    simulate_day,
)

from fibinet.config.schema import DAY, LINE, WEIGHT
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.dataset.split import DayCounts, Split, plan_day_split
from fibinet.ingestion.row_ids import split_row_ids


def test_the_history_of_counts_and_of_integer_weights_is_that_of_repeated_rows(tmp_path):
    history = {"ad": {"keys": ["ad"], "outcomes": ["spend"], "half_life_days": 2}}
    rows = pl.concat(simulate_day(day, 500, user_count=3, ad_count=4) for day in range(4))
    price = (pl.col("user") + 1) * pl.col("click")

    def compute_features(name, logs, schema):
        schema = schema | {"history": history, "outcomes": {"spend": "mean"}}
        project = create_project(tmp_path / name, **schema)
        deliver_files(project, logs=logs.with_columns(spend=price))
        joined = join_logs(project).unique([DAY, "ad"]).sort(DAY, "ad")
        return select_features(project, joined).drop(FIELDS).to_numpy()

    expected = pytest.approx(compute_features("plain", rows, PLAIN_SCHEMA), nan_ok=True)
    assert compute_features("counts", aggregate_rows(rows), COUNT_SCHEMA) == expected
    weighted_rows = rows.group_by(rows.columns).len("weight")
    assert compute_features("weights", weighted_rows, WEIGHT_SCHEMA) == expected


def test_the_size_targets_count_impressions():
    days = [DayCounts(f"day {day}", 20, 500, impression_count=10_000) for day in range(30)]
    assert plan_day_split(days).boundaries == (28 * 20, 29 * 20)


def test_a_boundary_does_not_separate_a_row_s_clicks_from_its_non_clicks():
    row_ids = pl.concat(split_row_ids(pl.Series([2, 3, 4]))).sort()
    rows = pl.DataFrame({LINE: row_ids, WEIGHT: 1.0})
    assert Split("position", "", (1, 3)).assign_subsets(rows, 0).tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("has_counts", [True, pytest.param(False, marks=pytest.mark.drill)])
def test_the_champion_is_calibrated_on_single_unsampled_impressions(tmp_path, has_counts):
    days = [simulate_day(day, 150_000) for day in range(3)]
    if has_counts:
        days = list(map(aggregate_rows, days))
    else:  # The scale of the weights must not matter.
        days = [sample_non_clicks(rows, 0.1, seed) for seed, rows in enumerate(days)]
        days = [rows.with_columns(pl.col("weight") / 1e6) for rows in days]
    schema = COUNT_SCHEMA if has_counts else WEIGHT_SCHEMA
    project = support.create_test_project(tmp_path / "project", models=["lr"], schema=schema)
    for name, rows in name_files(days).items():
        rows.write_csv(project.data_directory / name)
    project = support.run_stages(project, *support.ALL_STAGES[1:])

    next_day = simulate_day(3, 300_000)
    next_day.drop("click").write_parquet(path := tmp_path / "next_day.parquet")
    probabilities = support.predict_probabilities(project, path)
    assert probabilities.mean() == pytest.approx(next_day["click"].mean(), rel=0.03)
    expected_loss = -np.log(np.where(next_day["click"], probabilities, 1 - probabilities)).mean()
    entry = support.read_report(project, "leaderboard.json")["models"]["lr"]
    assert entry["log_loss"] == pytest.approx(expected_loss, rel=0.03)
    assert entry["user_auc"] is None
    fields = EncodedDataset(project.dataset_directory).encoder.fields
    assert [field.name for field in fields] == list(FIELDS)
