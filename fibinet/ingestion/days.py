"""Converts between instants and local days.

Polars assigns each row its day, with the time-zone database that is compiled into it. `zoneinfo`,
DuckDB and Prefect have their own copies, which can disagree with it about a zone's rules. Every
conversion in fibinet therefore goes through this module, which uses Polars only.
"""

from datetime import UTC, date, datetime, time, timedelta
from functools import cache

import polars as pl


def convert_local_to_utc(local_times: pl.Series, zone: str) -> pl.Series:
    """Interpret naive datetimes as wall-clock times in `zone`, and return them in UTC.

    A time that occurs twice is its first occurrence. A time that the clocks skip keeps the UTC
    offset from before the change, so a skipped midnight is the first instant of its day.
    """

    def localize(values: pl.Series) -> pl.Series:
        zoned = values.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
        return zoned.dt.convert_time_zone("UTC")

    local_times = local_times.dt.cast_time_unit("us")
    instants = localize(local_times)
    if instants.null_count() > local_times.null_count():
        one_day = timedelta(days=1)
        instants = instants.fill_null(localize(local_times - one_day) + one_day)
    return instants


def convert_to_utc(local_time: datetime, zone: str) -> datetime:
    """Return the instant at which the clocks of `zone` show the naive `local_time`."""
    instant = convert_local_to_utc(pl.Series([local_time]), zone).dt.replace_time_zone(None).item()
    return datetime.replace(instant, tzinfo=UTC)


def convert_to_local(instant: datetime, zone: str) -> datetime:
    """Return the naive wall-clock time in `zone` at `instant`."""
    zoned = pl.Series([instant.astimezone(UTC)]).dt.convert_time_zone(zone)
    local_time: datetime = zoned.dt.replace_time_zone(None).item()
    return local_time


def get_local_day(instant: datetime, zone: str) -> date:
    """Return the day in `zone` that contains `instant`."""
    return convert_to_local(instant, zone).date()


@cache
def get_day_start(day: date, zone: str) -> datetime:
    """Return the first instant of `day` in `zone`, in UTC."""
    return convert_to_utc(datetime.combine(day, time()), zone)


def get_day_end(day: date, zone: str) -> datetime:
    """Return the first instant after `day` in `zone`, in UTC."""
    return get_day_start(day + timedelta(days=1), zone)
