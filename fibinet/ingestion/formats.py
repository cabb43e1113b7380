"""Opens a file of any supported format and streams its cells."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import polars as pl
import pyarrow as pa

from fibinet.errors import FibinetError
from fibinet.ingestion.blocks import INVALID_BYTE, MAX_LINE_CHARACTERS, Cells
from fibinet.ingestion.delimited import MAX_RECORD_LINES, split_delimited
from fibinet.ingestion.hive import add_partition_columns, parse_partition_values
from fibinet.ingestion.json_records import split_json_array, split_json_lines
from fibinet.ingestion.parquet import split_parquet
from fibinet.ingestion.selection import ColumnSelection, normalize_name

CHUNK_CHARACTERS = 16_000_000
_PEEK_CHARACTERS = 1000
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}


def read_cells(path: Path, selection: ColumnSelection, file_name: str) -> Iterator[Cells]:
    """Yield the selected columns of the file at `path`, whose suffix gives its format.

    The `name=value` directories in `file_name` supply columns that the file lacks.

    Raises:
        FibinetError: If the file is damaged or lacks a column. The message uses `file_name`.
    """
    partition_values = parse_partition_values(file_name)
    optional = set(map(normalize_name, [*selection.optional, *partition_values]))
    selection = replace(selection, optional=optional)
    try:
        for cells in _split_file(path, selection, file_name):
            yield _add_absent_columns(
                add_partition_columns(cells, partition_values, selection), selection
            )
    except (OSError, pa.ArrowInvalid) as error:
        if isinstance(error, OSError) and error.errno:  # The system failed, not the contents.
            raise
        raise FibinetError(
            f"{file_name} cannot be read to its end: {str(error).rstrip('.')}. "
            "If it is damaged, deliver it again."
        ) from error


def _add_absent_columns(cells: Cells, selection: ColumnSelection) -> Cells:
    absent = frozenset(() if selection.survey else selection.columns) - cells.columns.keys()
    nulls = {
        name: pl.repeat(None, len(cells.lines), dtype=pl.String, eager=True) for name in absent
    }
    return replace(cells, columns=cells.columns | nulls, absent=absent)


def _split_file(path: Path, selection: ColumnSelection, file_name: str) -> Iterator[Cells]:
    suffix = (path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()
    # Hive and Athena give Parquet files no suffix.
    if suffix in (".parquet", ".pq") or (not suffix and _peek_text(path).startswith("PAR1\x15")):
        return split_parquet(path, selection, file_name)
    if suffix not in (".jsonl", ".ndjson", ".json"):
        return split_delimited(_read_lines(path, file_name), selection, file_name)
    if _peek_text(path).lstrip().startswith("["):
        return split_json_array(_read_chunks(path), selection, file_name)
    return split_json_lines(_read_lines(path, file_name), selection, file_name)


def _open_text(path: Path) -> io.TextIOWrapper:
    stream = pa.input_stream(path, compression=_COMPRESSIONS.get(path.suffix.lower()))
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def _peek_text(path: Path) -> str:
    with _open_text(path) as source:
        return source.read(_PEEK_CHARACTERS)


def _mark_invalid_bytes(text: str) -> str:
    return text if text.isascii() else re.sub("[\udc80-\udcff]", INVALID_BYTE, text)


def _read_chunks(path: Path) -> Iterator[str]:
    with _open_text(path) as source:
        while chunk := source.read(CHUNK_CHARACTERS):
            yield _mark_invalid_bytes(chunk)


def _read_lines(path: Path, file_name: str) -> Iterator[pl.Series]:
    with _open_text(path) as source:
        while chunk := source.read(CHUNK_CHARACTERS):
            tail = [source.readline(MAX_LINE_CHARACTERS)]
            quote_count = chunk.count('"') + tail[0].count('"')
            while quote_count % 2 and len(tail) < MAX_RECORD_LINES:  # Do not stop inside a cell.
                tail.append(source.readline(MAX_LINE_CHARACTERS))
                quote_count += tail[-1].count('"')
            chunk = _mark_invalid_bytes(chunk + "".join(tail))
            lines = pl.Series([chunk]).str.split("\n").item()
            lines = lines[:-1] if chunk.endswith("\n") else lines
            if (lines.str.len_bytes() >= MAX_LINE_CHARACTERS).any():
                raise FibinetError(
                    f"{file_name} has a line of {MAX_LINE_CHARACTERS:,} characters or more, which "
                    "is the limit. Logs must hold one record a line."
                )
            yield lines
