"""Accounts for every event that was read."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from fibinet.config.schema import CLICK_STREAM, EventsConfig
from fibinet.console import format_count
from fibinet.errors import FibinetError
from fibinet.ingestion.attribution.counts import StreamCounts
from fibinet.ingestion.manifest import IngestedFile
from fibinet.ingestion.partitions import Partitions

logger = logging.getLogger(__name__)

_MAX_LISTED_TYPE_COUNT = 10


@dataclass(frozen=True)
class EventTotals:
    """What became of some events of one stream. Each event is in exactly one count.

    Attributes:
        attributed_count: Labelled an impression.
        repeated_count: Followed another event of the same impression, or was delivered again or
            corrected by another file.
        late_count: Came after the window had closed.
        unmatched_count: Followed no stored impression with the same keys.
    """

    attributed_count: int = 0
    repeated_count: int = 0
    late_count: int = 0
    unmatched_count: int = 0

    @property
    def event_count(self) -> int:
        """The sum of the four counts."""
        return sum(vars(self).values())


def count_events_by_day(partitions: Partitions, stream: str) -> dict[str, EventTotals]:
    """Return the totals of `stream`. An event counts on its impression's day, if it has one."""
    counts = _get_stream_counts(partitions, stream)
    read_counts, matched_counts = Counter[str](), Counter[str]()
    for entry in partitions.files.values():
        read_counts.update({day: s.row_count for day, s in entry.events.get(stream, {}).items()})
    for day_counts in counts.values():
        matched_counts.update(day_counts.matched_counts)
    return {
        day: EventTotals(
            item.attributed_count,
            item.repeated_count + read_counts[day] - item.event_count,
            item.late_count,
            item.event_count - matched_counts[day],
        )
        for day, item in counts.items()
    }


def sum_totals(totals: Iterable[EventTotals]) -> EventTotals:
    """Add up each of the four counts."""
    return EventTotals(*map(sum, zip(*(vars(item).values() for item in totals), strict=True)))


def count_delays(partitions: Partitions, stream: str) -> Counter[int]:
    """Return the number of matched events of `stream` in each delay bin."""
    counts = _get_stream_counts(partitions, stream).values()
    return sum((day_counts.delay_counts for day_counts in counts), Counter())


def count_ignored_types(entries: Iterable[IngestedFile]) -> Counter[str]:
    """Return the number of events of each type that the schema does not name."""
    return sum((Counter(entry.ignored_types) for entry in entries), Counter())


def get_event_noun(stream: str) -> str:
    """Return what messages call one event of `stream`."""
    return "click" if stream == CLICK_STREAM else f"{stream} event"


def describe_lagging_streams(partitions: Partitions, max_lag: timedelta) -> list[str]:
    """Return a message for each stream that ends more than `max_lag` before the impressions."""
    if not (partitions.attribution and (end := partitions.deliveries[-1].watermark)):
        return []
    logs = partitions.list_files().values()
    last_time = max((day.last_time for log in logs for day in log.statistics.values()), default=0)
    end = min(end, datetime.fromtimestamp(last_time / 1e6, UTC))
    return [
        f"The {get_event_noun(stream)}s end at {watermark:%Y-%m-%d %H:%M} UTC, "
        f"{(end - watermark) / timedelta(hours=1):,.1f} hours before the impressions. "
        "Training and history wait for them."
        for stream, watermark in partitions.attribution.watermarks.items()
        if end - watermark > max_lag
    ]


def check_events_exist(entries: Collection[IngestedFile], events: EventsConfig) -> None:
    """Raise `FibinetError` if no row has the type of an impression, or that of a click."""
    logs = [entry for entry in entries if not entry.table]
    other_types = count_ignored_types(logs).most_common(_MAX_LISTED_TYPE_COUNT)
    for setting, value, is_present in (
        ("impression", events.impression, any(entry.rows for entry in logs)),
        ("click", events.click, any(CLICK_STREAM in entry.events for entry in logs)),
    ):
        # Without other types, the cause is rejected lines or a log without clicks, which
        # validation reports.
        if value is not None and not is_present and other_types:
            listed_types = ", ".join(f'"{name}" ({count:,})' for name, count in other_types)
            raise FibinetError(
                f'schema.events.{setting} is "{value}", but no valid row has that '
                f"{events.type_column}. The other values are {listed_types}."
            )


def log_attribution(partitions: Partitions) -> None:
    """Log each stream's totals, and the instant before which the labels are final."""
    if not (partitions.attribution and (label_watermark := partitions.get_label_watermark())):
        return
    for stream in partitions.attribution.windows:
        totals = sum_totals(count_events_by_day(partitions, stream).values())
        logger.info(
            "Of %s, %s attributed, %s repeated, %s too late and %s unmatched.",
            format_count(totals.event_count, get_event_noun(stream)),
            *(f"{count:,}" for count in vars(totals).values()),
        )
    logger.info(
        "Attribution windows have closed up to %s UTC.", f"{label_watermark:%Y-%m-%d %H:%M}"
    )


def _get_stream_counts(partitions: Partitions, stream: str) -> dict[str, StreamCounts]:
    days = partitions.attribution.counts if partitions.attribution else {}
    return {day: streams[stream] for day, streams in days.items()}
