"""Rows that several files repeat count once, and rows that collide by chance all count."""

import numpy as np
import polars as pl
import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st
from ingestion.helpers import (
    DAY_MS,
    SCHEMA,
    assert_same_rows,
    ingest_contents,
    simulate_days,
    write_files,
)

from fibinet.ingestion import deduplication, overlap

ROWS = support.simulate_flat_day(0, 600)
UNDATED_SCHEMA = {key: value for key, value in SCHEMA.items() if key != "time"}
AS_DATE = pl.col("ts") // DAY_MS * DAY_MS
FLIPPED = pl.col("click").xor(1)


def reduce_cardinality(rows):
    """Leave six distinct rows for each time."""
    return rows.with_columns(user=pl.lit("u"), ad=0, price=1.0)


@pytest.mark.parametrize("overlap_count", [1, 20, 140])
def test_overlapping_exports_count_each_row_once(tmp_path, overlap_count):
    rows = simulate_days(2, 600)
    starts = range(0, len(rows), 150)
    contents = {
        f"{start}.csv": rows[max(0, start - overlap_count) : start + 150] for start in starts
    }
    assert_same_rows(ingest_contents(tmp_path, contents), rows)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_small_overlap_of_files_larger_than_the_sample_is_found(
    tmp_path, monkeypatch, is_shuffled
):
    monkeypatch.setattr(deduplication, "_SAMPLE_ROW_COUNT", 16)
    contents = {
        "a.csv": ROWS[:303],
        "b.csv": ROWS[300:]
        .sample(fraction=1, shuffle=is_shuffled, seed=0)
        .sort("price" if is_shuffled else "ts"),
    }
    assert_same_rows(ingest_contents(tmp_path, contents), ROWS)


def test_a_file_that_repeats_scattered_rows_of_many_shards_counts_once(tmp_path):
    contents = {f"shard{index}.csv": ROWS[index::6] for index in range(6)}
    assert_same_rows(ingest_contents(tmp_path, contents | {"z.csv": ROWS[::7]}), ROWS)


def test_a_copy_in_any_format_changes_no_part(tmp_path):
    parts = ingest_contents(tmp_path, {"a.csv": ROWS}).list_parts()
    partitions = ingest_contents(tmp_path, {"b.jsonl": ROWS.reverse().write_ndjson()})
    assert partitions.list_parts() == parts
    assert partitions.files["b.jsonl"].copy_of == "a.csv"


def test_a_rows_count_is_its_maximum_in_any_one_file(tmp_path):
    contents = {
        "a.csv": pl.concat([ROWS[:300], ROWS[280:290], ROWS[280:290]]),
        "b.csv": pl.concat([ROWS[270:], ROWS[285:295]]),
    }
    expected = pl.concat([ROWS, ROWS[280:290], ROWS[280:295]])
    assert_same_rows(ingest_contents(tmp_path, contents), expected)


def test_a_redelivered_row_with_a_corrected_label_replaces_the_old_one(tmp_path):
    corrected = ROWS[100:110].with_columns(FLIPPED)
    partitions = ingest_contents(tmp_path, {"a.csv": ROWS, "b.csv": corrected})
    assert_same_rows(partitions, pl.concat([ROWS[:100], corrected, ROWS[110:]]))
    assert partitions.files["a.csv"].repeated_row_count == 10


def test_a_file_with_many_rejected_lines_takes_no_rows_from_an_intact_one(tmp_path):
    damaged = ROWS[:300].write_csv() + "garbage\n" * 100
    partitions = ingest_contents(tmp_path, {"a.csv": ROWS, "b.csv": damaged})
    assert_same_rows(partitions.exclude(files=["b.csv"]), ROWS)


@pytest.mark.parametrize("variant", ["shuffled", "low cardinality"])
def test_the_same_rows_less_one_count_once_without_a_time_column(tmp_path, variant):
    rows = (
        reduce_cardinality(ROWS) if variant == "low cardinality" else ROWS.with_columns(price=1.0)
    )
    repeated = pl.concat([rows[:200], rows[201:]])
    if variant == "shuffled":
        repeated = repeated.sample(fraction=1, shuffle=True, seed=0)
    partitions = ingest_contents(tmp_path, {"a.csv": rows, "b.csv": repeated}, UNDATED_SCHEMA)
    assert partitions.count_impressions()[0] == len(rows)


def test_overlapping_exports_with_dates_as_times_count_each_row_once(tmp_path):
    rows = reduce_cardinality(ROWS).with_columns(AS_DATE)
    assert_same_rows(ingest_contents(tmp_path, {"a.csv": rows[:330], "b.csv": rows[300:]}), rows)


@pytest.mark.parametrize("order", [[], ["site", "device"]])
def test_24_files_a_day_with_dates_as_times_keep_all_rows(tmp_path, order):
    rows = reduce_cardinality(support.simulate_flat_day(0, 2400)).with_columns(AS_DATE)
    contents = {
        f"{index}.csv": chunk.sort("ts", *order)
        for index, chunk in enumerate(rows.iter_slices(100))
    }
    assert_same_rows(ingest_contents(tmp_path, contents), rows)


@given(
    seed=st.integers(0, 1000),
    value_count=st.sampled_from([2, 50, 2000, 100_000]),
    time_count=st.sampled_from([1, 24]),
    row_counts=st.tuples(*[st.sampled_from([30, 300, 3000])] * 2),
)
def test_independent_files_have_no_repeats(seed, value_count, time_count, row_counts):
    rng = np.random.default_rng(seed)
    hashes = rng.integers(2**63, size=value_count, dtype=np.uint64)
    older, newer = (
        overlap.Rows(
            hashes[(value_count * rng.random(count) ** 2).astype(int)],
            np.sort(rng.integers(time_count, size=count)),
        )
        for count in row_counts
    )
    assert not overlap.has_repeats(older, newer, comparison_count=4)
    assert not overlap.find_repeated_run(older, newer).any()


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(0, 500), st.integers(30, 300)), min_size=2, max_size=4))
def test_incremental_ingests_equal_one_ingest(tmp_path_factory, ranges):
    contents = {f"{index}.csv": ROWS.slice(*span) for index, span in enumerate(ranges)}
    incremental, single = tmp_path_factory.mktemp("incremental"), tmp_path_factory.mktemp("single")
    for name, rows in contents.items():
        partitions = ingest_contents(incremental, {name: rows})
    assert_same_rows(partitions, pl.concat(contents.values()).unique())
    assert partitions.fingerprint() == ingest_contents(single, contents).fingerprint()


def test_rows_return_when_the_file_that_repeated_them_is_gone(tmp_path):
    ingest_contents(tmp_path, {"a.csv": ROWS[:400], "b.csv": ROWS[200:]})
    write_files(tmp_path / "data", {"b.csv": ROWS[300:350]})
    assert_same_rows(ingest_contents(tmp_path, {}), ROWS[:400])


def test_a_new_day_compares_no_earlier_day(tmp_path, monkeypatch):
    ingest_contents(tmp_path, {"a.csv": ROWS[:400], "b.csv": ROWS[200:]})
    monkeypatch.delattr(deduplication.DayPart, "load_rows")
    next_day = support.simulate_flat_day(1, 600)
    assert_same_rows(ingest_contents(tmp_path, {"c.csv": next_day}), pl.concat([ROWS, next_day]))
