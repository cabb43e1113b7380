"""The encoded dataset on disk, read through memory maps."""

from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl

from fibinet import metrics
from fibinet.config.schema import DAY, FILE, LINE, TIME
from fibinet.dataset.encoder import Encoder
from fibinet.filesystem import read_files, read_json, write_json
from fibinet.ingestion.partitions import get_natural_sort_key
from fibinet.model.rows import EncodedRows

USER = "_user"
_ARRAY_DTYPES = {
    "ids": np.int32,
    "weights": np.float16,
    "labels": np.uint8,
    "sample_weights": np.float32,
    "positions": np.uint8,
}


@dataclass(frozen=True)
class DatasetMetadata:
    """Which rows a dataset holds. Each bundle stores a copy, with these names as its keys.

    Attributes:
        data_version: The hash in `data.dvc`.
        schema: The schema, as `Schema.to_dict` returns it.
        split_by: The split's method.
        split: The split's description.
        rows: Each subset's row count.
        days: Each subset's row count on each day.
        checksum: A hash of all the encoded rows.
        last_seen: The day, file and line of the last training or validation row.
        last_seen_time: That row's time in ISO format, if the split is by time.
        excluded_inputs: Inputs of the schema that the encoder omits because they are quarantined.
    """

    data_version: str | None
    schema: dict[str, Any]
    split_by: Literal["day", "time", "position", "random"]
    split: str
    rows: dict[str, int]
    days: dict[str, dict[str, int]]
    checksum: str
    last_seen: list[Any]
    last_seen_time: str | None = None
    excluded_inputs: list[str] = field(default_factory=list)

    def select_unseen_rows(self, index: pl.DataFrame, other: DatasetMetadata) -> pl.DataFrame:
        """Return the test rows of another dataset that this one neither trains nor validates on.

        Args:
            index: The other dataset's test index.
            other: The other dataset's metadata.
        """
        if self.split_by == "random" and self.split == other.split:
            return index  # A row keeps its subset in a random split.
        last_day, last_file, last_line = self.last_seen
        if self.last_seen_time:
            key, last_key = pl.col(TIME), pl.lit(datetime.fromisoformat(self.last_seen_time))
        else:
            key, last_key = pl.col(DAY).cast(pl.String), pl.lit(last_day)
        later_files = [
            name
            for name in index[FILE].unique()
            if get_natural_sort_key(name) > get_natural_sort_key(last_file)
        ]
        is_later_line = (pl.col(FILE) == last_file) & (pl.col(LINE) > last_line)
        is_later_position = pl.col(FILE).is_in(later_files) | is_later_line
        return index.filter((key > last_key) | ((key == last_key) & is_later_position))


@dataclass(frozen=True)
class EncodedDataset:
    """A directory with the encoder, each subset's arrays, and the metadata."""

    directory: Path

    @cached_property
    def metadata(self) -> DatasetMetadata:
        return DatasetMetadata(**read_json(self.directory / "origin.json", made_by="dataset"))

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder.from_files(self.encoder_files)

    @cached_property
    def encoder_files(self) -> dict[str, bytes]:
        return read_files(self.directory, "encoder.*")

    def load_rows(self, subset: str) -> EncodedRows:
        """Map the arrays of "train", "validation" or "test" into memory."""
        row_count = self.metadata.rows[subset]

        def map_array(name: str) -> Any:
            return self._map_array(subset, name, "r").view(np.ndarray)

        weights = map_array("weights").reshape(row_count, -1) if self.encoder.weighted else None
        has_counts = "impressions" in self.metadata.schema
        is_weighted = has_counts or "weight" in self.metadata.schema
        return EncodedRows(
            map_array("ids").reshape(row_count, -1),
            weights,
            map_array("labels"),
            map_array("sample_weights") if is_weighted else None,
            has_counts,
            map_array("positions") if "position" in self.metadata.schema else None,
        )

    def load_test_index(self) -> pl.DataFrame:
        """Return each test row's day, time, file and line, and any user, request and baseline."""
        return pl.read_parquet(self.directory / "test.parquet", glob=False)

    def load_day_checksums(self) -> dict[str, int]:
        """Return a checksum of each training day's logged values, if the split is by day."""
        return read_json(self.directory / "day-checksums.json", made_by="dataset")

    def append_rows(self, subset: str, rows: EncodedRows) -> None:
        """Append `rows` to the subset's arrays."""
        for name in _ARRAY_DTYPES:
            if (array := getattr(rows, name)) is not None:
                with self._get_array_path(subset, name).open("ab") as file:
                    file.write(array.data)

    def normalize_sample_weights(self, subset: str) -> None:
        """Scale the subset's sample weights to sum to their effective number of impressions.

        Regularization and the gate can then treat them as counts, whatever their logged scale.
        """
        sample_weights = self._map_array(subset, "sample_weights", "r+")
        labels = self._map_array(subset, "labels", "r")
        sample_weights /= metrics.compute_design_effect(labels, sample_weights)
        sample_weights.flush()

    def write_metadata(
        self, metadata: DatasetMetadata, test_index: pl.DataFrame, day_checksums: dict[str, int]
    ) -> None:
        """Complete the dataset, after all its rows have been appended."""
        test_index.write_parquet(self.directory / "test.parquet")
        write_json(self.directory / "day-checksums.json", day_checksums)
        write_json(self.directory / "origin.json", asdict(metadata))

    def _map_array(self, subset: str, name: str, mode: Literal["r", "r+"]) -> np.memmap[Any, Any]:
        return np.memmap(self._get_array_path(subset, name), _ARRAY_DTYPES[name], mode)

    def _get_array_path(self, subset: str, name: str) -> Path:
        return self.directory / f"{subset}.{name}"
