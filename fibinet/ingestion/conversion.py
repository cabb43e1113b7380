"""Converts one raw file to typed Parquet: a part for each day, row hashes, and rejected lines."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from fibinet.config.schema import DAY, FILE, LABEL, LINE, REQUEST, TIME, WEIGHT, Schema
from fibinet.console import track_progress
from fibinet.errors import FibinetError
from fibinet.filesystem import replace_atomically
from fibinet.ingestion.attribution.reading import (
    KEY,
    TIE_BREAKER,
    EventBlock,
    create_log_reader,
    list_key_columns,
)
from fibinet.ingestion.blocks import BAD_LABEL
from fibinet.ingestion.days import get_day_end
from fibinet.ingestion.manifest import BIN_COUNT, BIN_DURATION, DayStatistics, IngestedFile
from fibinet.ingestion.partitions import UNDATED, Partitions
from fibinet.ingestion.reader import Reader
from fibinet.ingestion.weights import pack_count_rows, split_count_rows

FEATURE_HASH = "_hash"
MAX_DAYS_PER_FILE = 800
"""Each day has an open file while it is written, and 1,024 is a common limit on those."""
_MAX_TYPE_COUNT = 20
"""Further event types that the schema does not name are counted together."""
_HASH_OPTIONS: dict[str, Any] = {
    "compression": "none",
    "use_dictionary": False,
    "write_statistics": [DAY],
    "column_encoding": dict.fromkeys([LINE, DAY, TIME, LABEL], "DELTA_BINARY_PACKED"),
}


@dataclass(frozen=True)
class ConversionJob:
    """A raw file to convert.

    Attributes:
        name: Its key in `Partitions.files`, which each of its rows carries.
        path: The raw file.
        key: Names its parts.
        table: The side table that it belongs to; None for a log file.
        stream: The event stream that it belongs to, if it holds no impressions.
    """

    name: str
    path: Path
    key: str
    table: str | None
    stream: str | None = None


def convert_file(schema: Schema, directory: Path, job: ConversionJob) -> IngestedFile:
    """Write the parts of a raw file under `directory`, and return its manifest entry.

    If the file cannot be read, nothing is written and the entry has an `error`.
    """
    entry = IngestedFile(job.key, job.table)
    try:
        _write_parts(schema, Partitions(directory, {}), job, entry)
    except FibinetError as error:
        return IngestedFile(job.key, job.table, error=str(error))
    if not (entry.rows or entry.rejected or entry.event_count):
        entry.error = f"{job.name} has no rows." if entry.skipped else f"{job.name} is empty."
    return entry


def get_part_options(columns: pa.Schema) -> dict[str, Any]:
    """Return the arguments of `pq.ParquetWriter` for a part with these columns."""
    # A dictionary of nearly unique values costs time and saves no space.
    dictionary_paths = [
        f"{column.name}.list.element" if column.type.num_fields else column.name
        for column in columns
        if column.name not in (LINE, TIME, TIE_BREAKER) and not column.name.startswith(KEY)
    ]
    return {
        "compression": "lz4",
        "use_dictionary": dictionary_paths,
        "column_encoding": dict.fromkeys([LINE, TIME], "DELTA_BINARY_PACKED"),
        "write_statistics": [LINE, DAY, TIME],  # No other column is filtered on, and they are slow.
        "write_batch_size": 16_384,
        "store_schema": False,
    }


def copy_lines(source_path: Path, lines: pl.Series, output_path: Path) -> None:
    """Write the rows of a part that have these line numbers, which are in ascending order."""
    with pq.ParquetFile(source_path) as source, _open_writers() as writers:
        for batch in source.iter_batches():
            rows = pl.DataFrame(batch)
            start, end = lines.search_sorted(rows[0, LINE]), lines.search_sorted(rows[-1, LINE] + 1)
            is_kept = pl.col(LINE).is_in(lines[start:end].implode())
            if len(rows := rows.filter(is_kept)):
                writers.append(output_path, rows)


class _ParquetWriters:
    """Appends to Parquet files that appear, complete, when `stack` closes without an error."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._writers: dict[Path, pq.ParquetWriter] = {}

    def append(
        self, path: Path, frame: pl.DataFrame, options: dict[str, Any] | None = None
    ) -> None:
        table = frame.to_arrow(compat_level=pl.CompatLevel.newest())  # This does not copy strings.
        if path not in self._writers:
            temp_path = self._stack.enter_context(replace_atomically(path))
            writer = pq.ParquetWriter(
                temp_path, table.schema, **options or get_part_options(table.schema)
            )
            self._writers[path] = self._stack.enter_context(writer)
        self._writers[path].write_table(table)


@contextmanager
def _open_writers() -> Iterator[_ParquetWriters]:
    with ExitStack() as stack:
        yield _ParquetWriters(stack)


