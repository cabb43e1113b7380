"""A chunk of a file before and after its cells are parsed."""

from dataclasses import dataclass, field

import polars as pl

from fibinet.config.schema import LINE

CHUNK_ROWS = 131_072
MAX_LINE_CHARACTERS = 1_000_000
PREFETCH_COUNT = 2
"""How many blocks are split, and how many are parsed, while an earlier one is consumed."""
TEXT, REASON, BAD_LABEL = "_text", "_reason", "_bad_label"
REJECTED_SCHEMA = pl.Schema(
    {LINE: pl.Int64, REASON: pl.String, TEXT: pl.String, BAD_LABEL: pl.Boolean}
)
NOT_UTF8 = "the line is not UTF-8 text; save the file as UTF-8"
INVALID_BYTE = "\ufdd0"
"""Stands for a byte that is not UTF-8. Unlike U+FFFD, this noncharacter is never part of text."""


@dataclass(frozen=True)
class Cells:
    """The selected columns of some rows, as the file has them.

    Attributes:
        columns: The cells, by column name.
        lines: Each row's id, which is usually its line number, from 1; see `row_ids`. In Parquet
            and in a JSON array, a record's position is its line number.
        texts: Each row's line, for error reports.
        malformed: The line number, the reason and the text of each line that is not a row.
        skipped: The number of titles, headers, empty lines, and continuation lines of cells.
        separator: The field separator of a delimited file.
        types: In a survey of JSON or Parquet, each column's declared type. JSON cells are always
            text, Parquet's binary cells are text too, its durations seconds and its arrays lists.
        items: The column whose lists were expanded to one row for each item.
        partition_columns: Which of `columns` come from the file's path.
        absent: The optional columns that these rows lack. They are all null.
    """

    columns: dict[str, pl.Series]
    lines: pl.Series
    texts: pl.Series | None = None
    malformed: list[tuple[int, str, str]] = field(default_factory=list)
    skipped: int = 0
    separator: str | None = None
    types: dict[str, pl.DataType] = field(default_factory=dict)
    items: str | None = None
    partition_columns: tuple[str, ...] = ()
    absent: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Block:
    """Typed rows. Each line of the file is in `rows`, in `rejected`, or counted in `skipped`."""

    rows: pl.DataFrame
    rejected: pl.DataFrame
    skipped: int
