"""Samples every column of files that have no schema yet."""

import csv
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path, PurePosixPath

import polars as pl

from fibinet.console import track_progress
from fibinet.errors import FibinetError, suggest_choice
from fibinet.ingestion import values
from fibinet.ingestion.blocks import Cells
from fibinet.ingestion.csv_dialect import split_cells
from fibinet.ingestion.formats import read_cells
from fibinet.ingestion.selection import ColumnSelection, normalize_name
from fibinet.ingestion.sources import RawFile

SAMPLE_ROW_COUNT = 200_000
SAMPLE_FILE_COUNT = 24
_MAX_VALUE_COUNT = 20_000_000
"""A sample of wide rows, or of long lists, has fewer rows."""
_BLOCK_COUNT = 12
"""How many blocks are read in all, if there are fewer files than this."""
_RUN_LENGTH = 32
"""Rows are sampled in runs, which keep the impressions of a request together."""


class EmptyFileError(FibinetError):
    """A file has no rows."""


@dataclass(frozen=True)
class Sample:
    """Some rows of similar files.

    Attributes:
        columns: The cells by column name, as text or as lists of text.
        file_indices: Each row's index into `file_columns`.
        file_columns: The columns of each sampled file, by file name, in the source's order.
        types: The declared type of each column of JSON or Parquet.
        separator: The field separator, if the files are delimited text.
        items: The column whose lists were expanded to one row for each item.
        partition_columns: The columns that come from the files' paths.
        unnamed_count: The number of columns whose header cell is empty.
        is_truncated: Whether some of the files, or their later blocks, were not read.
    """

    columns: dict[str, pl.Series]
    file_indices: pl.Series
    file_columns: dict[str, frozenset[str]]
    types: dict[str, pl.DataType]
    separator: str | None
    items: str | None
    partition_columns: tuple[str, ...]
    unnamed_count: int
    is_truncated: bool

    def __len__(self) -> int:
        return len(self.file_indices)

    def find_column(self, name: str) -> str | None:
        """Return the column whose name equals `name`, disregarding case."""
        matches = (key for key in self.columns if normalize_name(key) == normalize_name(name))
        return next(matches, None)

    def require_column(self, name: str, option: str) -> str:
        """Return the column that the value `name` of `option` refers to."""
        if column := self.find_column(name):
            return column
        suggestion = suggest_choice(name, self.columns)
        raise FibinetError(f'{option}: the files have no column "{name}". {suggestion}')

    def parse_categories(self, name: str) -> pl.Series:
        """Return the column `name` as a categorical field reads it."""
        return values.parse_categories(self.columns[name]).values

    def filter_rows(self, mask: pl.Series) -> Sample:
        """Return the rows for which `mask` is true."""
        columns = {name: cells.filter(mask) for name, cells in self.columns.items()}
        return replace(self, columns=columns, file_indices=self.file_indices.filter(mask))

    def count_rows_by_file(self) -> dict[str, int]:
        """Return the number of rows of each file that has any, in the source's order."""
        names, counts = list(self.file_columns), self.file_indices.alias("index").value_counts()
        return {names[index]: count for index, count in sorted(counts.rows())}


@contextmanager
def open_file(file: RawFile, name: str) -> Iterator[Path]:
    """Yield a local path of `file`, which is downloaded if necessary."""
    if file.path:
        yield file.path
        return
    with tempfile.TemporaryDirectory(prefix="fibinet-") as temp_directory:
        file.fetch(path := Path(temp_directory, PurePosixPath(name).name))
        yield path


