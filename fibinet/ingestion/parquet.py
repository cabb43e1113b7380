"""Splits Parquet files into cells. Only the selected columns, and fields of structs, are read."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from fibinet.ingestion.blocks import CHUNK_ROWS, Cells
from fibinet.ingestion.nested import RecordSplitter
from fibinet.ingestion.selection import (
    ColumnSelection,
    list_path_prefixes,
    normalize_name,
    resolve_column,
)
from fibinet.ingestion.values import decode_binary, group_into_lists

_MAX_CHUNK_VALUES = 4_000_000
"""A chunk has fewer rows if a column of lists would otherwise have more values than this."""
_LIST_LEVELS = re.compile(r"\.(?:list\.(?:element|item)|bag\.array_element|array)\b")


@dataclass(frozen=True)
class _ParquetNode:
    """A `Node` whose values have one declared type.

    Attributes:
        values: The values.
        utc_keys: The keys of the INT96 type, in which Spark, Hive and Impala write UTC instants.
    """

    values: pl.Series
    utc_keys: Collection[str]

    @property
    def is_list(self) -> bool:
        return isinstance(self.values.dtype, pl.List | pl.Array)

    def list_keys(self) -> Sequence[str]:
        if isinstance(self.values.dtype, pl.Map):
            keys = self.values.map.keys().explode().drop_nulls().unique(maintain_order=True)
            return keys.to_list() if keys.dtype == pl.String else []
        return self.values.struct.fields if isinstance(self.values.dtype, pl.Struct) else []

    def get_child(self, key: str) -> _ParquetNode:
        is_map = isinstance(self.values.dtype, pl.Map)
        values = self.values.map.get(key) if is_map else self._fields.get_column(key)
        return replace(self, values=values)

    def flatten_lists(self) -> tuple[pl.Series, _ParquetNode]:
        if not self.is_list:
            lengths = self.values.is_not_null().cast(pl.UInt32).set(self.values.is_null(), None)
            return lengths, replace(self, values=self.values.drop_nulls())
        lists = self._to_lists()
        elements = lists.explode(empty_as_null=False, keep_nulls=False)
        return lists.list.len(), replace(self, values=elements)

    def to_series(self) -> pl.Series:
        values = self._to_lists() if self.is_list else self.values
        if values.dtype == pl.Binary:
            return decode_binary(values)
        if values.dtype == pl.Duration:
            return values.dt.total_seconds(fractional=True)
        if values.dtype == pl.Datetime and values.name in self.utc_keys:
            return values.dt.replace_time_zone("UTC")
        if values.dtype in (pl.List(pl.Binary), pl.List(pl.Duration)):
            lengths, elements = self.flatten_lists()
            return group_into_lists(elements.to_series(), lengths)
        return values

    def get_declared_type(self) -> pl.DataType:
        return self.values.dtype

    @cached_property
    def _fields(self) -> pl.DataFrame:
        return self.values.struct.unnest()

    def _to_lists(self) -> pl.Series:
        return self.values.arr.to_list() if isinstance(self.values.dtype, pl.Array) else self.values


def split_parquet(path: Path, selection: ColumnSelection, file_name: str) -> Iterator[Cells]:
    """Yield the selected columns of each chunk of rows."""
    with pq.ParquetFile(path, coerce_int96_timestamp_unit="us") as source:
        names = source.schema_arrow.names
        top_level_names = set(map(normalize_name, names))
        top_level_columns = [c for c in selection.columns if normalize_name(c) in top_level_names]
        replace(selection, columns=top_level_columns).locate_columns(names, file_name)
        stored_paths = names if selection.survey else _select_paths(source.schema_arrow, selection)
        leaf_names = [_LIST_LEVELS.sub("", column.path) for column in source.schema]
        utc_keys = {column.name for column in source.schema if column.physical_type == "INT96"}
        # A map's keys are data, so one is missing only if the whole file lacks it.
        has_maps = any(".key_value." in name for name in leaf_names)
        splitter, first_row = RecordSplitter(selection, file_name), 1
        batch_size = _choose_batch_size(source, stored_paths)
        for batch in source.iter_batches(batch_size, columns=stored_paths or names[:1]):
            records = _ParquetNode(pl.DataFrame(batch).to_struct(), utc_keys)
            lines = pl.int_range(first_row, first_row + len(batch), eager=True)
            for cells in splitter.split(records, Cells({}, lines)):
                if first_row == 1 and not has_maps:
                    splitter.check_columns(leaf_names)
                yield cells
            first_row += len(batch)
        if source.metadata.num_rows:
            splitter.check_columns(leaf_names)


def _select_paths(schema: pa.Schema, selection: ColumnSelection) -> list[str]:
    """Return the stored columns, and fields of structs, that hold the selected columns."""
    paths = {resolve_column(name, selection.items)[0] for name in selection.columns}
    paths |= {normalize_name(selection.items)} if selection.items else set()
    parents = {prefix for path in paths for prefix in list_path_prefixes(path)}

    def list_paths(fields: Iterable[pa.Field], prefix: str) -> Iterator[str]:
        for field in fields:
            path = normalize_name(name := prefix + field.name)
            if path in parents and path not in paths and pa.types.is_struct(field.type):
                yield from list_paths(field.type, f"{name}.")
            elif path in paths or path in parents:
                yield name

    return list(list_paths(schema, ""))


def _choose_batch_size(source: pq.ParquetFile, stored_paths: Sequence[str]) -> int:
    prefixes = tuple(f"{path}." for path in stored_paths)
    indices = [
        index
        for index, column in enumerate(source.schema)
        if column.max_repetition_level and column.path.startswith(prefixes)
    ]
    if not indices or not source.metadata.num_rows:
        return CHUNK_ROWS
    groups = map(source.metadata.row_group, range(source.num_row_groups))
    values_per_row = max(
        group.column(index).num_values / max(1, group.num_rows)
        for group in groups
        for index in indices
    )
    return max(1, min(CHUNK_ROWS, int(_MAX_CHUNK_VALUES / values_per_row)))
