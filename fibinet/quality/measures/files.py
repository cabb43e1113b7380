"""The table of the suite `files`: one row for each raw file."""

from dataclasses import dataclass

import polars as pl

from fibinet.config.schema import LINE
from fibinet.ingestion.blocks import BAD_LABEL, REASON, TEXT
from fibinet.ingestion.partitions import IngestedFile, Partitions
from fibinet.ingestion.row_ids import get_line_number

_TOLERATED_LINE_COUNT = 5
"""This many rejected lines never quarantine a file, unless they are most of it."""
_MAX_BAD_LABEL_RATIO = 0.25
"""Relative to the rarer class, to which all of the bad labels might belong."""


@dataclass(frozen=True)
class FileMeasures:
    """The measures of one readable file.

    Attributes:
        file: Its path under `data/`.
        line_count: All lines.
        record_count: The rows and the rejected lines.
        row_count: The rows that were read, including clicks and other events.
        rejected_count: The rejected lines.
        skipped_count: Headers, titles, empty lines and rows of weight 0.
        repeated_count: The rows that a later file repeats or corrects.
        copy_of: A file that repeats or corrects all of the rows.
        rejected_fraction: `rejected_count / record_count`; None for at most 5 rejected lines.
        biasing_label_count: The number of bad labels if rejecting them could bias the click
            rate, and else 0.
        non_click_encoding_count: 2 if the labels include both 0 and -1.
        line: The number of the first rejected line, bad labels first.
        reason: Why that line was rejected.
    """

    file: str
    line_count: int
    record_count: int
    row_count: int
    rejected_count: int
    skipped_count: int
    repeated_count: int
    copy_of: str | None
    rejected_fraction: float | None
    biasing_label_count: int
    non_click_encoding_count: int
    line: int
    reason: str


def measure_files(partitions: Partitions) -> list[FileMeasures]:
    """Measure each file that ingest could read."""
    files = partitions.files.items()
    return [_measure_file(name, entry, partitions) for name, entry in files if not entry.error]


def read_rejected_lines(
    partitions: Partitions, entry: IngestedFile, max_count: int
) -> list[tuple[int, str, str]]:
    """Return the number, reason and text of a file's first rejected lines, bad labels first."""
    if not entry.rejected:
        return []
    lines = pl.scan_parquet(
        partitions.get_rejected_path(entry), glob=False, hive_partitioning=False
    )
    first_lines = lines.sort(BAD_LABEL, LINE, descending=[True, False]).head(max_count)
    rows = first_lines.select(LINE, REASON, TEXT).collect().rows()
    return [(get_line_number(row_id), reason, text) for row_id, reason, text in rows]


def _measure_file(name: str, entry: IngestedFile, partitions: Partitions) -> FileMeasures:
    row_count = entry.rows + entry.event_count
    record_count = row_count + entry.rejected
    is_tolerated = entry.rejected <= min(_TOLERATED_LINE_COUNT, row_count)
    click_count = sum(day.click_count for day in entry.statistics.values())
    impression_count = sum(day.impression_count for day in entry.statistics.values()) or entry.rows
    rarer_class_count = min(click_count, impression_count - click_count)
    max_bad_label_count = max(_TOLERATED_LINE_COUNT, _MAX_BAD_LABEL_RATIO * rarer_class_count)
    line, reason, _ = (read_rejected_lines(partitions, entry, 1) or [(0, "", "")])[0]
    return FileMeasures(
        file=name,
        line_count=record_count + entry.skipped,
        record_count=record_count,
        row_count=row_count,
        rejected_count=entry.rejected,
        skipped_count=entry.skipped,
        repeated_count=entry.repeated_row_count,
        copy_of=entry.copy_of,
        rejected_fraction=None if is_tolerated else entry.rejected / record_count,
        biasing_label_count=entry.bad_labels if entry.bad_labels > max_bad_label_count else 0,
        non_click_encoding_count=len(entry.non_clicks),
        line=line,
        reason=reason,
    )
