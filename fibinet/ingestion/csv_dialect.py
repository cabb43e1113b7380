"""Detects the separator and the header of a delimited file, or says why it cannot."""

import csv
import re
from collections import Counter
from dataclasses import dataclass

from fibinet.errors import FibinetError
from fibinet.ingestion.selection import ColumnSelection, format_names, normalize_name

HIVE_SEPARATOR = "\x01"
SEPARATORS = ",\t;|" + HIVE_SEPARATOR
HEAD_LINES = 300
_MAX_TITLE_LINES = 30
_MAX_TRIED_SYMBOLS = 20
_MIN_CONSISTENT_FRACTION = 0.9
_NUMBER_OR_DATE = re.compile(r"[-+.,\d]*\d$|\d+[-/]\d+[-/]\d")


@dataclass(frozen=True)
class CsvDialect:
    """How a delimited file is written.

    Attributes:
        separator: The character between fields.
        field_count: The number of fields in a row.
        column_indices: The index of each selected column.
        skip_count: The number of lines before the first row: titles and the header.
        header: The header line, if there is one.
        is_trimmed: Whether trailing tabs were stripped from the lines, as editors do.
    """

    separator: str
    field_count: int
    column_indices: dict[str, int]
    skip_count: int
    header: str | None
    is_trimmed: bool


def split_cells(line: str, separator: str, strict: bool = False) -> list[str]:
    """Split one record. With `strict`, invalid quoting raises `csv.Error`."""
    is_padded = separator != " "
    return next(
        csv.reader([line], delimiter=separator, skipinitialspace=is_padded, strict=strict), []
    )


def detect_dialect(head: list[str], selection: ColumnSelection, file_name: str) -> CsvDialect:
    """Return the dialect of a file whose first lines are `head`."""
    if any("\0" in line for line in head[:2]):
        raise FibinetError(
            f"{file_name} is not UTF-8 text. Save it as UTF-8 CSV; if it is compressed or Parquet, "
            "end its name with .gz, .zst or .parquet."
        )
    head = [line[: csv.field_size_limit()] for line in head]
    columns = selection.order if selection.survey and selection.order else selection.columns
    names = set(map(normalize_name, columns))
    min_match_count = len(names - {*selection.optional}) // 2 + 1 if selection.order else 1
    separators = (selection.separator or "") + SEPARATORS
    if selection.survey and not names:
        return _detect_with_header(head, *_find_any_header(head, file_name), selection, file_name)
    match_count, header_index, separator = _find_header(head, names, separators)
    if match_count < min_match_count and not selection.order:
        match_count, header_index, separator = _find_header(
            head, names, _list_consistent_separators(head) or separators
        )
    if match_count >= min_match_count:
        return _detect_with_header(head, header_index, separator, selection, file_name)
    if selection.order:
        return _detect_without_header(head, selection, file_name)
    hint = "list its columns under schema.columns"
    if selection.survey:
        hint = "name its columns with --columns a,b,c"
    raise FibinetError(
        f"{file_name}: no header with the columns {format_names(selection.columns)} was found. "
        f"The file starts: {head[0][:80]!r}. If it has no header, {hint}."
    )


def _find_header(head: list[str], names: set[str], separators: str) -> tuple[int, int, str]:
    """Return how many of `names` the best header has, its index in `head`, and its separator."""
    match_count, _, _, header_index, separator = max(
        (len(names & {*map(normalize_name, row)}), len(row), -index, index, separator)
        for index, line in enumerate(head[:_MAX_TITLE_LINES])
        for separator in separators
        for row in [split_cells(line, separator)]
    )
    return match_count, header_index, separator


def _find_any_header(head: list[str], file_name: str) -> tuple[int, str]:
    """Return the index and the separator of the first line that is as wide as most lines are."""
    candidates = []
    for separator in SEPARATORS + _list_consistent_separators(head):
        rows = [split_cells(line, separator) for line in head]
        if widths := Counter(len(row) for row in rows if len(row) > 1):
            min_width = max(2, widths.most_common(1)[0][0] - 1)  # An index may lack its name.
            index = next(index for index, row in enumerate(rows) if len(row) >= min_width)
            is_header = not any(map(_NUMBER_OR_DATE.match, rows[index]))
            candidates.append(
                (separator in SEPARATORS, is_header, -index, len(rows[index]), separator)
            )
    _, is_header, negated_index, _, separator = max(candidates, default=(False, False, 0, 0, ""))
    if not is_header or -negated_index >= _MAX_TITLE_LINES:
        raise FibinetError(
            f"{file_name}: no header was found. The file starts: {head[0][:80]!r}. "
            "If it has no header, name its columns with --columns a,b,c."
        )
    return -negated_index, separator


