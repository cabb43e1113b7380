"""Expands records that hold a list of items into one row for each item."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from fibinet.ingestion.blocks import CHUNK_ROWS, Cells
from fibinet.ingestion.row_ids import MAX_ITEM_COUNT, pack_row_ids
from fibinet.ingestion.selection import ColumnSelection, normalize_name
from fibinet.ingestion.values import cast_to_text

_MAX_REPEATED_VALUES = 4_000_000
"""A record's own lists are repeated for each item, so a block has fewer rows if they are long."""


class ItemColumns(NamedTuple):
    """The items of a chunk of records.

    Attributes:
        columns: The cells of all items, concatenated in order.
        lengths: Each record's number of items; null without a list. None if no record has one.
    """

    columns: dict[str, pl.Series]
    lengths: pl.Series | None


def expand_items(chunk: Cells, items: ItemColumns, selection: ColumnSelection) -> Iterator[Cells]:
    """Yield a row for each item, in which the item's values override those of its record.

    A record without a list is one row if it has an item's columns itself, and is otherwise skipped.
    """
    if items.lengths is None:
        malformed = _pack_malformed_lines(chunk.malformed)
        yield replace(chunk, lines=pack_row_ids(chunk.lines), malformed=malformed)
        return
    lengths = items.lengths.fill_null(0).to_numpy().astype(np.int64)
    parallel_lists = _find_parallel_lists(chunk, items.lengths, selection)
    reasons = _find_invalid_records(items.lengths, parallel_lists, selection)
    is_flat = items.lengths.is_null().to_numpy()
    if not selection.has_events:
        has_values = [chunk.columns[n].is_not_null() for n in items.columns if n in chunk.columns]
        is_flat = is_flat & np.any([mask.to_numpy() for mask in has_values], axis=0)
    row_counts = np.where(is_flat, 1, lengths)
    row_counts[list(reasons)] = 0

    record_indices = np.repeat(np.arange(len(lengths)), row_counts)
    item_indices = (
        np.arange(len(record_indices)) - (row_counts.cumsum() - row_counts)[record_indices]
    )
    offsets = pl.Series((lengths.cumsum() - lengths)[record_indices] + item_indices)
    offsets = offsets.set(pl.Series(is_flat[record_indices]), None)
    malformed = chunk.malformed + [
        (chunk.lines[index], reason, "" if chunk.texts is None else chunk.texts[index])
        for index, reason in reasons.items()
    ]
    malformed = _pack_malformed_lines(malformed)
    skip_count = chunk.skipped + int((row_counts == 0).sum()) - len(reasons)
    types = chunk.types | {
        name: pl.Schema({name: dtype.inner})[name]
        for name, dtype in chunk.types.items()
        if name in parallel_lists and isinstance(dtype, pl.List | pl.Array)
    }

    block_size = _choose_block_size(chunk)
    for start in range(0, max(1, len(record_indices)), block_size):
        block = slice(start, start + block_size)
        records, indices = record_indices[block], pl.Series(item_indices[block])
        columns = {name: cells.gather(records) for name, cells in chunk.columns.items()}
        for name in parallel_lists:
            columns[name] = columns[name].list.get(indices, null_on_oob=True)
        for name, cells in items.columns.items():
            columns[name] = _merge_item_cells(columns.get(name), cells.gather(offsets[block]))
        lines = pack_row_ids(chunk.lines.gather(records), indices)
        texts = None if chunk.texts is None else chunk.texts.gather(records)
        yield Cells(columns, lines, texts, malformed, skip_count, types=types, items=chunk.items)
        malformed, skip_count = [], 0


def _find_parallel_lists(
    chunk: Cells, lengths: pl.Series, selection: ColumnSelection
) -> dict[str, pl.Series]:
    """Return the lengths of the records' other lists that hold one value for each item."""
    list_lengths = {
        name: cells.list.len()
        for name, cells in chunk.columns.items()
        if isinstance(cells.dtype, pl.List) and name not in selection.list_columns
    }
    if not selection.survey:
        return list_lengths
    # Where all lists of items are equally long, another list may have that length by chance.
    required_lists = {*map(normalize_name, list_lengths)} & {
        *map(normalize_name, selection.columns)
    }
    has_evidence = lengths.n_unique() > 1 or required_lists
    return {
        name: other
        for name, other in list_lengths.items()
        if has_evidence and other.fill_null(0).equals(lengths.fill_null(0))
    }


def _find_invalid_records(
    lengths: pl.Series, parallel_lists: dict[str, pl.Series], selection: ColumnSelection
) -> dict[int, str]:
    """Return the reason to reject a record, by its index."""
    reasons = {
        index: f"{selection.items} has {lengths[index]:,} items; the limit is {MAX_ITEM_COUNT:,}"
        for index in (lengths > MAX_ITEM_COUNT).arg_true()
    }
    for name, other in parallel_lists.items():
        for index in (other != lengths).arg_true():
            reasons[index] = (
                f"{name} has {other[index]:,} values for the {lengths[index]:,} items of "
                f"{selection.items}"
            )
    return reasons


def _pack_malformed_lines(malformed: list[tuple[int, str, str]]) -> list[tuple[int, str, str]]:
    row_ids = pack_row_ids(pl.Series([line for line, _, _ in malformed], dtype=pl.Int64))
    return [(row_id, *entry[1:]) for row_id, entry in zip(row_ids, malformed, strict=True)]


def _choose_block_size(chunk: Cells) -> int:
    value_count = sum(
        int(cells.list.len().fill_null(0).to_numpy().max(initial=0))
        for cells in chunk.columns.values()
        if isinstance(cells.dtype, pl.List)
    )
    return max(1, min(CHUNK_ROWS, _MAX_REPEATED_VALUES // max(1, value_count)))


def _merge_item_cells(record_cells: pl.Series | None, item_cells: pl.Series) -> pl.Series:
    if record_cells is None or not item_cells.has_nulls():
        return item_cells
    if item_cells.null_count() == len(item_cells):
        return record_cells
    if record_cells.dtype != item_cells.dtype:
        record_cells, item_cells = cast_to_text(record_cells), cast_to_text(item_cells)
    return item_cells.zip_with(item_cells.is_not_null(), record_cells)