def read_sample(
    files: Mapping[str, RawFile],
    names: Sequence[str],
    selection: ColumnSelection,
    is_exempt: Callable[[Cells], pl.Series] | None = None,
) -> Sample:
    """Sample the files `names`. Those that cannot be read are skipped.

    Files and rows are selected by hash, since every nth one would alias with periodic logs.

    Args:
        files: All files of the source.
        names: The files to sample, in the source's order.
        selection: A survey.
        is_exempt: Selects rows that are all kept, and do not count towards the sample's size.

    Raises:
        FibinetError: If none of the selected files can be read.
    """
    # The last file is always read, because a column may have begun to leak only recently.
    selected_names = {*sort_by_hash(names[:-1])[: SAMPLE_FILE_COUNT - 1], names[-1]}
    block_limit = max(1, _BLOCK_COUNT // len(selected_names))
    blocks: dict[str, list[Cells]] = {}
    errors, is_truncated = [], len(selected_names) < len(names)
    for name in track_progress([n for n in names if n in selected_names], "Sampling", "files"):
        try:
            file_blocks = read_blocks(files[name], name, selection, block_limit)
        except FibinetError as error:
            errors.append(error)
            continue
        is_truncated |= len(file_blocks) == block_limit > 1
        fraction = 1 / len(selected_names) / sum(len(cells.lines) for cells in file_blocks)
        blocks[name] = [
            _subsample_rows(cells, fraction * len(cells.lines), _hash_name(name), is_exempt)
            for cells in file_blocks
        ]
        selection = replace(selection, items=selection.items or file_blocks[0].items)
    if not blocks:
        raise errors[-1]
    return combine_blocks(blocks, is_truncated)


def read_blocks(file: RawFile, name: str, selection: ColumnSelection, count: int) -> list[Cells]:
    """Return the first `count` blocks of a file.

    Raises:
        EmptyFileError: If they have no rows.
    """
    with open_file(file, name) as path:
        blocks = list(islice(read_cells(path, selection, name), count))
    if not (blocks := [cells for cells in blocks if len(cells.lines) and cells.columns]):
        raise EmptyFileError(f"{name} has no rows.")
    return blocks


def combine_blocks(blocks: Mapping[str, Sequence[Cells]], is_truncated: bool = False) -> Sample:
    """Concatenate the blocks of some files. A column that a block lacks is null there."""
    all_blocks = [cells for file_blocks in blocks.values() for cells in file_blocks]
    # The newest file's spelling and order come first.
    spellings = dict[str, str]()
    for name in (name for cells in reversed(all_blocks) for name in cells.columns):
        spellings.setdefault(normalize_name(name), name)
    parts = [{spellings[normalize_name(n)]: s for n, s in b.columns.items()} for b in all_blocks]
    lengths = [len(cells.lines) for cells in all_blocks]
    types = {
        spellings[normalize_name(name)]: dtype
        for cells in all_blocks
        for name, dtype in cells.types.items()
        if cells.columns[name].count() or dtype.is_nested()
    }
    file_indices = [
        pl.repeat(index, len(cells.lines), dtype=pl.Int32, eager=True)
        for index, file_blocks in enumerate(blocks.values())
        for cells in file_blocks
    ]
    file_columns = {
        name: frozenset(spellings[normalize_name(n)] for b in file_blocks for n in b.columns)
        for name, file_blocks in blocks.items()
    }
    last = all_blocks[-1]
    return Sample(
        {
            n: _concatenate_parts([part.get(n) for part in parts], lengths)
            for n in spellings.values()
        },
        pl.concat(file_indices),
        file_columns,
        types,
        last.separator,
        last.items,
        last.partition_columns,
        _count_unnamed_columns(last),
        is_truncated,
    )


def sort_by_hash(names: Sequence[str]) -> list[str]:
    """Return `names` in a pseudorandom order."""
    return sorted(names, key=_hash_name)


def _hash_name(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))


def _subsample_rows(
    cells: Cells, fraction: float, seed: int, is_exempt: Callable[[Cells], pl.Series] | None
) -> Cells:
    """Keep the rows of `cells` that make up `fraction` of the whole sample."""
    row_count = len(cells.lines)
    value_count = sum(
        max(row_count, int(series.list.len().sum())) if series.dtype == pl.List else row_count
        for series in cells.columns.values()
    )
    limit = round(fraction * min(SAMPLE_ROW_COUNT, _MAX_VALUE_COUNT * row_count / value_count))
    hashes = (pl.int_range(row_count, eager=True) // _RUN_LENGTH).hash(seed)
    if is_exempt:
        hashes = hashes.set(is_exempt(cells), None)
    mask = (hashes.rank("ordinal") <= max(1, limit)).fill_null(True)
    columns = {name: series.filter(mask) for name, series in cells.columns.items()}
    texts = None if cells.texts is None else cells.texts.head(_RUN_LENGTH).clone()
    return replace(cells, columns=columns, lines=cells.lines.filter(mask), texts=texts)


def _concatenate_parts(parts: Sequence[pl.Series | None], lengths: Sequence[int]) -> pl.Series:
    present = [part for part in parts if part is not None and part.count()]
    is_list = bool(present) and all(part.dtype == pl.List for part in present)
    dtype = pl.List(pl.String) if is_list else pl.String()
    converted = []
    for part, length in zip(parts, lengths, strict=True):
        if part is None or not part.count():
            converted.append(pl.Series(dtype=dtype).extend_constant(None, length))
        else:
            converted.append(part.cast(dtype) if is_list else values.cast_to_text(part))
    return pl.concat([part.alias("") for part in converted], rechunk=True)


def _count_unnamed_columns(cells: Cells) -> int:
    if not cells.separator or cells.texts is None:
        return 0
    lines = cells.texts.str.strip_chars_end(cells.separator)
    field_count = max(
        len(split_cells(line[: csv.field_size_limit()], cells.separator)) for line in lines
    )
    return max(0, field_count - len(cells.columns) + len(cells.partition_columns))