def _write_parts(
    schema: Schema, partitions: Partitions, job: ConversionJob, entry: IngestedFile
) -> None:
    reader = (
        Reader.for_table(schema, job.table) if job.table else create_log_reader(schema, job.stream)
    )
    zone = schema.time.zone if schema.time and not job.table else None
    file_column = pl.lit(job.name).alias(FILE)
    hashed_fields = [name for name, column in schema.fields.items() if not column.from_time]
    if schema.request:
        hashed_fields.append(REQUEST)
    has_counts = bool(schema.impressions) and not job.table
    if schema.events:
        hashed_fields += list_key_columns(schema.events)
    with _open_writers() as writers, track_progress(None, job.name, "rows", unit_scale=True) as bar:
        for block in reader.read(job.path, job.name):
            entry.skipped += block.skipped
            entry.rejected += len(block.rejected)
            entry.bad_labels += int(block.rejected[BAD_LABEL].sum())
            if len(block.rejected):
                rejected = block.rejected.with_columns(file_column)
                writers.append(partitions.get_rejected_path(entry), rejected)
            rows = block.rows
            if isinstance(block, EventBlock):
                bar.update(_write_events(block, partitions, entry, writers, zone))
                if rows.is_empty():
                    continue
            if has_counts:
                rows = pack_count_rows(rows, schema)
            elif not job.table:
                entry.non_clicks = sorted({*entry.non_clicks, *rows[LABEL].unique()} - {1})
                rows = rows.with_columns(pl.col(LABEL).clip(0, 1))
            for day_rows in filter(len, rows.partition_by(DAY) if zone else [rows]):
                day = str(day_rows[0, DAY]) if zone else UNDATED
                fields = list(reader.fields) if job.table else hashed_fields
                hashes = day_rows.select(fields or pl.repeat(0, len(day_rows))).hash_rows()
                others = day_rows.drop(LINE, *fields).with_columns(hashes.alias(FEATURE_HASH))
                entry.content = (entry.content + int(others.hash_rows().to_numpy().sum())) % 2**64
                statistics = _compute_statistics(day_rows, zone)
                if has_counts:
                    statistics = replace(statistics, impression_count=int(day_rows[WEIGHT].sum()))
                _add_statistics(entry.statistics, day, statistics)
                if len(entry.statistics) > MAX_DAYS_PER_FILE:
                    raise FibinetError(
                        f"{job.name} spans more than {MAX_DAYS_PER_FILE} days, the limit for one "
                        "file. Check schema.time, or split the file."
                    )
                part_path = partitions.get_part_path(entry, day)
                part_rows = day_rows.with_columns(file_column)
                if isinstance(block, EventBlock):
                    tie_breakers = hashes.to_numpy().astype(np.uint16)
                    part_rows = part_rows.with_columns(pl.Series(TIE_BREAKER, tie_breakers))
                if has_counts:
                    part_rows = split_count_rows(part_rows)
                writers.append(part_path, part_rows)
                if not job.table:
                    index = day_rows.select(
                        LINE, DAY, pl.col(TIME).to_physical(), LABEL, hashes.alias(FEATURE_HASH)
                    )
                    if has_counts:
                        index = index.with_columns(pl.col(LABEL).cast(pl.Int64), day_rows[WEIGHT])
                    writers.append(partitions.get_hashes_path(entry), index, _HASH_OPTIONS)
            bar.update(len(rows))
    entry.statistics = dict(sorted(entry.statistics.items()))


def _write_events(
    block: EventBlock,
    partitions: Partitions,
    entry: IngestedFile,
    writers: _ParquetWriters,
    zone: str | None,
) -> int:
    """Append the block's events in the layout of the row hashes, and return their number."""
    for stream, events in block.events.items():
        hashes = events.drop(LINE).with_columns(stream=pl.lit(stream)).hash_rows()
        entry.content = (entry.content + int(hashes.to_numpy().sum())) % 2**64
        for day_events in filter(len, events.partition_by(DAY)):
            day, statistics = str(day_events[0, DAY]), _compute_statistics(day_events, zone)
            _add_statistics(entry.events.setdefault(stream, {}), day, statistics)
            stored = day_events.with_columns(pl.col(TIME).to_physical()).rename({KEY: FEATURE_HASH})
            writers.append(partitions.get_events_path(entry, stream), stored, _HASH_OPTIONS)
    for name, count in sorted(block.ignored_types.items()):
        is_listed = name in entry.ignored_types or len(entry.ignored_types) < _MAX_TYPE_COUNT
        listed_name = name if is_listed else "…"
        entry.ignored_types[listed_name] = entry.ignored_types.get(listed_name, 0) + count
    return sum(map(len, block.events.values())) + block.ignored_types.total()


def _add_statistics(days: dict[str, DayStatistics], day: str, statistics: DayStatistics) -> None:
    days[day] = statistics.merge(days[day]) if day in days else statistics


def _compute_statistics(rows: pl.DataFrame, zone: str | None) -> DayStatistics:
    times = rows[TIME].to_physical().to_numpy()
    histogram = np.array([len(rows)])
    if zone:
        day: date = rows[0, DAY]
        day_end = int(get_day_end(day, zone).timestamp()) * 1_000_000
        bins = (day_end - 1 - times) // (BIN_DURATION.seconds * 1_000_000)
        histogram = np.bincount(bins.clip(0, BIN_COUNT - 1), minlength=BIN_COUNT)
    click_count = int(rows[LABEL].sum()) if LABEL in rows.columns else 0
    return DayStatistics(len(rows), click_count, int(times.min()), int(times.max()), histogram)
