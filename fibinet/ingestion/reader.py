"""Parses files and requests into typed rows. Ingest, `predict` and the server all use it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import polars as pl

from fibinet.config.schema import (
    BASELINE_SCORE,
    DAY,
    LABEL,
    LINE,
    REQUEST,
    TIME,
    WEIGHT,
    Column,
    Schema,
    TimeConfig,
    get_outcome_column,
)
from fibinet.errors import FibinetError
from fibinet.ingestion import values, weights
from fibinet.ingestion.blocks import (
    BAD_LABEL,
    INVALID_BYTE,
    PREFETCH_COUNT,
    REASON,
    REJECTED_SCHEMA,
    TEXT,
    Block,
    Cells,
)
from fibinet.ingestion.formats import read_cells
from fibinet.ingestion.selection import ColumnSelection, normalize_name
from fibinet.ingestion.times import TIMESTAMP_DTYPE, UNDATED_TIMESTAMP, parse_times
from fibinet.parallel import map_in_threads

_MAX_REJECTED_CHARACTERS = 400


@dataclass(frozen=True)
class Reader:
    """Reads some fields, and optionally a label and a time.

    Attributes:
        fields: The fields to read, by name.
        schema: Gives the decimal mark, and the columns of files without a header.
        label: The label's column.
        time: The time's column and format.
        weight: The column of sample weights, or of impression counts if the schema has those.
            `LABEL` then holds the click counts. A row of weight 0 is skipped.
        is_table: Whether the files are side tables, which always have a header.
        allow_future: Whether a time may lie in the future.
    """

    fields: Mapping[str, Column]
    schema: Schema
    label: str | None = None
    time: TimeConfig | None = None
    weight: str | None = field(default=None, kw_only=True)
    is_table: bool = field(default=False, kw_only=True)
    allow_future: bool = field(default=False, kw_only=True)

    @classmethod
    def for_logs(cls, schema: Schema) -> Reader:
        """Return a reader of labelled impressions."""
        outcomes = {get_outcome_column(name): Column("numeric", name) for name in schema.outcomes}
        fields = schema.fields | outcomes
        if schema.request:
            fields[REQUEST] = Column("categorical", schema.request)
        if schema.baseline_score:
            fields[BASELINE_SCORE] = Column("numeric", schema.baseline_score)
        weight = schema.weight or schema.impressions
        return cls(fields, schema, schema.label, schema.time, weight=weight)

    @classmethod
    def for_requests(cls, schema: Schema) -> Reader:
        """Return a reader of rows to be scored, which have no label, outcomes or position yet."""
        position_fields = schema.list_fields_of_column(schema.get_position_column())
        fields = {name: c for name, c in schema.fields.items() if name not in position_fields}
        return cls(fields, schema, None, schema.time, allow_future=True)

    @classmethod
    def for_table(cls, schema: Schema, name: str) -> Reader:
        """Return a reader of the side table `name`."""
        table = schema.tables[name]
        key = schema.fields[table.key]
        fields = {table.key: replace(key, column=table.column or key.column)} | table.fields
        return cls(fields, schema, None, table.time, is_table=True, allow_future=True)

    def list_columns(self) -> list[str]:
        """Return the names that the columns to read have in a file."""
        names = [self.label, self.weight, self.time.column if self.time else None]
        names += [
            column.column or name for name, column in self.fields.items() if not column.from_time
        ]
        return list(dict.fromkeys(filter(None, names)))

    def list_optional_columns(self) -> list[str]:
        """Return those of `list_columns()` that a file may lack."""
        column = self.schema.baseline_score
        return [column] if column and BASELINE_SCORE in self.fields else []

    def read(self, path: Path, file_name: str) -> Iterator[Block]:
        """Yield the rows of the file at `path`. Error messages call it `file_name`."""
        order = () if self.is_table else self.schema.columns
        label_columns = self.schema.label, self.schema.weight, self.schema.impressions
        label_names = {normalize_name(name) for name in label_columns if name}
        unlabelled_order = [name for name in order if normalize_name(name) not in label_names]
        time = self.time
        requirements = (
            f"The schema reads {time.column} in the format {time.format}." if time else ""
        )
        selection = ColumnSelection(
            self.list_columns(),
            self.label,
            order,
            unlabelled_order,
            requirements,
            separator=self.schema.separator,
            items=None if self.is_table else self.schema.items,
            list_columns={c.column or name for name, c in self.fields.items() if c.is_list},
            has_events=self.schema.events is not None,
            optional=self.list_optional_columns(),
        )
        chunks = read_cells(path, selection, file_name)
        if first_chunk := next(chunks, None):
            decimal: str = self.schema.decimal
            if decimal == "auto":
                decimal = self._detect_decimal_mark(first_chunk, file_name)
            yield from map_in_threads(
                lambda cells: self.parse_cells(cells, decimal, file_name),
                chain([first_chunk], chunks),
                PREFETCH_COUNT,
            )

    def parse_cells(self, cells: Cells, decimal: str, file_name: str) -> Block:
        """Parse `cells`, and reject each row that has an invalid value.

        Args:
            cells: Holds each column that the reader needs.
            decimal: The decimal mark, "." or ",".
            file_name: Names the input in error messages.
        """
        sources = {LABEL: self.label} if self.label else {}
        if self.weight:
            sources[WEIGHT] = self.weight
        if self.time:
            sources[TIME] = self.time.column
        sources |= {
            name: column.column or name
            for name, column in self.fields.items()
            if not column.from_time
        }
        parsed, rejections = {}, []
        for name, source in sources.items():
            try:
                parsed[name] = self._parse_column(name, cells.columns[source], decimal, file_name)
            except pl.exceptions.PolarsError as error:
                raise FibinetError(
                    f'{file_name}: the column "{source}" has the type '
                    f"{cells.columns[source].dtype}, which cannot be read: "
                    f"{str(error).splitlines()[0]}"
                ) from error
            rejections += _describe_invalid_cells(cells, source, parsed[name], name == LABEL)
        if self.label and self.weight and self.schema.impressions:
            counts = parsed[LABEL].values, parsed[WEIGHT].values
            excess_clicks = weights.find_excess_clicks(*counts, self.weight)
            rejections += _describe_invalid_cells(cells, self.label, excess_clicks, True)
        rows = pl.DataFrame(
            {LINE: cells.lines} | {name: column.values for name, column in parsed.items()}
        )
        malformed = [(*line, False) for line in cells.malformed]
        rejected = pl.concat([pl.DataFrame(malformed, REJECTED_SCHEMA, orient="row"), *rejections])
        if len(rejected):
            text = (
                pl.col(TEXT)
                .str.head(_MAX_REJECTED_CHARACTERS)
                .str.replace_all(INVALID_BYTE, "\ufffd")
            )
            rejected = (
                rejected.unique(LINE, keep="first", maintain_order=True)
                .sort(LINE)
                .with_columns(text)
            )
            rows = rows.join(rejected, LINE, "anti", maintain_order="left")
        weighted_rows = rows.filter(pl.col(WEIGHT) > 0) if self.weight else rows
        skipped_count = cells.skipped + len(rows) - len(weighted_rows)
        return Block(self._add_calendar_columns(weighted_rows), rejected, skipped_count)

    def _parse_column(
        self, name: str, cells: pl.Series, decimal: str, file_name: str
    ) -> values.ParsedColumn:
        if name in (LABEL, WEIGHT) and self.schema.impressions:
            return weights.parse_counts(cells, decimal)
        if name == WEIGHT:
            return weights.parse_weights(cells, decimal)
        if name == LABEL:
            return values.parse_labels(cells)
        if name == TIME and self.time:
            return parse_times(cells, self.time, file_name, self.allow_future)
        return _parse_field(cells, self.fields[name], decimal)

    def _add_calendar_columns(self, rows: pl.DataFrame) -> pl.DataFrame:
        if not self.time:
            rows = rows.with_columns(pl.lit(UNDATED_TIMESTAMP, TIMESTAMP_DTYPE).alias(TIME))
        local_time = pl.col(TIME).dt.convert_time_zone(self.time.zone if self.time else "UTC").dt
        derived_fields = [
            (local_time.hour() if column.kind == "hour" else local_time.weekday())
            .cast(pl.String)
            .alias(name)
            for name, column in self.fields.items()
            if column.from_time
        ]
        rows = rows.with_columns(local_time.date().alias(DAY), *derived_fields)
        label_columns = [name for name in (LABEL, WEIGHT) if name in rows.columns]
        return rows.select(LINE, DAY, TIME, *label_columns, *self.fields)

    def _detect_decimal_mark(self, cells: Cells, file_name: str) -> str:
        numeric_columns = [
            cells.columns[column.column or name]
            for name, column in self.fields.items()
            if column.kind in ("numeric", "band")
        ]
        if self.weight:
            numeric_columns.append(cells.columns[self.weight])
        if mark := values.detect_decimal_mark(numeric_columns, cells.separator):
            return mark
        raise FibinetError(
            f"{file_name}: numbers are written like 1,234 or 1.234, and nothing shows whether that "
            'marks decimals or thousands. Set schema.decimal to "." or ",".'
        )


def _parse_field(cells: pl.Series, column: Column, decimal: str) -> values.ParsedColumn:
    if column.kind == "categorical":
        return values.parse_categories(cells)
    if column.kind in ("multi", "first"):
        cells = values.remove_brackets(cells, column.separator) if column.brackets else cells
        items = values.parse_lists(cells, column.separator).values
        return values.ParsedColumn(items if column.kind == "multi" else items.list.first())
    if column.size:
        return values.parse_vectors(cells, column.size, column.separator)
    parsed = values.parse_numbers(values.remove_tokens(cells, column.missing), decimal)
    if column.kind == "numeric":
        return parsed
    bands = pl.Series(column.edges).search_sorted(parsed.values, side="right").cast(pl.String)
    return parsed._replace(values=bands.set(parsed.values.is_null(), None))


def _describe_invalid_cells(
    cells: Cells, source: str, parsed: values.ParsedColumn, is_label: bool
) -> list[pl.DataFrame]:
    """Return one frame of rejected lines, or none if all cells of the column `source` are valid."""
    if parsed.bad is None or not parsed.bad.any():
        return []
    texts = values.cast_to_text(cells.columns[source]).filter(parsed.bad).fill_null("").str.head(60)
    columns = {
        LINE: cells.lines.filter(parsed.bad),
        REASON: f'{source} is "' + texts + f'"; {parsed.rule}',
        TEXT: "" if cells.texts is None else cells.texts.filter(parsed.bad),
        BAD_LABEL: is_label,
    }
    return [pl.DataFrame(columns).cast(REJECTED_SCHEMA)]
