"""Reads sample weights and impression counts into `WEIGHT`, and aggregates weighted rows in SQL.

A row of counts is stored as a click row and a non-click row, each weighted by its count, so all
later stages see binary labels.
"""

import polars as pl

from fibinet.config.schema import FILE, LABEL, LINE, WEIGHT, Schema, get_outcome_column
from fibinet.ingestion.row_ids import split_row_ids
from fibinet.ingestion.values import ParsedColumn, parse_numbers

MIN_WEIGHT, MAX_WEIGHT = 1e-12, 1e12
"""Within these limits, products of two weights are normal float32 numbers."""


def parse_weights(cells: pl.Series, decimal: str) -> ParsedColumn:
    """Return sample weights. A missing weight is invalid."""
    values = parse_numbers(cells, decimal).values
    is_valid = (values == 0) | values.is_between(MIN_WEIGHT, MAX_WEIGHT)
    rule = f"a weight must be 0, or a number from {MIN_WEIGHT:g} to {MAX_WEIGHT:g}"
    return ParsedColumn(values, ~is_valid.fill_null(False), rule)


def parse_counts(cells: pl.Series, decimal: str) -> ParsedColumn:
    """Return counts of impressions or of clicks, as floats. A missing count is invalid."""
    values = parse_numbers(cells, decimal).values
    is_valid = values.is_between(0, MAX_WEIGHT) & (values == values.floor())
    rule = f"a count must be an integer from 0 to {MAX_WEIGHT:g}"
    return ParsedColumn(values, ~is_valid.fill_null(False), rule)


def find_excess_clicks(clicks: pl.Series, impressions: pl.Series, column: str) -> ParsedColumn:
    """Mark the rows with more `clicks` than `impressions`, which were read from `column`."""
    rule = f'a row cannot have more clicks than impressions (the column "{column}")'
    return ParsedColumn(clicks, (clicks > impressions).fill_null(False), rule)


def pack_count_rows(rows: pl.DataFrame, schema: Schema) -> pl.DataFrame:
    """Give parsed rows of counts their stored ids, and divide their outcomes by the impressions."""
    outcomes = (pl.col(get_outcome_column(name)) / pl.col(WEIGHT) for name in schema.outcomes)
    return rows.with_columns(split_row_ids(rows[LINE])[0].alias(LINE), *outcomes)


def split_count_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Convert rows from `pack_count_rows` to weighted rows with binary labels.

    The first, or only, row of each input row keeps its id.
    """
    clicks, impressions = pl.col(LABEL), pl.col(WEIGHT)
    click_rows = rows.filter(clicks > 0).with_columns(
        pl.lit(1, pl.Int8).alias(LABEL), clicks.cast(pl.Float64).alias(WEIGHT)
    )
    non_click_rows = rows.filter(clicks < impressions).with_columns(
        pl.col(LINE) + (clicks > 0).cast(pl.Int64),
        pl.lit(0, pl.Int8).alias(LABEL),
        (impressions - clicks).alias(WEIGHT),
    )
    return pl.concat([click_rows, non_click_rows]).sort(LINE)


def merge_count_rows(rows: pl.DataFrame, schema: Schema) -> pl.DataFrame:
    """Restore the logged counts and outcomes from the stored rows of `split_count_rows`."""
    logged_row = pl.col(FILE), pl.col(LINE) // 2
    clicks, impressions = (
        value.sum().over(logged_row) for value in (pl.col(LABEL) * pl.col(WEIGHT), pl.col(WEIGHT))
    )
    return rows.with_columns(
        clicks.cast(pl.Int64).alias(LABEL),
        impressions.cast(pl.Int64).alias(WEIGHT),
        *(pl.col(get_outcome_column(name)) * impressions for name in schema.outcomes),
    ).filter(pl.col(LINE) % 2 == 0)


def count_rows_sql(is_weighted: bool) -> str:
    """Return the SQL aggregate for the number of impressions that rows represent."""
    return f"sum({WEIGHT})" if is_weighted else "count(*)"


def count_clicks_sql(is_weighted: bool) -> str:
    """Return the SQL aggregate for the number of clicks that rows represent."""
    return f"sum({WEIGHT} * {LABEL})" if is_weighted else f"sum({LABEL})"
