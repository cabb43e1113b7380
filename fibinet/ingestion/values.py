"""Parses the many ways of writing a category, a number or a label into one value each."""

from collections.abc import Sequence
from functools import cache
from itertools import chain, product
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

MISSING = ["", "null", "NULL", "Null", "None", "nan", "NaN", "\\N", "N/A", "n/a", "#N/A", "<NA>"]
_PLAIN_BYTES = bytes(set(range(ord("!"), ord("~"))) - set(b".,+"))
LABEL_RULE = "a label must be 0 or 1, -1 or 1, or true or false"
_LABELS = {"1": 1, "+1": 1, "true": 1, "0": 0, "-1": -1, "false": 0}
_MAX_STRAY_LABEL_FRACTION = 0.02


class ParsedColumn(NamedTuple):
    """The result of parsing a column.

    Attributes:
        values: Null where a cell is missing or invalid.
        bad: Which cells are invalid. None if none can be.
        rule: The rule that an invalid cell violates.
    """

    values: pl.Series
    bad: pl.Series | None = None
    rule: str = ""


def cast_to_text(cells: pl.Series) -> pl.Series:
    """Return the cells as strings, with the items of a list joined by commas."""
    if isinstance(cells.dtype, pl.List):
        return cells.cast(pl.List(pl.String)).list.join(",")
    return cells.cast(pl.String)


def decode_bytes(value: bytes) -> str:
    """Return a binary id as text if it is printable UTF-8, and otherwise in hexadecimal."""
    text = value.decode(errors="surrogateescape")
    return text if text.isprintable() else value.hex()


def decode_binary(cells: pl.Series) -> pl.Series:
    """Apply `decode_bytes` to each cell."""
    distinct = cells.drop_nulls().unique()
    texts = pl.Series(list(map(decode_bytes, distinct.to_list())), dtype=pl.String)
    return cells.replace_strict(distinct, texts, default=None, return_dtype=pl.String)


def group_into_lists(elements: pl.Series, lengths: pl.Series) -> pl.Series:
    """Return consecutive runs of `elements` as lists of these `lengths`. A null gives a null."""
    offsets = np.append(0, lengths.fill_null(0).to_numpy().cumsum(dtype=np.int64))
    is_null = lengths.is_null().to_arrow()
    return pl.Series(pa.LargeListArray.from_arrays(offsets, elements.to_arrow(), mask=is_null))


def strip_missing(cells: pl.Series) -> pl.Series:
    """Return text without its padding, and null for every spelling of "missing"."""
    text = cast_to_text(cells).str.strip_chars()
    return text.set(text.is_in(MISSING).fill_null(False), None)


def remove_tokens(cells: pl.Series, tokens: Sequence[str] | None) -> pl.Series:
    """Return `cells` with a null for each of `tokens`, in any letter case and with any padding."""
    if not tokens or cells.dtype != pl.String:
        return cells
    is_token = cells.str.strip_chars().str.to_lowercase().is_in([t.lower() for t in tokens])
    return cells.set(is_token.fill_null(False), None)


@cache  # At import, this would start Polars' threads, and a forked process would then hang.
def _get_special_words() -> pl.Series:
    booleans = (product(*zip(word, word.upper(), strict=True)) for word in ("true", "false"))
    return pl.Series([*MISSING, *map("".join, chain(*booleans))]).implode()


def parse_categories(cells: pl.Series) -> ParsedColumn:
    """Return strings. 7, "7" and 7.0 are one value; other ids keep every character."""
    text = cast_to_text(cells)
    needs_normalizing = text.is_in(_get_special_words())
    # Searching the bytes is far faster than the regular expression, which it usually avoids.
    if text.str.join().cast(pl.Binary).item().translate(None, _PLAIN_BYTES):
        needs_normalizing |= text.str.contains(r"^\s|\s$|[.,+]")
    if not needs_normalizing.any():
        return ParsedColumn(text)
    spellings = text.filter(needs_normalizing).unique()
    normalized = (
        strip_missing(spellings)
        .str.replace(r"^(-?\d+)(?:\.0+|,00?)$", "$1")
        .str.replace(r"^(?i:true)$", "true")
        .str.replace(r"^(?i:false)$", "false")
    )
    is_grouped = normalized.str.contains(r"^-?[1-9]\d{0,2}(,\d{3})+$").fill_null(False)
    normalized = normalized.str.replace_all(",", "", literal=True).zip_with(is_grouped, normalized)
    is_rounded = normalized.str.contains(r"^\d([.,]\d+)?[eE]\+\d+$").fill_null(False)
    return ParsedColumn(
        text.replace(spellings, normalized.set(is_rounded, None)),
        text.is_in(spellings.filter(is_rounded).implode()).fill_null(False)
        if is_rounded.any()
        else None,
        "this id was saved as a rounded number and has lost digits",
    )


def parse_lists(cells: pl.Series, separator: str) -> ParsedColumn:
    """Return each row's categories; an empty list is null."""
    if isinstance(cells.dtype, pl.List):
        split = cells.cast(pl.List(pl.String))
    else:
        split = strip_missing(cells).str.split(separator)
    rows = split.alias("item").to_frame().with_row_index("row")
    items = rows.filter(pl.col("item").list.len() > 0).explode("item")
    items = items.with_columns(item=parse_categories(items["item"]).values).drop_nulls()
    lists = items.group_by("row", maintain_order=True).agg("item")
    return ParsedColumn(
        rows.select("row").join(lists, "row", "left", maintain_order="left")["item"]
    )


