"""Selects columns from nested records by dotted path, and expands each record's list of items.

JSON and Parquet both present a chunk of records as a `Node`, so they follow the same rules.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import polars as pl

from fibinet.errors import FibinetError
from fibinet.ingestion.blocks import Cells
from fibinet.ingestion.items import ItemColumns, expand_items
from fibinet.ingestion.selection import (
    RECORD_PREFIX,
    ColumnSelection,
    list_path_prefixes,
    normalize_name,
    resolve_column,
)
from fibinet.ingestion.values import group_into_lists

MAX_DEPTH = 10
"""The limit on the number of keys in a path."""
_MAX_SURVEYED_COLUMNS = 1000
"""A survey does not expand an object that would exceed this, such as one keyed by ids."""


class Node(Protocol):
    """The values that a chunk of records has at one path."""

    @property
    def is_list(self) -> bool:
        """Whether the values are lists."""

    def list_keys(self) -> Sequence[str]:
        """Return the keys that occur, if the values are objects."""

    def get_child(self, key: str) -> Node:
        """Return each object's value for `key`."""

    def flatten_lists(self) -> tuple[pl.Series, Node]:
        """Return the length of each list, which is null for a null, and all lists' elements."""

    def to_series(self) -> pl.Series:
        """Return the values as cells."""

    def get_declared_type(self) -> pl.DataType:
        """Return the type that the file gives the values."""


@dataclass
class _ColumnCollector:
    """Walks a tree of nodes, and collects the cells at `paths`, or at all paths if that is None.

    All dictionaries are keyed by normalized path.
    """

    paths: set[str] | None
    file_name: str
    items_path: str | None = None
    columns: dict[str, pl.Series] = field(default_factory=dict)
    types: dict[str, pl.DataType] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)
    object_lists: list[str] = field(default_factory=list)
    items_node: Node | None = None

    def __post_init__(self) -> None:
        paths = [*(self.paths or ()), self.items_path or ""]
        self._parents = {prefix for path in paths for prefix in list_path_prefixes(path)}

    def collect(
        self, node: Node, prefix: str = "", depth: int = 1, lengths: pl.Series | None = None
    ) -> None:
        """Collect from the objects of `node`. With `lengths`, they are the elements of lists."""
        if depth > MAX_DEPTH:
            raise FibinetError(
                f'{self.file_name}: the keys under "{prefix[:-1]}" are nested more than '
                f"{MAX_DEPTH} deep, which is the limit."
            )
        for key in node.list_keys():
            name = prefix + key.strip()
            path = normalize_name(name)
            self.spellings.setdefault(path, name)
            is_selected = self.paths is None or path in self.paths
            if path == self.items_path and lengths is None:
                self.items_node = node.get_child(key)
            elif key.strip() and (is_selected or path in self._parents):
                child = node.get_child(key)
                is_expanded = self._expand(child, name, depth, lengths)
                if is_selected and not (is_expanded and self.paths is None):
                    self.add_column(path, child, lengths)

    def _expand(self, node: Node, name: str, depth: int, lengths: pl.Series | None) -> bool:
        """Collect from the objects, or lists of objects, in `node`. Return whether it has any."""
        if self.paths is not None and normalize_name(name) not in self._parents:
            return False
        if is_list := node.is_list and lengths is None:
            lengths, node = node.flatten_lists()
        key_count = len(node.list_keys())
        is_too_large = depth == MAX_DEPTH or len(self.columns) + key_count > _MAX_SURVEYED_COLUMNS
        if not key_count or (self.paths is None and is_too_large):
            return False
        if is_list:
            self.object_lists.append(name)
        self.collect(node, f"{name}.", depth + 1, lengths)
        return True

    def add_column(self, path: str, node: Node, lengths: pl.Series | None = None) -> None:
        """Store the cells of `node` under `path`; with `lengths`, grouped into lists."""
        cells = node.to_series()
        if self.paths is None:
            dtype = node.get_declared_type()
            self.types[path] = dtype if lengths is None else pl.List(dtype)
        if lengths is not None:
            cells = group_into_lists(cells, lengths)
        if self.paths is None and _has_nested_values(cells.dtype):
            cells = pl.repeat(None, len(cells), dtype=pl.String, eager=True)  # No kind reads this.
        if path in self.columns and self.columns[path].dtype == cells.dtype:  # "a.b" and a: {b}.
            cells = cells.fill_null(self.columns[path])
        self.columns[path] = cells


def _has_nested_values(dtype: pl.DataType) -> bool:
    return (dtype.inner if isinstance(dtype, pl.List) else dtype).is_nested()


