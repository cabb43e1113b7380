"""`fibinet predict`: a probability for each row of a file, with the features of that row's time."""

import logging
from collections import Counter
from pathlib import Path
from typing import BinaryIO

import polars as pl

from fibinet import sql
from fibinet.artifacts.bundle import Bundle
from fibinet.artifacts.scorer import Scorer
from fibinet.config.schema import LINE
from fibinet.console import format_count, track_progress
from fibinet.errors import FibinetError
from fibinet.features.feature_sets import FeatureSet, load_serving_feature_set
from fibinet.features.join import join_features
from fibinet.ingestion.attribution.reading import create_scoring_reader
from fibinet.ingestion.blocks import REASON
from fibinet.ingestion.hive import get_partitioned_name
from fibinet.ingestion.row_ids import get_line_number, unpack_row_ids
from fibinet.metrics import sigmoid
from fibinet.project import Project

logger = logging.getLogger(__name__)

_TYPICAL_ROW_BYTES = 100
_MAX_REPORTED_FIELDS = 8


def predict_file(project: Project, bundle: Bundle, path: Path, output: BinaryIO) -> None:
    """Write a CSV line `line,probability` to `output` for each row of the file `path`, in order.

    With `schema.items`, it is `line,item,probability`, where items count from 0.

    Raises:
        FibinetError: After all rows are written, if a line was rejected. Such a line has an empty
            probability.
    """
    if not path.is_file():
        raise FibinetError(f"{path} is not a file.")
    schema, encoder = bundle.schema, bundle.encoder
    feature_set = load_serving_feature_set(project, schema) if schema.has_views else None
    estimated_row_count = path.stat().st_size // _TYPICAL_ROW_BYTES
    scorer = Scorer(bundle, project.root, project.params.training, estimated_row_count)
    unseen_counts, scored_count, rejected_count, first_rejection = Counter[str](), 0, 0, ""
    # Nothing is written if the file cannot be read at all.
    header = b"line,item,probability\n" if schema.items else b"line,probability\n"
    with track_progress(None, "Scoring", "rows", unit_scale=True) as bar:
        for block in create_scoring_reader(schema).read(path, get_partitioned_name(path)):
            rows = _add_features(block.rows, feature_set, bundle) if feature_set else block.rows
            encoded_rows = encoder.encode(rows)
            probabilities = pl.Series(sigmoid(scorer(encoded_rows)), dtype=pl.Float32)
            results = pl.DataFrame({LINE: block.rows[LINE], "probability": probabilities})
            if len(block.rejected):
                results = pl.concat([results, block.rejected.select(LINE)], how="diagonal").sort(
                    LINE
                )
                row_id, reason = block.rejected.select(LINE, REASON).row(0)
                line = get_line_number(row_id)
                first_rejection = first_rejection or f"{path.name}, line {line:,}: {reason}."
            if schema.items:
                lines, items = unpack_row_ids(results[LINE])
                results = pl.DataFrame(
                    [lines, items.fill_null(0).alias("item"), results["probability"]]
                )
            output.write(header + results.write_csv(include_header=False).encode())
            header = b""
            unseen_counts.update(encoder.count_unseen(encoded_rows))
            scored_count += len(encoded_rows)
            rejected_count += len(block.rejected)
            bar.update(len(results))
    output.write(header)
    output.flush()
    unseen_rates = [
        f"{name} {count / scored_count:.1%}"
        for name, count in unseen_counts.most_common(_MAX_REPORTED_FIELDS)
        if count
    ]
    logger.info(
        "Scored %s with %s. Values unseen or rare in training: %s.",
        format_count(scored_count, "row"),
        bundle.version,
        ", ".join(unseen_rates) or "none",
    )
    if rejected_count:
        raise FibinetError(
            f"{first_rejection} Left without a probability: {format_count(rejected_count, 'line')}."
        )


def _add_features(rows: pl.DataFrame, feature_set: FeatureSet, bundle: Bundle) -> pl.DataFrame:
    """Return `rows`, in order, with the features that the bundle's encoder needs."""
    joined_rows = join_features(
        "requests",
        bundle.schema,
        feature_set.directory,
        field_names=[field.name for field in bundle.encoder.fields],
        is_serving=True,
    )
    with sql.connect(feature_set.project.resources) as connection:
        connection.register("requests", rows)
        return connection.sql(f"FROM {joined_rows} ORDER BY {LINE}").pl()