def remove_brackets(cells: pl.Series, separator: str) -> pl.Series:
    """Convert lists that are written like `["a", "b"]` or `{a,b}` to items between `separator`s."""
    if cells.dtype != pl.String:
        return cells
    text = cells.str.replace_all(r"""^\s*[\[{]?\s*["']?|["']?\s*[\]}]?\s*$""", "")
    pattern = rf"""["']?\s*{pl.escape_regex(separator)}\s*["']?"""
    return text.str.replace_all(pattern, separator.replace("$", "$$"))


def _build_number_pattern(decimal: str) -> str:
    point, group = (
        (r"\.", "[,'\u2019 \u00a0\u202f]") if decimal == "." else (",", "[. \u00a0\u202f]")
    )
    integer = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
    return rf"^[+\-\u2212]?(?:{integer}(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?$"


def detect_decimal_mark(columns: Sequence[pl.Series], separator: str | None) -> str | None:
    """Return the decimal mark of these numbers, or None if 1,234 or 1.234 is ambiguous."""
    texts = [column for column in columns if column.dtype == pl.String]
    if not texts:
        return "."
    cells = pl.concat([column.alias("") for column in texts])
    marked = cells.filter(cells.str.contains("[.,]")).unique().str.strip_chars()
    point, comma = (marked.str.contains(_build_number_pattern(mark)) for mark in ".,")
    only_point, only_comma = (point & ~comma).sum(), (comma & ~point).sum()
    if only_point or only_comma:
        return "," if only_comma > only_point else "."
    ambiguous_cells = marked.filter(point & comma)
    is_ambiguous = ambiguous_cells.str.contains(",", literal=True).any() or (
        separator == ";" and len(ambiguous_cells)
    )
    return None if is_ambiguous else "."


def parse_numbers(cells: pl.Series, decimal: str = ".") -> ParsedColumn:
    """Return floats. An empty cell is null, never 0. Infinity stays, and the encoder clips it."""
    if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
        return ParsedColumn(cells.cast(pl.Float64).fill_nan(None))
    cells = cast_to_text(cells)
    values = cells.cast(pl.Float64, strict=False)
    is_unparsed = cells.is_not_null() & values.is_null()
    if decimal == ",":
        is_unparsed |= cells.str.contains(".", literal=True).fill_null(False)
    if not is_unparsed.any():
        return ParsedColumn(values.fill_nan(None))
    indices = is_unparsed.arg_true()
    text = strip_missing(cells.gather(indices)).replace("NA", None)
    is_valid = text.str.contains(_build_number_pattern(decimal) + r"|^[+-]?(?i:inf|infinity)$")
    digits = text.str.replace("\u2212", "-").str.replace_all(rf"[^\w+\-{decimal}]", "")
    reparsed = digits.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    booleans = text.str.to_lowercase().replace_strict({"true": 1.0, "false": 0.0}, default=None)
    reparsed = reparsed.zip_with(is_valid.fill_null(False), booleans)
    bad = is_unparsed.scatter(indices, text.is_not_null() & reparsed.is_null())
    mark = "point" if decimal == "." else "comma"
    rule = f"it must be a number, with a decimal {mark} like the file's others"
    return ParsedColumn(values.scatter(indices, reparsed).fill_nan(None), bad, rule)


def parse_vectors(cells: pl.Series, size: int, separator: str) -> ParsedColumn:
    """Return lists of `size` floats. An empty list, or one with a non-finite component, is null."""
    if not isinstance(cells.dtype, pl.List):
        text = strip_missing(strip_missing(cells).str.strip_chars("[]{}() "))
        if separator == " ":  # NumPy aligns the components.
            text = text.str.replace_all(r"\s+", " ")
        cells = text.str.split(separator)
    lengths = cells.list.len().fill_null(0).to_numpy()
    is_complete = lengths == size
    components = parse_numbers(cells.filter(is_complete).explode(empty_as_null=False))
    matrix = components.values.cast(pl.Float32).to_numpy().reshape(-1, size)
    is_finite = np.isfinite(matrix).all(1)
    is_invalid, is_present = ~is_complete & (lengths > 0), is_complete.copy()
    is_present[is_complete] = is_finite
    if components.bad is not None:
        is_invalid[is_complete] = components.bad.to_numpy().reshape(-1, size).any(1)
    vector_lengths = pl.Series(np.full(len(cells), size)).set(pl.Series(~is_present), None)
    vectors = group_into_lists(pl.Series(matrix[is_finite].ravel()), vector_lengths)
    return ParsedColumn(vectors, pl.Series(is_invalid), f"it must be a list of {size} numbers")


def parse_labels(cells: pl.Series) -> ParsedColumn:
    """Return 1 for a click, and 0 or -1, as written, for a non-click.

    Among many 0s a rare -1 is invalid, and so is a rare 0 among many -1s: it may mean "unknown".
    """
    text = parse_categories(cells).values
    values = text.replace_strict(_LABELS, default=None, return_dtype=pl.Int8)
    counts = {label: int((values == label).sum()) for label in (0, -1)}
    rare_label = min(counts, key=counts.__getitem__)
    if 0 < counts[rare_label] <= _MAX_STRAY_LABEL_FRACTION * sum(counts.values()):
        values = values.replace(rare_label, None)
    return ParsedColumn(values, values.is_null(), LABEL_RULE)
