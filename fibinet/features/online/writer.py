"""Brings the online store to each key's current value, writing only the keys that changed.

Feast's own materialization copies a window of time, which misses a corrected day and a key that
is gone. Here the current values are compared with a local *record* of what was last written:

    work/online/TABLE/token                 the token that the store holds if the record is valid
    work/online/TABLE/LAYOUT/VIEW.parquet   each key ever written, with its last value
"""

import json
import sqlite3
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from feast import FeatureView, RepoConfig
from feast.infra.online_stores.helpers import get_online_store_from_config
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import FloatList, StringList, Value

from fibinet import sql
from fibinet.config.schema import TIME
from fibinet.console import track_progress
from fibinet.features.join import get_availability_columns, quote_timestamp, select_latest_rows
from fibinet.features.online import StoreError
from fibinet.features.online.layout import (
    FEATURE_NAME,
    KEY_SEPARATOR,
    MARKER_KEY,
    TOKEN_KEY,
    Marker,
    create_entity_key,
    create_packed_view,
    fingerprint_store,
)
from fibinet.features.online.readers import create_reader
from fibinet.features.online.readers.sqlite import get_database_path
from fibinet.features.online.state import OnlineState
from fibinet.features.views import View
from fibinet.filesystem import remove_path, replace_atomically, write_text

_ROWS_PER_WRITE = 20_000
_LAYOUT_NAMES = ("packed", "plain")
_UNLIMITED_TTL_SECONDS = 100 * 365 * 86_400
_IS_WRITTEN = "_is_written"
"""A record's column. It is false for a key whose value in the store is unknown."""

type _FeastRow = tuple[EntityKey, dict[str, Value], datetime, None]


@dataclass(frozen=True)
class TableUpdate:
    """What to write for one schema.

    Attributes:
        views: The schema's views.
        plain_views: Feast's registered view for each of `views`, or none to skip the plain layout.
        record_directory: The record's directory, whose name is that of the packed table.
        cutoff: Only values that were available by this instant are written.
        watermark: The instant until which the values reflect the logs.
    """

    views: Sequence[View]
    plain_views: Sequence[FeatureView]
    record_directory: Path
    cutoff: datetime
    watermark: datetime | None


@dataclass(frozen=True)
class _Destination:
    """One view in one layout: its table, its record, and how a row is selected and converted."""

    table: FeatureView
    record_path: Path
    columns: str
    convert_row: Callable[[Sequence[Any]], _FeastRow]


