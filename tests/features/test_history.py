import math
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from feature_projects import (
    create_project,
    deliver_files,
    get_time,
    join_logs,
    simulate_days,
    simulate_logs,
)
from polars.testing import assert_frame_equal

from fibinet.ingestion.quarantine import QuarantinedItem, write_quarantine

HISTORY = {
    "all": {
        "keys": ["user"],
        "outcomes": ["price"],
        "recency": True,
        "recent": {"field": "ad", "length": 3},
    },
    "window": {"keys": ["user", "ad"], "window_days": 2},
    "decay": {"keys": ["ad"], "half_life_days": 2, "smoothing": 3},
}
SCHEMA_CHANGES = {"outcomes": {"price": "log_mean"}, "history": HISTORY}
DAYS = {
    f"day{day}": simulate_days(day, day + 1).with_columns(price=pl.int_range(pl.len()) % 7)
    for day in (0, 1, 2, 5, 6)
}


def read_history(project, name):
    return pl.read_parquet(project.features_directory / f"{name}.parquet")


def compute_smoothed_mean(rows, all_rows, get_value):
    prior = sum(map(get_value, all_rows)) / len(all_rows)
    return (sum(map(get_value, rows)) + 10 * prior) / (len(rows) + 10)


@pytest.mark.parametrize("lag_days", [0, 1])
def test_history_equals_a_loop_over_the_days_before_the_last_refresh(tmp_path, lag_days):
    project = create_project(tmp_path, label_lag_days=lag_days, **SCHEMA_CHANGES)
    deliver_files(project, **DAYS)
    rows = pl.concat(DAYS.values()).with_columns(day=pl.col("at").dt.ordinal_day()).to_dicts()

    for row, actual in zip(rows, join_logs(project).to_dicts(), strict=True):
        end_day = row["day"] - (row["at"].hour < 3) - lag_days
        past_rows = [other for other in rows if other["day"] < end_day]

        user_rows = [other for other in past_rows if other["user"] == row["user"]]
        assert actual["all_impressions"] == (len(user_rows) or None)
        if user_rows:
            all_rows = [other for other in past_rows if other["day"] <= user_rows[-1]["day"]]
            click_rate = compute_smoothed_mean(user_rows, all_rows, lambda r: r["click"])
            price = compute_smoothed_mean(user_rows, all_rows, lambda r: math.log1p(r["price"]))
            assert actual["all_click_rate"] == pytest.approx(click_rate)
            assert actual["all_price"] == pytest.approx(price)
            assert actual["all_last_seen"] == user_rows[-1]["at"].timestamp()
            clicked_ads = [other["ad"] for other in reversed(user_rows) if other["click"]]
            assert (actual["all_recent"] or []) == clicked_ads[:3]

        window_count = sum(r["ad"] == row["ad"] and r["day"] >= end_day - 2 for r in user_rows)
        assert (actual["window_impressions"] or 0) == window_count

        ad_days = [other["day"] for other in past_rows if other["ad"] == row["ad"]]
        decayed_count = sum(0.5 ** ((ad_days[-1] - day) / 2) for day in ad_days)
        assert (actual["decay_impressions"] or 0) == pytest.approx(decayed_count)


def test_incremental_builds_equal_one_build(tmp_path):
    project = create_project(tmp_path / "incremental", **SCHEMA_CHANGES)
    deliver_files(project, **{name: DAYS[name] for name in ("day0", "day1", "day2")})
    assert "history of 3 days" in deliver_files(project, day5=DAYS["day5"])
    assert "history of 1 day." in deliver_files(project, day6=DAYS["day6"])
    correction = {"day1": DAYS["day1"].with_columns(click=1 - pl.col("click"))}
    assert "history of 6 days" in deliver_files(project, **correction)

    expected_project = create_project(tmp_path / "once", **SCHEMA_CHANGES)
    deliver_files(expected_project, **DAYS | correction)

    for name in HISTORY:
        assert_frame_equal(read_history(project, name), read_history(expected_project, name))


def test_impressions_without_a_key_have_no_history(tmp_path):
    project = create_project(tmp_path)
    for day in (0, 1):
        logs = simulate_days(day, day + 1).with_columns(pl.col("user").replace("0", None))
        deliver_files(project, **{f"day{day}": logs})

    assert not read_history(project, "user")["user"].has_nulls()


@pytest.mark.parametrize("zone", ["UTC", "America/Vancouver"])
def test_labels_change_no_feature_of_their_own_day(tmp_path, zone):
    # Time-zone databases disagree about Vancouver in December 2026. An hourly schedule makes any
    # error in a day's end visible.
    start = (
        pl.Series([datetime(2026, 12, 1)]).dt.replace_time_zone(zone).dt.convert_time_zone("UTC")
    )
    logs = simulate_logs(start.item(), start.item() + timedelta(days=3))
    is_second_day = pl.int_range(pl.len()) // 96 == 1
    flipped_logs = logs.with_columns(click=(pl.col("click") + is_second_day) % 2)
    click_rates = []
    for name, rows in (("original", logs), ("flipped", flipped_logs)):
        project = create_project(tmp_path / name, time={"column": "at", "zone": zone})
        deployment = "{name: nightly, schedules: [{cron: '0 * * * *'}]}"
        project.deployments_path.write_text(f"deployments: [{deployment}]")
        deliver_files(project, logs=rows)
        click_rates.append(join_logs(project)["user_click_rate"])

    assert click_rates[0].ne_missing(click_rates[1]).arg_true().min() == 2 * 96


def test_an_incomplete_day_is_not_in_the_history(tmp_path):
    project = create_project(tmp_path)

    deliver_files(project, logs=simulate_logs(get_time(0), get_time(3, hours=9)))

    assert read_history(project, "user")["_time"].max() == get_time(3)


def test_logs_without_a_complete_day_have_an_empty_history(tmp_path):
    project = create_project(tmp_path, label_lag_days=2)

    deliver_files(project, logs=simulate_days(0, 1))

    assert join_logs(project)["user_impressions"].null_count() == 96


def test_a_quarantined_day_is_not_in_the_history(tmp_path):
    project = create_project(tmp_path)
    write_quarantine(project, [QuarantinedItem("day", "2025-03-02", "no clicks")])

    deliver_files(project, logs=simulate_days(0, 3))

    latest_rows = read_history(project, "user").filter(_time=get_time(3))
    assert latest_rows["user_impressions"].sum() == 2 * 96


def test_a_stray_row_from_the_year_2000_changes_no_history(tmp_path):
    history = {"user": {"keys": ["user"], "half_life_days": 1}}
    project, logs = create_project(tmp_path, history=history), simulate_days(0, 3)
    deliver_files(project, logs=logs)
    expected = read_history(project, "user")

    deliver_files(project, stray=logs.head(1).with_columns(at=datetime(2000, 1, 1, tzinfo=UTC)))

    assert_frame_equal(read_history(project, "user"), expected)


def test_decay_stays_finite_over_more_half_lives_than_a_float_spans(tmp_path):
    project = create_project(tmp_path, history={"user": {"keys": ["user"], "half_life_days": 1}})
    days = [*range(-1100, 0, 5), 0, 1]
    logs = pl.DataFrame({"at": [get_time(day, 12) for day in days], "user": "a", "ad": "b"})

    deliver_files(project, logs=logs.with_columns(click=pl.int_range(pl.len()) % 2))

    counts = read_history(project, "user")["user_impressions"]
    expected = [sum(0.5 ** (day - other) for other in days if other <= day) for day in days]
    assert counts.to_list() == pytest.approx(expected[: len(counts)])
    assert len(counts) >= len(days) - 1
