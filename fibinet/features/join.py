"""The point-in-time join. The training set, `predict` and the promotion gate all use it.

The functions here build SQL. An argument named `rows` or `source` is a table expression.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from fibinet import sql
from fibinet.config.schema import TIME, Schema
from fibinet.features.manifest import read_manifest
from fibinet.features.views import AVAILABLE_AT, ViewKind, list_views, select_views

REFRESHES_FILE_NAME = "_refreshes.parquet"
"""Has a row for each refresh: `TIME`, from which impressions get it, and the two lookup times."""
TABLE_TIME, HISTORY_TIME = "_table_time", "_history_time"
"""The lookup times: the instants as of which an impression reads side tables and history."""


@dataclass(frozen=True)
class AsOfJoin:
    """Adds the features of the last row of `source` that starts at or before `lookup_column`.

    Attributes:
        source: A table expression with the keys, the features, `start_column` and `TIME`.
        keys: The columns that must be equal in the impression and in `source`.
        feature_names: The columns to add.
        lookup_column: The impression's column with the instant to look up.
        start_column: The column of `source` with the instant from which a row holds.
        ttl: The features are NULL if `TIME` is more than this before the impression.
    """

    source: str
    keys: tuple[str, ...]
    feature_names: tuple[str, ...]
    lookup_column: str
    start_column: str = TIME
    ttl: timedelta | None = None


def get_availability_columns(kind: ViewKind) -> tuple[str, str]:
    """Return the `lookup_column` and `start_column` that join a view by availability time."""
    return (TABLE_TIME, AVAILABLE_AT) if kind == "table" else (HISTORY_TIME, TIME)


def join_features(
    rows: str,
    schema: Schema,
    directory: Path,
    *,
    field_names: Collection[str] | None = None,
    is_serving: bool = False,
) -> str:
    """Return a table expression that adds to each row the features that a server had at its time.

    Each row comes out exactly once, in no particular order.

    Args:
        rows: Impressions, with the column `TIME` and the views' keys.
        schema: The schema that `directory` was built for.
        directory: The output directory of `build_features`.
        field_names: If given, only the views that these fields need are joined.
        is_serving: Give rows at or after the watermark the values of the online store. This
            depends on the wall clock, so it is not for training.
    """
    joins = [
        AsOfJoin(
            sql.scan_parquet(view.path),
            view.keys,
            view.feature_names,
            *get_availability_columns(view.kind),
            ttl=view.ttl,
        )
        for view in select_views(list_views(schema, directory), field_names)
    ]
    if not joins:
        return rows
    joined_rows = join_as_of(add_lookup_times(rows, directory, is_serving=is_serving), joins)
    return f"(SELECT * EXCLUDE ({TABLE_TIME}, {HISTORY_TIME}) FROM {joined_rows})"


def add_lookup_times(rows: str, directory: Path, *, is_serving: bool = False) -> str:
    """Add the lookup times of each row's last refresh. See `join_features` for the arguments."""
    time = f"impression.{TIME}"
    # `least` ignores NULL, so a row before the first refresh is looked up at its own time.
    table_time = f"least(refresh.{TABLE_TIME}, {time})"
    history_time = f"coalesce(refresh.{HISTORY_TIME}, {time})"
    if is_serving and (manifest := read_manifest(directory)) and manifest.watermark:
        watermark, last_delivery_at, now = map(
            quote_timestamp, (manifest.watermark, manifest.last_delivery_at, datetime.now(UTC))
        )
        online_time = f"greatest(least({time}, {now}), {last_delivery_at})"
        table_time = f"if({time} >= {watermark}, {online_time}, {table_time})"
        history_time = f"if({time} >= {watermark}, {watermark}, {history_time})"
    return f"""(
        SELECT impression.*, {table_time} AS {TABLE_TIME}, {history_time} AS {HISTORY_TIME}
        FROM (FROM {rows}) impression
        ASOF LEFT JOIN {sql.scan_parquet(directory / REFRESHES_FILE_NAME)} refresh
        ON {time} >= refresh.{TIME}
    )"""


