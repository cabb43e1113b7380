"""Exact statistics of one day's rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fibinet import sql
from fibinet.config.schema import FILE, LABEL, LINE, TIME, WEIGHT, Schema
from fibinet.filesystem import replace_atomically
from fibinet.ingestion.weights import count_clicks_sql, count_rows_sql
from fibinet.quality.days import Day
from fibinet.quality.value_counts import (
    NUMERIC_TYPES,
    count_values_sql,
    hash_category_sql,
    list_count_aggregates,
    list_counted_fields,
    select_counted_value,
    stack_counts_sql,
)
from fibinet.resources import Resources

_HASH_BUCKET_COUNT = 128


@dataclass
class FieldProfile:
    """The distribution of one field on one day.

    Attributes:
        missing_count: The number of rows without a value.
        histogram: The row count of each bucket of numbers, or of categories' hashes.
        distinct_count: For categories, the number of distinct values.
        collision_probability: The probability that two random rows have the same value.
        minimum: For numbers, the lowest finite value.
        maximum: For numbers, the highest finite value.
    """

    missing_count: int = 0
    histogram: dict[int, int] = field(default_factory=dict)
    distinct_count: int | None = None
    collision_probability: float = 0.0
    minimum: float | None = None
    maximum: float | None = None


@dataclass(frozen=True)
class DayProfile:
    """The statistics of one day that do not depend on other days.

    Attributes:
        row_count: The number of rows. Here and below, a row of counts is as many rows as it has
            impressions.
        click_count: The number of clicks.
        row_weight: The rows' total sample weight, or without sample weights `row_count`.
        click_weight: The same for the clicks.
        hourly_row_counts: The row count of each hour of the day, in UTC.
        duplicate_count: How many rows equal another row of their file, apart from the label.
        distinct_time_count: An estimate of the number of distinct timestamps.
        fields: By field name.
        has_counts: Whether the logged rows are rows of counts.
    """

    row_count: int
    click_count: int
    row_weight: float
    click_weight: float
    hourly_row_counts: dict[int, int]
    duplicate_count: int
    distinct_time_count: int
    fields: dict[str, FieldProfile]
    has_counts: bool = False


@dataclass(frozen=True)
class Novelty:
    """The fraction of a day's rows with a value that the reference days lack.

    `expected_fraction` is the Good-Turing estimate: the fraction of the reference rows whose value
    occurs once.
    """

    fraction: float
    expected_fraction: float


def list_log_fields(schema: Schema) -> list[tuple[str, str]]:
    """Return the name and the value type that each `field_index` of a day's counts refers to."""
    return list_counted_fields({name: column.value_type for name, column in schema.fields.items()})


def write_value_counts(day: Day, schema: Schema, path: Path, resources: Resources) -> None:
    """Write the value counts of `list_log_fields(schema)` to the Parquet file `path`."""
    aggregates = list_count_aggregates(schema)
    counts = [
        count_values_sql(day.scan_sql(), *counted, aggregates)
        for counted in list_log_fields(schema)
    ]
    with replace_atomically(path) as temp_path, sql.connect(resources) as connection:
        sql.write_parquet(connection, f"FROM {stack_counts_sql(counts)}", temp_path)


def compute_profile(
    day: Day, schema: Schema, counts_path: Path, resources: Resources
) -> DayProfile:
    """Profile `day`, given the output of `write_value_counts` at `counts_path`."""
    has_counts = schema.impressions is not None
    # The two stored rows of a row of counts differ only in their labels and weights.
    kept_columns = f", {LABEL}, {WEIGHT}" if has_counts else ""
    unhashed_columns = [FILE, LINE, LABEL, *([WEIGHT] if schema.is_weighted else [])]
    with sql.connect(resources) as connection:
        hours = connection.sql(f"""
            SELECT epoch_us({TIME}) // 3600000000 % 24,
                {count_rows_sql(has_counts)}::BIGINT, {count_clicks_sql(has_counts)}::BIGINT,
                {count_rows_sql(schema.is_weighted)}, {count_clicks_sql(schema.is_weighted)}
            FROM {day.scan_sql()} GROUP BY 1 ORDER BY 1
        """).fetchall()
        _, *totals = zip(*hours, strict=True)
        row_count, click_count, row_weight, click_weight = map(sum, totals)
        distinct_row_count, distinct_time_count = connection.sql(f"""
            SELECT {count_rows_sql(has_counts)}::BIGINT, approx_count_distinct({TIME}) FROM (
                SELECT DISTINCT {FILE}, {TIME}{kept_columns},
                    hash(*COLUMNS(* EXCLUDE ({", ".join(unhashed_columns)})))
                FROM {day.scan_sql()}
            )
        """).fetchall()[0]
        fields = _profile_fields(connection, day, schema, counts_path, row_count)
    return DayProfile(
        row_count=row_count,
        click_count=click_count,
        row_weight=float(row_weight),
        click_weight=float(click_weight),
        hourly_row_counts={hour: count for hour, count, *_ in hours},
        duplicate_count=row_count - distinct_row_count,
        distinct_time_count=distinct_time_count,
        fields=fields,
        has_counts=has_counts,
    )


