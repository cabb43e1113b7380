"""History: for each key, a row of aggregates after each complete day that changed them.

A day's row has the time at which that day's labels were complete: the end of the day, plus
`schema.label_lag_days`. No impression therefore sees a label of its own day.

Days are numbered from 0 in the column `_day_index`. A view is a directory of Parquet files, each
named after the range of days that it holds, so that a new day rewrites no earlier file. The
directory of the same name with a leading underscore holds each key's daily totals.
"""

import shutil
from collections.abc import Sequence
from datetime import date, timedelta
from itertools import batched
from pathlib import Path

import polars as pl

from fibinet import sql
from fibinet.config.schema import (
    DAY,
    LABEL,
    TIME,
    WEIGHT,
    HistoryConfig,
    Schema,
    get_outcome_column,
)
from fibinet.features.views import View
from fibinet.ingestion.days import convert_local_to_utc

_MAX_HALF_LIVES_PER_QUERY = 500
"""Decay is a running sum weighted by 2 ** (days / half-life), which must fit a float64."""


def create_calendar(schema: Schema, days: Sequence[date]) -> pl.DataFrame:
    """Return the index of each of the consecutive `days`, and when its labels were complete."""
    calendar = pl.DataFrame({DAY: days, "_day_index": range(len(days))})
    local_times = (calendar[DAY] + timedelta(days=1 + schema.label_lag_days)).cast(pl.Datetime)
    zone = schema.time.zone if schema.time else "UTC"
    return calendar.with_columns(_complete_at=convert_local_to_utc(local_times, zone))


def write_history_view(
    connection: sql.Connection,
    view: View,
    schema: Schema,
    day_indexes: range,
    previous_directory: Path,
) -> None:
    """Write `view.path` and its daily totals.

    Args:
        connection: Has the table `calendar`, and the table `impressions` for `day_indexes`.
        view: The history's view.
        schema: The schema that defines the history.
        day_indexes: The days to compute.
        previous_directory: The build from which all earlier days are copied.
    """
    history, first_index = schema.history[view.name], day_indexes.start
    totals_path = view.path.with_name(f"_{view.path.name}")
    reused_times = f"SELECT _complete_at FROM calendar WHERE _day_index < {first_index}"
    for path, condition in (
        (totals_path, f"_day_index < {first_index}"),
        (view.path, f"{TIME} <= ({reused_times} ORDER BY _day_index DESC LIMIT 1)"),
    ):
        path.mkdir()
        if first_index:
            _copy_days(connection, previous_directory / path.name, path, first_index, condition)
    if not day_indexes:
        return
    totals_file = totals_path / _format_file_name(first_index, day_indexes[-1])
    sql.write_parquet(connection, _select_daily_totals(history, schema), totals_file)
    batch_size = len(day_indexes)
    if history.half_life_days:
        batch_size = int(history.half_life_days * _MAX_HALF_LIVES_PER_QUERY)
    for batch in batched(day_indexes, batch_size, strict=False):
        totals = f"(FROM {sql.scan_parquet(totals_path)} WHERE _day_index <= {batch[-1]})"
        query = _select_history_rows(view.name, history, totals, batch[0], batch[-1])
        sql.write_parquet(connection, query, view.path / _format_file_name(batch[0], batch[-1]))


def _format_file_name(first_index: int, last_index: int) -> str:
    return f"{first_index:05}-{last_index:05}.parquet"


def _copy_days(
    connection: sql.Connection, source: Path, destination: Path, day_count: int, condition: str
) -> None:
    """Copy the first `day_count` days. `condition` selects them in a file that has later days."""
    for path in source.glob("*.parquet"):
        first_index, last_index = map(int, path.stem.split("-"))
        if last_index < day_count:
            shutil.copyfile(path, destination / path.name)
        elif first_index < day_count:
            query = f"FROM {sql.scan_parquet(path)} WHERE {condition}"
            file_name = _format_file_name(first_index, day_count - 1)
            sql.write_parquet(connection, query, destination / file_name)


def _select_daily_totals(history: HistoryConfig, schema: Schema) -> str:
    """Return SQL for each key's totals on each day. Measure 0 is the label; outcomes follow."""
    measures = [LABEL, *(_transform_outcome(outcome, schema) for outcome in history.outcomes)]
    totals = [
        f"sum({measure} * {WEIGHT}) AS _sum{index}, "
        f"sum(if({measure} IS NULL, 0, {WEIGHT})) AS _count{index}"
        if schema.is_weighted
        else f"sum({measure})::DOUBLE AS _sum{index}, count({measure}) AS _count{index}"
        for index, measure in enumerate(measures)
    ]
    if recent := history.recent:
        item = sql.quote_identifier(recent.field)
        totals.append(f"""
            max(struct_pack(clicked_at := {TIME}, item := {item}), {recent.length})
            FILTER ({LABEL} = 1 AND {item} IS NOT NULL) AS _clicks
        """)
    keys = sql.quote_identifiers(history.keys)
    return f"""
        SELECT {keys}, _day_index, max({TIME}) AS _last_seen, {", ".join(totals)}
        FROM impressions JOIN calendar USING ({DAY})
        GROUP BY {keys}, _day_index ORDER BY _day_index, {keys}
    """


