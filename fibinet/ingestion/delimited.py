"""Splits the lines of CSV and other delimited text into cells.

Well-formed lines, which are nearly all, go through Polars. The others are parsed individually, so
that a stray quote or a short line affects only that line, which is reported with its number.
"""

import csv
from collections.abc import Callable, Iterator
from functools import partial
from operator import call

import polars as pl

from fibinet.ingestion.blocks import INVALID_BYTE, NOT_UTF8, PREFETCH_COUNT, Cells
from fibinet.ingestion.csv_dialect import (
    HEAD_LINES,
    HIVE_SEPARATOR,
    CsvDialect,
    detect_dialect,
    split_cells,
)
from fibinet.ingestion.selection import ColumnSelection
from fibinet.parallel import map_in_threads

MAX_RECORD_LINES = 50
_SUBSTITUTE_SEPARATOR = "\x1f"
"""Replaces a separator of several bytes, which Polars does not accept."""


def split_delimited(
    chunks: Iterator[pl.Series], selection: ColumnSelection, file_name: str
) -> Iterator[Cells]:
    """Yield the selected columns of each chunk of lines. The first chunk decides the dialect."""
    return map_in_threads(call, _create_jobs(chunks, selection, file_name), PREFETCH_COUNT)


def _create_jobs(
    chunks: Iterator[pl.Series], selection: ColumnSelection, file_name: str
) -> Iterator[Callable[[], Cells]]:
    dialect, offset = None, 0
    for lines in chunks:
        skip_count = 0
        if dialect is None:
            dialect = detect_dialect(lines[:HEAD_LINES].to_list(), selection, file_name)
            skip_count = dialect.skip_count
        yield partial(
            _split_chunk, lines[skip_count:], offset + skip_count + 1, dialect, skip_count
        )
        offset += len(lines)


def _split_chunk(lines: pl.Series, first_line: int, dialect: CsvDialect, skip_count: int) -> Cells:
    separator = dialect.separator
    line_numbers = pl.int_range(first_line, first_line + len(lines), eager=True)
    is_skipped = lines.str.strip_chars_start(f'{separator}" \t\x1a') == ""
    if dialect.header is not None:  # Concatenated files repeat their header.
        is_skipped |= lines.str.strip_prefix("\ufeff") == dialect.header
    is_regular = _is_well_formed(lines, dialect) & ~is_skipped

    texts, indices = lines.filter(is_regular), sorted(set(dialect.column_indices.values()))
    frame = pl.DataFrame(schema={str(index): pl.String for index in indices})
    if len(texts):
        frame = _parse_regular_lines(texts, dialect, indices)
    frame = frame.with_columns(line=line_numbers.filter(is_regular), text=texts)

    irregular_indices = (~is_regular & ~is_skipped).arg_true().to_list()
    parsed, malformed = _parse_irregular_lines(
        lines, irregular_indices, is_regular, first_line, dialect
    )
    if parsed:
        rows = [(*(row[index] for index in indices), line, text) for line, text, row in parsed]
        frame = pl.concat([frame, pl.DataFrame(rows, frame.schema, orient="row")]).sort("line")
    columns = {name: frame[str(index)] for name, index in dialect.column_indices.items()}
    skip_count += len(lines) - len(frame) - len(malformed)
    return Cells(columns, frame["line"], frame["text"], malformed, skip_count, separator)


def _parse_regular_lines(lines: pl.Series, dialect: CsvDialect, indices: list[int]) -> pl.DataFrame:
    separator = dialect.separator if dialect.separator.isascii() else _SUBSTITUTE_SEPARATOR
    if separator != dialect.separator:
        lines = lines.str.replace_all(dialect.separator, separator, literal=True)
    source = lines.str.join("\n").cast(pl.Binary).item()
    frame = pl.read_csv(
        source,
        separator=separator,
        quote_char='"' if b'"' in source else None,  # Parsing is faster without quoting.
        has_header=False,
        schema={str(index): pl.String for index in range(dialect.field_count)},
        columns=indices,
    )
    if separator != dialect.separator:  # Restore it inside quoted cells.
        return frame.select(pl.all().str.replace_all(separator, dialect.separator, literal=True))
    return frame


def _is_well_formed(lines: pl.Series, dialect: CsvDialect) -> pl.Series:
    is_quoted = lines.str.contains('"', literal=True)
    is_complete = (
        lines.str.count_matches(dialect.separator, literal=True) == dialect.field_count - 1
    )
    if is_quoted.any():
        separator = rf"\x{{{ord(dialect.separator):x}}}"
        cell = f'(?:"(?:[^"]|"")*"|[^"{separator}]*)'
        record = f"^{cell}(?:{separator}{cell}){{{dialect.field_count - 1}}}$"
        is_complete.scatter(is_quoted.arg_true(), lines.filter(is_quoted).str.contains(record))
    if not dialect.separator.isascii():
        is_complete &= ~lines.str.contains(_SUBSTITUTE_SEPARATOR, literal=True)
    return is_complete & ~lines.str.contains(INVALID_BYTE, literal=True)


def _parse_irregular_lines(
    lines: pl.Series,
    indices: list[int],
    is_regular: pl.Series,
    first_line: int,
    dialect: CsvDialect,
) -> tuple[list[tuple[int, str, list[str]]], list[tuple[int, str, str]]]:
    """Return (line number, text, cells) of rows, and (line number, reason, text) of the rest."""
    parsed, malformed, next_index, field_count = [], [], 0, dialect.field_count
    for index, text in zip(indices, lines.gather(indices), strict=True):
        if index < next_index:
            continue
        row, next_index, line = _parse_record(text, dialect), index + 1, first_line + index
        if row is None:  # A quote is open. The cell may continue on lines that are not rows.
            record = text
            for end in range(index + 1, min(index + MAX_RECORD_LINES, len(lines))):
                if is_regular[end]:
                    break
                record += "\n" + lines[end]
                if (cells := _parse_record(record, dialect)) and len(cells) == field_count:
                    row, text, next_index = cells, record, end + 1
                    break
        if INVALID_BYTE in text:
            malformed.append((line, NOT_UTF8, text))
        elif row is None:
            malformed.append((line, "a quote is not closed, or is inside an unquoted cell", text))
        elif len(row) == field_count or (dialect.is_trimmed and len(row) < field_count):
            parsed.append((line, text, row + [""] * (field_count - len(row))))
        else:
            malformed.append((line, f"{len(row)} fields where {field_count} are expected", text))
    return parsed, malformed


def _parse_record(text: str, dialect: CsvDialect) -> list[str] | None:
    try:
        return split_cells(text, dialect.separator, strict=True)
    except csv.Error:
        # Hive writes quotes as ordinary text.
        return text.split(HIVE_SEPARATOR) if dialect.separator == HIVE_SEPARATOR else None
