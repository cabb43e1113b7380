"""Checks the event streams of a schema with `events`, whose faults would corrupt the labels."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from datetime import date
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from fibinet.config.schema import CLICK_STREAM, EventsConfig
from fibinet.console import format_count
from fibinet.ingestion.attribution.accounting import (
    count_events_by_day,
    describe_lagging_streams,
    get_event_noun,
)
from fibinet.ingestion.manifest import BIN_COUNT, BIN_DURATION, DayStatistics
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.watermark import Days, merge_days
from fibinet.quality.days import Day
from fibinet.quality.findings import Finding, Severity, Subject

_MIN_EVENT_COUNT = 20
"""Fewer missing, late or unmatched events than this are no evidence of a fault."""
_MAX_LOST_FRACTION = 0.1
"""A day that has lost this fraction of its clicks is quarantined."""
_MAX_UNMATCHED_FRACTION, _MAX_LATE_FRACTION = 0.1, 0.05
_NEIGHBOR_COUNT = 3
"""How many days on each side of a day predict its clicks."""
_COMPLETENESS_CHECK = "The click stream has no gaps."


def check_events(
    partitions: Partitions,
    days: Sequence[Day],
    events: EventsConfig,
    quarantined_names: Collection[str],
) -> list[Finding]:
    """Return the findings about missing, late and unmatched events.

    Args:
        partitions: The ingested logs, including quarantined files.
        days: The days in use. Only those with final labels are checked.
        events: The schema's `events`.
        quarantined_names: The files that earlier checks quarantined.
    """
    final_days = {day.name: day for day in days if day.has_final_labels}
    impression_days: dict[date, DayStatistics] = {}
    click_days: dict[date, DayStatistics] = {}
    for entry in partitions.files.values():
        if not entry.table:
            merge_days(impression_days, entry.statistics)
            merge_days(click_days, entry.events.get(CLICK_STREAM, {}))
    findings = [
        *_check_click_files(partitions, final_days, click_days, quarantined_names),
        *_check_gaps(final_days, impression_days, click_days),
    ]
    for stream in events.list_streams():
        findings += _check_matches(partitions, final_days, events, stream)
    check = "Every event stream keeps up with the impressions."
    return findings + [
        Finding(check, Severity.WARNING, message)
        for message in describe_lagging_streams(partitions, BIN_DURATION)
    ]


def _check_click_files(
    partitions: Partitions,
    days: dict[str, Day],
    click_days: Days,
    quarantined_names: Collection[str],
) -> Iterator[Finding]:
    """Quarantine the days whose labels depend on a quarantined file that has no impressions."""
    for name, entry in partitions.files.items():
        if name not in quarantined_names or entry.rows:
            continue
        for day, statistics in entry.events.get(CLICK_STREAM, {}).items():
            other_count = click_days[date.fromisoformat(day)].row_count - statistics.row_count
            file_count = statistics.row_count * (1 + entry.rejected / entry.event_count)
            fraction = file_count / (file_count + other_count)
            if day in days and fraction >= _MAX_LOST_FRACTION:
                message = (
                    f"{day}: {fraction:.0%} of the clicks are in {name}, which is quarantined."
                )
                yield _create_finding(_COMPLETENESS_CHECK, Severity.QUARANTINE, message, days[day])


def _check_gaps(days: dict[str, Day], impression_days: Days, click_days: Days) -> Iterator[Finding]:
    """Find periods without clicks, in which the neighboring days' click rates predict many."""
    final_dates = [date.fromisoformat(name) for name in days]
    reference_dates = [day for day in final_dates if day in click_days]
    for day in final_dates:
        index = bisect_left(reference_dates, day)
        neighbors = reference_dates[max(0, index - _NEIGHBOR_COUNT) : index + _NEIGHBOR_COUNT + 1]
        if not (neighbors := [neighbor for neighbor in neighbors if neighbor != day]):
            continue
        clicks, impressions = (_sum_bins(item, neighbors) for item in (click_days, impression_days))
        # The rate of the time of day is lower where clicks are rare, or follow with a long delay.
        rates = np.minimum(clicks / impressions.clip(min=1), clicks.sum() / impressions.sum())
        rates[impressions == 0] = 0
        expected_counts = _sum_bins(impression_days, [day]) * rates
        click_counts, missing_count, empty_bin_count = _sum_bins(click_days, [day]), 0.0, 0
        for is_empty, run in groupby(range(BIN_COUNT), key=(click_counts == 0).item):
            run_counts = expected_counts[list(run)]
            if is_empty and run_counts.sum() >= _MIN_EVENT_COUNT:
                missing_count += run_counts.sum()
                empty_bin_count += len(run_counts)
        if missing_count:
            fraction = missing_count / (missing_count + click_counts.sum())
            message = (
                f"{day}: there are no clicks for {empty_bin_count * 24 / BIN_COUNT:g} hours, in "
                f"which the neighboring days predict {missing_count:,.0f}, or {fraction:.0%} of "
                "the day's clicks. A file of clicks may be missing."
            )
            severity = Severity.QUARANTINE if fraction >= _MAX_LOST_FRACTION else Severity.WARNING
            yield _create_finding(_COMPLETENESS_CHECK, severity, message, days[str(day)])


def _sum_bins(days: Days, dates: Sequence[date]) -> NDArray[np.int64]:
    histograms = (days[day].histogram for day in dates if day in days)
    return sum(histograms, np.zeros(BIN_COUNT, np.int64))


def _check_matches(
    partitions: Partitions, days: dict[str, Day], events: EventsConfig, stream: str
) -> Iterator[Finding]:
    noun, config = get_event_noun(stream), events.list_streams()[stream]
    for day, totals in count_events_by_day(partitions, stream).items():
        for check, count, max_fraction, problem in (
            (
                f"Nearly every {noun} has an impression.",
                totals.unmatched_count,
                _MAX_UNMATCHED_FRACTION,
                f"follow no impression with the same {', '.join(config.keys)}",
            ),
            (
                f"Nearly every {noun} comes within the attribution window.",
                totals.late_count,
                _MAX_LATE_FRACTION,
                f"came after the window of {config.window} had closed",
            ),
        ):
            if day in days and count >= max(_MIN_EVENT_COUNT, max_fraction * totals.event_count):
                message = f"{day}: {count:,} of {format_count(totals.event_count, noun)} {problem}."
                yield _create_finding(check, Severity.WARNING, message, days[day])


def _create_finding(check: str, severity: Severity, message: str, day: Day) -> Finding:
    return Finding(check, severity, message, Subject(day.kind, day.name), day.is_new)
