"""The records in the partitions' manifest, and their JSON form."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BIN_COUNT = 48
BIN_DURATION = timedelta(days=1) / BIN_COUNT
_RENAMED_KEYS = {"set_aside": "rejected"}
"""The keys of a file's entry in format 1, and their current names."""


class Schedule(NamedTuple):
    """When the nightly run starts: a cron expression, and the time zone that it is read in."""

    cron: str
    zone: str


@dataclass(frozen=True)
class Delivery:
    """One `collect` that found new or changed files.

    Attributes:
        received_at: In UTC. None for simulated logs, and for files older than the index.
        watermark: The watermark of the impressions once this delivery had arrived.
        event_watermark: With `schema.events`, the instant that the events had reached as well.
    """

    received_at: datetime | None
    watermark: datetime | None
    event_watermark: datetime | None = None

    def to_json(self) -> list[str | None]:
        instants = [self.received_at, self.watermark, *filter(None, [self.event_watermark])]
        return list(map(format_instant, instants))

    @classmethod
    def from_json(cls, stored: list[str | None]) -> Delivery:
        return cls(*map(parse_instant, stored))


@dataclass(frozen=True, eq=False)
class DayStatistics:
    """Describes the rows that a file has on one day, before any are removed.

    Attributes:
        row_count: The number of rows.
        click_count: How many of them are clicks; for rows of counts, the sum of their clicks.
        first_time: The earliest time, in microseconds since 1970.
        last_time: The latest time.
        histogram: The row count in each `BIN_DURATION`, counted back from the end of the day.
        impression_count: For rows of counts, the sum of their impressions, and otherwise 0.
    """

    row_count: int
    click_count: int
    first_time: int
    last_time: int
    histogram: NDArray[np.int64]
    impression_count: int = 0

    def merge(self, other: DayStatistics) -> DayStatistics:
        """Return the statistics of both sets of rows together."""
        return DayStatistics(
            self.row_count + other.row_count,
            self.click_count + other.click_count,
            min(self.first_time, other.first_time),
            max(self.last_time, other.last_time),
            self.histogram + other.histogram,
            self.impression_count + other.impression_count,
        )

    def to_json(self) -> str:
        totals = [self.row_count, self.click_count, self.first_time, self.last_time]
        text = " ".join(map(str, [*totals, *self.histogram.tolist()]))
        return f"{text};{self.impression_count}" if self.impression_count else text

    @classmethod
    def from_json(cls, stored: str) -> DayStatistics:
        text, _, impression_count = stored.partition(";")
        row_count, click_count, first_time, last_time, *bins = map(int, text.split())
        return cls(
            row_count,
            click_count,
            first_time,
            last_time,
            np.array(bins),
            int(impression_count or 0),
        )


class ReducedPart(NamedTuple):
    """What remains of a file's rows on one day, after later files repeated or corrected some."""

    key: str
    row_count: int
    click_count: int
    replaced_by: str
    impression_count: int = 0


class LabelledPart(NamedTuple):
    """A part whose labels come from events. Its key is the unlabelled key, a hyphen and a hash."""

    key: str
    click_count: int


