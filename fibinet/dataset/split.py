"""Assigns each impression to the training, validation or test subset."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fibinet import sql
from fibinet.config.params import DatasetConfig
from fibinet.config.schema import DAY, FILE, LINE, REQUEST, TIME, WEIGHT, Schema
from fibinet.ingestion.row_ids import is_second_row, unpack_row_ids
from fibinet.ingestion.weights import count_clicks_sql, count_rows_sql
from fibinet.resources import Resources

SUBSETS = ("train", "validation", "test")
SplitMethod = Literal["day", "time", "position", "random"]


class DayCounts(NamedTuple):
    """One day's numbers of rows and clicks and, for rows of counts, of impressions."""

    day: str
    row_count: int
    click_count: int
    impression_count: int | None = None

    @property
    def size(self) -> int:
        """The number of observed impressions."""
        return self.impression_count or self.row_count


class _SizeTarget(NamedTuple):
    """A held-out subset grows to this size, unless it would exceed `max_fraction` of all rows."""

    row_count: int
    minority_count: int
    """The number of clicks, or of non-clicks if those are fewer."""
    max_fraction: float


# The first target is the least that the gate accepts. The second gives its tests adequate power.
_SIZE_TARGETS = _SizeTarget(200, 10, 1 / 3), _SizeTarget(1000, 100, 1 / 5)
_MIN_TRAIN_FRACTION = 0.15


@dataclass(frozen=True)
class Split:
    """A rule that maps rows to subsets.

    Attributes:
        method: What the rows are ordered by.
        description: The rule in words, for logs and reports.
        boundaries: Where the validation and test subsets begin: row indices, or fractions of the
            hash range for a random split.
        boundary_times: For a split by time, the boundary rows' times in microseconds.
        sample_fractions: The fraction of each subset's rows that is used.
    """

    method: SplitMethod
    description: str
    boundaries: tuple[float, ...]
    boundary_times: tuple[int, ...] = ()
    sample_fractions: tuple[float, ...] = (1, 1, 1)

    def assign_subsets(self, rows: pl.DataFrame, first_index: int) -> NDArray[np.intp]:
        """Return each row's index in `SUBSETS`, or -1 for a row that is sampled out.

        Args:
            rows: Consecutive rows of the training set.
            first_index: The index of the first of them in the training set.
        """
        indices = np.arange(first_index, first_index + len(rows))
        if WEIGHT in rows.columns:  # No boundary may separate a row's clicks from its non-clicks.
            indices -= is_second_row(rows[LINE]).to_numpy()
        if self.method == "time":
            times, subsets = rows[TIME].dt.epoch("us").to_numpy(), np.zeros(len(rows), np.intp)
            for time, index in zip(self.boundary_times, self.boundaries, strict=True):
                subsets += (times > time) | ((times == time) & (indices >= index))
        else:
            keys = _hash_rows(rows) if self.method == "random" else indices
            subsets = np.searchsorted(self.boundaries, keys, side="right")
        if min(self.sample_fractions) < 1:
            # Subsample on the low-order bits of the row hash, which are independent of the bits
            # that select the subset.
            subsets[_hash_rows(rows) * 2**20 % 1 >= np.take(self.sample_fractions, subsets)] = -1
        return subsets


def plan_split(
    files: Sequence[Path], config: DatasetConfig, schema: Schema, resources: Resources
) -> Split:
    """Choose the split for a training set.

    Args:
        files: The training set's Parquet files, whose rows are in order of day.
        config: The `dataset` section of the settings.
        schema: The logs' schema.
        resources: The limits for the queries.
    """
    # A sample weight adds no evidence, so only counts bear on the size targets.
    has_time, has_counts = schema.time is not None, schema.impressions is not None
    with sql.connect(resources) as connection:
        rows = sql.scan_parquet(*files)
        query = f"""
            SELECT {DAY}::VARCHAR, count(*), {count_clicks_sql(has_counts)}::BIGINT,
                {count_rows_sql(has_counts)}::BIGINT
            FROM {rows} GROUP BY 1 ORDER BY 1
        """
        days = [DayCounts(*counts) for counts in connection.sql(query).fetchall()]
        row_count = sum(day.row_count for day in days)
        is_chronological = config.split == "auto" and has_time
        split = plan_day_split(days) if is_chronological else None
        split = split or _plan_fraction_split(row_count, config, schema)
        split = _limit_held_out_rows(split, row_count, config.max_held_out)
        return _locate_time_boundaries(connection, rows, split) if split.method == "time" else split


