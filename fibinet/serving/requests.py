"""Validates a ranking request, and parses its values with the reader that parses the logs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl

from fibinet.config.schema import LINE, Schema
from fibinet.errors import FibinetError, suggest_choice
from fibinet.ingestion.attribution.reading import create_log_reader
from fibinet.ingestion.blocks import REASON, Cells
from fibinet.ingestion.reader import Reader
from fibinet.ingestion.selection import normalize_name
from fibinet.ingestion.values import decode_bytes, group_into_lists, parse_lists
from fibinet.model.fields import Field
from fibinet.serving.nested_values import MISSING, RecordFlattener

MAX_CANDIDATES = 10_000
MAX_VALUE_LENGTH = 10_000
MAX_BROADCAST_BYTES = 64_000_000
"""The limit on the size of the context's values multiplied by the number of candidates."""

_MIN_TRUNCATED_BYTES = 1_000_000
"""A list with a smaller broadcast size is not truncated, which would cost more than it saves."""
_BYTES_PER_VALUE = 16
_MAX_QUOTED_KEY_LENGTH = 80
_SCALAR_TYPES = {str, int, float, bool, type(None), Decimal, date}
_CONVERTERS: dict[type, Callable[[Any], object]] = {
    bytes: decode_bytes,
    timedelta: timedelta.total_seconds,
}
"""Convert the Python values of Parquet's types as the reader does."""


class RequestError(FibinetError):
    """The request is invalid. The message names the key."""


def list_log_columns(schema: Schema) -> list[str]:
    """Return every column that `schema` names in a log file, and the keys that lead to them."""
    columns = [*create_log_reader(schema).list_columns(), schema.label, *schema.columns]
    return [*columns, *RecordFlattener(columns, schema.items, is_item=False).paths_by_key]


class RequestParser:
    """Converts a request to typed rows.

    Args:
        schema: The model's schema.
        fields: The model's input fields.
        ignored_columns: Keys that are accepted and ignored, so that callers can send the column
            of a new field before a model needs it.

    Attributes:
        required_columns: The columns that the schema reads, by normalized name.
    """

    def __init__(
        self, schema: Schema, fields: Sequence[Field], ignored_columns: Collection[str]
    ) -> None:
        self._reader = Reader.for_requests(schema)
        self._time_column = schema.time.column if schema.time else None
        self.required_columns = {normalize_name(name): name for name in self._reader.list_columns()}
        other_columns = [*ignored_columns, *list_log_columns(schema)]
        self._known_keys = self.required_columns.keys() | map(normalize_name, other_columns)
        self._context_flattener, self._candidate_flattener = (
            RecordFlattener(self.required_columns.values(), schema.items, is_item)
            for is_item in (False, True)
        )
        self._vector_columns = {c.column or name for name, c in schema.fields.items() if c.size}

        slot_counts = {field.name: field.slots for field in fields}
        # For each column, the separator of each field that reads it; None for a scalar field.
        self._separators: dict[str, set[str | None]] = {}
        self._max_list_lengths: dict[str, int] = {}
        for name, config in schema.fields.items():
            column, is_list = config.column or name, config.kind in ("multi", "first")
            self._separators.setdefault(column, set()).add(config.separator if is_list else None)
            if is_list:
                lengths = self._max_list_lengths.get(column, 1), slot_counts.get(name, 1)
                self._max_list_lengths[column] = max(lengths)

    def parse(
        self, context: Mapping[str, Any], candidates: Sequence[Mapping[str, Any]]
    ) -> pl.DataFrame:
        """Return one row per candidate. A candidate's value overrides the context's."""
        if len(candidates) > MAX_CANDIDATES:
            raise RequestError(f"{len(candidates):,} candidates; the limit is {MAX_CANDIDATES:,}.")
        candidates = list(map(self._candidate_flattener.flatten, candidates))
        shared_values = self._read_context(
            self._context_flattener.flatten(context), len(candidates)
        )
        candidate_keys = self._match_keys(set().union(*candidates), "candidates")
        columns = {}
        for name in self.required_columns.values():
            if name in candidate_keys:
                default = shared_values.get(name, MISSING)
                values = _gather_values(name, candidate_keys[name], candidates, default)
                columns[name] = self._create_series(name, values)
            elif name in shared_values:
                series = self._create_series(name, [shared_values[name]])
                columns[name] = series.new_from_index(0, len(candidates))
            else:
                raise RequestError(
                    f'"{name}" is missing. Send it in the context or with each candidate, '
                    "as null if it is unknown."
                )
        cells = Cells(columns, pl.int_range(len(candidates), eager=True))
        try:
            block = self._reader.parse_cells(cells, ".", "The request")
        except FibinetError as error:
            raise RequestError(str(error)) from error
        if len(block.rejected):
            index, reason = block.rejected.select(LINE, REASON).row(0)
            raise RequestError(f"Candidate {index}: {reason}.")
        return block.rows

    def _read_context(self, context: Mapping[str, Any], candidate_count: int) -> dict[str, Any]:
        """Return the context's values by column, small enough to repeat for each candidate."""
        keys_by_column = self._match_keys(context, "context")
        values = {name: context[keys[0]] for name, keys in keys_by_column.items()}
        for name in self._max_list_lengths.keys() & values.keys():
            if _estimate_bytes(values[name]) * candidate_count >= _MIN_TRUNCATED_BYTES:
                values[name] = self._truncate_list(name, values[name])
        sizes = {name: _estimate_bytes(value) for name, value in values.items()}
        if (broadcast_bytes := sum(sizes.values()) * candidate_count) > MAX_BROADCAST_BYTES:
            raise RequestError(
                f"The context, repeated for {candidate_count:,} candidates, takes "
                f"{broadcast_bytes:,} bytes; the limit is {MAX_BROADCAST_BYTES:,}. "
                f'Its largest value is "{max(sizes, key=sizes.__getitem__)}".'
            )
        if self._time_column and values.get(self._time_column) is None:
            values[self._time_column] = datetime.now(UTC)
        return values

    def _truncate_list(self, name: str, value: Any) -> Any:
        """Drop the items that no field uses, unless the fields split the column differently."""
        separator, *other_separators = self._separators[name]
        if separator is None or other_separators or not isinstance(value, str | list):
            return value
        lists = parse_lists(self._create_series(name, [value]), separator).values
        items = lists.list.head(self._max_list_lengths[name]).to_list()[0]
        # Text stays text, because a column with any list does not split its other values.
        return separator.join(items or []) if isinstance(value, str) else items or []

    def _match_keys(self, keys: Collection[str], location: str) -> dict[str, list[str]]:
        """Group the spellings in `keys` by the required column that each denotes."""
        keys_by_column: dict[str, list[str]] = {}
        for key in keys:
            normalized_key = normalize_name(key)
            if normalized_key not in self._known_keys:
                quoted_key = key[:_MAX_QUOTED_KEY_LENGTH]
                suggestion = suggest_choice(quoted_key, self.required_columns.values())
                raise RequestError(f"{location}: {quoted_key!r} is not a field. {suggestion}")
            if column := self.required_columns.get(normalized_key):
                keys_by_column.setdefault(column, []).append(key)
        return keys_by_column

    def _create_series(self, name: str, values: list[Any]) -> pl.Series:
        value_types = set(map(type, values))
        try:
            if value_types == {datetime} and name == self._time_column:
                return pl.Series(values)
            if name in self._vector_columns and str not in value_types:
                return _convert_to_vectors(name, values)
            if list in value_types and name in self._max_list_lengths:
                lists = (value if isinstance(value, list) else [value] for value in values)
                texts = [_convert_to_text(name, items) for items in lists]
                return pl.Series(texts, dtype=pl.List(pl.String))
            return pl.Series(_convert_to_text(name, values), dtype=pl.String)
        except (UnicodeError, ValueError, pl.exceptions.PolarsError) as error:
            raise RequestError(f'"{name}" has a value that cannot be read.') from error


