"""SQL that counts the rows and clicks of each value of a field. DuckDB spills it to disk."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fibinet import sql
from fibinet.config.schema import Schema
from fibinet.ingestion.weights import count_clicks_sql, count_rows_sql

SUM_OF_COUNTS = "sum(COLUMNS({} EXCLUDE (field_index, value, is_single_value)))::DOUBLE"
"""Sums each count of stacked counts under its own name, given a star expression for them."""
WEIGHT_COLUMNS = ("row_weight", "click_weight")
"""With sample weights, their sums. The counts remain those of the logged rows, the evidence."""
NUMERIC_TYPES = ("number", "vector")
"""A vector is profiled by its first component."""
_BUCKETS_PER_OCTAVE = 4
_BUCKET_OFFSET = 5000
"""Keeps the buckets of all positive numbers above 0, so that buckets sort like their numbers."""


def list_counted_fields(value_types: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the name and value type of each `field_index`: each field, then each list's items."""
    list_names = [name for name, value_type in value_types.items() if value_type == "list"]
    return [*value_types.items(), *((name, "items") for name in list_names)]


def list_count_aggregates(schema: Schema | None = None) -> dict[str, str]:
    """Return the SQL aggregates of ingested rows for each count, and for any `WEIGHT_COLUMNS`.

    Without a schema, each row is one impression.
    """
    has_counts = bool(schema and schema.impressions)
    aggregates = {
        "row_count": f"{count_rows_sql(has_counts)}::BIGINT",
        "click_count": f"{count_clicks_sql(has_counts)}::BIGINT",
        "unit_count": f"{count_rows_sql(has_counts)}::BIGINT",
    }
    if schema and schema.weight:
        aggregates |= {"row_weight": count_rows_sql(True), "click_weight": count_clicks_sql(True)}
    return aggregates


def count_values_sql(
    rows: str, name: str, value_type: str, aggregates: Mapping[str, str] | None = None
) -> str:
    """Return a table expression with one row for each value of the column `name`.

    Its columns are `value` (a category's hash, a number's bucket, or NULL), `is_single_value`
    (false for a bucket of several numbers) and those of `aggregates`. `unit_count` counts the
    independent observations, which for a side table are its keys.

    Args:
        rows: A table expression with the column `name`.
        name: The column to count.
        value_type: "category", "number", "list" or "vector" to count the first item, or "items" to
            count all items.
        aggregates: SQL by column name; by default, `list_count_aggregates()`.
    """
    column = select_counted_value(name, value_type)
    if value_type in NUMERIC_TYPES:
        bucket = f"floor(log2(least(greatest(abs(_x), 1e-300), 1e300)) * {_BUCKETS_PER_OCTAVE})"
        value = f"sign(_x) * ({bucket} + {_BUCKET_OFFSET})"
        is_single_value = "min(_x) IS NOT DISTINCT FROM max(_x)"
    else:
        value, is_single_value = hash_category_sql("_x"), "true"
    aggregates = aggregates or list_count_aggregates()
    return f"""(
        SELECT ({value})::BIGINT AS value, {is_single_value} AS is_single_value,
            {", ".join(f"{aggregate} AS {alias}" for alias, aggregate in aggregates.items())}
        FROM (SELECT {column} AS _x, COLUMNS('^_') FROM {rows}) GROUP BY 1
    )"""


def select_counted_value(name: str, value_type: str) -> str:
    """Return SQL for the value by which the column `name` is counted."""
    templates = {"list": "{}[1]", "vector": "{}[1]::DOUBLE", "items": "unnest({})"}
    return templates.get(value_type, "{}").format(sql.quote_identifier(name))


def hash_category_sql(expression: str) -> str:
    """Return SQL for the `value` that represents a category."""
    return f"CASE WHEN {expression} IS NOT NULL THEN (hash({expression}) >> 1)::BIGINT END"


def stack_counts_sql(counts: Sequence[str]) -> str:
    """Concatenate several fields' counts, and add each one's position as `field_index`."""
    selects = (f"SELECT {index} AS field_index, * FROM {part}" for index, part in enumerate(counts))
    return f"({' UNION ALL '.join(selects)})"


def sum_counts_sql(paths: Sequence[Path]) -> str:
    """Return the sums of the stacked counts in the Parquet files `paths`."""
    if len(paths) == 1:
        return sql.scan_parquet(*paths)
    sums = SUM_OF_COUNTS.format("*")
    return f"""(
        SELECT field_index, value, bool_and(is_single_value) AS is_single_value, {sums}
        FROM {sql.scan_parquet(*paths)} GROUP BY field_index, value
    )"""
