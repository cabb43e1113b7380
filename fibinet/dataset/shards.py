"""Divides the training set into shards, each of which can be read and encoded independently."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from uuid import UUID, uuid4

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from fibinet import sql
from fibinet.config.schema import (
    BASELINE_SCORE,
    DAY,
    FILE,
    LABEL,
    LINE,
    REQUEST,
    TIME,
    WEIGHT,
    Schema,
)
from fibinet.dataset.encoded_dataset import USER, EncodedDataset
from fibinet.dataset.encoder import Codec, Encoder
from fibinet.dataset.split import SUBSETS, Split
from fibinet.model.rows import EncodedRows

SHARD_ROWS = 100_000


@dataclass(frozen=True)
class Shard:
    """Consecutive rows of one Parquet file.

    Attributes:
        path: The file.
        offset: The index of the shard's first row in the file.
        row_count: The number of rows.
        first_index: The index of the shard's first row in the whole training set.
    """

    path: Path
    offset: int
    row_count: int
    first_index: int

    def read_subsets(self, split: Split) -> Iterator[tuple[str, pl.DataFrame]]:
        """Yield the name and the rows of each subset that has rows in this shard."""
        file_rows = pl.scan_parquet(self.path, glob=False, hive_partitioning=False)
        rows = file_rows.slice(self.offset, self.row_count).collect()
        subset_indices = split.assign_subsets(rows, self.first_index)
        for index, subset in enumerate(SUBSETS):
            if (mask := subset_indices == index).any():
                yield subset, rows if mask.all() else rows.filter(mask)


@dataclass(frozen=True)
class EncodedChunk:
    """The rows that one shard contributes to one subset.

    Attributes:
        subset: One of `SUBSETS`.
        rows: The encoded rows.
        day_row_counts: The number of rows on each day.
        day_checksums: For the training rows of a split by day, the sum of their hashes by day.
        index: The test index's columns for each test row; in another subset, for the last row in
            the split's order.
    """

    subset: str
    rows: EncodedRows
    day_row_counts: dict[str, int]
    day_checksums: dict[str, int]
    index: pl.DataFrame


@dataclass(frozen=True)
class ShardEncoder:
    """Encodes shards. Each process reads the encoder from `directory` once, so jobs stay small."""

    directory: Path
    split: Split
    schema: Schema
    position_codec: Codec | None = None
    cache_key: UUID = field(default_factory=uuid4)
    """Distinguishes this encoder from an earlier one in the same directory."""

    def load_encoder(self) -> Encoder:
        """Return the encoder, from this process's cache if it is there."""
        return _load_encoder(self.directory, self.cache_key)

    def __call__(self, shard: Shard) -> list[EncodedChunk]:
        return [self._encode_chunk(subset, rows) for subset, rows in shard.read_subsets(self.split)]

    def _encode_chunk(self, subset: str, rows: pl.DataFrame) -> EncodedChunk:
        day_row_counts = {str(day): n for day, n in rows[DAY].value_counts().sort(DAY).rows()}
        day_checksums, weight = {}, [WEIGHT] if self.schema.is_weighted else []
        if subset == "train" and self.split.method == "day":
            hashes = rows.select(TIME, LABEL, *weight, *self.schema.fields).hash_rows().to_numpy()
            for day in rows[DAY].unique():
                day_checksums[str(day)] = int(hashes[(rows[DAY] == day).to_numpy()].sum())
        user = [pl.col(self.schema.user).alias(USER)] if self.schema.user else []
        report_columns = [name for name in (REQUEST, BASELINE_SCORE) if name in rows.columns]
        index = rows.select(DAY, TIME, FILE, LINE, *user, *report_columns)
        if subset != "test":
            index = select_last_row(index, self.split)
        encoded_rows = self.load_encoder().encode(rows)
        if self.schema.is_weighted:
            sample_weights = rows[WEIGHT].cast(pl.Float32).to_numpy()
            encoded_rows = replace(encoded_rows, sample_weights=sample_weights)
        if self.position_codec:
            positions = self.position_codec.encode(rows)[0][:, 0].astype(np.uint8)
            encoded_rows = replace(encoded_rows, positions=positions)
        return EncodedChunk(subset, encoded_rows, day_row_counts, day_checksums, index)


def select_last_row(index: pl.DataFrame, split: Split) -> pl.DataFrame:
    """Return the row of `index` that comes last in the split's order."""
    return (index.sort(TIME, maintain_order=True) if split.method == "time" else index).tail(1)


def plan_shards(files: Sequence[Path]) -> list[Shard]:
    """Divide `files` at row-group boundaries, so that no row group is read twice."""
    shards, file_first_index = [], 0
    for path in files:
        metadata, start, end = pq.read_metadata(path), 0, 0
        for row_group in range(metadata.num_row_groups):
            end += metadata.row_group(row_group).num_rows
            if end - start >= SHARD_ROWS or start < end == metadata.num_rows:
                shards.append(Shard(path, start, end - start, file_first_index + start))
                start = end
        file_first_index += end
    return shards


def select_training_rows(
    shards: Sequence[Shard], split: Split, temp_directory: Path
) -> tuple[str, int]:
    """Return a SQL table expression for the training rows, and their count.

    Rows that are not a prefix of the training set are copied to `temp_directory`.
    """
    # A field of this name hides DuckDB's virtual column.
    has_row_numbers = "file_row_number" not in pq.read_schema(shards[0].path).names
    if split.method in ("day", "position") and has_row_numbers:
        row_count = int(split.boundaries[0])
        return _select_prefix(shards, row_count), row_count
    temp_directory.mkdir()
    row_count = 0
    for index, shard in enumerate(shards):
        for subset, rows in shard.read_subsets(split):
            if subset == "train":
                rows.write_parquet(temp_directory / f"{index:08}.parquet", compression="lz4")
                row_count += len(rows)
    return sql.scan_parquet(temp_directory), row_count


def _select_prefix(shards: Sequence[Shard], row_count: int) -> str:
    last = [shard for shard in shards if shard.first_index < max(row_count, 1)][-1]
    last_file_index = last.first_index - last.offset
    whole_files = dict.fromkeys(s.path for s in shards if s.first_index < last_file_index)
    queries = [f"FROM {sql.scan_parquet(*whole_files)}"] if whole_files else []
    remainder = row_count - last_file_index
    queries.append(f"FROM {sql.scan_parquet(last.path)} WHERE file_row_number < {remainder}")
    return f"({' UNION ALL '.join(queries)})"


@lru_cache(maxsize=1)
def _load_encoder(directory: Path, cache_key: UUID) -> Encoder:
    return EncodedDataset(directory).encoder
