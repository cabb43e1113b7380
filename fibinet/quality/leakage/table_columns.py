"""Finds the columns of a side table that carry the labels of the impressions they are joined to."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

import numpy as np
import polars as pl

from fibinet import sql
from fibinet.config.schema import DAY, Schema
from fibinet.quality.leakage.dispersion import DispersionTest, Floats
from fibinet.quality.leakage.values import detect_leakage
from fibinet.quality.value_counts import (
    WEIGHT_COLUMNS,
    count_values_sql,
    list_count_aggregates,
    list_counted_fields,
    stack_counts_sql,
)

_MAX_KEY_COUNT = 50_000
"""For the dispersion test. A larger table is sampled by hash."""
_TRAILING_DAY_COUNTS = (1, 2, 3, 7, 14, 30)
"""A counter may cover only the last days before it was exported."""
_MAX_RATIO_COUNT = 30
_MAX_COMPONENT_COUNT = 64
_MIN_NUMERIC_FRACTION = 0.98


def select_totals_sql(schema: Schema | None) -> str:
    """Return the aggregates of impressions that `joined_counts` has, for a select list."""
    return ", ".join(f"{value} AS _{name}" for name, value in list_count_aggregates(schema).items())


def join_snapshot_sql(
    rows: str, snapshot: str, key: str, columns: Mapping[str, str], schema: Schema | None = None
) -> str:
    """Return the `joined_counts` of impressions and an undated table, both table expressions."""
    key = sql.quote_identifier(key)
    return f"""(
        FROM (
            SELECT {key}, {DAY}, {select_totals_sql(schema)}
            FROM {rows} GROUP BY ALL
        ) LEFT JOIN (
            SELECT DISTINCT ON ({key}) {key}, {sql.quote_identifiers(columns)} FROM {snapshot}
        ) USING ({key})
    )"""


def detect_leaking_columns(
    connection: sql.Connection, joined_counts: str, key: str, columns: Mapping[str, str]
) -> dict[str, str]:
    """Return a description of the evidence for each column that carries labels.

    Args:
        connection: Runs the queries.
        joined_counts: A table expression with `key`, `DAY`, the table's columns, and the
            `select_totals_sql` of the impressions that they were joined to.
        key: The join key.
        columns: The value type of each column of the table.
    """
    connection.execute(f"CREATE OR REPLACE TEMP TABLE joined AS FROM {joined_counts}")
    days = [day for (day,) in connection.sql(f"SELECT DISTINCT {DAY} FROM joined").fetchall()]
    if not days:
        return {}
    windows = _list_windows(sorted(map(str, days)))
    sums = [
        f"sum(if({condition}, {count}, 0))::DOUBLE AS {count}_{index}"
        for index, condition in enumerate(windows)
        for count in ("_row_count", "_click_count")
    ]
    weight_names = WEIGHT_COLUMNS if "_row_weight" in connection.table("joined").columns else ()
    sums += [f"sum(_{name}) AS _{name}" for name in weight_names]
    identifiers = sql.quote_identifiers([key, *columns])
    connection.execute(f"""
        CREATE OR REPLACE TEMP TABLE units AS
        SELECT {identifiers}, {", ".join(sums)} FROM joined GROUP BY {identifiers}
    """)
    evidence = _test_values(connection, columns, weight_names)
    return evidence | detect_underdispersion(connection, "units", key, columns, len(windows))


def _list_windows(days: list[str]) -> list[str]:
    """Return SQL conditions for the ranges of days that a counter may cover; all days first."""
    first_days = [days[-count] for count in _TRAILING_DAY_COUNTS if count < len(days)]
    last_days = {days[len(days) * quarter // 4 - 1] for quarter in (1, 2, 3) if len(days) >= 4}
    return [
        "true",
        *(f"{DAY} >= {sql.quote_literal(day)}" for day in first_days),
        *(f"{DAY} <= {sql.quote_literal(day)}" for day in sorted(last_days)),
    ]


def _test_values(
    connection: sql.Connection, columns: Mapping[str, str], weight_names: Sequence[str]
) -> dict[str, str]:
    fields = list_counted_fields(columns)
    aggregates = {name: f"sum(_{name}_0)::BIGINT" for name in ("row_count", "click_count")}
    aggregates |= {"unit_count": "count(*)"} | {name: f"sum(_{name})" for name in weight_names}
    counts = stack_counts_sql([count_values_sql("units", *field, aggregates) for field in fields])
    value_types = {index: value_type for index, (_, value_type) in enumerate(fields)}
    return {
        fields[index][0]: evidence.description
        for index, evidence in detect_leakage(connection, counts, value_types).items()
        if evidence.is_conclusive
    }


def detect_underdispersion(
    connection: sql.Connection,
    totals: str,
    key: str,
    columns: Mapping[str, str],
    window_count: int = 1,
) -> dict[str, str]:
    """Return a description of each column that was computed from the keys' click counts.

    Args:
        connection: Runs the query.
        totals: A table expression with `key`, `columns`, and for each window i the impressions
            and the clicks as `_row_count_i` and `_click_count_i`.
        key: Identifies a row of `totals`, together with `columns`.
        columns: The value type of each column to test.
        window_count: The number of windows.
    """
    identifiers = sql.quote_identifiers([key, *columns])
    units = connection.sql(
        f"FROM {totals} ORDER BY hash({identifiers}) LIMIT {_MAX_KEY_COUNT}"
    ).pl()
    tests = [
        DispersionTest(*units.select(f"_row_count_{i}", f"_click_count_{i}").to_numpy().T)
        for i in range(window_count)
    ]

    def describe_leak(subject: str, values: Floats, is_ordered: bool) -> str | None:
        for test in tests:
            if (dispersion := test.find_underdispersion(values, is_ordered)) is not None:
                return (
                    f"given {subject}, the keys' click counts have {dispersion:.0%} of the "
                    "variance that chance alone causes, so it was computed from these clicks"
                )
        return None

    evidence, numbers = {}, {}
    for name, value_type in columns.items():
        if value_type == "vector":
            descriptions = (
                describe_leak(f"its component {index}", values, True)
                for index, values in enumerate(_list_components(units[name]))
            )
            if description := next(filter(None, descriptions), None):
                evidence[name] = description
            continue
        values, is_ordered = _encode_column(units[name])
        if description := describe_leak("its value", values, is_ordered):
            evidence[name] = description
        if is_ordered:
            numbers[name] = values
    # A lifetime click counter may reveal the labels only together with an impression counter.
    for numerator, denominator, ratios in _list_ratios(numbers):
        if not {numerator, denominator} & evidence.keys() and (
            description := describe_leak(f"its ratio to {denominator}", ratios, True)
        ):
            evidence[numerator] = description
    return evidence


def _list_components(vectors: pl.Series) -> Iterator[Floats]:
    size = int(vectors.list.len().fill_null(0).to_numpy().max(initial=0))
    for index in range(min(size, _MAX_COMPONENT_COUNT)):
        yield vectors.list.get(index).cast(pl.Float64).to_numpy()


def _encode_column(column: pl.Series) -> tuple[Floats, bool]:
    """Return a column as numbers and True or, if it is not numeric, as category codes and False."""
    if isinstance(column.dtype, pl.List):
        column = column.list.join(",")
    numbers = column.cast(pl.Float64, strict=False)
    if numbers.count() >= _MIN_NUMERIC_FRACTION * column.count():
        return numbers.to_numpy(), True
    return column.rank("dense").cast(pl.Float64).to_numpy(), False


def _list_ratios(numbers: Mapping[str, Floats]) -> Iterator[tuple[str, str, Floats]]:
    """Yield the ratio of each pair of counters in which the first never exceeds the second."""
    counters = {
        name: values
        for name, values in numbers.items()
        if not (values < 0).any() and not (np.floor(values) < values).any()
    }
    pairs = [
        (numerator, denominator)
        for numerator, denominator in permutations(counters, 2)
        if not (counters[numerator] > counters[denominator]).any()
    ]
    for numerator, denominator in pairs[:_MAX_RATIO_COUNT]:
        with np.errstate(invalid="ignore"):
            ratios = counters[numerator] / counters[denominator]
        yield numerator, denominator, ratios