class OnlineWriter:
    """Writes packed tables and plain views through Feast's online store."""

    def __init__(self, connection: sql.Connection, config: RepoConfig) -> None:
        self._connection, self._config = connection, config
        self._store = get_online_store_from_config(config.online_store)

    def drop_table(self, record_directory: Path) -> None:
        """Delete a packed table and its record."""
        view = create_packed_view(record_directory.name)
        self._store.update(self._config, [view], [], [], [], partial=True)
        remove_path(record_directory)

    def write_table(self, update: TableUpdate) -> int:
        """Refresh one schema's features, and return the number of packed rows written."""
        directory = update.record_directory
        packed_view = create_packed_view(directory.name)
        self._create_table(packed_view)
        reader = create_reader(self._config, directory.name)
        stored_token, stored_marker = json.loads(reader.read_values([TOKEN_KEY, MARKER_KEY]))
        marker = Marker.from_dict(stored_marker) if stored_marker else None

        config, ttl_seconds = self._config, getattr(self._config.online_store, "key_ttl_seconds", 0)
        had_ttl = bool(marker and marker.expires_at)
        if had_ttl and not ttl_seconds:  # Writing a key without a TTL would keep its earlier TTL.
            config = config.model_copy(deep=True)
            config.online_store.key_ttl_seconds = _UNLIMITED_TTL_SECONDS
        token_path = directory / "token"
        is_record_valid = token_path.exists() and token_path.read_text() == stored_token
        if ttl_seconds or had_ttl or not is_record_valid:
            self._invalidate_record(update.views, directory)
        if not update.plain_views:  # Another schema may overwrite the plain views.
            remove_path(directory / "plain")

        started_at, token = datetime.now(UTC), uuid.uuid4().hex
        self._write_json(config, packed_view, TOKEN_KEY, token)
        write_text(token_path, token)
        row_count = sum(
            self._write_view(config, update, packed_view, index)
            for index in range(len(update.views))
        )
        if json.loads(reader.read_values([TOKEN_KEY])) != [token]:
            raise StoreError(
                "The online store lost rows while they were being written: it was restarted or "
                "flushed, or online_store.key_ttl_seconds is shorter than the write."
            )
        marker = Marker(
            watermark=update.watermark.timestamp() if update.watermark else 0,
            refreshed_at=started_at.timestamp(),
            expires_at=started_at.timestamp() + ttl_seconds if ttl_seconds else None,
        )
        self._write_json(config, packed_view, MARKER_KEY, marker.to_dict())
        OnlineState(
            refreshed_at=started_at,
            watermark=update.watermark,
            store_fingerprint=fingerprint_store(self._config),
        ).save(directory)
        return row_count

    def _create_table(self, packed_view: FeatureView) -> None:
        self._store.update(self._config, [], [packed_view], [], [], partial=True)
        if self._config.online_store.type == "sqlite":
            with closing(sqlite3.connect(get_database_path(self._config))) as database:
                database.execute("PRAGMA journal_mode = WAL")  # Reads continue during writes.

    def _invalidate_record(self, views: Sequence[View], directory: Path) -> None:
        """Mark every recorded key as unknown, so that it is rewritten, or cleared if it is gone."""
        for layout in _LAYOUT_NAMES:
            for view in views:
                # Earlier releases kept the record one level deeper, in a directory per token.
                if paths := list(directory.glob(f"**/{layout}/{view.path.name}")):
                    keys = sql.quote_identifiers(view.keys)
                    query = f"""
                        SELECT DISTINCT {keys}, false AS {_IS_WRITTEN}
                        FROM {sql.scan_parquet(*paths)}
                    """
                    self._write_record(directory / layout / view.path.name, query)
        for path in directory.glob("*/"):
            if path.name not in _LAYOUT_NAMES:
                remove_path(path)

    def _write_view(
        self, config: RepoConfig, update: TableUpdate, packed_view: FeatureView, index: int
    ) -> int:
        """Write `update.views[index]` in each layout, and return the number of packed rows."""
        view, directory = update.views[index], update.record_directory
        _, start_column = get_availability_columns(view.kind)
        available_rows = f"""(
            FROM {sql.scan_parquet(view.path)}
            WHERE {start_column} <= {quote_timestamp(update.cutoff)}
        )"""
        self._connection.execute(f"""
            CREATE OR REPLACE TEMP TABLE current_rows AS
            SELECT {sql.quote_identifiers([*view.keys, TIME, *view.feature_names])}
            FROM {select_latest_rows(available_rows, view.keys, [start_column])}
        """)
        packed = _Destination(
            table=packed_view,
            record_path=directory / "packed" / view.path.name,
            columns=_format_packed_columns(view),
            convert_row=partial(_convert_packed_row, packed_view.name),
        )
        row_count = self._write_changes(config, view, packed)
        if update.plain_views:
            if view.ttl:  # Feast returns an expired value, and only flags it.
                expiry = quote_timestamp(update.cutoff - view.ttl)
                self._connection.execute(f"DELETE FROM current_rows WHERE {TIME} < {expiry}")
            plain = _Destination(
                table=update.plain_views[index],
                record_path=directory / "plain" / view.path.name,
                columns=sql.quote_identifiers([*view.keys, *view.feature_names]),
                convert_row=partial(_convert_plain_row, view),
            )
            self._write_changes(config, view, plain)
        return row_count

    def _write_changes(self, config: RepoConfig, view: View, destination: _Destination) -> int:
        """Make the destination equal to the table `current_rows`, and count the changed keys."""
        keys, record_path = sql.quote_identifiers(view.keys), destination.record_path
        recorded_rows = f"(SELECT *, true AS {_IS_WRITTEN} FROM current_rows LIMIT 0)"
        if record_path.exists():
            recorded_rows = (
                f"({recorded_rows} UNION ALL BY NAME FROM {sql.scan_parquet(record_path)})"
            )
        # A key that is gone gets a row of NULLs. It stays in the record, because a store that is
        # restored from an older snapshot may hold its value again.
        target_rows = f"""(
            FROM current_rows UNION ALL BY NAME
            SELECT {keys} FROM {recorded_rows} ANTI JOIN current_rows USING ({keys})
        )"""
        self._connection.execute(f"""
            CREATE OR REPLACE TEMP TABLE changes AS FROM {target_rows}
            EXCEPT SELECT * EXCLUDE ({_IS_WRITTEN}) FROM {recorded_rows} WHERE {_IS_WRITTEN}
        """)
        change_count: int = self._connection.sql("SELECT count(*) FROM changes").fetchall()[0][0]
        if not change_count:
            return 0
        # Record the changed keys as unknown before writing, so that a run after a crash rewrites
        # them.
        pending_record = f"""
            (FROM {recorded_rows} ANTI JOIN changes USING ({keys}))
            UNION ALL BY NAME SELECT {keys}, false AS {_IS_WRITTEN} FROM changes
        """
        self._write_record(record_path, pending_record)
        self._connection.execute(
            f"SELECT {destination.columns}, epoch({TIME}) FROM changes ORDER BY {keys}"
        )
        with track_progress(None, f"Materializing {view.name}", "keys", total=change_count) as bar:
            while rows := self._connection.fetchmany(_ROWS_PER_WRITE):
                feast_rows: list[Any] = list(map(destination.convert_row, rows))
                self._store.online_write_batch(config, destination.table, feast_rows, None)
                bar.update(len(rows))
        final_record = f"""
            SELECT *, true AS {_IS_WRITTEN} FROM (
                FROM current_rows UNION ALL BY NAME
                SELECT {keys} FROM {sql.scan_parquet(record_path)}
                ANTI JOIN current_rows USING ({keys})
            )
        """
        self._write_record(record_path, final_record)
        return change_count

    def _write_record(self, path: Path, query: str) -> None:
        with replace_atomically(path) as temp_path:
            sql.write_parquet(self._connection, query, temp_path)

    def _write_json(self, config: RepoConfig, table: FeatureView, key: str, value: object) -> None:
        row: Any = _convert_packed_row(table.name, (key, json.dumps(value), None))
        self._store.online_write_batch(config, table, [row], None)