@dataclass
class IngestedFile:
    """The outcome of ingesting one raw file. A line is a row, an event, rejected, or skipped.

    Attributes:
        key: A hash of the file's name, its bytes, and the way it is read. It names the parts.
        table: The side table that the file belongs to; None for a log file.
        days: The number of rows on each day that are not repeated, replaced, excluded or expired.
            A row of counts is one row here, although its part may store it as two.
        rejected: The number of lines that could not be read.
        bad_labels: How many of the rejected lines have an invalid label.
        skipped: The number of titles, headers, empty lines and rows of weight 0.
        non_clicks: The labels that the file uses for non-clicks: 0, -1 or both.
        content: A checksum of the rows that does not depend on their order or format.
        copy_of: Another file that repeats or replaces all of this file's rows.
        delivery: An index into `Partitions.deliveries`.
        error: Why the file could not be read. It then has no rows.
        statistics: For each day, describes all rows that were read.
        reduced_parts: The days on which some of those rows were removed.
        events: By stream and then by day, describes the events that were read.
        ignored_types: The number of events of each type that the schema does not name.
        labelled_parts: With `schema.events`, the part of each of `days`.
    """

    key: str
    table: str | None = None
    days: dict[str, int] = field(default_factory=dict)
    rejected: int = 0
    bad_labels: int = 0
    skipped: int = 0
    non_clicks: list[int] = field(default_factory=list)
    content: int = 0
    copy_of: str | None = None
    delivery: int = 0
    error: str | None = None
    statistics: dict[str, DayStatistics] = field(default_factory=dict)
    reduced_parts: dict[str, ReducedPart] = field(default_factory=dict)
    events: dict[str, dict[str, DayStatistics]] = field(default_factory=dict)
    ignored_types: dict[str, int] = field(default_factory=dict)
    labelled_parts: dict[str, LabelledPart] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        """The number of rows that were read, including those that `days` leaves out."""
        return sum(day.row_count for day in self.statistics.values()) or sum(self.days.values())

    @property
    def event_count(self) -> int:
        """The number of events other than impressions that were read, of any type."""
        counts = (day.row_count for days in self.events.values() for day in days.values())
        return sum(counts) + sum(self.ignored_types.values())

    @property
    def repeated_row_count(self) -> int:
        """How many of the rows another file repeats or replaces."""
        if self.copy_of:
            return self.rows
        parts = self.reduced_parts.items()
        return sum(self.statistics[day].row_count - part.row_count for day, part in parts)

    def count_impressions(self, day: str) -> int:
        """Return `days[day]` or, for rows of counts, the sum of those rows' impressions."""
        part = self.reduced_parts.get(day) or self.statistics.get(day)
        return (part and part.impression_count) or self.days[day]

    def get_unlabelled_key(self, day: str) -> str:
        """Return the key that identifies the rows stored for `day`, whatever events label them."""
        return self.reduced_parts[day].key if day in self.reduced_parts else self.key

    def find_labelled_part(self, day: str) -> LabelledPart | None:
        """Return the labelled part of `day`, unless other rows are now stored for that day."""
        part = self.labelled_parts.get(day)
        return (
            part if part and part.key.rpartition("-")[0] == self.get_unlabelled_key(day) else None
        )

    def to_json(self) -> dict[str, Any]:
        events = {stream: _format_days(days) for stream, days in self.events.items()}
        return vars(self) | {"statistics": _format_days(self.statistics), "events": events}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> IngestedFile:
        values = {_RENAMED_KEYS.get(key, key): value for key, value in stored.items()}
        statistics, parts = values.pop("statistics", {}), values.pop("reduced_parts", {})
        events, labelled_parts = values.pop("events", {}), values.pop("labelled_parts", {})
        return cls(
            **values,
            statistics=_parse_days(statistics),
            reduced_parts={day: ReducedPart(*part) for day, part in parts.items()},
            events={stream: _parse_days(days) for stream, days in events.items()},
            labelled_parts={day: LabelledPart(*part) for day, part in labelled_parts.items()},
        )


def _format_days(days: dict[str, DayStatistics]) -> dict[str, str]:
    return {day: statistics.to_json() for day, statistics in sorted(days.items())}


def _parse_days(stored: dict[str, str]) -> dict[str, DayStatistics]:
    return {day: DayStatistics.from_json(text) for day, text in stored.items()}


def parse_instant(text: str | None) -> datetime | None:
    """Parse an optional ISO 8601 timestamp."""
    return datetime.fromisoformat(text) if text else None


def format_instant(instant: datetime | None) -> str | None:
    """Format an optional timestamp as ISO 8601."""
    return instant.isoformat() if instant else None
