"""Builds the files behind the feature views, reusing whatever the previous build still covers."""

import shutil
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date, datetime, timedelta
from itertools import takewhile
from pathlib import Path

import polars as pl

from fibinet import sql
from fibinet.config.schema import TIME, Schema
from fibinet.console import format_count, track_progress
from fibinet.features.availability import list_delivery_times, list_refreshes, list_snapshots
from fibinet.features.history import create_calendar, write_history_view
from fibinet.features.join import HISTORY_TIME, REFRESHES_FILE_NAME, TABLE_TIME, join_features
from fibinet.features.manifest import FeatureManifest, read_manifest
from fibinet.features.tables import write_table_view
from fibinet.features.views import list_history_views, list_table_views
from fibinet.filesystem import replace_atomically
from fibinet.hashing import compute_fingerprint, hash_code
from fibinet.ingestion.days import get_day_end, get_day_start
from fibinet.ingestion.partitions import UNDATED, Partitions
from fibinet.ingestion.times import TIMESTAMP_DTYPE, UNDATED_TIMESTAMP
from fibinet.resources import Resources

_DATE_ONLY_OFFSET = timedelta(hours=12)
"""An impression that has a date but no time of day gets the refresh that was current at noon."""

type _TimedInput = tuple[datetime, object]
"""An input of the join, and the instant from which impressions can depend on it."""


def build_features(
    partitions: Partitions, schema: Schema, directory: Path, resources: Resources
) -> str:
    """Bring `directory` up to date with `partitions`, and return a summary of the work done."""
    view_count = format_count(len(schema.tables) + len(schema.history), "feature view")
    refreshes = _create_refresh_table(partitions, schema)
    manifest = _create_manifest(partitions, schema, refreshes)
    previous = read_manifest(directory, schema)
    if previous == manifest:
        return f"{view_count} up to date."
    if previous and previous.code_fingerprint != manifest.code_fingerprint:
        previous = None

    with replace_atomically(directory) as temp_directory, sql.connect(resources) as connection:
        manifest.save(temp_directory)
        refreshes.write_parquet(temp_directory / REFRESHES_FILE_NAME)
        for view in list_table_views(schema, temp_directory):
            previous_path = directory / view.path.name
            reused = previous.snapshots[view.name] if previous else []
            if reused != manifest.snapshots[view.name][: len(reused)]:
                reused = []
            new_snapshots = list_snapshots(partitions, view.name)[len(reused) :]
            if reused and not new_snapshots:
                shutil.copyfile(previous_path, view.path)
            else:
                write_table_view(
                    connection,
                    view,
                    new_snapshots,
                    is_dated=schema.tables[view.name].time is not None,
                    previous_path=previous_path if reused else None,
                )
        if not schema.history:
            return f"Built {view_count}."
        reused_count = _count_common_days(previous.history_days if previous else {}, manifest)
        _build_history(connection, partitions, schema, reused_count, directory, temp_directory)
    day_count = format_count(len(manifest.history_days) - reused_count, "day")
    return f"Built {view_count}, with the history of {day_count}."


def fingerprint_day_inputs(directory: Path) -> dict[str, str]:
    """Return, for each day, a fingerprint of all that its impressions' features depend on."""
    manifest = read_manifest(directory)
    return manifest.join_days if manifest else {}


def _build_history(
    connection: sql.Connection,
    partitions: Partitions,
    schema: Schema,
    reused_count: int,
    previous_directory: Path,
    directory: Path,
) -> None:
    """Write each history view, copying the first `reused_count` days from the previous build."""
    days = _list_complete_days(partitions, schema)
    new_days = days[reused_count:]
    if new_days and (parts := partitions.select_days(str(new_days[0]), str(days[-1])).list_parts()):
        rows = sql.scan_parquet(*parts)
    else:
        rows = f"(FROM {sql.scan_parquet(partitions.list_parts()[0])} LIMIT 0)"
    table_fields = _list_table_fields_in_history(schema)
    rows = join_features(rows, schema, directory, field_names=table_fields)
    # The join runs once for all views, whereas a plain scan is cheaper to repeat than to store.
    connection.execute(
        f"CREATE TEMP {'TABLE' if table_fields else 'VIEW'} impressions AS FROM {rows}"
    )
    # Without a complete day, a placeholder day yields empty files that have the views' columns.
    calendar = create_calendar(schema, days or [UNDATED_TIMESTAMP.date()])
    connection.register("calendar", calendar)
    day_indexes = range(reused_count, len(calendar))
    for view in track_progress(list_history_views(schema, directory), "History", "views"):
        write_history_view(connection, view, schema, day_indexes, previous_directory)


