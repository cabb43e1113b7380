"""Estimates how far each event stream is complete, by comparing it with the impressions.

A stream may be too sparse to show its own progress. It is therefore taken to have kept up with the
impressions, unless the latest of them should have had events and have almost none.
"""

from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from statistics import median

import numpy as np
from numpy.typing import NDArray

from fibinet.config.schema import CLICK_STREAM, EventsConfig
from fibinet.ingestion.attribution.counts import Attribution
from fibinet.ingestion.days import get_day_end, get_day_start, get_local_day
from fibinet.ingestion.manifest import BIN_COUNT, BIN_DURATION, DayStatistics, Delivery
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.watermark import Days, merge_days

_REFERENCE_PERIOD = timedelta(days=7)
_MIN_MISSING_COUNT = 7
"""If this many events are expected, the probability of none is below 0.1%."""
_STRAY_FRACTION = 0.02
"""A stream that has stopped may still have this fraction of its expected events."""
_MIN_NIGHT_FRACTION = 0.2
"""Fewer rows after midnight than this fraction of the usual number may have wrong times."""


def add_event_watermarks(partitions: Partitions, events: EventsConfig, zone: str) -> Partitions:
    """Return `partitions` with `attribution`, and with a watermark that all streams have reached.

    Args:
        partitions: Its deliveries have the impressions' watermarks.
        events: The schema's `events`.
        zone: The time zone of the days.
    """
    streams = events.list_streams()
    attribution = Attribution({stream: events.get_window(stream) for stream in streams})
    impression_days: dict[date, DayStatistics] = {}
    event_days: dict[str, dict[date, DayStatistics]] = {stream: {} for stream in streams}
    entries = sorted(partitions.list_files().values(), key=lambda entry: -entry.delivery)
    deliveries: list[Delivery] = []
    watermark, is_cut_at_midnight = None, True
    for index, delivery in enumerate(partitions.deliveries):
        while entries and entries[-1].delivery == index:
            entry = entries.pop()
            merge_days(impression_days, entry.statistics)
            for stream, statistics in entry.events.items():
                merge_days(event_days[stream], statistics)
        if delivery.watermark:
            end = _find_impressions_end(
                delivery.watermark,
                impression_days,
                event_days[CLICK_STREAM],
                attribution.window,
                zone,
            )
            end = min(end, max(delivery.watermark, delivery.received_at or end))
            midnight = get_day_start(get_local_day(delivery.watermark, zone), zone)
            is_cut_at_midnight &= end <= midnight
            for stream, days in event_days.items():
                previous = attribution.watermarks.get(stream)
                estimate = _estimate_progress(impression_days, days, previous, end, zone)
                if stream == CLICK_STREAM and not days and impression_days:
                    estimate = min(end, get_day_start(min(impression_days), zone))
                attribution.watermarks[stream] = min(end, max(estimate, previous or estimate))
            watermark = min(end, delivery.event_watermark or min(attribution.watermarks.values()))
        deliveries.append(replace(delivery, event_watermark=watermark))
    attribution.cutoff_zone = zone if is_cut_at_midnight else None
    return replace(
        partitions, attribution=attribution, deliveries=tuple(deliveries), watermark=watermark
    )


def _find_impressions_end(
    watermark: datetime, impression_days: Days, click_days: Days, window: timedelta, zone: str
) -> datetime:
    """Refine a watermark at midnight, since the hours around it close the last windows of a day."""
    day = get_local_day(watermark, zone)
    previous_days = sorted(other for other in impression_days if other < day)
    if watermark != get_day_start(day, zone) or not previous_days:
        return watermark
    if len(impression_days) == 1:  # No other day shows whether this one ended or was cut off.
        statistics = [*impression_days.values(), *click_days.values()]
        return min(watermark, _convert_to_instant(max(item.last_time for item in statistics)))
    end = watermark
    last_time = _convert_to_instant(impression_days[previous_days[-1]].last_time)
    if last_time + window < watermark and window < timedelta(days=1):
        end += window  # The day's last window closed before midnight.
    if night := impression_days.get(day):
        # A quiet night has too few rows to move the watermark, but as many as earlier nights.
        last_bin = np.flatnonzero(night.histogram)[0]
        usual_count = median(
            int(impression_days[other].histogram[last_bin:].sum())
            for other in previous_days[-_REFERENCE_PERIOD.days :]
        )
        if night.row_count >= _MIN_NIGHT_FRACTION * usual_count:
            end = max(end, _convert_to_instant(night.last_time))
    return end


def _estimate_progress(
    impression_days: Days, event_days: Days, previous: datetime | None, end: datetime, zone: str
) -> datetime:
    """Return the instant at which the events stop, or `end` if there is no evidence of a stop."""
    first_day = get_local_day(previous - _REFERENCE_PERIOD, zone) if previous else date.min
    impression_curve = _accumulate_counts(impression_days, first_day, zone)
    event_times, event_counts = _accumulate_counts(event_days, first_day, zone)
    end_time = end.timestamp() * 1e6
    candidates = event_times[event_times < end_time]
    if not (len(candidates) and len(impression_curve[0])):
        return end
    impression_count = np.interp(end_time, *impression_curve)
    event_count = np.interp(end_time, event_times, event_counts)
    later_fractions = 1 - np.interp(candidates, *impression_curve) / max(1, impression_count)
    later_counts = event_count - event_counts[: len(candidates)]
    missing_counts = event_count * later_fractions - later_counts / _STRAY_FRACTION
    if missing_counts.max() < _MIN_MISSING_COUNT:
        return end
    return _convert_to_instant(candidates[missing_counts.argmax()])


def _accumulate_counts(
    days: Days, first_day: date, zone: str
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return increasing times, in microseconds, and the number of rows up to each of them."""
    times, counts = [np.zeros(0)], [np.zeros(0)]
    for day in sorted(day for day in days if day >= first_day):
        statistics = days[day]
        bin_ends = _list_bin_ends(day, zone).clip(statistics.first_time, statistics.last_time)
        times += [np.array([statistics.first_time - 1.0]), bin_ends]
        counts += [np.zeros(1), statistics.histogram[::-1].astype(float)]
    return np.concatenate(times), np.concatenate(counts).cumsum()


def _list_bin_ends(day: date, zone: str) -> NDArray[np.float64]:
    """Return the end of each bin of a day's histogram, in microseconds, from first to last."""
    offsets = np.arange(1 - BIN_COUNT, 1, dtype=np.float64) * BIN_DURATION.seconds
    return (get_day_end(day, zone).timestamp() + offsets) * 1e6


def _convert_to_instant(microseconds: float) -> datetime:
    return datetime.fromtimestamp(microseconds / 1e6, UTC)
