"""Builds the dataset: join, split, fit the encoder on the training rows, and encode."""

import logging
import zlib
from collections import Counter
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from fibinet.config.params import DatasetConfig
from fibinet.config.schema import DAY, FILE, LINE, TIME, Schema
from fibinet.console import track_progress
from fibinet.dataset.encoded_dataset import DatasetMetadata, EncodedDataset
from fibinet.dataset.fitting import fit_encoder, fit_position_codec
from fibinet.dataset.shards import (
    SHARD_ROWS,
    EncodedChunk,
    Shard,
    ShardEncoder,
    plan_shards,
    select_last_row,
    select_training_rows,
)
from fibinet.dataset.split import SUBSETS, Split, plan_split
from fibinet.errors import FibinetError
from fibinet.features.retrieval import retrieve_training_set
from fibinet.features.views import list_usable_inputs
from fibinet.filesystem import remove_path, replace_atomically, write_files
from fibinet.hashing import compute_fingerprint
from fibinet.ingestion.attribution.closed_windows import select_closed_impressions
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.quarantine import load_validated_partitions, read_quarantine
from fibinet.parallel import map_jobs
from fibinet.project import Project
from fibinet.resources import Resources

logger = logging.getLogger(__name__)

_BYTES_PER_CELL = 100
"""An estimate of the memory that one field of one row takes during encoding."""


@dataclass
class _SubsetStats:
    """Totals over the chunks that have been written to one subset."""

    day_row_counts: Counter[str] = field(default_factory=Counter)
    day_checksums: Counter[str] = field(default_factory=Counter)
    click_count: int = 0
    array_checksums: dict[str, int] = field(default_factory=dict)
    indexes: list[pl.DataFrame] = field(default_factory=list)

    def add_chunk(self, chunk: EncodedChunk) -> None:
        self.day_row_counts.update(chunk.day_row_counts)
        self.day_checksums.update(chunk.day_checksums)
        self.click_count += int(chunk.rows.labels.sum())
        self.indexes.append(chunk.index)
        for name, array in vars(chunk.rows).items():
            if isinstance(array, np.ndarray):
                checksum = self.array_checksums.get(name, 0)
                self.array_checksums[name] = zlib.crc32(array.data, checksum)


def build_dataset(project: Project, config: DatasetConfig, directory: Path) -> EncodedDataset:
    """Write the encoded dataset of the project's validated logs to `directory`."""
    schema, resources = project.params.schema, project.resources
    partitions = _select_window(load_validated_partitions(project), schema, config.window_days)
    inputs = list_usable_inputs(schema, read_quarantine(project))
    files = retrieve_training_set(project, partitions, project.get_join_directory(directory))

    with replace_atomically(directory) as temp_directory:
        temp_directory.mkdir()
        closed_directory = temp_directory / "closed"
        files = select_closed_impressions(files, partitions, closed_directory)
        split = plan_split(files, config, schema, resources)
        shards = plan_shards(files)
        copy_directory = temp_directory / "training"
        training_rows, row_count = select_training_rows(shards, split, copy_directory)
        if not row_count:
            raise FibinetError(f"No rows are left to train on. The split is {split.description}.")
        has_counts = schema.impressions is not None
        encoder = fit_encoder(inputs, training_rows, row_count, config, resources, has_counts)
        write_files(temp_directory, encoder.to_files())
        position_codec = fit_position_codec(schema, training_rows, row_count, resources)
        remove_path(copy_directory)

        shard_encoder = ShardEncoder(temp_directory, split, schema, position_codec)
        stats = _encode_shards(shards, shard_encoder, resources)
        remove_path(closed_directory)
        _require_both_classes(stats, split)
        if schema.weight:
            for subset in SUBSETS:
                EncodedDataset(temp_directory).normalize_sample_weights(subset)
        excluded_inputs = [item.name for item in schema.list_inputs() if item not in inputs]
        metadata = _create_metadata(project, split, stats, excluded_inputs)
        day_checksums = {day: n % 2**64 for day, n in sorted(stats["train"].day_checksums.items())}
        test_index = pl.concat(stats["test"].indexes)
        EncodedDataset(temp_directory).write_metadata(metadata, test_index, day_checksums)

    sizes = ", ".join(f"{count:,} {subset}" for subset, count in metadata.rows.items())
    logger.info("Split %s. Rows: %s; %d fields.", split.description, sizes, len(inputs))
    if min(split.sample_fractions) < 1:
        logger.info("Held-out rows are sampled to dataset.max_held_out (%d).", config.max_held_out)
    return EncodedDataset(directory)