def _list_consistent_separators(head: list[str]) -> str:
    """Return the symbols of the first line that give nearly all lines its number of fields."""
    lines = [line for line in head if line.strip()]
    symbols = set(re.findall(r"[^\w\-.\"']", lines[0])) if len(lines) > 1 else set()
    separators = ""
    for symbol in sorted(symbols)[:_MAX_TRIED_SYMBOLS]:
        field_counts = [len(split_cells(line, symbol)) for line in lines]
        if field_counts.count(field_counts[0]) >= _MIN_CONSISTENT_FRACTION * len(lines):
            separators += symbol
    return separators


def _detect_with_header(
    head: list[str], header_index: int, separator: str, selection: ColumnSelection, file_name: str
) -> CsvDialect:
    header, skip_count = head[header_index], header_index + 1
    names = split_cells(header, separator)
    column_indices = selection.locate_columns(names, file_name)
    rows, is_trimmed = _split_sample_rows(head[skip_count:], separator)
    field_count = _infer_field_count(rows, is_trimmed, len(names))
    if is_trimmed:
        field_count = max(field_count, len(names))
    # A trailing separator on each row, or on the header alone, shifts no column.
    extra_cells = [cell for row in rows if len(row) == field_count for cell in row[len(names) :]]
    if any(cell.strip() for cell in extra_cells + names[field_count:]):
        raise FibinetError(
            f"{file_name}, line {skip_count}: {len(names)} names, {field_count} fields in the rows "
            "below. Name every column in the header, an index column too."
        )
    return CsvDialect(separator, field_count, column_indices, skip_count, header, is_trimmed)


def _detect_without_header(
    head: list[str], selection: ColumnSelection, file_name: str
) -> CsvDialect:
    text = "".join(head)
    certain_separators = (s for s in (selection.separator, HIVE_SEPARATOR) if s and s in text)
    separator = next(certain_separators, None) or max(SEPARATORS, key=text.count)
    if selection.survey and separator not in text:
        symbols = _list_consistent_separators(head)
        fitting = (s for s in symbols if len(split_cells(head[0], s)) == len(selection.order))
        separator = next(fitting, separator)
    row_indices = (index for index, line in enumerate(head) if separator in line.strip(separator))
    skip_count = next(row_indices, 0)
    rows, is_trimmed = _split_sample_rows(head[skip_count:], separator)
    field_count = _infer_field_count(rows, is_trimmed, len(selection.order))
    is_unlabelled = field_count == len(selection.unlabelled_order)
    names = selection.unlabelled_order if is_unlabelled else selection.order
    if field_count != len(names):
        setting = "--columns" if selection.survey else "schema.columns"
        raise FibinetError(
            f"{file_name}: there is no header with the schema's columns, and the rows have "
            f"{field_count} fields, separated by {separator!r}, where {setting} lists {len(names)}."
        )
    column_indices = selection.locate_columns(names, file_name)
    return CsvDialect(separator, field_count, column_indices, skip_count, None, is_trimmed)


def _split_sample_rows(lines: list[str], separator: str) -> tuple[list[list[str]], bool]:
    """Return the cells of the single-line rows, and whether their trailing tabs were stripped."""
    lines = [line for line in lines if line.strip(f'{separator}" ') and line.count('"') % 2 == 0]
    rows = [split_cells(line, separator) for line in lines]
    if separator != "\t" or any(line.endswith("\t") for line in lines):
        return rows, False
    # One short line among complete ones was truncated, not trimmed.
    max_length = max(map(len, rows), default=0)
    return rows, sum(len(row) < max_length for row in rows) > max(1, len(rows) // 50)


def _infer_field_count(rows: list[list[str]], is_trimmed: bool, expected_count: int) -> int:
    frequencies = Counter(map(len, rows))
    if is_trimmed:
        return expected_count if expected_count in frequencies else max(frequencies)
    return max(
        frequencies,
        key=lambda count: (frequencies[count], count == expected_count),
        default=expected_count,
    )
