"""Scores the champion on a challenger's test rows, with its own schema, features and encoder."""

import numpy as np
import polars as pl

from fibinet import sql
from fibinet.artifacts.bundle import Bundle
from fibinet.config.schema import DAY, FILE, LINE, ROW, Schema
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.dataset.shards import SHARD_ROWS
from fibinet.features.feature_sets import refresh_feature_set
from fibinet.features.join import join_features
from fibinet.project import Project
from fibinet.promotion.smoke_test import ModelScores, create_scorer, measure_latency


def score_champion(project: Project, champion: Bundle, dataset: EncodedDataset) -> ModelScores:
    """Score the test rows of `dataset` with `champion`.

    The logit is NaN for a row that the champion was trained or validated on, or cannot read.
    If the champion takes the project's position as an input, it gets the first position.

    Raises:
        FeatureBuildError: If the champion's schema cannot read the newest logs.
    """
    feature_set = refresh_feature_set(project, champion.schema)
    index = dataset.load_test_index().with_row_index(ROW)
    logits, latency_ms = np.full(len(index), np.nan, np.float32), 0.0
    unseen_rows = champion.manifest.dataset.select_unseen_rows(index, dataset.metadata)
    if unseen_rows.is_empty():
        return ModelScores(logits)
    partitions = feature_set.open_partitions()
    if champion.schema.time == project.params.schema.time:
        partitions = partitions.select_days(str(index[DAY][0]), str(index[DAY][-1]))
    scorer = create_scorer(project, champion, len(unseen_rows))
    impressions = f"(FROM {partitions.scan_sql()} JOIN unseen_rows USING ({FILE}, {LINE}))"
    with sql.connect(project.resources) as connection:
        connection.register("unseen_rows", unseen_rows.select(ROW, FILE, LINE))
        if position_fields := list_position_inputs(project.params.schema, champion.schema):
            impressions = _replace_by_first_position(impressions, position_fields)
        joined = join_features(impressions, champion.schema, feature_set.directory)
        for batch in connection.sql(f"FROM {joined}").to_arrow_reader(SHARD_ROWS):
            frame = pl.DataFrame(batch)
            rows = champion.encoder.encode(frame)
            logits[frame[ROW].to_numpy()] = scorer(rows)
            latency_ms = latency_ms or measure_latency(project, scorer, rows)
    return ModelScores(logits, latency_ms)


def list_position_inputs(schema: Schema, champion_schema: Schema) -> list[str]:
    """Return the champion's ordinary fields that read the position column of `schema`."""
    names = champion_schema.list_fields_of_column(schema.get_position_column())
    return [] if champion_schema.position in names else names


def _replace_by_first_position(rows: str, field_names: list[str]) -> str:
    """Return `rows` with constant fields: their lowest number, or else their most common value."""
    replacements = ", ".join(
        f"""(
            SELECT {name} FROM {rows} WHERE {name} IS NOT NULL GROUP BY 1
            ORDER BY try_cast({name} AS DOUBLE) NULLS LAST, count(*) DESC, 1 LIMIT 1
        ) AS {name}"""
        for name in map(sql.quote_identifier, field_names)
    )
    return f"(SELECT * REPLACE ({replacements}) FROM {rows})"
