"""Samples logs whose clicks are events of their own, and infers how the two are joined."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta

import polars as pl

from fibinet.config.schema import TIME, TimeConfig, matches_glob, parse_duration
from fibinet.errors import FibinetError
from fibinet.ingestion import values
from fibinet.ingestion.blocks import Cells
from fibinet.ingestion.selection import ColumnSelection, format_names, normalize_name
from fibinet.ingestion.sources import RawFile
from fibinet.scaffold.file_groups import (
    ANY_COLUMNS,
    FileGroup,
    SourceFiles,
    group_files,
    list_group_files,
    select_similar_groups,
)
from fibinet.scaffold.labels import LabelledSample, Setting, create_labels
from fibinet.scaffold.options import EventOptions, SchemaOptions
from fibinet.scaffold.sampling import SAMPLE_FILE_COUNT, Sample, read_sample
from fibinet.scaffold.time_inference import infer_time, is_time_column, parse_sampled_times

_WINDOWS = ("2h", "6h", "12h", "1d")
"""The shortest of these that covers `_MIN_COVERED_FRACTION` of the delays is the default."""
_MIN_COVERED_FRACTION = 0.99
_MAX_DELAY = timedelta(days=1)
_MIN_KEY_GAIN = 1.01
"""A further key must increase the number of distinct combinations by this factor."""
_INDEX, _DELAY = "_index", "_delay"


@dataclass(frozen=True)
class _Streams:
    """The sampled impressions, and the clicks of the same period."""

    impressions: Sample
    clicks: Sample
    notes: list[str]


def sample_event_logs(
    files: Mapping[str, RawFile], options: SchemaOptions, events: EventOptions
) -> LabelledSample:
    """Sample the newest impressions, and label them with their clicks.

    Raises:
        FibinetError: If either kind of event is absent, or if no click matches an impression.
    """
    click_names = [n for n in files if events.click_files and matches_glob(n, events.click_files)]
    click_set = set(click_names)
    other_files = {name: file for name, file in files.items() if name not in click_set}
    if events.click_files and not (click_names and other_files):
        raise FibinetError(
            f"--click-files {events.click_files} matches {len(click_names)} of {len(files)} files, "
            f"but must select only the clicks. The files are {format_names([*files])}."
        )
    required_columns = [events.type_column] if events.type_column else []
    source = group_files(
        other_files, ColumnSelection(required_columns, order=options.columns, survey=True)
    )
    log_names = list_group_files(_select_log_groups(source, options, events))
    streams = _read_streams(files, log_names, click_names, options, events)

    if not (time := infer_time(streams.impressions, options)):
        raise FibinetError("Clicks are joined by time, but no time was found. Name it with --time.")
    has_time = parse_sampled_times(streams.impressions.columns[time.column], time).is_not_null()
    impressions = (
        streams.impressions.filter_rows(has_time) if has_time.any() else streams.impressions
    )
    labels = create_labels(impressions, time, 1, pl.zeros(len(impressions), eager=True))
    click_time = _find_click_time(streams.clicks, time)
    matcher = _Matcher(impressions, labels[TIME], streams.clicks, click_time)
    keys = {
        impressions.require_column(key, "--join-keys"): streams.clicks.require_column(
            click_key, "--join-keys"
        )
        for key, click_key in events.keys.items()
    } or matcher.infer_keys({time.column, *required_columns})
    matches = matcher.match_clicks(keys)
    window = events.window or _infer_window(matches[_DELAY])
    clicked_indices = matches.filter(pl.col(_DELAY) <= parse_duration(window))[_INDEX]
    if clicked_indices.is_empty():
        raise FibinetError(
            f"None of the {len(streams.clicks):,} sampled clicks follows an impression with the "
            f"same {format_names([*keys])} within {window}. "
            "Correct --join-keys or --attribution-window."
        )
    is_clicked = pl.int_range(len(impressions), eager=True).is_in(clicked_indices.implode())
    labels = create_labels(impressions, time, 1, is_clicked)

    reason = _describe_join(events, clicked_indices.n_unique(), len(impressions))
    section = replace(events, keys=keys, window=window).format_section(
        {time.column: click_time.column}
    )
    settings = {"events": Setting(section, reason)}
    notes, read_columns = streams.notes, {click_time.column, *keys.values()}
    if click_names and (unread := [n for n in streams.clicks.columns if n not in read_columns]):
        notes = [*notes, f"Not read from the clicks: {format_names(unread)}."]
    used_columns = {time.column, *filter(None, map(impressions.find_column, required_columns))}
    return LabelledSample(
        source, log_names, impressions, labels, time, settings, used_columns, click_names, notes
    )


def _select_log_groups(
    source: SourceFiles, options: SchemaOptions, events: EventOptions
) -> list[FileGroup]:
    """Return the groups with the type column, or else the largest one that has a time."""
    if not source.groups:
        raise next(iter(source.errors.values()))
    if column := events.type_column:
        if not (groups := [g for g in source.groups if g.preview.find_column(column)]):
            source.groups[0].preview.require_column(column, "--impression-event")
        return groups
    groups = [
        group
        for group in source.groups
        if all(map(group.preview.find_column, events.keys))
        and any(
            normalize_name(name) == normalize_name(options.time_column)
            if options.time_column
            else is_time_column(name, cells)
            for name, cells in group.preview.columns.items()
        )
    ]
    return select_similar_groups(groups or source.groups)


def _read_streams(
    files: Mapping[str, RawFile],
    log_names: list[str],
    click_names: list[str],
    options: SchemaOptions,
    events: EventOptions,
) -> _Streams:
    """Read consecutive files, since a click may be in a later file than its impression."""
    newest_names, clicks = log_names[-SAMPLE_FILE_COUNT:], None
    if click_names:
        count = math.ceil(len(click_names) * len(newest_names) / len(log_names))
        clicks = read_sample(files, click_names[-count:], ANY_COLUMNS, _select_all_rows)

    def read_logs(required_columns: list[str]) -> _Streams:
        selection = ColumnSelection(required_columns, order=options.columns, survey=True)
        sample = read_sample(files, newest_names, selection, lambda c: _select_clicks(c, events))
        sample = replace(sample, is_truncated=sample.is_truncated or newest_names != log_names)
        return _split_by_type(sample, events, clicks)

    required_columns = [events.type_column] if events.type_column else []
    streams = read_logs(required_columns)
    # A list of items is detected by the columns that it shares with the clicks.
    if any(cells.dtype == pl.List and "." in n for n, cells in streams.impressions.columns.items()):
        click_columns = [n for n, cells in streams.clicks.columns.items() if cells.count()]
        return read_logs([*required_columns, *(events.keys or click_columns)])
    return streams


def _select_all_rows(cells: Cells) -> pl.Series:
    return pl.repeat(True, len(cells.lines), eager=True)


def _select_clicks(cells: Cells, events: EventOptions) -> pl.Series:
    for name, series in cells.columns.items():
        if events.click and normalize_name(name) == normalize_name(events.type_column or ""):
            return _parse_types(series) == _parse_types(pl.Series([events.click])).item()
    return ~_select_all_rows(cells)


def _parse_types(cells: pl.Series) -> pl.Series:
    return values.parse_categories(cells).values.fill_null("").str.to_lowercase()


def _split_by_type(sample: Sample, events: EventOptions, clicks: Sample | None) -> _Streams:
    if not events.type_column:
        assert clicks is not None
        return _Streams(sample, clicks, [])
    column = sample.require_column(events.type_column, "--impression-event")
    types = _parse_types(sample.columns[column])
    all_types = types.unique().sort().to_list()
    other_types = set(all_types)

    def select_type(value: str | None, option: str) -> Sample:
        if (value := _parse_types(pl.Series([value])).item()) not in all_types:
            raise FibinetError(
                f'{option}: {column} is never "{value}". It is {format_names(all_types)}.'
            )
        other_types.discard(value)
        return sample.filter_rows(types == value)

    impressions = select_type(events.impression, "--impression-event")
    clicks = select_type(events.click, "--click-event") if clicks is None else clicks
    note = (
        f"Not read: the rows whose {column} is {format_names(sorted(other_types))}. "
        "`events.outcomes` can join them to their impressions."
    )
    return _Streams(impressions, clicks, [note] if other_types else [])


def _find_click_time(clicks: Sample, time: TimeConfig) -> TimeConfig:
    """Return the clicks' time, which may have another name than the impressions'."""
    for name in sorted(clicks.columns, key=lambda name: name != clicks.find_column(time.column)):
        cells, click_time = clicks.columns[name], replace(time, column=name)
        if (
            cells.dtype != pl.List
            and parse_sampled_times(cells, click_time).count() > len(cells) / 2
        ):
            return click_time
    raise FibinetError(
        f"The clicks have no time in the format of the impressions' {time.column}, {time.format}. "
        f"They have: {format_names([*clicks.columns])}. If the impressions have another time "
        "column, name it with --time."
    )


class _Matcher:
    """Joins sampled clicks to sampled impressions."""

    def __init__(
        self, impressions: Sample, times: pl.Series, clicks: Sample, click_time: TimeConfig
    ) -> None:
        self._impressions, self._times, self._clicks = impressions, times, clicks
        self._click_times = parse_sampled_times(clicks.columns[click_time.column], click_time)

    def match_clicks(self, keys: Mapping[str, str]) -> pl.DataFrame:
        """Return the `_INDEX` of the latest impression before each click, and the `_DELAY`."""
        impressions = _select_keys(self._impressions, [*keys]).with_columns(start=self._times)
        clicks = _select_keys(self._clicks, [*keys.values()]).with_columns(end=self._click_times)
        return (
            clicks.drop_nulls()
            .sort("end")
            .join_asof(
                impressions.with_row_index(_INDEX).drop_nulls().sort("start"),
                left_on="end",
                right_on="start",
                by=clicks.columns[:-1],
                check_sortedness=False,
            )
            .select(_INDEX, (pl.col("end") - pl.col("start")).alias(_DELAY))
            .drop_nulls()
        )

    def infer_keys(self, excluded_columns: set[str]) -> dict[str, str]:
        """Return the fewest shared columns that identify an impression as well as all of them."""
        candidates = {
            name: click_name
            for name, cells in self._impressions.columns.items()
            if name not in excluded_columns
            and (click_name := self._clicks.find_column(name))
            and cells.dtype != pl.List
            and cells.count() > len(cells) / 2
            and _can_be_key(name, self._clicks.columns[click_name])
        }
        keys, distinct_count, match_count = dict[str, str](), 1, 0
        for name in sorted(candidates, key=lambda n: -self._impressions.columns[n].n_unique()):
            new_keys = keys | {name: candidates[name]}
            new_distinct_count = _select_keys(self._impressions, [*new_keys]).n_unique()
            if new_distinct_count >= _MIN_KEY_GAIN * distinct_count:
                new_match_count = int((self.match_clicks(new_keys)[_DELAY] <= _MAX_DELAY).sum())
                if new_match_count > 0.01 * match_count:
                    keys, distinct_count, match_count = (
                        new_keys,
                        new_distinct_count,
                        new_match_count,
                    )
        if not keys:
            raise FibinetError(
                "No column has the same name and values in the clicks and in the impressions. The "
                f"clicks have: {format_names([*self._clicks.columns])}. Name the columns with "
                "--join-keys, as IMPRESSION_COLUMN=CLICK_COLUMN where the names differ."
            )
        return keys


def _select_keys(sample: Sample, names: list[str]) -> pl.DataFrame:
    return pl.DataFrame({f"key_{i}": sample.parse_categories(name) for i, name in enumerate(names)})


def _can_be_key(name: str, cells: pl.Series) -> bool:
    """Exclude a column that most clicks lack, a time, and the clicks' own sequence number."""
    if cells.dtype == pl.List or cells.count() < 0.9 * len(cells) or is_time_column(name, cells):
        return False
    steps = cells.cast(pl.Int64, strict=False).diff().drop_nulls()
    return (steps == 1).sum() < 0.9 * len(cells)


def _infer_window(delays: pl.Series) -> str:
    delays = delays.filter(delays <= _MAX_DELAY)
    return next(
        window
        for window in _WINDOWS
        if (delays <= parse_duration(window)).sum() >= _MIN_COVERED_FRACTION * len(delays)
    )


def _describe_join(events: EventOptions, click_count: int, impression_count: int) -> str:
    sentences = [f"{click_count:,} of {impression_count:,} sampled impressions have a click."]
    if not events.keys:
        sentences.append("The keys are inferred.")
    if not events.window:
        sentences.append(f"The window covers {_MIN_COVERED_FRACTION:.0%} of the delays up to 1d.")
    return " ".join(sentences)
