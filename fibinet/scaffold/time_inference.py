"""Finds the time column of a sample, and its format."""

import logging
import re
from contextlib import suppress
from datetime import timedelta

import numpy as np
import polars as pl

from fibinet.config.schema import TimeConfig
from fibinet.errors import FibinetError
from fibinet.ingestion import values
from fibinet.ingestion.times import parse_times
from fibinet.scaffold.names import TIME_WORDS, split_words
from fibinet.scaffold.options import SchemaOptions
from fibinet.scaffold.sampling import Sample

logger = logging.getLogger(__name__)

_FORMATS_BY_DIGIT_COUNT = {
    8: ["%Y%m%d", "%y%m%d%H"],
    9: ["epoch_s"],
    10: ["%Y%m%d%H", "epoch_s", "%y%m%d%H%M"],
    12: ["%Y%m%d%H%M", "%y%m%d%H%M%S", "epoch_ms"],
    13: ["epoch_ms"],
    14: ["%Y%m%d%H%M%S"],
    16: ["epoch_us"],
    17: ["%Y%m%d%H%M%S%3f"],
    19: ["epoch_ns"],
    20: ["%Y%m%d%H%M%S%6f"],
}
_TEXT_FORMATS = [
    "iso", "%Y%m%dT%H%M%S", "%Y%m%dT%H%M%SZ", "%Y%m%d %H:%M:%S", "%Y%m%d_%H%M%S", "%Y-%m-%d-%H",
    "%Y-%m-%d %H", "%Y-%m-%dT%H", "%d/%b/%Y:%H:%M:%S %z",
]  # fmt: skip
_CLOCK_PATTERNS = ["", " %H:%M", " %H:%M:%S%.f", " %I:%M %p", " %I:%M:%S %p"]
_OTHER_EVENT_WORDS = {
    "signup", "register", "registration", "registered", "birth", "birthday", "dob", "upload",
    "publish", "published", "joined", "expires", "expiry", "release", "last", "first",
}  # fmt: skip
"""A time column with one of these words is not the time of the impression."""
_TIMESTAMP_WORDS = {"event", "impression", "time", "timestamp", "ts", "date", "datetime"}
_PROCESSING_WORDS = {"ingest", "ingested", "ingestion", "load", "loaded", "processed", "updated"}
_MIN_MATCHING_FRACTION = 0.98
_MAX_CELL_COUNT = 2000
_MIN_SORTED_FRACTION = 0.9


class AmbiguousDateError(FibinetError):
    """A column of dates may have the day or the month first."""


