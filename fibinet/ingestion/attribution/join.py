"""Joins one stream's events to impressions in DuckDB, which spills to disk beyond its limit."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import polars as pl

from fibinet import sql
from fibinet.config.schema import DAY, LINE, TIME
from fibinet.ingestion.attribution.counts import DELAY_BINS_PER_DECADE, StreamCounts
from fibinet.ingestion.attribution.reading import TIE_BREAKER, VALUE
from fibinet.ingestion.conversion import FEATURE_HASH

MAX_LATENESS = timedelta(days=1)
"""An event that comes later than this after the window has closed counts as unmatched."""
_MICROSECOND = timedelta(microseconds=1)


@dataclass(frozen=True)
class StreamJoin:
    """The inputs that decide one stream's labels on a range of days.

    Attributes:
        first_day: The first day whose impressions are labelled.
        last_day: The last such day.
        horizon_day: The last day on which an event can still match one of those impressions.
        part_paths: The impressions from `first_day` to `horizon_day`.
        key_column: Their column with the hash of the stream's keys.
        event_paths: The files with the stream's events on those days.
        replaced_events: The columns `file_index`, into `event_paths`, and `LINE` of events to omit.
        window: The longest delay at which an event counts.
        has_value: Whether the events' values are summed.
    """

    first_day: str
    last_day: str
    horizon_day: str
    part_paths: Sequence[Path]
    key_column: str
    event_paths: Sequence[Path]
    replaced_events: pl.DataFrame
    window: timedelta
    has_value: bool


def join_stream(
    connection: sql.Connection, join: StreamJoin, table: str
) -> dict[str, StreamCounts]:
    """Create `table` for `read_labels`, and return the counts of each day that has any."""
    connection.execute(
        f"CREATE OR REPLACE TEMP TABLE {table} "
        "(part_index UBIGINT, row_index BIGINT, day DATE, value DOUBLE, event_count BIGINT)"
    )
    counts = defaultdict[str, StreamCounts](StreamCounts)
    if not join.event_paths:
        return counts
    _load_events(connection, join)
    query = f"SELECT day::VARCHAR, count(*) FROM events WHERE day <= '{join.last_day}' GROUP BY day"
    for day, event_count in connection.sql(query).fetchall():
        counts[day].event_count = event_count
    if not join.part_paths:
        return counts
    _match_events(connection, join)
    connection.execute(f"INSERT INTO {table} {_select_labels(join)}")

    delay_bin = f"ceil({DELAY_BINS_PER_DECADE} * log10(greatest(delay / 1e6, 1)))::INTEGER"
    query = f"""
        SELECT day::VARCHAR, event_day::VARCHAR, {delay_bin} AS delay_bin, count(*),
            count(*) FILTER (delay > {join.window // _MICROSECOND})
        FROM matches GROUP BY day, event_day, delay_bin
    """
    for day, event_day, bin_index, event_count, late_count in connection.sql(query).fetchall():
        counts[day].matched_counts[event_day] += event_count
        counts[day].delay_counts[bin_index] += event_count
        counts[day].late_count += late_count
        counts[day].repeated_count += event_count - late_count
    query = f"SELECT day::VARCHAR, sum(event_count) FROM {table} GROUP BY day"
    for day, attributed_count in connection.sql(query).fetchall():
        counts[day].attributed_count = attributed_count
        counts[day].repeated_count -= attributed_count
    return counts


def read_labels(connection: sql.Connection, table: str, part_index: int) -> pl.DataFrame:
    """Return the `row_index` and `value` of the impressions in one part that have an event."""
    return connection.sql(
        f"SELECT row_index, value FROM {table} WHERE part_index = {part_index}"
    ).pl()


def _load_events(connection: sql.Connection, join: StreamJoin) -> None:
    anti_join = ""
    if len(join.replaced_events):  # Registering a frame imports pandas, which is slow.
        connection.register("replaced_events", join.replaced_events)
        anti_join = f"ANTI JOIN replaced_events USING (file_index, {LINE})"
    connection.execute(f"""
        CREATE OR REPLACE TEMP TABLE events AS
        SELECT key, time, day, value FROM (
            SELECT {FEATURE_HASH} AS key, {TIME} AS time, {DAY} AS day, file_index, {LINE},
                {VALUE if join.has_value else "NULL::BOOLEAN"} AS value
            FROM {sql.scan_parquet(*join.event_paths)}
            WHERE {DAY} BETWEEN '{join.first_day}' AND '{join.horizon_day}'
        ) {anti_join}
    """)


def _match_events(connection: sql.Connection, join: StreamJoin) -> None:
    """Find each event's latest impression. Only impressions with an event's key are sorted."""
    connection.execute(f"""
        CREATE OR REPLACE TEMP TABLE candidates AS
        SELECT {join.key_column} AS key, epoch_us({TIME}) AS time, {DAY} AS day, {TIE_BREAKER},
            file_index AS part_index, file_row_number AS row_index
        FROM {sql.scan_parquet(*join.part_paths)}
        WHERE {join.key_column} IN (SELECT key FROM events);

        CREATE OR REPLACE TEMP TABLE matches AS
        FROM (
            SELECT candidates.key, candidates.time, candidates.day, events.day AS event_day,
                events.time - candidates.time AS delay, value
            FROM events ASOF JOIN candidates
            ON events.key = candidates.key AND events.time >= candidates.time
        )
        WHERE day <= '{join.last_day}' AND delay <= {(join.window + MAX_LATENESS) // _MICROSECOND}
    """)


def _select_labels(join: StreamJoin) -> str:
    """Return SQL for the labelled impressions, with the number of events attributed to each.

    Impressions that have the same key and time cannot be told apart, so each event labels another
    one of them. The sum of values goes to the first.
    """
    timely_matches = f"matches WHERE delay <= {join.window // _MICROSECOND}"
    if join.has_value:
        # The order of the terms fixes the rounding, on which the names of the parts depend.
        totals = f"""
            SELECT key, time, coalesce(sum(value ORDER BY value), 0) AS value,
                count(*) AS event_count, 1 AS label_count
            FROM (SELECT DISTINCT key, time, delay, value FROM {timely_matches}) GROUP BY ALL
        """
    else:
        totals = f"""
            SELECT key, time, 1 AS value, 1 AS event_count, count(*) AS label_count
            FROM {timely_matches} GROUP BY key, time
        """
    return f"""
        SELECT part_index, row_index, day, value, event_count
        FROM candidates JOIN ({totals}) USING (key, time)
        QUALIFY label_count >= row_number() OVER (
            PARTITION BY key, time ORDER BY {TIE_BREAKER}, part_index, row_index
        )
        ORDER BY part_index
    """
