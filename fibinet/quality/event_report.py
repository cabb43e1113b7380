"""The data-quality report's section on each event stream."""

from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from fibinet.ingestion.attribution.accounting import (
    EventTotals,
    count_delays,
    count_events_by_day,
    get_event_noun,
    sum_totals,
)
from fibinet.ingestion.attribution.counts import DELAY_BINS_PER_DECADE
from fibinet.ingestion.partitions import Partitions


@dataclass(frozen=True)
class StreamSection:
    """What became of one stream's events.

    Attributes:
        noun: What one event is called.
        totals: Over all days.
        days: The totals of each day that has events.
        delay_plot: None if no event matched an impression.
    """

    noun: str
    totals: EventTotals
    days: dict[str, EventTotals]
    delay_plot: Markup | None


def create_stream_sections(partitions: Partitions) -> list[StreamSection]:
    """Return a section for the clicks and for each outcome; none without `schema.events`."""
    sections = []
    for stream, window in partitions.attribution.windows.items() if partitions.attribution else ():
        days, delay_plot = count_events_by_day(partitions, stream), None
        noun = get_event_noun(stream)
        if delay_counts := count_delays(partitions, stream):
            from fibinet.reporting import plots  # Matplotlib is slow to import.

            bins = np.arange(min(delay_counts) - 1, max(delay_counts) + 1)
            delay_plot = plots.plot_delays(
                (10 ** (bins / DELAY_BINS_PER_DECADE)).tolist(),
                [delay_counts[index] for index in bins[1:]],
                window.total_seconds(),
                f"{noun}s",
            )
        event_days = {day: totals for day, totals in days.items() if totals.event_count}
        sections.append(StreamSection(noun, sum_totals(days.values()), event_days, delay_plot))
    return sections