def _select_window(partitions: Partitions, schema: Schema, window_days: int | None) -> Partitions:
    """Restrict `partitions` to the newest `window_days` days whose labels are complete."""
    row_counts = partitions.count_rows_by_day()
    if not schema.time:
        return partitions
    last_day = partitions.get_last_complete_day(schema)
    complete_days = [day for day in row_counts if last_day and day <= str(last_day)]
    complete_row_count = sum(row_counts[day] for day in complete_days)
    # Logs that consist mostly of an unfinished day are used whole, and are split by time.
    if not schema.label_lag_days and 2 * complete_row_count < sum(row_counts.values()):
        complete_days = list(row_counts)
    if not complete_days:
        raise FibinetError(
            f"No day has complete labels yet: the logs are complete up to {partitions.watermark}, "
            f"and schema.label_lag_days is {schema.label_lag_days}."
        )
    first_day = complete_days[0]
    if window_days:
        first_day = str(date.fromisoformat(complete_days[-1]) - timedelta(window_days - 1))
    return partitions.select_days(max(first_day, complete_days[0]), complete_days[-1])


def _encode_shards(
    shards: list[Shard], shard_encoder: ShardEncoder, resources: Resources
) -> dict[str, _SubsetStats]:
    cell_count = shard_encoder.schema.count_cells()
    thread_count = resources.choose_thread_count(SHARD_ROWS * cell_count * _BYTES_PER_CELL)
    dataset = EncodedDataset(shard_encoder.directory)
    stats = {subset: _SubsetStats() for subset in SUBSETS}
    row_count = sum(shard.row_count for shard in shards)
    with track_progress(None, "Encoding", "rows", total=row_count, unit_scale=True) as progress:
        for chunks in map_jobs(shard_encoder, shards, resources, thread_count):
            for chunk in chunks:
                dataset.append_rows(chunk.subset, chunk.rows)
                stats[chunk.subset].add_chunk(chunk)
                progress.update(len(chunk.rows))
    return stats


def _require_both_classes(stats: dict[str, _SubsetStats], split: Split) -> None:
    for subset, subset_stats in stats.items():
        row_count = subset_stats.day_row_counts.total()
        if subset_stats.click_count in (0, row_count):
            problem = "only clicks" if subset_stats.click_count else "no clicks"
            raise FibinetError(
                f"The {row_count:,} {subset} rows have {problem}, so models cannot be compared. "
                f"The split is {split.description}. Add logs, or set dataset.split."
            )


def _create_metadata(
    project: Project, split: Split, stats: dict[str, _SubsetStats], excluded_inputs: list[str]
) -> DatasetMetadata:
    last_row = select_last_row(pl.concat(stats["validation"].indexes), split).row(0, named=True)
    version_path = project.data_version_path
    return DatasetMetadata(
        data_version=version_path.read_text() if version_path.exists() else None,
        schema=project.params.schema.to_dict(),
        split_by=split.method,
        split=split.description,
        rows={subset: stats[subset].day_row_counts.total() for subset in SUBSETS},
        days={subset: dict(stats[subset].day_row_counts) for subset in SUBSETS},
        checksum=compute_fingerprint([stats[subset].array_checksums for subset in SUBSETS]),
        last_seen=[str(last_row[DAY]), last_row[FILE], last_row[LINE]],
        last_seen_time=last_row[TIME].isoformat() if split.method == "time" else None,
        excluded_inputs=excluded_inputs,
    )
