"""The manifest's record of how events were attributed, and its JSON form."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

DELAY_BINS_PER_DECADE = 8
"""Delay bin `i` ends at 10 ** (i / 8) seconds. Bin 0 starts at no delay."""


@dataclass
class StreamCounts:
    """The result of joining one stream on one day.

    Attributes:
        event_count: The day's events, without those that a copy or a newer version replaces.
        attributed_count: The events that label one of the day's impressions.
        repeated_count: Further events within the window of such an impression.
        late_count: The events that follow one of the day's impressions after its window.
        matched_counts: The events of those three kinds, by the day of the event.
        delay_counts: The same events, by delay bin.
    """

    event_count: int = 0
    attributed_count: int = 0
    repeated_count: int = 0
    late_count: int = 0
    matched_counts: Counter[str] = field(default_factory=Counter)
    delay_counts: Counter[int] = field(default_factory=Counter)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "matched_counts": dict(sorted(self.matched_counts.items())),
            "delay_counts": dict(sorted(self.delay_counts.items())),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> StreamCounts:
        counts = cls(**stored)
        counts.matched_counts = Counter(stored["matched_counts"])
        counts.delay_counts = Counter({int(i): n for i, n in stored["delay_counts"].items()})
        return counts


@dataclass
class Attribution:
    """The state of attribution. Streams are named as in `EventsConfig.list_streams`.

    Attributes:
        windows: The attribution window of each stream.
        watermarks: For each stream, the instant before which it and the impressions are complete.
        cutoff_zone: The zone of the days, if every delivery's impressions ended at midnight.
        fingerprints: For each day, a hash of the inputs that its counts were computed from.
        counts: By day, then by stream.
    """

    windows: dict[str, timedelta]
    watermarks: dict[str, datetime] = field(default_factory=dict)
    cutoff_zone: str | None = None
    fingerprints: dict[str, str] = field(default_factory=dict)
    counts: dict[str, dict[str, StreamCounts]] = field(default_factory=dict)

    @property
    def window(self) -> timedelta:
        """The longest window of any stream."""
        return max(self.windows.values())

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "windows": {stream: window.total_seconds() for stream, window in self.windows.items()},
            "watermarks": {stream: time.isoformat() for stream, time in self.watermarks.items()},
            "counts": {
                day: {stream: counts.to_json() for stream, counts in streams.items()}
                for day, streams in self.counts.items()
            },
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Attribution:
        return cls(
            {name: timedelta(seconds=seconds) for name, seconds in stored["windows"].items()},
            {name: datetime.fromisoformat(time) for name, time in stored["watermarks"].items()},
            stored["cutoff_zone"],
            stored["fingerprints"],
            {
                day: {stream: StreamCounts.from_json(counts) for stream, counts in streams.items()}
                for day, streams in stored["counts"].items()
            },
        )
