"""Merges the snapshots of a side table into one view that holds each version of each key.

A snapshot adds only the rows that changed, so a key that it omits keeps its last values. Each
version has three timestamps:

    TIME           its event time: the table's own time, or else the snapshot's delivery
    DELIVERED_AT   the snapshot's delivery
    AVAILABLE_AT   from when a refresh serves it; NULL if a newer version was available by then
"""

from collections.abc import Sequence
from pathlib import Path

from fibinet import sql
from fibinet.config.schema import FILE, LINE, TIME
from fibinet.console import track_progress
from fibinet.features.availability import Snapshot
from fibinet.features.join import quote_timestamp, select_latest_rows
from fibinet.features.views import AVAILABLE_AT, DELIVERED_AT, View

_SQL_TYPES = {"category": "VARCHAR", "number": "DOUBLE", "list": "VARCHAR[]", "vector": "FLOAT[]"}


def write_table_view(
    connection: sql.Connection,
    view: View,
    snapshots: Sequence[Snapshot],
    *,
    is_dated: bool,
    previous_path: Path | None,
) -> None:
    """Write `view.path`.

    Args:
        connection: The database for temporary tables.
        view: The side table's view.
        snapshots: The snapshots to merge, oldest first.
        is_dated: Whether the table has a time column of its own.
        previous_path: A view that already holds all snapshots before these.
    """
    key = sql.quote_identifiers(view.keys)
    feature_columns = ", ".join(
        f"{sql.quote_identifier(feature.name)} {_SQL_TYPES[feature.value_type]}"
        for feature in view.features
    )
    connection.execute(f"""
        CREATE OR REPLACE TEMP TABLE versions (
            {key} VARCHAR, {TIME} TIMESTAMPTZ, {DELIVERED_AT} TIMESTAMPTZ,
            {AVAILABLE_AT} TIMESTAMPTZ, {feature_columns}
        )
    """)
    if previous_path:
        connection.execute(f"INSERT INTO versions FROM {sql.scan_parquet(previous_path)}")
    for snapshot in track_progress(snapshots, f"Merging {view.name}", "snapshots"):
        _merge_snapshot(connection, view, snapshot, is_dated)
    query = f"""
        SELECT * REPLACE (
            CASE WHEN {AVAILABLE_AT} < coalesce(min({AVAILABLE_AT}) OVER newer, 'infinity')
            THEN {AVAILABLE_AT} END AS {AVAILABLE_AT}
        )
        FROM versions
        WINDOW newer AS (
            PARTITION BY {key} ORDER BY {TIME} DESC, {DELIVERED_AT} DESC
            ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        )
        ORDER BY {key}, {TIME}, {DELIVERED_AT}
    """
    sql.write_parquet(connection, query, view.path)
    connection.execute("DROP TABLE versions")


def _merge_snapshot(
    connection: sql.Connection, view: View, snapshot: Snapshot, is_dated: bool
) -> None:
    """Insert the snapshot's new and changed rows into the table `versions`."""
    identity = [*view.keys, TIME] if is_dated else list(view.keys)
    columns = sql.quote_identifiers([*identity, *view.feature_names])
    delivered_at = quote_timestamp(snapshot.available_at)
    keyed_rows = f"""(
        FROM {sql.scan_parquet(*snapshot.parts)}
        WHERE {sql.quote_identifiers(view.keys)} IS NOT NULL
    )"""
    connection.execute(f"""
        CREATE OR REPLACE TEMP TABLE changes AS
        SELECT {columns} FROM {select_latest_rows(keyed_rows, identity, [FILE, LINE])}
        EXCEPT SELECT {columns} FROM {select_latest_rows("versions", identity, [DELIVERED_AT])}
    """)
    # Of two snapshots that became available at the same instant, only the later was ever served.
    same_identity = " AND ".join(
        f"versions.{column} = changes.{column}" for column in map(sql.quote_identifier, identity)
    )
    connection.execute(f"""
        DELETE FROM versions USING changes
        WHERE {same_identity} AND {DELIVERED_AT} = {delivered_at}
    """)
    if is_dated:
        # A row that is dated before the previous delivery arrived late, or is a correction.
        is_late = f"{TIME} <= {quote_timestamp(snapshot.previous_delivery_at)}"
        times = f"CASE WHEN {is_late} THEN {delivered_at} ELSE {TIME} END AS {AVAILABLE_AT}"
    else:
        times = f"{delivered_at} AS {TIME}, {delivered_at} AS {AVAILABLE_AT}"
    connection.execute(f"""
        INSERT INTO versions BY NAME
        SELECT *, {delivered_at} AS {DELIVERED_AT}, {times} FROM changes
    """)
