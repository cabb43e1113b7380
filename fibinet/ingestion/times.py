"""Parses the many ways of writing a time into UTC timestamps."""

import re
from datetime import UTC, datetime, timedelta
from functools import reduce
from itertools import product

import polars as pl

from fibinet.config.schema import TimeConfig
from fibinet.errors import FibinetError
from fibinet.ingestion.days import convert_local_to_utc
from fibinet.ingestion.values import ParsedColumn, parse_categories, parse_numbers, strip_missing

TIMESTAMP_DTYPE = pl.Datetime("us", "UTC")
MIN_TIMESTAMP = datetime(1990, 1, 1, tzinfo=UTC)
UNDATED_TIMESTAMP = datetime(1971, 1, 1, tzinfo=UTC)
"""The time of rows that have none."""

_TIME_PATTERNS = [
    "T%H:%M:%S%.f%#z", " %H:%M:%S%.f", "T%H:%M:%S%.f", " %H:%M:%S%.f%#z",
    " %H:%M", "T%H:%M", "T%H:%M%#z", " %I:%M:%S %p", " %I:%M %p", ", %H:%M:%S", ", %I:%M:%S %p", "",
]  # fmt: skip
_DATE_PATTERNS = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%B %d, %Y",
]
_FORMAT_DESCRIPTIONS = {
    "iso": "a date such as 2025-03-01 14:30:00",
    "epoch_s": "seconds since 1970, not milliseconds",
    "epoch_ms": "milliseconds since 1970, not seconds",
    "epoch_us": "microseconds since 1970",
    "epoch_ns": "nanoseconds since 1970",
}
_MICROSECONDS_PER_UNIT = {"epoch_s": 1e6, "epoch_ms": 1e3, "epoch_us": 1, "epoch_ns": 1e-3}


def parse_times(
    cells: pl.Series, time: TimeConfig, file_name: str, allow_future: bool = False
) -> ParsedColumn:
    """Return UTC timestamps.

    A value without an offset is in `time.values_zone`, and a date is the start of that day in
    `time.zone`. Times before 1990 are invalid, as are, without `allow_future`, times more than two
    days from now.
    """
    if cells.dtype == pl.Date:
        values = _convert_to_utc(cells.cast(pl.Datetime), time.zone)
    elif isinstance(cells.dtype, pl.Datetime):
        values = _convert_to_utc(cells, time.values_zone or time.zone)
    elif time.format in _MICROSECONDS_PER_UNIT:
        microseconds = parse_numbers(cells).values * _MICROSECONDS_PER_UNIT[time.format]
        values = microseconds.round().cast(pl.Int64, strict=False).cast(TIMESTAMP_DTYPE)
    elif time.format == "iso":
        values = _parse_common_formats(strip_missing(cells), time, file_name)
    else:
        values = _parse_pattern(parse_categories(cells).values, time.format, time)
    max_timestamp = datetime.now(UTC) + timedelta(days=36500 if allow_future else 2)
    is_invalid = ~values.is_between(MIN_TIMESTAMP, max_timestamp).fill_null(False)
    description = _FORMAT_DESCRIPTIONS.get(time.format, f"in the format {time.format}")
    rule = f"a time must be {description}, from 1990 until now"
    return ParsedColumn(values.set(is_invalid, None), is_invalid, rule)


def _parse_common_formats(text: pl.Series, time: TimeConfig, file_name: str) -> pl.Series:
    text = text.str.replace(r" (?:UTC|GMT)$", "Z").str.replace(r" ([+-]\d\d:?\d\d)$", "$1")
    values = _try_patterns(text, _DATE_PATTERNS, time)
    unparsed = text.set(values.is_not_null(), None)
    if unparsed.null_count() == len(unparsed):
        return values
    day_first = _try_patterns(unparsed, ["%d/%m/%Y", "%d-%m-%Y"], time)
    month_first = _try_patterns(unparsed, ["%m/%d/%Y", "%m-%d-%Y"], time)
    is_ambiguous = (day_first != month_first).fill_null(False)
    if day_first.null_count() == month_first.null_count() and is_ambiguous.any():
        raise FibinetError(
            f'{file_name}: {time.column} is "{unparsed.filter(is_ambiguous)[0]}", which may be day '
            "first or month first. State the format under schema.time, such as %d/%m/%Y %H:%M:%S."
        )
    return values.fill_null(min(day_first, month_first, key=pl.Series.null_count))


def _try_patterns(text: pl.Series, date_patterns: list[str], time: TimeConfig) -> pl.Series:
    """Parse each value with the first pattern that matches it."""
    values = pl.Series([], dtype=TIMESTAMP_DTYPE).extend_constant(None, len(text))
    indices = text.is_not_null().arg_true()
    for date_pattern, time_pattern in product(date_patterns, _TIME_PATTERNS):
        if indices.is_empty():
            break
        parsed = _parse_pattern(text.gather(indices), date_pattern + time_pattern, time)
        is_parsed = (parsed >= MIN_TIMESTAMP).fill_null(False)  # %Y also reads "22" as the year 22.
        if is_parsed.any():
            values = values.scatter(indices.filter(is_parsed), parsed.filter(is_parsed))
            indices = indices.filter(~is_parsed)
    return values


def _parse_pattern(text: pl.Series, pattern: str, time: TimeConfig) -> pl.Series:
    # Python's %f is a fraction of any length, whereas Polars reads it as a number of nanoseconds.
    if "%f" in (pattern := pattern.replace(".%f", "%.f")):
        attempts = [_parse_pattern(text, pattern.replace("%f", f"%{n}f"), time) for n in (3, 6, 9)]
        return reduce(pl.Series.fill_null, attempts)
    has_hour = re.search(r"%[-_0]?[HIklRTXrcs+]", pattern)
    zone = (time.values_zone if has_hour else None) or time.zone
    if "%H" in pattern and "%M" not in pattern:  # Polars accepts no hour without a minute.
        text, pattern = text + " 00", pattern + " %M"
    try:
        return _convert_to_utc(text.str.to_datetime(pattern, time_unit="us", strict=False), zone)
    except pl.exceptions.PolarsError as error:
        cause = str(error).splitlines()[0]
        raise FibinetError(f"The time format {pattern} cannot be used: {cause}") from error


def _convert_to_utc(timestamps: pl.Series, default_zone: str) -> pl.Series:
    if getattr(timestamps.dtype, "time_zone", None) is None:
        return convert_local_to_utc(timestamps, default_zone)
    return timestamps.dt.convert_time_zone("UTC").dt.cast_time_unit("us")
