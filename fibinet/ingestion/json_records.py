"""Splits JSON Lines and JSON arrays into cells.

Numbers stay as they are written, so long ids keep every digit.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import polars as pl

from fibinet.errors import FibinetError
from fibinet.ingestion.blocks import INVALID_BYTE, MAX_LINE_CHARACTERS, NOT_UTF8, Cells
from fibinet.ingestion.nested import RecordSplitter
from fibinet.ingestion.selection import ColumnSelection, normalize_name
from fibinet.ingestion.values import group_into_lists

_ARRAY_PUNCTUATION = re.compile(r"[\s,\[\]]*")

type _Record = tuple[str, dict[str, Any] | str | None]
"""A record's text, and its object, or the reason to reject it, or None if the text is blank."""


class _IntegerText(str):
    """An integer as it is written. Only a survey tells it from a string."""


class _FloatText(str):
    """Any other number as it is written."""


_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_SURVEY_DECODER = json.JSONDecoder(
    parse_int=_IntegerText, parse_float=_FloatText, parse_constant=_FloatText
)


@dataclass(frozen=True)
class _JsonNode:
    """A `Node` whose values may have any types."""

    values: list[Any]

    @property
    def is_list(self) -> bool:
        return list in self._types

    def list_keys(self) -> Sequence[str]:
        return [keys[0] for keys in self._spellings.values()]

    def get_child(self, key: str) -> _JsonNode:
        first_key, *other_keys = self._spellings[normalize_name(key)]
        values = [record.get(first_key) for record in self._objects]
        for other_key in other_keys:
            pairs = zip(self._objects, values, strict=True)
            values = [record.get(other_key, value) for record, value in pairs]
        return _JsonNode(values)

    def flatten_lists(self) -> tuple[pl.Series, _JsonNode]:
        lists = [v if v is None or isinstance(v, list) else [v] for v in self.values]
        lengths = pl.Series([None if v is None else len(v) for v in lists], dtype=pl.UInt32)
        return lengths, _JsonNode(list(chain.from_iterable(filter(None, lists))))

    def to_series(self) -> pl.Series:
        if self.is_list:
            lengths, elements = self.flatten_lists()
            return group_into_lists(elements._to_text(), lengths)
        return self._to_text()

    def get_declared_type(self) -> pl.DataType:
        if self.is_list:
            elements = self.flatten_lists()[1]
            return pl.List(pl.List(pl.String) if elements.is_list else elements.get_declared_type())
        types = self._types - {type(None)}
        if dict in types:
            return pl.Struct({})
        if types == {_IntegerText, _FloatText}:
            return pl.Float64()
        dtypes = {_IntegerText: pl.Int64(), _FloatText: pl.Float64(), bool: pl.Boolean()}
        return dtypes.get(types.pop(), pl.String()) if len(types) == 1 else pl.String()

    @cached_property
    def _types(self) -> set[type]:
        return set(map(type, self.values))

    @cached_property
    def _objects(self) -> list[dict[str, Any]]:
        if self._types == {dict}:
            return self.values
        return [value if isinstance(value, dict) else {} for value in self.values]

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for key in dict.fromkeys(chain.from_iterable(self._objects if dict in self._types else ())):
            spellings.setdefault(normalize_name(key), []).append(key)
        return spellings

    def _to_text(self) -> pl.Series:
        values = self.values
        if not self._types <= {str, type(None)}:
            values = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
        return pl.Series(values, dtype=pl.String)


def split_json_lines(
    chunks: Iterator[pl.Series], selection: ColumnSelection, file_name: str
) -> Iterator[Cells]:
    """Yield the selected keys of each chunk of lines."""
    decoder = _SURVEY_DECODER if selection.survey else _DECODER
    records = (
        [(text, _decode_line(text, decoder)) for text in lines.to_list()] for lines in chunks
    )
    return _split_records(records, selection, file_name)


def split_json_array(
    chunks: Iterator[str], selection: ColumnSelection, file_name: str
) -> Iterator[Cells]:
    """Yield the selected keys of an array's elements, whose positions serve as line numbers."""
    decoder = _SURVEY_DECODER if selection.survey else _DECODER
    return _split_records(_decode_array(chunks, decoder, file_name), selection, file_name)


def _split_records(
    chunks: Iterator[list[_Record]], selection: ColumnSelection, file_name: str
) -> Iterator[Cells]:
    splitter, line_number, has_records = RecordSplitter(selection, file_name), 0, False
    for chunk in chunks:
        records, line_numbers, texts, malformed = [], [], [], []
        for text, record in chunk:
            line_number += 1
            if isinstance(record, str):
                malformed.append((line_number, record, text))
            elif record is not None:
                records.append(record)
                line_numbers.append(line_number)
                texts.append(text)
        has_records = has_records or bool(records)
        if malformed and not has_records:
            raise FibinetError(f"{file_name}, line {malformed[0][0]}: {malformed[0][1]}.")
        lines = pl.Series(line_numbers, dtype=pl.Int64)
        skip_count = len(chunk) - len(records) - len(malformed)
        cells = Cells({}, lines, pl.Series(texts, dtype=pl.String), malformed, skip_count)
        yield from splitter.split(_JsonNode(records), cells)
    # Writers omit null values, so a key is missing only if the whole file lacks it.
    splitter.check_columns()


def _decode_line(text: str, decoder: json.JSONDecoder) -> dict[str, Any] | str | None:
    try:
        return _validate_record(decoder.decode(text), text)
    except ValueError, RecursionError:
        return _validate_record(None, text) if text.strip() else None


def _validate_record(record: Any, text: str) -> dict[str, Any] | str:
    """Return `record`, which was decoded from `text`, or the reason to reject it."""
    if INVALID_BYTE in text:
        return NOT_UTF8
    if "\\ud" in text or "\\uD" in text:
        try:
            json.dumps(record, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            return "a string has an unpaired surrogate escape"
    return record if isinstance(record, dict) else "the line is not one whole JSON object"


def _decode_array(
    chunks: Iterator[str], decoder: json.JSONDecoder, file_name: str
) -> Iterator[list[_Record]]:
    """Yield the elements of one or more arrays, without holding the whole text."""
    text, record_count, is_closed = "", 0, False
    for chunk in chain(chunks, [""]):
        text, index, records = text + chunk, 0, list[_Record]()
        # An element that starts later may be cut off, so it waits for the next chunk.
        end = len(text) - MAX_LINE_CHARACTERS if chunk else len(text)
        while match := _ARRAY_PUNCTUATION.match(text, index):
            is_closed = match[0].rstrip().endswith("]") if match[0].strip() else is_closed
            if (start := match.end()) >= end:
                break
            try:
                record, index = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                raise FibinetError(
                    f"{file_name}: element {record_count + len(records) + 1:,} of the array is not "
                    f"valid JSON of under {MAX_LINE_CHARACTERS:,} characters. It starts: "
                    f"{text[start : start + 80]!r}."
                ) from error
            records.append((source := text[start:index], _validate_record(record, source)))
            is_closed = False
        text, record_count = text[start:], record_count + len(records)
        if records:
            yield records
    if not is_closed:
        raise FibinetError(
            f"{file_name} ends after element {record_count:,}, without closing its array. "
            "If it is damaged, deliver it again."
        )