def infer_time_format(name: str, cells: pl.Series) -> str | None:
    """Return the format that parses nearly all `cells` as times, if there is one.

    Raises:
        AmbiguousDateError: If the order of day and month cannot be told.
    """
    if cells.dtype == pl.List or not cells.count():
        return None
    cells = values.strip_missing(
        cells.sample(min(len(cells), _MAX_CELL_COUNT), seed=0)
    ).drop_nulls()
    if cells.is_empty():
        return None

    def is_match(time_format: str) -> bool:
        times = parse_sampled_times(cells, TimeConfig(name, time_format))
        return times.count() >= _MIN_MATCHING_FRACTION * len(cells)

    example = cells.sort()[len(cells) // 2]
    if number := re.fullmatch(r"(\d+)(\.\d+)?", example):
        return next(filter(is_match, _FORMATS_BY_DIGIT_COUNT.get(len(number[1]), [])), None)
    # Each file is read alone, so an order that only some files reveal has to be stated.
    if date := re.match(r"\d\d?([/-])\d\d?\1\d{4}", example):
        orders = [date[1].join(parts) for parts in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"))]
        patterns = [order + clock for order in orders for clock in _CLOCK_PATTERNS]
        if len(matches := list(filter(is_match, patterns))) > 1:
            raise AmbiguousDateError(
                f'{name} holds values such as "{example}", which may be day first or month first. '
                f"Use --time-format '{matches[0]}' or --time-format '{matches[-1]}'."
            )
        if matches:
            return matches[0]
    return next(filter(is_match, _TEXT_FORMATS), None) if re.search(r"\d{4}", example) else None


def parse_sampled_times(
    cells: pl.Series, time: TimeConfig, allow_future: bool = False
) -> pl.Series:
    """Return the times in the zone of `time`; null where a cell is missing or invalid."""
    return parse_times(cells, time, "The logs", allow_future).values.dt.convert_time_zone(time.zone)


def is_time_column(name: str, cells: pl.Series) -> bool:
    """Return whether `cells` are dates or times. Digits alone count only under a time's name."""
    if not (_has_time_name(name) or _is_text(cells)):
        return False
    with suppress(FibinetError):
        return infer_time_format(name, cells) is not None
    return True


def infer_time(sample: Sample, options: SchemaOptions) -> TimeConfig | None:
    """Return the time of the sampled events, as `options` state it or else as it is inferred."""
    zone = options.zone or "UTC"
    if options.time_column:
        name = sample.require_column(options.time_column, "--time")
        cells = sample.columns[name]
        if time_format := options.time_format or infer_time_format(name, cells):
            return TimeConfig(name, time_format, zone)
        raise FibinetError(
            f"{name} holds values such as {str(cells.drop_nulls().first())!r}, which match no "
            "known time format. Give it with --time-format, such as %d/%m/%Y %H:%M."
        )
    for name in _rank_candidates(sample):
        cells = sample.columns[name]
        try:
            time_format = options.time_format or infer_time_format(name, cells)
        except AmbiguousDateError:
            if _has_time_name(name):
                raise
            continue
        if time_format:
            times = parse_sampled_times(cells, time := TimeConfig(name, time_format, zone))
            is_complete = times.count() >= _MIN_MATCHING_FRACTION * len(times)
            is_declared = name in sample.types and sample.types[name].is_temporal()
            if is_complete and (_has_time_name(name) or is_declared or _is_chronological(times)):
                return time
    if options.time_format:
        raise FibinetError(
            f"No column has times in the format {options.time_format}. Name it with --time."
        )
    for name in _rank_candidates(sample):
        if set(split_words(name)) <= _TIMESTAMP_WORDS and _has_time_name(name):
            logger.warning(
                "%s is not used as the time. It must be filled in, with times from 1990 until now, "
                'and holds values such as "%s". --time and --time-format state how to read it.',
                name,
                sample.columns[name].drop_nulls().first(),
            )
            break
    return None


def find_date_offset(sample: Sample, time: TimeConfig, times: pl.Series) -> tuple[str, int] | None:
    """Return a column of dates and its UTC offset in hours, if its days differ from `times`."""
    for name, cells in sample.columns.items():
        if (
            name == time.column
            or not 1 < cells.n_unique() <= _MAX_CELL_COUNT
            or not _has_time_name(name)
        ):
            continue
        with suppress(FibinetError):
            if time_format := infer_time_format(name, cells):
                dates = parse_sampled_times(cells, TimeConfig(name, time_format)).dt.date()
                utc_times = times.dt.convert_time_zone("UTC")
                match_counts = {
                    hours: int(((utc_times + timedelta(hours=hours)).dt.date() == dates).sum())
                    for hours in range(-12, 15)
                }
                hours = max(match_counts, key=match_counts.__getitem__)
                gain = match_counts[hours] - int((times.dt.date() == dates).sum())
                if (
                    match_counts[hours] >= _MIN_MATCHING_FRACTION * len(dates)
                    and gain > len(dates) / 50
                ):
                    return name, hours
    return None


def _rank_candidates(sample: Sample) -> list[str]:
    """Order the columns by the hints in their names, and then by their resolution."""
    ranks = {
        name: (bool(words & _PROCESSING_WORDS), not _has_time_name(name), -cells.n_unique())
        for name, cells in sample.columns.items()
        if not (words := set(split_words(name))) & _OTHER_EVENT_WORDS
        and ("id" not in words or _has_time_name(name))
        and cells.dtype != pl.List
    }
    return sorted(ranks, key=ranks.__getitem__)


def _has_time_name(name: str) -> bool:
    return any(w in TIME_WORDS or w.endswith(("time", "stamp")) for w in split_words(name))


def _is_text(cells: pl.Series) -> bool:
    return cells.dtype == pl.String and cells.head(_MAX_CELL_COUNT).str.contains(r"\d[^\d.]").any()


def _is_chronological(times: pl.Series) -> bool:
    """Return whether `times` mostly ascend, and not in the even steps of a row number."""
    steps = np.diff(times.drop_nulls().dt.epoch("us").to_numpy())
    is_ascending = len(steps) and np.mean(steps >= 0) >= _MIN_SORTED_FRACTION
    return bool(is_ascending and np.mean(steps == 1_000_000) < _MIN_SORTED_FRACTION)
