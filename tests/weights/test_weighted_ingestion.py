"""Reading and deduplicating weights and counts."""

import polars as pl
import pytest
from pydantic import ValidationError
from weighted_logs import (
    COUNT_SCHEMA,
    PLAIN_SCHEMA,
    WEIGHT_SCHEMA,
    aggregate_rows,
    simulate_day,
)

from fibinet.config.schema import LABEL, LINE, WEIGHT, Schema
from fibinet.ingestion.ingest import ingest_files
from fibinet.ingestion.partitions import Partitions


def ingest_texts(directory, schema, **texts):
    (directory / "data").mkdir(exist_ok=True)
    for name, text in texts.items():
        (directory / "data" / f"{name}.csv").write_text(text)
    ingest_files(directory / "data", Schema.from_dict(schema), directory / "partitions")
    return Partitions.open(directory / "partitions")


def ingest_pairs(directory, schema, column, pairs):
    """Return the stored (label, weight) rows, the rejected lines, and the skipped line count."""
    lines = [f"2025-03-01;u{n};a;s;{click};{weight}" for n, (click, weight) in enumerate(pairs)]
    text = "\n".join([f"at;user;ad;site;click;{column}", *lines])
    partitions = ingest_texts(directory, schema, logs=text)
    entry = partitions.files["logs.csv"]
    rejected = pl.read_parquet(partitions.get_rejected_path(entry))[LINE].to_list()
    rows = pl.read_parquet(partitions.list_parts()).select(LABEL, WEIGHT).rows()
    return rows, rejected, entry.skipped


def assert_stored_totals(partitions, *expected_frames):
    expected, rows = pl.concat(expected_frames), pl.read_parquet(partitions.list_parts())
    totals = expected["views"].sum(), expected["click"].sum()
    assert partitions.count_impressions() == totals
    assert (rows[WEIGHT].sum(), (rows[WEIGHT] * rows[LABEL]).sum()) == totals


@pytest.mark.parametrize(
    "changes",
    [
        {"weight": "Site"},
        {"impressions": "click"},
        {"weight": "w", "impressions": "views"},
        {"impressions": "views", "events": {"click_files": "clicks*", "keys": ["ad"]}},
    ],
)
def test_contradictory_roles_are_refused(changes):
    with pytest.raises(ValidationError, match=r"weight|impressions"):
        Schema.from_dict(PLAIN_SCHEMA | changes)


def test_invalid_weights_are_rejected_and_zero_is_skipped(tmp_path):
    weights = ["2,5", "-1", "", "inf", "heavy", "1e30", "0", "4"]
    result = ingest_pairs(tmp_path, WEIGHT_SCHEMA, "weight", [(0, weight) for weight in weights])
    assert result == ([(0, 2.5), (0, 4)], [3, 4, 5, 6, 7], 2)


def test_counts_are_split_and_invalid_counts_are_rejected(tmp_path):
    pairs = [(300, 1000), (0, 5), (2, 2), (0, 0), (3, 2), (1, 0), (-1, 5), ("0,5", 5), (1, "")]
    result = ingest_pairs(tmp_path, COUNT_SCHEMA, "views", pairs)
    assert result == ([(1, 300), (0, 700), (0, 5), (1, 2)], [6, 7, 8, 9, 10], 2)


@pytest.mark.parametrize("user_count", [5, 200, 5000])
def test_independent_aggregates_with_equal_keys_add_up(tmp_path, user_count):
    east, west = (aggregate_rows(simulate_day(0, user_count=user_count, seed=n)) for n in (1, 2))
    partitions = ingest_texts(tmp_path, COUNT_SCHEMA, east=east.write_csv(), west=west.write_csv())
    assert_stored_totals(partitions, east, west)


@pytest.mark.parametrize("user_count", [5, 200, 5000])
def test_corrected_click_counts_replace_both_stored_rows(tmp_path, user_count):
    rows = aggregate_rows(simulate_day(0, user_count=user_count))
    ingest_texts(tmp_path, COUNT_SCHEMA, export1=rows.write_csv())
    corrected = rows[20:].with_columns(click=(pl.col("click") == 0).cast(int))
    partitions = ingest_texts(tmp_path, COUNT_SCHEMA, export2=corrected.write_csv())
    assert_stored_totals(partitions, rows[:20], corrected)