def _estimate_bytes(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    items = value if isinstance(value, list) else [value]
    return sum(_BYTES_PER_VALUE + (len(item) if isinstance(item, str) else 0) for item in items)


def _gather_values(
    name: str, keys: list[str], candidates: Sequence[Mapping[str, Any]], default: Any
) -> list[Any]:
    values = [default] * len(candidates)
    for key in keys:
        values = [
            candidate.get(key, value) for candidate, value in zip(candidates, values, strict=True)
        ]
    if default is MISSING:
        for index, value in enumerate(values):
            if value is MISSING:
                raise RequestError(f'Candidate {index}: "{name}" is missing.')
    return values


def _convert_to_vectors(name: str, values: list[Any]) -> pl.Series:
    try:
        vectors = [None if value is None else np.asarray(value, np.float64) for value in values]
        lengths = pl.Series([None if v is None else len(v) for v in vectors], dtype=pl.Int64)
        components = np.concatenate([np.empty(0), *(v for v in vectors if v is not None)])
    except (TypeError, ValueError, OverflowError) as error:
        raise RequestError(f'"{name}" must be a list of numbers, or null.') from error
    return group_into_lists(pl.Series(components), lengths)


def _convert_to_text(name: str, values: list[Any]) -> list[str | None]:
    for value_type in set(map(type, values)) - _SCALAR_TYPES:
        if convert := _CONVERTERS.get(value_type):
            values = [convert(value) if type(value) is value_type else value for value in values]
            continue
        is_numpy_scalar = hasattr(value_type, "is_integer") or issubclass(value_type, str)
        if not is_numpy_scalar:
            raise RequestError(
                f'"{name}" must be text, a number or null, not a {value_type.__name__}.'
            )
    texts = [None if value is None else str(value) for value in values]
    if max(map(len, filter(None, texts)), default=0) > MAX_VALUE_LENGTH:
        raise RequestError(f'"{name}" is longer than {MAX_VALUE_LENGTH:,} characters.')
    return texts