def _format_packed_columns(view: View) -> str:
    """Return SQL for a packed row's key and its JSON value."""
    separator, view_name = sql.quote_literal(KEY_SEPARATOR), sql.quote_literal(view.name)
    key = f"concat_ws({separator}, {view_name}, {sql.quote_identifiers(view.keys)})"
    features = ", ".join(
        sql.quote_identifier(feature.name)
        + ("::DOUBLE" if feature.value_type in ("number", "moment") else "")
        for feature in view.features
    )
    value = f"json_array(epoch({TIME}), {features})::VARCHAR"
    return f"{key}, CASE WHEN {TIME} IS NULL THEN 'null' ELSE {value} END"


def _convert_packed_row(table_name: str, row: Sequence[Any]) -> _FeastRow:
    key, value, seconds = row
    values = {FEATURE_NAME: Value(bytes_val=value.encode())}
    return create_entity_key([table_name], [key]), values, _convert_time(seconds), None


def _convert_plain_row(view: View, row: Sequence[Any]) -> _FeastRow:
    key_count = len(view.keys)
    entity_key = create_entity_key(list(view.keys), list(row[:key_count]))
    values = {
        feature.name: _convert_value(value)
        for feature, value in zip(view.features, row[key_count:-1], strict=True)
    }
    return entity_key, values, _convert_time(row[-1]), None


def _convert_value(value: str | float | list[Any] | None) -> Value:
    if value is None:
        return Value()
    if isinstance(value, list) and value and isinstance(value[0], float):
        return Value(float_list_val=FloatList(val=value))
    if isinstance(value, list):
        return Value(string_list_val=StringList(val=value))
    return Value(string_val=value) if isinstance(value, str) else Value(double_val=value)


def _convert_time(seconds: float | None) -> datetime:
    return datetime.fromtimestamp(seconds or 0, UTC)
