"""Writes raw files and ingests them."""

import polars as pl
import support

from fibinet.config.schema import Schema
from fibinet.ingestion.ingest import ingest_files

SCHEMA = support.FLAT_SCHEMA
DAY_MS, HOUR_MS = 86_400_000, 3_600_000
START_MS = 1_740_787_200_000  # 2025-03-01 00:00 UTC, the start of `support.simulate_flat_day(0)`.


def write_files(directory, contents):
    """Write each of `contents`, which are bytes, text or a frame to save as CSV, under its name."""
    for name, content in contents.items():
        text = content.write_csv() if isinstance(content, pl.DataFrame) else content
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).unlink(missing_ok=True)
        (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def ingest_contents(directory, contents, schema=SCHEMA, **arguments):
    """Add `contents` to `directory`/data, and ingest that without an archive index."""
    write_files(directory / "data", contents)
    schema = Schema.from_dict(schema)
    return ingest_files(directory / "data", schema, directory / "partitions", **arguments)


def read_rows(partitions, table=None):
    return pl.read_parquet(partitions.list_parts(table), glob=False).drop("_file", "_line")


def simulate_days(day_count, row_count=300, first_day=0):
    days = range(first_day, first_day + day_count)
    return pl.concat(support.simulate_flat_day(day, row_count) for day in days)


def simulate_daily_files(days, row_count=300):
    return {f"day{day}.csv": support.simulate_flat_day(day, row_count) for day in days}


def assert_same_rows(partitions, expected):
    """Compare the multisets of (user, price, label), which identify simulated rows."""
    actual = read_rows(partitions).select("user", "price", "_label").rows()
    assert sorted(actual) == sorted(expected.select("user", "price", "click").rows())
    assert partitions.count_impressions() == (len(expected), expected["click"].sum())
