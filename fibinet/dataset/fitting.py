"""Fits vocabularies and quantiles, on the training rows only."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fibinet import sql
from fibinet.config.params import DatasetConfig
from fibinet.config.schema import LINE, TIME, WEIGHT, ModelInput, Schema
from fibinet.console import track_progress
from fibinet.dataset.encoder import (
    MISSING_CATEGORY,
    CategoricalCodec,
    Codec,
    Encoder,
    NumericCodec,
    get_numeric_values,
)
from fibinet.dataset.vector_codec import VectorCodec
from fibinet.ingestion.weights import count_rows_sql
from fibinet.resources import Resources

QUANTILE_SAMPLE_ROWS = 500_000
_POSITION_CONFIG = DatasetConfig(min_count=20, max_values=255, numbers="bins", bins=250)
"""A position's id fits in a byte."""
_VECTOR_SAMPLE_VALUES = 8_000_000


def fit_encoder(
    inputs: Sequence[ModelInput],
    rows: str,
    row_count: int,
    config: DatasetConfig,
    resources: Resources,
    has_counts: bool = False,
) -> Encoder:
    """Fit a codec for each input.

    Args:
        inputs: The model inputs, in the order of their slots.
        rows: A SQL table expression for the training rows.
        row_count: The number of training rows.
        config: The `dataset` section of the settings.
        resources: The limits for the queries.
        has_counts: Whether `WEIGHT` counts impressions. Sample weights are disregarded, since
            with them the label would decide whether a value reaches `config.min_count`.
    """
    numeric_inputs = [item for item in inputs if item.value_type in ("number", "moment")]
    codecs: dict[str, Codec] = {}
    columns = [TIME, *(item.name for item in numeric_inputs), *([WEIGHT] if has_counts else [])]
    with sql.connect(resources) as connection:
        # Every nth line would alias with periodic logs, such as ten ads per request.
        sample = connection.sql(f"""
            SELECT {sql.quote_identifiers(columns)}
            FROM {rows} WHERE hash({LINE}) % {1 + row_count // QUANTILE_SAMPLE_ROWS} = 0
        """).pl()
        for item in track_progress(inputs, "Fitting", "fields"):
            if item in numeric_inputs:
                codecs[item.name] = _fit_numeric_codec(item, sample, row_count, config)
            elif item.size:
                vectors = _sample_vectors(connection, item.name, item.size, rows)
                codecs[item.name] = VectorCodec.fit(item.name, vectors, item.size)
            elif not item.recent:
                codecs[item.name] = _fit_categorical_codec(
                    connection, item, rows, config, has_counts
                )
            elif isinstance(source := codecs[item.recent.field], CategoricalCodec):
                codecs[item.name] = CategoricalCodec(
                    item.name, source.vocabulary, item.recent.length, item.recent.field
                )
    return Encoder(list(codecs.values()))


def fit_position_codec(
    schema: Schema, rows: str, row_count: int, resources: Resources
) -> Codec | None:
    """Fit the codec of `schema.position`, if it is set. See `fit_encoder` for the arguments."""
    if not schema.position:
        return None
    item = ModelInput(schema.position, schema.fields[schema.position].value_type)
    has_counts = schema.impressions is not None
    return fit_encoder([item], rows, row_count, _POSITION_CONFIG, resources, has_counts).codecs[0]


def _sample_vectors(connection: sql.Connection, name: str, size: int, rows: str) -> pl.Series:
    column = sql.quote_identifier(name)
    vectors = f"FROM {rows} WHERE {column} IS NOT NULL"
    vector_count = connection.sql(f"SELECT count(*) {vectors}").fetchall()[0][0]
    step = 1 + vector_count * size // _VECTOR_SAMPLE_VALUES
    query = f"SELECT {column} {vectors} AND hash({LINE}, {TIME}) % {step} = 0 ORDER BY ALL"
    return connection.sql(query).pl().to_series()


def _fit_categorical_codec(
    connection: sql.Connection, item: ModelInput, rows: str, config: DatasetConfig, has_counts: bool
) -> CategoricalCodec:
    values, slot_count = sql.quote_identifier(item.name), None
    if item.value_type == "list":
        truncated = f"if(len({values}) > 0, {values}[:{config.list_length}], [NULL])"
        slot_count = connection.sql(f"SELECT max(len({truncated})) FROM {rows}").fetchall()[0][0]
        values = f"unnest({truncated})"
    count = count_rows_sql(has_counts)
    vocabulary = connection.sql(f"""
        SELECT coalesce(value, {sql.quote_literal(MISSING_CATEGORY)})
        FROM (SELECT {values} AS value{f", {WEIGHT}" if has_counts else ""} FROM {rows})
        GROUP BY 1 HAVING {count} >= {config.min_count} ORDER BY {count} DESC, 1
        LIMIT {config.max_values}
    """)
    return CategoricalCodec(item.name, vocabulary.pl().to_series(), slot_count)


def _fit_numeric_codec(
    item: ModelInput, sample: pl.DataFrame, row_count: int, config: DatasetConfig
) -> NumericCodec:
    is_timestamp = item.value_type == "moment"
    values = get_numeric_values(sample, item.name, is_timestamp)
    finite_values, edges = values.filter(values.is_finite()).to_numpy(), []
    if len(finite_values):
        levels = np.linspace(0, 1, (config.bins or _choose_bin_count(item, row_count, config)) + 1)
        if WEIGHT in sample.columns:
            counts = sample[WEIGHT].filter(values.is_finite()).to_numpy()
            quantiles = np.quantile(finite_values, levels, method="inverted_cdf", weights=counts)
        else:
            quantiles = np.quantile(finite_values, levels, method="lower")
        edges = np.unique(quantiles).tolist()
    return NumericCodec(item.name, config.numbers, edges, is_timestamp)


def _choose_bin_count(item: ModelInput, row_count: int, config: DatasetConfig) -> int:
    """Knots interpolate, and history features have a smooth effect, so both need fewer bins."""
    factor = (1 if config.numbers == "knots" else 2) * (0.4 if item.is_history else 1)
    return int(np.clip(factor * row_count**0.25, 4, 100))