class RecordSplitter:
    """Converts the chunks of one file to cells.

    Attributes:
        selection: The columns to read. In a survey, the first chunk sets its `items`.
    """

    def __init__(self, selection: ColumnSelection, file_name: str) -> None:
        self.selection, self._file_name = selection, file_name
        self._is_first_chunk = True
        self._seen_names: dict[str, str] = {}

    def split(self, records: Node, chunk: Cells) -> Iterator[Cells]:
        """Yield the selected columns of `records`, whose lines `chunk` describes."""
        if self.selection.survey and self._is_first_chunk and self.selection.items is None:
            self.selection = replace(self.selection, items=self._detect_items(records))
        self._is_first_chunk = False
        selection = self.selection
        sources = {name: resolve_column(name, selection.items) for name in selection.columns}
        record_paths = {record_path for record_path, _ in sources.values()}
        items_path = normalize_name(selection.items) if selection.items else None
        outer = self._collect(records, record_paths, items_path)
        inner, lengths = _ColumnCollector(None, self._file_name), None
        if outer.items_node:
            lengths, elements = outer.items_node.flatten_lists()
            inner = self._collect(elements, {path for _, path in sources.values() if path})
            if not elements.list_keys():
                inner.add_column("", elements)
        if selection.survey:
            sources = self._name_columns(outer, inner, lengths)

        columns, item_columns, types = {}, {}, {}
        for name, (record_path, item_path) in sources.items():
            if record_path in outer.columns:
                columns[name], types[name] = (
                    outer.columns[record_path],
                    outer.types.get(record_path),
                )
            if item_path is not None and item_path in inner.columns:
                item_columns[name], types[name] = (
                    inner.columns[item_path],
                    inner.types.get(item_path),
                )
            if name in types:
                self._seen_names.setdefault(normalize_name(name), name)
            elif normalize_name(name) not in selection.optional:
                columns[name] = pl.repeat(None, len(chunk.lines), dtype=pl.String, eager=True)
        self._seen_names = outer.spellings | self._seen_names
        for path, name in inner.spellings.items():
            self._seen_names.setdefault(f"{items_path}.{path}", f"{selection.items}.{name}")
        declared_types = {name: dtype for name, dtype in types.items() if dtype is not None}
        chunk = replace(chunk, columns=columns, types=declared_types, items=selection.items or None)
        if selection.items:
            yield from expand_items(chunk, ItemColumns(item_columns, lengths), selection)
        else:
            yield chunk

    def check_columns(self, other_names: Sequence[str] = ()) -> None:
        """Raise `FibinetError` if no chunk so far had some selected column.

        Args:
            other_names: Columns of the file that were not read, to list in the message.
        """
        names = {normalize_name(name): name for name in other_names} | self._seen_names
        if names:
            self.selection.locate_columns(list(names.values()), self._file_name)

    def _collect(
        self, node: Node, paths: set[str], items_path: str | None = None
    ) -> _ColumnCollector:
        selected_paths = None if self.selection.survey else paths
        collector = _ColumnCollector(selected_paths, self._file_name, items_path)
        collector.collect(node)
        return collector

    def _detect_items(self, records: Node) -> str | None:
        """Return the list that holds a required column, such as the label, or that parallels it."""
        collector = self._collect(records, set())
        required_paths = [normalize_name(name) for name in self.selection.columns]
        for name in collector.object_lists:
            prefix = f"{normalize_name(name)}."
            if any(
                prefix + path.removeprefix(prefix) in collector.columns for path in required_paths
            ):
                return name
        list_lengths = {
            path: cells.list.len().fill_null(0)
            for path, cells in collector.columns.items()
            if isinstance(cells.dtype, pl.List)
        }
        # Only a survey for one column, the label, implies that this column holds a scalar.
        if len(required_paths) != 1 or required_paths[0] not in list_lengths:
            return None
        label_lengths = list_lengths.pop(required_paths[0])
        for path, lengths in list_lengths.items():
            if lengths.equals(label_lengths):
                name = collector.spellings[path]
                return next((p for p in collector.object_lists if name.startswith(f"{p}.")), name)
        return None

    def _name_columns(
        self, outer: _ColumnCollector, inner: _ColumnCollector, lengths: pl.Series | None
    ) -> dict[str, tuple[str, str | None]]:
        """Return the path in the records and in the items of each column, by its shortest name."""
        items = self.selection.items or ""
        required_paths = set(map(normalize_name, self.selection.columns))
        names = []
        for path, cells in outer.columns.items():
            # A record without items, such as a click event, may use an item's key in its sense.
            is_shadowed = (
                path in inner.columns
                and lengths is not None
                and (cells.is_not_null() & lengths.is_not_null()).any()
            )
            names.append((RECORD_PREFIX if is_shadowed else "") + outer.spellings[path])
        for path in inner.columns:
            full_name = f"{items}.{inner.spellings[path]}" if path else items
            is_full = not path or normalize_name(full_name) in required_paths
            names.append(full_name if is_full else inner.spellings[path])
        return {name: resolve_column(name, self.selection.items) for name in names}
