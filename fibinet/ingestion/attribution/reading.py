"""Reads files of impressions, of events, or of both, for a schema with `events`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import polars as pl

from fibinet.config.schema import (
    DAY,
    LABEL,
    LINE,
    TIME,
    Column,
    EventsConfig,
    EventStream,
    Schema,
    get_outcome_column,
)
from fibinet.errors import FibinetError
from fibinet.ingestion.blocks import REJECTED_SCHEMA, Block, Cells
from fibinet.ingestion.reader import Reader
from fibinet.ingestion.selection import format_names
from fibinet.ingestion.values import cast_to_text, parse_categories

KEY, VALUE = "_key", "_value"
"""The columns of an event with the hash of its join keys, and with its `value` if it has one."""
TIE_BREAKER = "_tie_breaker"
"""Orders impressions with equal keys and times by their fields, whatever files they are in."""
_KEY_PREFIX = "_key_part_"


def get_key_column(events: EventsConfig, stream: str) -> str:
    """Return the impressions' column with the hash of the keys that join `stream`."""
    streams = events.list_streams()
    return f"{KEY}_{[other.keys for other in streams.values()].index(streams[stream].keys)}"


@dataclass(frozen=True)
class EventBlock(Block):
    """A block whose `rows` are unlabelled impressions. Without any, `rows` has no columns.

    Attributes:
        events: By stream, the columns `LINE`, `DAY`, `TIME`, `KEY` and perhaps `VALUE`.
        ignored_types: The number of rows of each type that the schema does not name.
        required_columns: The columns that the types of these rows need.
        present_columns: The selected columns that these rows have.
    """

    events: dict[str, pl.DataFrame]
    ignored_types: Counter[str]
    required_columns: set[str]
    present_columns: set[str]