def _select_history_rows(
    name: str, history: HistoryConfig, totals: str, first_index: int, last_index: int
) -> str:
    """Return SQL for the view's rows on a range of days, given the `totals` until its end."""
    keys, window_days = sql.quote_identifiers(history.keys), history.window_days
    features = ", ".join(
        f"{expression} AS {sql.quote_identifier(f'{name}_{suffix}')}"
        for suffix, expression in _list_feature_expressions(history, first_index).items()
    )
    changes = "FROM _key_totals"
    if window_days:
        # A key without impressions on a day still changes when an earlier day leaves its window.
        changes += f""" UNION ALL BY NAME (
            FROM (SELECT {keys}, _day_index + {window_days} AS _day_index FROM _key_totals)
            ANTI JOIN _key_totals USING ({keys}, _day_index)
        )"""
    measure_indexes = range(1 + len(history.outcomes))
    global_totals = ", ".join(
        f"sum(_sum{index}) AS _sum{index}, sum(_count{index}) AS _count{index}"
        for index in measure_indexes
    )
    priors = ", ".join(
        f"sum(_sum{index}) OVER to_date / nullif(sum(_count{index}) OVER to_date, 0) _prior{index}"
        for index in measure_indexes
    )
    return f"""
        WITH _key_totals AS ({_select_required_totals(history, totals, first_index, last_index)}),
        _priors AS (
            SELECT _day_index, _complete_at, {priors}
            FROM calendar
            LEFT JOIN (SELECT _day_index, {global_totals} FROM {totals} GROUP BY ALL)
            USING (_day_index)
            WHERE _day_index <= {last_index}
            WINDOW to_date AS (ORDER BY _day_index)
        )
        SELECT {keys}, _complete_at AS {TIME}, {features}
        FROM ({changes}) JOIN _priors USING (_day_index)
        WINDOW past AS (
            PARTITION BY {keys} ORDER BY _day_index
            RANGE BETWEEN {window_days - 1 if window_days else "UNBOUNDED"} PRECEDING
            AND CURRENT ROW
        )
        QUALIFY _day_index >= {first_index}
        ORDER BY _day_index, {keys}
    """


def _list_feature_expressions(history: HistoryConfig, first_index: int) -> dict[str, str]:
    """Return each feature's expression over the window `past`, by the suffix of its name."""
    weight = _format_decay_weight(history, first_index)

    def sum_past(column: str) -> str:
        return f"coalesce(sum({column} * {weight}) OVER past, 0) / {weight}"

    expressions = {"impressions": f"({sum_past('_count0')})::FLOAT"}
    for index, suffix in enumerate(["click_rate", *history.outcomes]):
        numerator = f"{sum_past(f'_sum{index}')} + {history.smoothing} * _prior{index}"
        denominator = f"{sum_past(f'_count{index}')} + {history.smoothing}"
        expressions[suffix] = f"(({numerator}) / ({denominator}))::FLOAT"
    if history.recency:
        expressions["last_seen"] = "epoch(max(_last_seen) OVER past)"
    if recent := history.recent:
        clicks = f"flatten(max(_clicks, {recent.length}) OVER past)[:{recent.length}]"
        expressions["recent"] = f"list_transform({clicks}, lambda click: click.item)"
    return expressions


def _select_required_totals(
    history: HistoryConfig, totals: str, first_index: int, last_index: int
) -> str:
    """Return SQL for the totals that the rows of a range of days depend on.

    Earlier days that are in the window on every day of the range are merged into one row per key.
    """
    keys, window_days = sql.quote_identifiers(history.keys), history.window_days
    conditions = [f"{sql.quote_identifier(key)} IS NOT NULL" for key in history.keys]
    if window_days:
        conditions.append(f"_day_index >= {first_index - window_days}")
    key_totals = f"(FROM {totals} WHERE {' AND '.join(conditions)})"
    if not first_index:
        return f"FROM {key_totals}"
    is_mergeable = f"_day_index < {first_index}"
    if window_days:
        is_mergeable += f" AND _day_index > {last_index - window_days}"
    weight = _format_decay_weight(history, first_index - 1)
    merged_columns = [
        f"sum({total}{index} * {weight}) AS {total}{index}"
        for index in range(1 + len(history.outcomes))
        for total in ("_sum", "_count")
    ]
    if recent := history.recent:
        merged_columns.append(f"flatten(max(_clicks, {recent.length}))[:{recent.length}] _clicks")
    return f"""
        WITH _unmerged AS (FROM {key_totals} WHERE NOT ({is_mergeable}))
        FROM _unmerged UNION ALL BY NAME
        SELECT {keys}, {first_index - 1} AS _day_index, max(_last_seen) AS _last_seen,
            {", ".join(merged_columns)}
        FROM {key_totals} SEMI JOIN _unmerged USING ({keys})
        WHERE {is_mergeable} GROUP BY {keys}
    """


def _format_decay_weight(history: HistoryConfig, reference_index: int) -> str:
    """Return SQL for a day's weight, which is 1 on the day `reference_index`."""
    if not history.half_life_days:
        return "1"
    return f"pow(2, (_day_index - {reference_index}) / {history.half_life_days})"


def _transform_outcome(outcome: str, schema: Schema) -> str:
    column = sql.quote_identifier(get_outcome_column(outcome))
    value = f"ln(1 + greatest({column}, 0))" if schema.outcomes[outcome] == "log_mean" else column
    return f"CASE WHEN isfinite({column}) THEN {value} END"