def _list_table_fields_in_history(schema: Schema) -> set[str]:
    """Return the side tables' fields that a history has as a key or as its `recent` field."""
    names = {key for history in schema.history.values() for key in history.keys}
    names |= {history.recent.field for history in schema.history.values() if history.recent}
    return names - schema.fields.keys()


def _list_complete_days(partitions: Partitions, schema: Schema) -> list[date]:
    """Return each calendar day from the first with impressions to the last that is complete."""
    first_day = min(partitions.count_rows_by_day(), default=None)
    if not (first_day and (last_day := partitions.get_last_complete_day(schema))):
        return []
    return pl.date_range(date.fromisoformat(first_day), last_day, eager=True).to_list()


def _create_refresh_table(partitions: Partitions, schema: Schema) -> pl.DataFrame:
    """Return the contents of `REFRESHES_FILE_NAME`."""
    rows = []
    if schema.time and schema.has_views and (days := list(partitions.count_rows_by_day())):
        zone = schema.time.zone
        start = get_day_start(date.fromisoformat(days[0]), zone)
        end = max(get_day_end(date.fromisoformat(days[-1]), zone), partitions.watermark or start)
        offset = _DATE_ONLY_OFFSET if _has_dates_only(partitions, days, zone) else timedelta()
        rows = [
            (refresh.time - offset, refresh.time, refresh.watermark)
            for refresh in list_refreshes(partitions, start, end)
        ]
    columns = dict.fromkeys([TIME, TABLE_TIME, HISTORY_TIME], TIMESTAMP_DTYPE)
    return pl.DataFrame(rows, columns, orient="row")


def _has_dates_only(partitions: Partitions, days: Sequence[str], zone: str) -> bool:
    """Return whether all impressions of the last two days have the time of their day's start."""
    for day in days[-2:]:
        day_start = get_day_start(date.fromisoformat(day), zone)
        for part in partitions.list_parts(day=day):
            if (pl.read_parquet(part, columns=[TIME], glob=False)[TIME] != day_start).any():
                return False
    return True


def _create_manifest(
    partitions: Partitions, schema: Schema, refreshes: pl.DataFrame
) -> FeatureManifest:
    code_fingerprint = hash_code("features")
    seed = [schema.fingerprint(), code_fingerprint]
    timed_inputs: list[_TimedInput] = [(row[0], str(row)) for row in refreshes.iter_rows()]
    snapshot_fingerprints: dict[str, list[str]] = {name: [] for name in schema.tables}
    for name, table in schema.tables.items():
        for snapshot in list_snapshots(partitions, name):
            start = snapshot.previous_delivery_at if table.time else snapshot.available_at
            times = str(start), str(snapshot.available_at)
            fingerprint = compute_fingerprint([name, times, snapshot.checksums])
            snapshot_fingerprints[name].append(fingerprint)
            timed_inputs.append((start, fingerprint))

    parts_by_day = defaultdict[str, list[str]](list)
    for part in partitions.list_parts():
        parts_by_day[part.parent.name].append(part.stem)
    complete_days = _list_complete_days(partitions, schema) if schema.history else []
    return FeatureManifest(
        schema_fingerprint=schema.fingerprint(),
        code_fingerprint=code_fingerprint,
        partitions_fingerprint=partitions.fingerprint(),
        watermark=partitions.watermark,
        last_delivery_at=list_delivery_times(partitions)[-1],
        snapshots=snapshot_fingerprints,
        history_days=_chain_fingerprints(
            seed,
            schema,
            {str(day): parts_by_day.get(str(day), []) for day in complete_days},
            timed_inputs if _list_table_fields_in_history(schema) else [],
        ),
        join_days=_chain_fingerprints(seed, schema, parts_by_day, timed_inputs),
    )


def _chain_fingerprints(
    seed: object,
    schema: Schema,
    parts_by_day: Mapping[str, list[str]],
    timed_inputs: Sequence[_TimedInput],
) -> dict[str, str]:
    """Return for each day a hash of `seed`, and of the parts and inputs until that day's end."""
    timed_inputs = sorted(timed_inputs)
    fingerprints, fingerprint, start_index = {}, compute_fingerprint(seed), 0
    for day, parts in parts_by_day.items():
        end_index = len(timed_inputs)
        if schema.time and day != UNDATED:
            day_end = get_day_end(date.fromisoformat(day), schema.time.zone)
            end_index = bisect_left(timed_inputs, day_end, key=lambda item: item[0])
        inputs = [value for _, value in timed_inputs[start_index:end_index]]
        fingerprints[day] = fingerprint = compute_fingerprint([fingerprint, day, parts, inputs])
        start_index = end_index
    return fingerprints


def _count_common_days(previous_days: Mapping[str, str], manifest: FeatureManifest) -> int:
    pairs = zip(previous_days.values(), manifest.history_days.values(), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
