"""Estimates the instant before which the logs are complete, from the times of their rows alone."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from itertools import groupby
from statistics import median

import numpy as np

from fibinet.ingestion.days import get_day_end, get_day_start, get_local_day
from fibinet.ingestion.manifest import (
    BIN_COUNT,
    BIN_DURATION,
    DayStatistics,
    Delivery,
    IngestedFile,
)

type Days = Mapping[date, DayStatistics]

_REFERENCE_DAY_COUNT = 7
_MIN_VOLUME_FRACTION = 0.1
"""A day with less than this fraction of a typical day's rows may consist of stray rows."""
_MIN_ROW_COUNT = 10
_LATE_FRACTION = 0.01
"""This fraction of a day's rows may arrive late, or have wrong times."""
_MAX_GAP = timedelta(days=14)


def compute_watermarks(
    entries: Iterable[IngestedFile],
    deliveries: Sequence[Delivery],
    zone: str,
    excluded_days: frozenset[str],
) -> tuple[tuple[Delivery, ...], date | None]:
    """Return `deliveries` with their watermarks, and the first day of the logs.

    A watermark never decreases, and is not later than the time of its delivery.

    Args:
        entries: The log files.
        deliveries: From the archive's index. A watermark that is already set is kept.
        zone: The time zone of the days.
        excluded_days: Days, as YYYY-MM-DD, to disregard.
    """
    ordered = sorted(entries, key=lambda entry: entry.delivery)
    by_delivery = {index: list(group) for index, group in groupby(ordered, lambda e: e.delivery)}
    days: dict[date, DayStatistics] = {}
    watermarks: list[datetime | None] = []
    estimate = None
    for index, delivery in enumerate(deliveries):
        for entry in by_delivery.get(index, []):
            merge_days(days, entry.statistics, excluded_days)
        if delivery.watermark:
            estimate = delivery.watermark
        elif days and index in by_delivery:
            estimate = estimate_watermark(days, zone)
        bounded = min(estimate, delivery.received_at or estimate) if estimate else None
        watermarks.append(max(filter(None, [bounded, *watermarks[-1:]]), default=None))
    if not days:
        return tuple(replace(delivery, watermark=None) for delivery in deliveries), None
    # A stored watermark may stem from a file that is now excluded.
    limit = get_day_end(max(days), zone)
    return tuple(
        replace(delivery, watermark=watermark and min(watermark, limit))
        for delivery, watermark in zip(deliveries, watermarks, strict=True)
    ), find_first_day(days)


def merge_days(
    days: dict[date, DayStatistics],
    file_days: Mapping[str, DayStatistics],
    excluded_days: frozenset[str] = frozenset(),
) -> None:
    """Add one file's statistics, except those of `excluded_days`, to `days`."""
    for day_name in file_days.keys() - excluded_days:
        day, statistics = date.fromisoformat(day_name), file_days[day_name]
        days[day] = days[day].merge(statistics) if day in days else statistics


def estimate_watermark(days: Days, zone: str) -> datetime:
    """Return the end of the last day with enough rows, or its progress if it is unfinished."""
    ordered = sorted(days)
    index = ordered.index(_list_regular_days(days)[-1])
    watermark = _estimate_progress(days, ordered[: index + 1], zone)
    # Smaller days that follow are the start of a new day or a drop in volume, or else stray rows.
    for end in range(index + 1, len(ordered)):
        day, row_count = ordered[end], days[ordered[end]].row_count
        earlier_counts = [days[earlier].row_count for earlier in ordered[max(0, end - 2) : end]]
        is_next = get_local_day(watermark, zone) == day
        is_continuation = is_next and row_count >= 2 * _LATE_FRACTION * earlier_counts[-1]
        is_new_level = all(count <= 3 * row_count <= 9 * count for count in earlier_counts)
        if row_count >= _MIN_ROW_COUNT and (is_continuation or is_new_level):
            watermark = _estimate_progress(days, ordered[: end + 1], zone)
    return watermark


def find_first_day(days: Days) -> date:
    """Return the first day of the logs, disregarding small days long before all others."""
    first_day = _list_regular_days(days)[0]
    for day in sorted((day for day in days if day < first_day), reverse=True):
        if first_day - day <= _MAX_GAP or days[day].row_count >= 10 * _MIN_ROW_COUNT:
            first_day = day
    return first_day


def _list_regular_days(days: Days) -> list[date]:
    """Return, in order, the days that are not far smaller than the day of the median row."""
    row_counts = np.sort([statistics.row_count for statistics in days.values()])
    cumulative_counts = row_counts.cumsum()
    typical_count = row_counts[np.searchsorted(cumulative_counts, cumulative_counts[-1] / 2)]
    # One exceptional day must not make all others irregular.
    if len(row_counts) >= 3 and row_counts[-3] >= 10 * _MIN_ROW_COUNT:
        typical_count = min(typical_count, row_counts[-3])
    min_count = max(_MIN_VOLUME_FRACTION * typical_count, min(3, typical_count))
    return sorted(day for day, statistics in days.items() if statistics.row_count >= min_count)


def _estimate_progress(days: Days, ordered: Sequence[date], zone: str) -> datetime:
    """Return the instant up to which the last of the `ordered` days is complete."""
    statistics, day_end = days[ordered[-1]], get_day_end(ordered[-1], zone)
    references = [days[day] for day in ordered[-1 - _REFERENCE_DAY_COUNT : -1]]
    min_count = _MIN_VOLUME_FRACTION * statistics.row_count
    if _is_complete(statistics, [day for day in references if day.row_count >= min_count]):
        return day_end
    stray_count = max(1, _LATE_FRACTION * statistics.row_count)
    empty_bin_count = int((statistics.histogram.cumsum() <= stray_count).sum())
    last_time = datetime.fromtimestamp(statistics.last_time / 1e6, UTC)
    watermark = min(last_time, day_end - BIN_DURATION * empty_bin_count)
    return max(watermark, get_day_start(ordered[-1], zone))


def _is_complete(statistics: DayStatistics, references: Sequence[DayStatistics]) -> bool:
    """Return whether a day's last hours have about as many rows as those of the reference days."""
    typical_count = median(day.row_count for day in references) if references else np.inf
    if all(day.first_time == day.last_time for day in [statistics, *references]):
        # The times are dates, so only the volume is evidence.
        return not references or statistics.row_count >= typical_count / 2
    # Element i describes the last i + 1 bins of the day.
    tail_counts = statistics.histogram.cumsum()
    uniform_fractions = np.arange(1, BIN_COUNT + 1) / BIN_COUNT
    if references:
        reference_counts = np.sum([day.histogram for day in references], axis=0).cumsum()
        # A first day that starts in the evening would overstate the tail.
        fractions = np.minimum(reference_counts / reference_counts[-1], 2 * uniform_fractions)
    else:
        fractions = np.where(uniform_fractions > 0.1, uniform_fractions / 2, 0)
    fractions = fractions.clip(max=0.9)
    from_head = (statistics.row_count - tail_counts) * fractions / (1 - fractions)
    expected_counts = np.minimum(from_head, min(typical_count, 1e18) * fractions)
    is_evident = (fractions >= _LATE_FRACTION) & (expected_counts >= _MIN_ROW_COUNT)
    return not (is_evident & (tail_counts < expected_counts / 5)).any()
