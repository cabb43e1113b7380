"""Finds, for each day, the rows of each log file that a later file repeats or corrects.

The later file keeps its rows and the earlier one loses them, so corrected labels take effect. Only
files whose time ranges overlap are compared, and only through their row hashes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fibinet.config.schema import DAY, LABEL, LINE, TIME, WEIGHT
from fibinet.ingestion.conversion import FEATURE_HASH
from fibinet.ingestion.overlap import (
    Mask,
    Rows,
    find_repeated_run,
    find_superseded_rows,
    has_repeats,
    match_rows,
)
from fibinet.ingestion.partitions import UNDATED, IngestedFile

_SAMPLE_ROW_COUNT = 8192
_NEIGHBOR_COUNT = 2
"""How many preceding files are searched for overlaps too small to show in a sample."""


@dataclass(eq=False)
class DayPart:
    """The rows of one log file on one day.

    Attributes:
        name: The key of `entry` in `Partitions.files`.
        source_name: The file's name at the source, which all of its versions share.
        entry: The file's manifest entry.
        day: The day, as YYYY-MM-DD.
        hashes_path: The Parquet file with the line, day, time, label and feature hash of each row.
        stored_path: The part that an earlier run wrote, if it already lacks some rows.
        is_kept: Which rows remain. None until this run removes one.
        is_empty: Whether no row remains.
        replaced_by: The last file that repeated or corrected some of the rows.
    """

    name: str
    source_name: str
    entry: IngestedFile
    day: str
    hashes_path: Path
    stored_path: Path | None = None
    is_kept: Mask | None = None
    is_empty: bool = False
    replaced_by: str = ""

    @property
    def row_count(self) -> int:
        return self.entry.statistics[self.day].row_count

    @property
    def has_counts(self) -> bool:
        """Whether the rows count impressions. The hashes then have those counts as `WEIGHT`."""
        return self.entry.statistics[self.day].impression_count > 0

    @cached_property
    def time_range(self) -> tuple[int, int]:
        statistics = self.entry.statistics[self.day]
        return statistics.first_time, statistics.last_time

    @property
    def sample_threshold(self) -> int:
        """Rows with a feature hash up to this value are in the sample."""
        return min(2**64 - 1, 2**64 * _SAMPLE_ROW_COUNT // self.row_count)

    @cached_property
    def sample(self) -> Rows:
        return self.load_rows(pl.col(FEATURE_HASH) <= pl.lit(self.sample_threshold, pl.UInt64))

    @cached_property
    def is_edge_row(self) -> pl.Expr:
        """Selects the rows that have the fields of this part's first or last row."""
        column = pl.col(FEATURE_HASH)
        edges = self._scan().select(first=column.first(), last=column.last())
        return column.is_in(
            pl.Series(edges.collect(engine="streaming").row(0), dtype=pl.UInt64).implode()
        )

    def count_rows(self, predicate: pl.Expr) -> int:
        """Return how many rows satisfy `predicate`, without loading them."""
        return int(
            self._scan().filter(predicate).select(pl.len()).collect(engine="streaming").item()
        )

    def overlaps(self, other: DayPart) -> bool:
        """Return whether the time ranges intersect."""
        return (
            self.time_range[0] <= other.time_range[1] and other.time_range[0] <= self.time_range[1]
        )

    def load_rows(self, *predicates: pl.Expr) -> Rows:
        """Return the rows that satisfy all `predicates`, including those already removed."""
        if not predicates and self.row_count <= _SAMPLE_ROW_COUNT:
            return self.sample
        names = [FEATURE_HASH, TIME, *([WEIGHT] if self.has_counts else [])]
        frame = self._scan().filter(*predicates or [True]).select(names)
        return Rows(*(column.to_numpy() for column in frame.collect(engine="streaming")))

    def load_lines(self) -> pl.Series:
        """Return the line of each row, including those already removed."""
        return self._scan().select(LINE).collect()[LINE]

    def load_kept_rows(self) -> pl.DataFrame:
        """Return the line, the label and any impression count of each row that remains."""
        rows = self._scan().select(LINE, LABEL, *([WEIGHT] if self.has_counts else [])).collect()
        return rows if self.is_kept is None else rows.filter(self.is_kept)

    def remove_rows(self, mask: Mask, replaced_by: str) -> None:
        """Remove the rows that `mask` selects among all of `load_rows()`."""
        if not mask.any():
            return
        if self.is_kept is None:
            self.is_kept = np.ones(self.row_count, bool)
            if self.stored_path:
                stored_lines = read_lines(self.stored_path)
                self.is_kept = np.isin(self.load_lines(), stored_lines)
        self.is_kept &= ~mask
        self.is_empty, self.replaced_by = not self.is_kept.any(), replaced_by

    def _scan(self) -> pl.LazyFrame:
        rows = pl.scan_parquet(self.hashes_path, glob=False, hive_partitioning=False)
        return (
            rows
            if self.day == UNDATED
            else rows.filter(pl.col(DAY) == date.fromisoformat(self.day))
        )


