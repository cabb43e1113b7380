"""Flattens the nested objects of a request to the columns that the schema reads by dotted path."""

from collections.abc import Iterable, Mapping
from typing import Any

from fibinet.ingestion.selection import list_path_prefixes, normalize_name, resolve_column

MISSING = object()
"""Stands for a key that a request lacks, as opposed to a null."""


class RecordFlattener:
    """Maps a context, which is a log record, or a candidate, which is an item, to columns.

    Args:
        columns: The columns of the schema.
        items: The schema's `items`.
        is_item: Whether the records to flatten are candidates.

    Attributes:
        paths_by_key: For each normalized key that leads to a column of another name, those columns,
            each with the rest of its path.
    """

    def __init__(self, columns: Iterable[str], items: str | None, is_item: bool) -> None:
        self.paths_by_key: dict[str, list[tuple[str, str]]] = {}
        self._items_key = normalize_name(items) if items and not is_item else None
        for column in columns:
            record_path, item_path = resolve_column(column, items)
            if is_item and items and item_path is None:
                continue
            keys = list_path_prefixes(record_path)
            for key in keys if record_path == normalize_name(column) else [*keys, record_path]:
                self.paths_by_key.setdefault(key, []).append((column, record_path[len(key) + 1 :]))

    def flatten(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `record` with a key for each column that it holds under another key."""
        if not self.paths_by_key and not self._items_key:
            return record
        values = {}
        for key, value in record.items():
            if (normalized_key := normalize_name(key)) == self._items_key and isinstance(
                value, list
            ):
                continue  # A whole log record may be the context. The candidates are its items.
            values[key] = value
            for column, path in self.paths_by_key.get(normalized_key, ()):
                if (nested_value := _get_nested_value(value, path)) is not MISSING:
                    values.setdefault(column, nested_value)
        return values


def _get_nested_value(value: Any, path: str) -> Any:
    """Return the value at `path` in an object, or the values in a list of objects."""
    if not path or value is None:
        return value
    if isinstance(value, list):
        elements = (_get_nested_value(v, path) for v in value if isinstance(v, Mapping))
        return [None if element is MISSING else element for element in elements]
    if isinstance(value, Mapping):
        for key, child in value.items():
            if f"{path}.".startswith(prefix := f"{normalize_name(str(key))}."):
                return _get_nested_value(child, path[len(prefix) :])
    return MISSING