@dataclass(frozen=True, kw_only=True)
class EventReader(Reader):
    """Reads the columns that any of its readers needs, and passes each row to one of them.

    Attributes:
        events: The schema's `events`.
        impression_reader: None for a file that holds only events.
        event_readers: By stream.
        type_column: None if all rows of the file are of one kind.
    """

    events: EventsConfig
    impression_reader: Reader | None = None
    event_readers: Mapping[str, Reader] = field(default_factory=dict)
    type_column: str | None = None

    @classmethod
    def for_file(cls, schema: Schema, events: EventsConfig, stream: str | None) -> EventReader:
        """Return a reader of the files of `stream` or, if that is None, of the log files."""
        streams = events.list_streams()
        if stream:
            reader = _create_event_reader(schema, streams[stream])
            return cls(**vars(reader), events=events, event_readers={stream: reader})
        reader = _create_impression_reader(schema, events)
        event_readers = {
            name: _create_event_reader(schema, stream)
            for name, stream in streams.items()
            if stream.type is not None
        }
        # With the events' fields, their values count as evidence of the file's decimal mark.
        fields = dict(reader.fields)
        for name, event_reader in event_readers.items():
            fields |= {f"{key}:{name}": column for key, column in event_reader.fields.items()}
        return cls(
            **vars(replace(reader, fields=fields)),
            events=events,
            impression_reader=reader,
            event_readers=event_readers,
            type_column=events.type_column,
        )

    def list_columns(self) -> list[str]:
        """Return the names that the columns to read have in a file."""
        names = [self.type_column, *super().list_columns()]
        names += [reader.time.column for reader in self.event_readers.values() if reader.time]
        return list(dict.fromkeys(filter(None, names)))

    def list_optional_columns(self) -> list[str]:
        """Return the columns that only some types of rows need, since a file may lack a type."""
        if not self.type_column:
            return super().list_optional_columns()
        return [name for name in self.list_columns() if name != self.type_column]

    def read(self, path: Path, file_name: str) -> Iterator[Block]:
        """Yield the `EventBlock`s of the file at `path`. Error messages call it `file_name`."""
        required_columns, present_columns = set[str](), set[str]()
        for block in super().read(path, file_name):
            assert isinstance(block, EventBlock)
            required_columns |= block.required_columns
            present_columns |= block.present_columns
            yield block
        if missing_columns := sorted(required_columns - present_columns):
            raise FibinetError(f"{file_name}: missing columns {format_names(missing_columns)}.")

    def parse_cells(self, cells: Cells, decimal: str, file_name: str) -> EventBlock:
        """Parse each row as an impression or as an event. See `Reader.parse_cells`."""
        types = _RowTypes(cells.columns[self.type_column]) if self.type_column else None
        ignored_types, required_columns = types.count_rows() if types else Counter(), set[str]()
        malformed = [(*line, False) for line in cells.malformed]
        malformed_lines = pl.DataFrame(malformed, REJECTED_SCHEMA, orient="row")
        blocks = [Block(pl.DataFrame(), malformed_lines, cells.skipped)]

        def parse_rows(reader: Reader, type_name: str | None) -> pl.DataFrame:
            selected = replace(cells, malformed=[], skipped=0)
            if types and type_name is not None:
                del ignored_types[_normalize_types(type_name)[0]]
                mask = types.select_rows(type_name)
                selected = _filter_cells(selected, mask, reader.list_columns())
            if selected.lines.is_empty():
                return pl.DataFrame()
            required_columns.update({*reader.list_columns()} - {*reader.list_optional_columns()})
            blocks.append(reader.parse_cells(selected, decimal, file_name))
            return blocks[-1].rows

        impressions, events, streams = pl.DataFrame(), {}, self.events.list_streams()
        if self.impression_reader and len(
            rows := parse_rows(self.impression_reader, self.events.impression)
        ):
            impressions = self._add_join_columns(rows)
        for name, reader in self.event_readers.items():
            if len(rows := parse_rows(reader, streams[name].type)):
                key_hashes = rows.select(_KEY_PREFIX + k for k in streams[name].keys).hash_rows()
                values = [VALUE] if streams[name].value else []
                events[name] = rows.select(LINE, DAY, TIME, key_hashes.alias(KEY), *values)
        return EventBlock(
            impressions,
            pl.concat(block.rejected for block in blocks).sort(LINE),
            sum(block.skipped for block in blocks),
            events,
            ignored_types,
            required_columns,
            cells.columns.keys() - cells.absent,
        )

    def _add_join_columns(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Replace the keys by their hashes, and add the label and outcomes of no events."""
        key_hashes = {}
        for name, stream in self.events.list_streams().items():
            if (column := get_key_column(self.events, name)) not in key_hashes:
                keys = rows.select(_find_key_field(self.schema, key) for key in stream.keys)
                key_hashes[column] = _hash_complete_keys(keys)
        return rows.drop(
            name for name in rows.columns if name.startswith(_KEY_PREFIX)
        ).with_columns(
            pl.lit(0, pl.Int8).alias(LABEL),
            *(pl.lit(0.0, pl.Float64).alias(get_outcome_column(n)) for n in self.events.outcomes),
            **key_hashes,
        )


@dataclass(frozen=True, kw_only=True)
class _ImpressionSelector(Reader):
    """Skips the rows whose type is set, and is not that of an impression."""

    type_column: str
    impression_type: str

    def list_columns(self) -> list[str]:
        return list(dict.fromkeys([*super().list_columns(), self.type_column]))

    def list_optional_columns(self) -> list[str]:
        return [*super().list_optional_columns(), self.type_column]

    def parse_cells(self, cells: Cells, decimal: str, file_name: str) -> Block:
        mask = _RowTypes(cells.columns[self.type_column]).select_rows(self.impression_type, "")
        selected = _filter_cells(cells, mask, list(cells.columns))
        return super().parse_cells(selected, decimal, file_name)


def create_scoring_reader(schema: Schema) -> Reader:
    """Return a reader of a file to be scored. Of a stream of events, it reads the impressions."""
    reader, events = Reader.for_requests(schema), schema.events
    if not (events and events.type_column and events.impression):
        return reader
    return _ImpressionSelector(
        **vars(reader), type_column=events.type_column, impression_type=events.impression
    )


def create_log_reader(schema: Schema, stream: str | None = None) -> Reader:
    """Return a reader of the log files or, if `stream` is given, of that stream's own files."""
    if schema.events:
        return EventReader.for_file(schema, schema.events, stream)
    return Reader.for_logs(schema)


def list_key_columns(events: EventsConfig) -> list[str]:
    """Return the impressions' columns that hold key hashes."""
    return list(dict.fromkeys(get_key_column(events, stream) for stream in events.list_streams()))


def _create_impression_reader(schema: Schema, events: EventsConfig) -> Reader:
    reader = Reader.for_logs(schema)
    derived_outcomes = set(map(get_outcome_column, events.outcomes))
    fields = {
        name: column for name, column in reader.fields.items() if name not in derived_outcomes
    }
    for stream in events.list_streams().values():
        for key in stream.keys:
            key_column = Column("categorical", _get_source_column(schema, key))
            fields.setdefault(_find_key_field(schema, key), key_column)
    return replace(reader, fields=fields, label=None)


def _create_event_reader(schema: Schema, stream: EventStream) -> Reader:
    assert schema.time is not None
    fields = {
        _KEY_PREFIX + key: Column(
            "categorical", stream.columns.get(key, _get_source_column(schema, key))
        )
        for key in stream.keys
    }
    if stream.value:
        fields[VALUE] = Column("numeric", stream.value)
    time_column = stream.columns.get(schema.time.column, schema.time.column)
    return Reader(fields, schema, None, replace(schema.time, column=time_column), is_table=True)


def _get_source_column(schema: Schema, key: str) -> str:
    return (schema.fields[key].column if key in schema.fields else None) or key


def _find_key_field(schema: Schema, key: str) -> str:
    """Return the parsed column that has a key as text. A categorical field is not parsed twice."""
    is_category = key in schema.fields and schema.fields[key].kind == "categorical"
    return key if is_category else _KEY_PREFIX + key


def _hash_complete_keys(keys: pl.DataFrame) -> pl.Series:
    """Hash each row. The hash is null if a key is missing, so that it equals no event's hash."""
    is_incomplete = keys.select(pl.any_horizontal(pl.all().is_null())).to_series()
    return keys.hash_rows().set(is_incomplete, None)


class _RowTypes:
    """A type column, whose few distinct spellings are each normalized once."""

    def __init__(self, cells: pl.Series) -> None:
        self._cells = cast_to_text(cells).fill_null("").alias("type")
        self._spelling_counts: dict[str, int] = dict(sorted(self._cells.value_counts().rows()))
        names = _normalize_types(*self._spelling_counts)
        self._names = dict(zip(self._spelling_counts, names, strict=True))

    def count_rows(self) -> Counter[str]:
        counts = Counter[str]()
        for spelling, count in self._spelling_counts.items():
            counts[self._names[spelling]] += count
        return counts

    def select_rows(self, *type_names: str) -> pl.Series:
        names = _normalize_types(*type_names)
        return self._cells.is_in([text for text, name in self._names.items() if name in names])


@lru_cache(maxsize=32)
def _normalize_types(*spellings: str) -> list[str]:
    categories = parse_categories(pl.Series(spellings, dtype=pl.String)).values
    return categories.fill_null("").str.to_lowercase().to_list()


def _filter_cells(cells: Cells, mask: pl.Series, columns: Sequence[str]) -> Cells:
    return replace(
        cells,
        columns={name: cells.columns[name].filter(mask) for name in columns},
        lines=cells.lines.filter(mask),
        texts=None if cells.texts is None else cells.texts.filter(mask),
    )