def read_lines(path: Path) -> NDArray[np.int64]:
    """Return the line numbers in a part."""
    return pl.read_parquet(path, columns=[LINE], glob=False, hive_partitioning=False)[
        LINE
    ].to_numpy()


def remove_repeats(parts: Sequence[DayPart], first_new_index: int) -> None:
    """Remove from each of a day's `parts` the rows that a later one repeats or corrects.

    Args:
        parts: In order of increasing priority.
        first_new_index: The parts before this index were already compared with each other.
    """
    shared_hashes = None
    for index in range(max(1, first_new_index), len(parts)):
        newer = parts[index]
        candidates = [part for part in parts[:index] if not part.is_empty and part.overlaps(newer)]
        neighbors = candidates[-_NEIGHBOR_COUNT:]
        similar: set[DayPart] = set()
        if len(candidates) > len(neighbors):
            if shared_hashes is None:
                shared_hashes = _index_shared_hashes(parts)
            is_shared = pl.col("hash").is_in(pl.Series(newer.sample.hashes).implode())
            similar = {parts[owner] for owner in shared_hashes.filter(is_shared)["owner"].unique()}
        for older in candidates:
            if older.source_name == newer.source_name:
                older.remove_rows(compare_versions(older, newer), newer.name)
            elif older.entry.content == newer.entry.content:
                older.remove_rows(np.ones(older.row_count, bool), newer.name)
            elif older in neighbors or older in similar:
                older.remove_rows(_compare_files(older, newer, len(candidates)), newer.name)


def _index_shared_hashes(parts: Sequence[DayPart]) -> pl.DataFrame:
    """Return each sampled row hash that several parts have, with the index of each such part."""

    def list_samples() -> Iterator[pl.DataFrame]:
        for index, part in enumerate(parts):
            if not part.is_empty:
                hashes = pl.DataFrame({"hash": np.unique(part.sample.hashes)})
                yield hashes.with_columns(owner=pl.lit(index, pl.UInt32))

    return pl.concat(list_samples()).filter(pl.col("hash").is_duplicated())


def compare_versions(older: DayPart, newer: DayPart) -> Mask:
    """Return the rows of `older` that `newer`, a version of the same file, repeats or corrects."""
    is_repeated, is_replaced = find_superseded_rows(older.load_rows(), newer.load_rows())
    # A rolling file's few rows from just after midnight are not corrected by the next day's file.
    largest_count = max(day.row_count for day in older.entry.statistics.values())
    is_correction = older.entry.delivery < newer.entry.delivery and (
        older.row_count >= largest_count / 10
        or older.entry.statistics.keys() == newer.entry.statistics.keys()
    )
    return is_repeated | is_replaced if is_correction else is_repeated


def _compare_files(older: DayPart, newer: DayPart, comparison_count: int) -> Mask:
    """Return the rows of `older` that `newer` repeats. Parts are loaded whole only on evidence."""
    threshold = min(older.sample_threshold, newer.sample_threshold)
    samples = [part.sample[part.sample.features <= threshold] for part in (older, newer)]
    is_repeat = has_repeats(samples[0], samples[1], comparison_count)
    is_sampled = max(older.row_count, newer.row_count) > _SAMPLE_ROW_COUNT
    if is_sampled and not is_repeat:
        # A small overlap is missing from the samples, but fills the common time range.
        is_common = pl.col(TIME).is_between(*older.time_range) & pl.col(TIME).is_between(
            *newer.time_range
        )
        if min(part.count_rows(is_common) for part in (older, newer)) <= 8 * _SAMPLE_ROW_COUNT:
            common_rows = older.load_rows(is_common), newer.load_rows(is_common)
            is_repeat = has_repeats(*common_rows, comparison_count)
    if is_repeat:
        return match_rows(older.load_rows(), newer.load_rows())
    if older.has_counts:  # Independent aggregates list the same keys in the same order.
        return np.zeros(0, bool)
    # A repeated run includes a first or last row, which is far cheaper to look for.
    if not is_sampled or older.count_rows(newer.is_edge_row) or newer.count_rows(older.is_edge_row):
        return find_repeated_run(older.load_rows(), newer.load_rows())
    return np.zeros(0, bool)
