"""The days that validation checks, and which of the data is new."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

import polars as pl

from fibinet import sql
from fibinet.config.schema import Schema
from fibinet.hashing import compute_fingerprint
from fibinet.ingestion.days import get_local_day
from fibinet.ingestion.partitions import UNDATED, Delivery, Partitions

_MAX_UNDATED_FILE_COUNT = 100
_MIN_COMPLETE_DAY_COUNT = 3
_MIN_NEW_FRACTION = 0.1
"""A day that gains less than this fraction of its rows has only received late rows."""


@dataclass(frozen=True)
class Day:
    """The rows of one day. In logs without a time, each file takes the role of a day.

    Attributes:
        name: The date as YYYY-MM-DD, or the file's name.
        parts: The Parquet files that hold the rows.
        row_count: The number of rows.
        delivery: The index of the last delivery that added rows.
        is_new: Whether the last delivery added a substantial part of the rows, or completed them.
        kind: What `name` identifies in the quarantine.
        is_finished: Whether the day ended by the watermark.
        has_final_labels: Whether the attribution window and `label_lag_days` have also passed.
    """

    name: str
    parts: tuple[Path, ...]
    row_count: int
    delivery: int
    is_new: bool
    kind: Literal["day", "file"] = "day"
    is_finished: bool = True
    has_final_labels: bool = True

    @property
    def key(self) -> str:
        """A hash that changes whenever the rows do."""
        return compute_fingerprint([self.name, *(part.stem for part in self.parts)])

    def scan(self) -> pl.LazyFrame:
        """Return a lazy frame of the rows."""
        return pl.scan_parquet(list(self.parts), glob=False, hive_partitioning=False)

    def scan_sql(self) -> str:
        """Return a SQL table expression that reads the rows."""
        return sql.scan_parquet(*self.parts)


def list_days(partitions: Partitions, schema: Schema) -> list[Day]:
    """Return the days in use, oldest first."""
    files = {name: entry for name, entry in partitions.list_files().items() if entry.days}
    new_files, row_counts = list_new_files(partitions), partitions.count_rows_by_day()
    if not schema.time and len(files) <= _MAX_UNDATED_FILE_COUNT:
        return [
            Day(
                name,
                (partitions.get_part_path(entry, UNDATED),),
                entry.days[UNDATED],
                entry.delivery,
                is_new=name in new_files,
                kind="file",
            )
            for name, entry in sorted(files.items(), key=lambda item: item[1].delivery)
        ]

    parts, deliveries = defaultdict[str, list[Path]](list), defaultdict[str, int](int)
    new_row_counts = Counter[str]()
    for name, entry in files.items():
        for day in entry.days:
            parts[day].append(partitions.get_part_path(entry, day))
            deliveries[day] = max(deliveries[day], entry.delivery)
        if name in new_files:
            new_row_counts.update(entry.days)

    previous = partitions.deliveries[-2] if partitions.deliveries[1:] else Delivery(None, None)
    limits = [
        _get_first_open_day(partitions.watermark, schema, 0),
        _get_first_open_day(partitions.get_label_watermark(), schema, schema.label_lag_days),
    ]
    previous_limits = [
        _get_first_open_day(previous.event_watermark or previous.watermark, schema, 0),
        _get_first_open_day(
            partitions.get_label_watermark(previous), schema, schema.label_lag_days
        ),
    ]
    days = []
    for day, row_count in row_counts.items():
        is_finished, has_final_labels = (limit is None or day < limit for limit in limits)
        is_newly_complete = any(
            previous_limit and limit and previous_limit <= day < limit
            for previous_limit, limit in zip(previous_limits, limits, strict=True)
        )
        is_new = is_newly_complete or new_row_counts[day] >= _MIN_NEW_FRACTION * row_count
        days.append(
            Day(
                day,
                tuple(parts[day]),
                row_count,
                deliveries[day],
                is_new=day == partitions.as_of if partitions.as_of else is_new,
                is_finished=is_finished,
                has_final_labels=has_final_labels,
            )
        )
    return days


def list_new_files(partitions: Partitions) -> set[str]:
    """Return the files of the last delivery or, in a run with an as-of day, of that day."""
    if partitions.as_of:
        return {name for name, entry in partitions.files.items() if partitions.as_of in entry.days}
    last_index = len(partitions.deliveries) - 1
    return {name for name, entry in partitions.files.items() if entry.delivery == last_index}


def select_finished_days(days: list[Day]) -> list[Day]:
    """Return the finished days, or all days if so few are finished that training uses them all."""
    finished_days = [day for day in days if day.is_finished]
    return finished_days if len(finished_days) >= _MIN_COMPLETE_DAY_COUNT else days


def select_labelled_days(days: list[Day]) -> list[Day]:
    """Return those of `select_finished_days(days)` that are not waiting for late clicks."""
    days = select_finished_days(days)
    return [day for day in days if day.has_final_labels or not day.is_finished]


def _get_first_open_day(watermark: datetime | None, schema: Schema, lag_days: int) -> str | None:
    """Return the first day that had not ended `lag_days` before `watermark`."""
    if not (watermark and schema.time):
        return None
    return str(get_local_day(watermark, schema.time.zone) - timedelta(days=lag_days))