def join_as_of(rows: str, joins: Sequence[AsOfJoin], time_column: str = TIME) -> str:
    """Apply `joins` in order. A join's key may be a feature that an earlier join added.

    Each row comes out exactly once, in no particular order. TTLs count back from `time_column`.
    """
    # An ASOF join sorts both inputs, so it runs on the distinct lookups, which are fewer and
    # narrower than the rows, and a hash join distributes its result.
    tables, added_names = [f"_rows0 AS MATERIALIZED (FROM {rows})"], set[str]()
    base_table = joined_rows = "_rows0"
    for index, join in enumerate(joins, 1):
        if not added_names.isdisjoint(join.keys):
            tables.append(f"_rows{index} AS MATERIALIZED (FROM {joined_rows})")
            base_table = joined_rows = f"_rows{index}"
            added_names.clear()
        added_names.update(join.feature_names)
        columns = [*map(sql.quote_identifier, (*join.keys, join.lookup_column))]
        lookups = f"_lookups{index}"
        tables.append(
            f"{lookups} AS MATERIALIZED (SELECT DISTINCT {', '.join(columns)} FROM {base_table})"
        )
        is_fresh = "true"
        if join.ttl:
            age = f"epoch(impression.{sql.quote_identifier(time_column)}) - version._event_seconds"
            is_fresh = f"{age} <= {join.ttl.total_seconds()}"
        features = ", ".join(
            f"CASE WHEN {is_fresh} THEN version.{name} END AS {name}"
            for name in map(sql.quote_identifier, join.feature_names)
        )
        joined_rows = f"""(
            SELECT impression.*, {features}
            FROM {joined_rows} impression LEFT JOIN {_resolve_lookups(join, lookups)} version
            ON {" AND ".join(f"impression.{column} = version.{column}" for column in columns)}
        )"""
    return f"(WITH {', '.join(tables)} FROM {joined_rows})"


def select_latest_rows(source: str, keys: Sequence[str], order_columns: Sequence[str]) -> str:
    """Return a table expression with each key's last row in the order of `order_columns`."""
    order = ", ".join(f"{sql.quote_identifier(column)} DESC" for column in order_columns)
    return f"""(
        SELECT * FROM {source}
        QUALIFY row_number() OVER (PARTITION BY {sql.quote_identifiers(keys)} ORDER BY {order}) = 1
    )"""


def quote_timestamp(instant: datetime) -> str:
    """Return a SQL literal for a timezone-aware datetime."""
    return f"TIMESTAMPTZ {sql.quote_literal(instant.isoformat())}"


def _resolve_lookups(join: AsOfJoin, lookups: str) -> str:
    """Return the rows of the table `lookups` that match a row of the source, with its features."""
    keys, start = sql.quote_identifiers(join.keys), join.start_column
    lookup_time = sql.quote_identifier(join.lookup_column)
    earliest, latest = (
        f"(SELECT {aggregate}({lookup_time}) FROM {lookups})" for aggregate in ("min", "max")
    )
    # Only the source's rows that a lookup can match are sorted.
    candidates = f"""(
        SELECT version.* FROM {join.source} version JOIN (
            SELECT {keys}, max({start}) FILTER ({start} <= {earliest}) AS _first_start
            FROM {join.source} SEMI JOIN {lookups} USING ({keys})
            WHERE {start} <= {latest} GROUP BY ALL
        ) USING ({keys})
        WHERE version.{start} BETWEEN coalesce(_first_start, version.{start}) AND {latest}
    )"""
    conditions = [f"lookup.{key} = version.{key}" for key in map(sql.quote_identifier, join.keys)]
    features = (f"version.{name}" for name in map(sql.quote_identifier, join.feature_names))
    return f"""(
        SELECT lookup.*, epoch(version.{TIME}) AS _event_seconds, {", ".join(features)}
        FROM {lookups} lookup ASOF JOIN {candidates} version
        ON {" AND ".join(conditions)} AND lookup.{lookup_time} >= version.{start}
    )"""