def compute_novelty(
    schema: Schema, counts_path: Path, reference_paths: Sequence[Path], resources: Resources
) -> dict[str, Novelty]:
    """Compare the categories in a day's value counts with those of its reference days."""
    names = list(schema.fields)
    with sql.connect(resources) as connection:
        rows = connection.sql(f"""
            SELECT field_index, sum(if(reference = 0, current, 0)) / sum(current),
                count_if(reference = 1) / sum(reference)
            FROM (
                SELECT field_index, sum(current) AS current, sum(reference) AS reference FROM (
                    SELECT field_index, value, row_count AS current, 0 AS reference
                    FROM {sql.scan_parquet(counts_path)}
                    UNION ALL SELECT field_index, value, 0, row_count
                    FROM {sql.scan_parquet(*reference_paths)}
                )
                WHERE value IS NOT NULL AND field_index < {len(names)}
                    AND field_index NOT IN {[-1, *_index_numeric_fields(schema)]}
                GROUP BY field_index, value
            ) GROUP BY field_index HAVING sum(current) > 0 AND sum(reference) > 0
        """).fetchall()
    return {names[index]: Novelty(fraction, expected) for index, fraction, expected in rows}


def compute_coverage(
    schema: Schema, key: str, counts_path: Path, table_parts: Sequence[Path], resources: Resources
) -> list[int]:
    """Return how many of a day's rows have the field `key`, and how many of those a table has."""
    table_key = hash_category_sql(sql.quote_identifier(key))
    is_in_table = f"value IN (SELECT {table_key} FROM {sql.scan_parquet(*table_parts)})"
    with sql.connect(resources) as connection:
        counts = connection.sql(f"""
            SELECT sum(row_count), sum(if({is_in_table}, row_count, 0))
            FROM {sql.scan_parquet(counts_path)}
            WHERE field_index = {list(schema.fields).index(key)} AND value IS NOT NULL
        """).fetchall()[0]
    return [count or 0 for count in counts]


def _index_numeric_fields(schema: Schema) -> dict[int, str]:
    fields = enumerate(schema.fields.items())
    return {index: name for index, (name, column) in fields if column.value_type in NUMERIC_TYPES}


def _profile_fields(
    connection: sql.Connection, day: Day, schema: Schema, counts_path: Path, total_row_count: int
) -> dict[str, FieldProfile]:
    names, numeric_names = list(schema.fields), _index_numeric_fields(schema)
    fields = {name: FieldProfile() for name in names}
    for index, bucket, row_count, value_count, pair_count in connection.sql(f"""
        SELECT field_index,
            if(field_index IN {[-1, *numeric_names]}, value, value % {_HASH_BUCKET_COUNT}),
            sum(row_count), count(*), sum(if(is_single_value, row_count::DOUBLE ** 2, row_count))
        FROM {sql.scan_parquet(counts_path)} WHERE field_index < {len(names)}
        GROUP BY 1, 2 ORDER BY 1, 2
    """).fetchall():
        profile = fields[names[index]]
        profile.collision_probability += pair_count / total_row_count**2
        if bucket is None:
            profile.missing_count = row_count
            continue
        profile.histogram[bucket] = row_count
        if index not in numeric_names:
            profile.distinct_count = (profile.distinct_count or 0) + value_count

    if numeric_names:
        columns = (
            select_counted_value(name, schema.fields[name].value_type)
            for name in numeric_names.values()
        )
        finite_values = (f"CASE WHEN isfinite({column}) THEN {column} END" for column in columns)
        ranges = ", ".join(f"[min({value}), max({value})]" for value in finite_values)
        bounds = connection.sql(f"SELECT {ranges} FROM {day.scan_sql()}").fetchall()[0]
        for name, (minimum, maximum) in zip(numeric_names.values(), bounds, strict=True):
            fields[name].minimum, fields[name].maximum = minimum, maximum
    return fields
