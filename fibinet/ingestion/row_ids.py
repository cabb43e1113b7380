"""Row ids, the values of the `LINE` column, which identify a row within its file.

A line that gives one row has its line number as the id. A line that gives several rows packs the
line number, the item's index and one more bit, for a row that is split in two, under a flag. Ids
therefore ascend in file order, and can be decoded without the schema.
"""

import polars as pl

MAX_ITEM_COUNT = 10_000
"""The limit on the length of one line's list of items."""

_PACKED_FLAG = 1 << 62
_LINE_STRIDE = 1 << 16
_ITEM_STRIDE = 2


def pack_row_ids(lines: pl.Series, item_indices: pl.Series | int = 0) -> pl.Series:
    """Return the id of the item at `item_indices`, counted from 0, on each of `lines`."""
    return lines * _LINE_STRIDE + item_indices * _ITEM_STRIDE + _PACKED_FLAG


def split_row_ids(row_ids: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return two consecutive ids for each row, such as for its clicks and its non-clicks."""
    first_ids = row_ids.zip_with(row_ids >= _PACKED_FLAG, pack_row_ids(row_ids))
    return first_ids, first_ids + 1


def is_second_row(row_ids: pl.Series) -> pl.Series:
    """Return which ids are the second result of `split_row_ids`."""
    return (row_ids >= _PACKED_FLAG) & (row_ids % _ITEM_STRIDE == 1)


def get_line_number(row_id: int) -> int:
    """Return the line that the row `row_id` was read from."""
    return row_id if row_id < _PACKED_FLAG else (row_id - _PACKED_FLAG) // _LINE_STRIDE


def unpack_row_ids(row_ids: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return each row's line number and item index. The index is null if the id is not packed."""
    is_packed = row_ids >= _PACKED_FLAG
    offsets = (row_ids - _PACKED_FLAG).set(~is_packed, None)
    return (offsets // _LINE_STRIDE).fill_null(row_ids), offsets % _LINE_STRIDE // _ITEM_STRIDE
