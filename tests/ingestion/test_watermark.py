"""The watermark, and the conversions between instants and days."""

from datetime import UTC, date, datetime, timedelta

import polars as pl
import pyarrow.parquet as pq
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from ingestion.helpers import (
    DAY_MS,
    HOUR_MS,
    SCHEMA,
    START_MS,
    ingest_contents,
    read_rows,
    simulate_days,
)

from fibinet.config.schema import Schema, TimeConfig
from fibinet.ingestion.days import get_day_end, get_day_start, get_local_day
from fibinet.ingestion.times import parse_times

TS = pl.col("ts")
HOUR = TS % DAY_MS // HOUR_MS
ROWS = simulate_days(5, 1000)
END = datetime(2025, 3, 6, tzinfo=UTC)


def move_row(day_offset):
    return ROWS[-1:].with_columns(TS + day_offset * DAY_MS)


COMPLETE_LOGS = {
    "dense": ROWS,
    "one day": ROWS[-1000:],
    "sparse": simulate_days(5, 8),
    "hours as times": ROWS.with_columns(TS // HOUR_MS * HOUR_MS),
    "dates as times": ROWS.with_columns(TS // DAY_MS * DAY_MS),
    "quiet nights": ROWS.filter(HOUR.is_between(8, 17)),
    "1% late": ROWS[:-10],
    "volume drop": pl.concat([ROWS[:4000], ROWS[4000::12]]),
    "lasting volume drop": pl.concat([ROWS[:2000], ROWS[2000::70]]),
    "one row two days ahead": pl.concat([ROWS, move_row(2)]),
    "one row on each of many days ahead": pl.concat([ROWS, *map(move_row, range(1, 20))]),
}


@pytest.mark.parametrize("name", COMPLETE_LOGS)
def test_a_finished_last_day_ends_at_the_watermark(tmp_path, name):
    assert ingest_contents(tmp_path, {"a.csv": COMPLETE_LOGS[name]}).watermark == END


@pytest.mark.parametrize("hour", [1, 3, 12, 23])
def test_an_unfinished_day_is_not_complete_despite_a_late_stray_row(tmp_path, hour):
    rows = ROWS.filter(START_MS + 4 * DAY_MS + hour * HOUR_MS > TS)
    partitions = ingest_contents(tmp_path, {"a.csv": pl.concat([rows, ROWS[-1:]])})
    cut_at = END - timedelta(hours=24 - hour)
    assert cut_at - timedelta(hours=1) <= partitions.watermark <= cut_at
    assert partitions.get_last_complete_day(Schema.from_dict(SCHEMA)) == date(2025, 3, 4)


def test_stray_rows_move_no_boundary(tmp_path):
    rows = pl.concat([ROWS, move_row(2), move_row(-9000)])
    partitions = ingest_contents(tmp_path, {"a.csv": rows})
    assert list(partitions.count_rows_by_day().values()) == [1000] * 5
    lagged_schema = Schema.from_dict(SCHEMA | {"label_lag_days": 2})
    assert partitions.get_last_complete_day(lagged_schema) == date(2025, 3, 3)


def test_as_of_limits_the_watermark(tmp_path):
    partitions = ingest_contents(tmp_path, {"a.csv": ROWS}, as_of="2025-03-02")
    assert partitions.watermark == datetime(2025, 3, 3, tzinfo=UTC)
    assert list(partitions.count_rows_by_day()) == ["2025-03-01", "2025-03-02"]


def test_a_day_of_23_hours_is_complete(tmp_path):
    schema = SCHEMA | {"time": SCHEMA["time"] | {"zone": "America/New_York"}}
    rows = simulate_days(5, 1000, first_day=5).filter(TS < START_MS + 9 * DAY_MS + 4 * HOUR_MS)
    watermark = ingest_contents(tmp_path, {"a.csv": rows}, schema).watermark
    assert watermark == datetime(2025, 3, 10, 4, tzinfo=UTC)


@given(
    st.sampled_from(["America/Vancouver", "America/Santiago", "America/Havana", "Asia/Kathmandu"]),
    st.dates(date(2024, 1, 1), date(2027, 12, 31))
    | st.sampled_from([date(2026, 12, 1), date(2025, 9, 7), date(2025, 3, 9), date(2025, 11, 2)]),
)
def test_day_bounds_agree_with_the_days_that_rows_get(zone, day):
    bounds = [get_day_start(day, zone), get_day_end(day, zone)]
    instants = [bound - timedelta(microseconds=offset) for bound in bounds for offset in (1, 0)]
    expected = [day - timedelta(1), day, day, day + timedelta(1)]
    assert pl.Series(instants).dt.convert_time_zone(zone).dt.date().to_list() == expected
    assert [get_local_day(instant, zone) for instant in instants] == expected


@pytest.mark.parametrize(
    ("text", "zone", "values_zone", "expected"),
    [
        ("2025-03-09 02:30:00", "America/New_York", "UTC", datetime(2025, 3, 9, 2, 30, tzinfo=UTC)),
        ("2025-03-09 02:30:00", "America/New_York", None, datetime(2025, 3, 9, 7, 30, tzinfo=UTC)),
        ("2025-03-09", "America/New_York", "UTC", datetime(2025, 3, 9, 5, tzinfo=UTC)),
        ("2025-09-07", "America/Santiago", None, datetime(2025, 9, 7, 4, tzinfo=UTC)),
    ],
)
def test_times_without_an_offset(text, zone, values_zone, expected):
    time = TimeConfig("t", "iso", zone, values_zone)
    assert parse_times(pl.Series([text]), time, "a.csv").values.item() == expected


def test_int96_times_are_utc(tmp_path):
    rows = support.simulate_flat_day(0, 20).with_columns(TS.cast(pl.Datetime("ms")))
    (tmp_path / "data").mkdir()
    pq.write_table(
        rows.to_arrow(),
        tmp_path / "data" / "a.parquet",
        use_deprecated_int96_timestamps=True,
        store_schema=False,
    )
    schema = SCHEMA | {"time": {"column": "ts", "zone": "Europe/Paris"}}
    times = read_rows(ingest_contents(tmp_path, {}, schema))["_time"]
    assert times.dt.epoch("ms").to_list() == rows["ts"].dt.epoch("ms").to_list()
