from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

from fibinet import sql
from fibinet.config.params import DatasetConfig
from fibinet.config.schema import ModelInput
from fibinet.dataset import fitting
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.dataset.split import DayCounts, plan_day_split
from fibinet.errors import FibinetError
from fibinet.resources import Resources


def create_flat_project(directory, rows):
    project = support.create_test_project(directory, schema=support.FLAT_SCHEMA)
    rows.write_csv(project.data_directory / "log.csv")
    return project


def create_day_counts(row_counts, click_rate=0.2):
    return [
        DayCounts(str(date(2025, 3, 1) + timedelta(index)), count, int(count * click_rate))
        for index, count in enumerate(row_counts)
    ]


def test_the_last_day_is_the_test_set_and_the_day_before_the_validation_set(finished):
    days = EncodedDataset(finished.dataset_directory).metadata.days
    assert (days["validation"], days["test"]) == ({"2025-03-04": 3000}, {"2025-03-05": 3000})
    assert sum(days["train"].values()) == 9000


@pytest.mark.parametrize(
    ("row_counts", "click_rate", "expected_sizes"),
    [
        ([100] * 60, 0.2, [4000, 1000, 1000]),
        ([10_000] * 30, 0.002, [200_000, 50_000, 50_000]),
        ([50] * 15, 0.2, [350, 200, 200]),
        ([8000] * 10 + [500] * 9, 0.2, [82_500, 1000, 1000]),
        ([300] * 3, 0.2, [300, 300, 300]),
    ],
    ids=["small days", "rare clicks", "little data", "volume drop", "three days"],
)
def test_held_out_subsets_take_as_many_days_as_they_need(row_counts, click_rate, expected_sizes):
    split = plan_day_split(create_day_counts(row_counts, click_rate))
    assert np.diff([0, *split.boundaries, sum(row_counts)]).tolist() == expected_sizes


def test_a_few_late_rows_are_not_a_training_day():
    assert plan_day_split(create_day_counts([30, 3000, 3000])) is None


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=40), st.floats(0, 1))
def test_a_split_by_day_has_three_subsets_of_whole_days(row_counts, click_rate):
    split = plan_day_split(create_day_counts(row_counts, click_rate))
    if split is None:
        assert len(row_counts) < 3 or max(row_counts) > min(row_counts)
    else:
        assert 0 < split.boundaries[0] < split.boundaries[1] < sum(row_counts)
        assert set(split.boundaries) <= set(np.cumsum(row_counts))


def test_an_unfinished_day_is_not_used(tmp_path):
    days = [support.simulate_flat_day(day) for day in range(5)]
    rows = pl.concat([*days[:4], days[4].head(300)])
    metadata = support.build_dataset(create_flat_project(tmp_path / "p", rows)).metadata
    assert metadata.days["test"] == {"2025-03-04": 1500}


@pytest.mark.parametrize("resolution_ms", [1, 3_600_000])
def test_logs_of_under_three_days_are_split_by_time(tmp_path, resolution_ms):
    rows = pl.concat(support.simulate_flat_day(day) for day in range(2)).reverse()
    rows = rows.with_columns(pl.col("ts") // resolution_ms * resolution_ms)
    dataset = support.build_dataset(create_flat_project(tmp_path / "p", rows))
    metadata, index = dataset.metadata, dataset.load_test_index()
    assert metadata.rows == {"train": 2400, "validation": 300, "test": 300}
    assert index["_time"].dt.epoch("ms").min() == rows["ts"][299]
    assert metadata.select_unseen_rows(index, metadata).equals(index)
    earlier_rows = index.with_columns(pl.col("_time") - timedelta(hours=6))
    assert metadata.select_unseen_rows(earlier_rows, metadata).is_empty()


def test_quantiles_do_not_alias_with_periodic_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "QUANTILE_SAMPLE_ROWS", 1001)
    rows = pl.DataFrame({"_line": range(10_000), "_time": 0})
    rows.with_columns(position=pl.col("_line") % 10).write_parquet(path := tmp_path / "a.parquet")
    inputs, config = [ModelInput("position", "number")], DatasetConfig(bins=50)
    encoder = fitting.fit_encoder(inputs, sql.scan_parquet(path), len(rows), config, Resources())
    assert encoder.codecs[0].edges == list(range(10))


def test_the_encoder_is_fitted_on_training_rows_only(project, finished):
    for path in support.list_day_files(project)[-2:]:
        support.rewrite_csv(path, pl.col("request_ms") * 9, pl.lit("new").alias("experiment"))
    dataset, original = support.build_dataset(project), EncodedDataset(finished.dataset_directory)
    assert dataset.encoder_files == original.encoder_files
    assert np.array_equal(dataset.load_rows("train").ids, original.load_rows("train").ids)
    assert dataset.encoder.count_unseen(dataset.load_rows("test"))["experiment"] == 3000


def test_a_correction_changes_the_checksum_of_its_day_only(project, finished):
    support.rewrite_csv(support.list_day_files(project)[1], pl.col("click").reverse())
    before = EncodedDataset(finished.dataset_directory).load_day_checksums()
    after = support.build_dataset(project).load_day_checksums()
    assert [day for day in before if before[day] != after[day]] == ["2025-03-02"]


def test_a_directory_name_with_glob_characters(finished, tmp_path):
    project = support.run_stages(support.create_test_project(tmp_path / "demo [1]*"))
    assert support.get_champion_version(project) == support.get_champion_version(finished)


def test_a_subset_without_clicks_is_refused(tmp_path):
    rows = support.simulate_flat_day(0, 300)
    rows = rows.with_columns(click=pl.col("click") * (pl.int_range(300) < 270))
    with pytest.raises(FibinetError, match="30 test rows have no clicks"):
        support.build_dataset(create_flat_project(tmp_path / "p", rows))


def test_the_window_and_the_label_lag_select_the_days(project):
    support.set_param(project, "dataset.window_days", 3)
    days = support.build_dataset(
        support.set_param(project, "schema.label_lag_days", 1)
    ).metadata.days
    expected_days = [["2025-03-02"], ["2025-03-03"], ["2025-03-04"]]
    assert [list(subset_days) for subset_days in days.values()] == expected_days


def test_a_row_keeps_its_subset_in_a_random_split_as_the_logs_grow(project):
    before = support.build_dataset(
        support.set_param(project, "dataset.split", "random")
    ).load_test_index()
    after = support.build_dataset(
        support.set_param(project, "logs.simulate.days", 6)
    ).load_test_index()
    assert 1300 < len(before) < 1700
    assert after.head(len(before)).equals(before)