def plan_day_split(days: Sequence[DayCounts]) -> Split | None:
    """Hold out the newest whole days, or return None if too few rows would be left to train on."""
    if len(days) < len(SUBSETS):
        return None
    total_size = sum(day.size for day in days)
    test_start = len(days) - _count_held_out_days(days[2:], total_size)
    validation_start = test_start - _count_held_out_days(days[1:test_start], total_size)
    boundaries = tuple(
        sum(day.row_count for day in days[:start]) for start in (validation_start, test_start)
    )
    if sum(day.size for day in days[:validation_start]) < _MIN_TRAIN_FRACTION * total_size:
        return None
    test = _format_day_range(days[test_start:])
    validation = _format_day_range(days[validation_start:test_start])
    return Split("day", f"by day: test on {test}, validation on {validation}", boundaries)


def _count_held_out_days(days: Sequence[DayCounts], total_size: int) -> int:
    """Return how many of the last of `days` one held-out subset takes."""
    row_count = click_count = 0
    for day_count, day in enumerate(reversed(days)):
        minority_count = min(click_count, row_count - click_count)
        should_grow = any(
            (row_count < target.row_count or minority_count < target.minority_count)
            and row_count + day.size <= target.max_fraction * total_size
            for target in _SIZE_TARGETS
        )
        if day_count and not should_grow:
            return day_count
        row_count, click_count = row_count + day.size, click_count + day.click_count
    return len(days)


def _format_day_range(days: Sequence[DayCounts]) -> str:
    return days[0].day if len(days) == 1 else f"{days[0].day} to {days[-1].day}"


def _plan_fraction_split(row_count: int, config: DatasetConfig, schema: Schema) -> Split:
    fractions = 1 - (config.validation_share + config.test_share), 1 - config.test_share
    sizes = (
        f"{fractions[0]:.0%} train, {config.validation_share:.0%} validate, "
        f"{config.test_share:.0%} test"
    )
    if config.split == "random":
        unit = f" by {schema.request}" if schema.request else ""
        return Split("random", f"at random{unit}: {sizes}", fractions)
    boundaries = tuple(int(row_count * fraction + 1e-6) for fraction in fractions)
    if config.split == "position":
        return Split("position", f"by position: {sizes}", boundaries)
    if schema.time:
        return Split("time", f"by time, as there are too few complete days: {sizes}", boundaries)
    return Split("position", f"by position, as the logs have no time: {sizes}", boundaries)


def _limit_held_out_rows(split: Split, row_count: int, max_held_out: int) -> Split:
    starts = np.multiply(split.boundaries, row_count if split.method == "random" else 1)
    held_out_counts = np.diff([*starts, row_count]).clip(min=1)
    fractions = (max_held_out / held_out_counts).clip(max=1).tolist()
    return replace(split, sample_fractions=(1, *fractions))


def _locate_time_boundaries(connection: sql.Connection, rows: str, split: Split) -> Split:
    """Convert each boundary from a rank in time order to a time and a tie-breaking row index."""
    times = f"SELECT epoch_us({TIME}) AS time, row_number() OVER () - 1 AS index FROM {rows}"
    boundary_rows = [
        connection.sql(f"{times} ORDER BY time, index LIMIT 1 OFFSET {rank}").fetchall()[0]
        for rank in split.boundaries
    ]
    boundary_times, boundaries = zip(*boundary_rows, strict=True)
    return replace(split, boundaries=boundaries, boundary_times=boundary_times)


def _hash_rows(rows: pl.DataFrame) -> NDArray[np.float64]:
    """Hash each row's request, or else its file and line, to [0, 1).

    So a request stays whole, and a row keeps its subset as the logs grow.
    """
    file_hashes = {name: zlib.crc32(name.encode()) for name in rows[FILE].unique()}
    hashes = rows[FILE].replace_strict(file_hashes, return_dtype=pl.UInt64).to_numpy()
    lines, _ = unpack_row_ids(rows[LINE])  # The rows of one line share their subset.
    hashes = (hashes << np.uint64(32)) + lines.cast(pl.UInt64).to_numpy()
    if REQUEST in rows.columns:
        keys = rows[REQUEST]
        key_hashes = {key: zlib.crc32(key.encode()) for key in keys.drop_nulls().unique()}
        request_hashes = keys.replace_strict(key_hashes, default=None, return_dtype=pl.UInt64)
        hashes = request_hashes.fill_null(pl.Series(hashes)).to_numpy()
    for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0xD6E8FEB86659FD93):
        hashes = (hashes ^ (hashes >> np.uint64(32))) * np.uint64(multiplier)
    return (hashes >> np.uint64(11)) / 2**53
