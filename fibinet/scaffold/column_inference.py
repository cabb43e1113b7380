"""Infers the kind of each column from its declared type and a sample of its cells."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from fibinet.config.schema import MAX_VECTOR_SIZE, Column
from fibinet.console import format_count
from fibinet.ingestion import values
from fibinet.scaffold.integer_evidence import Floats, classify_integers
from fibinet.scaffold.names import ID_WORDS, QUANTITY_WORDS, get_entity_role, split_words
from fibinet.scaffold.sampling import Sample
from fibinet.scaffold.time_inference import is_time_column

_LIST_WORDS = {"tag", "tags", "topics", "genres", "categories", "keywords", "interests", "ids"}
_VERSION_WORDS = {"version", "ver", "build", "release", "sdk"}
_LIST_SEPARATORS = "\x02|^,;#~ "
_MAX_INVALID_FRACTION = 0.002
"""Of one column's cells. Validation quarantines a file in which 1% of the lines are rejected."""
_MAX_ABSENT_FRACTION = 0.05
"""Of the rows, in files that lack a column. Validation quarantines those files."""
_MIN_UNIQUE_FRACTION = 0.98
_MAX_MISSING_TOKEN_COUNT = 5
_MAX_VERSION_COUNT = 300


@dataclass(frozen=True)
class InferredColumn:
    """The result for one column.

    Attributes:
        column: How to read it; None to leave it out.
        reason: Why, for a comment in `params.yaml`.
        values: The sampled cells, parsed as `column` says.
    """

    column: Column | None
    reason: str
    values: pl.Series

    @property
    def is_category(self) -> bool:
        """Whether the column is a categorical field."""
        return self.column is not None and self.column.kind == "categorical"


type InferredColumns = dict[str, InferredColumn]


class ColumnInferrer:
    """Infers the columns of one sample."""

    def __init__(self, sample: Sample, click_rates: Floats) -> None:
        """`click_rates` has each row's label or click rate, and NaN where that is unknown."""
        self._sample, self._click_rates = sample, click_rates

    @cached_property
    def decimal_mark(self) -> str:
        """The decimal mark of most columns whose cells allow only one."""
        votes = Counter[str]()
        for name, cells in self._sample.columns.items():
            if cells.dtype == pl.String and not _LIST_WORDS & set(split_words(name)):
                cells = values.strip_missing(cells.head(5000)).drop_nulls()
                counts = {mark: values.parse_numbers(cells, mark).values.count() for mark in ".,"}
                mark = max(counts, key=counts.__getitem__)
                votes[mark] += min(counts.values()) < counts[mark] >= 0.98 * len(cells)
        if votes["."] != votes[","]:
            return votes.most_common(1)[0][0]
        return "," if self._sample.separator == ";" else "."

    def infer_columns(self, names: Iterable[str], keys: Collection[str] = ()) -> InferredColumns:
        """Infer the columns `names`. Those among `keys` join a table, and so are categories."""
        return {
            name: self._exclude_absent_column(name) or self._infer_column(name, name in keys)
            for name in names
        }

    def _exclude_absent_column(self, name: str) -> InferredColumn | None:
        sample, row_counts = self._sample, self._sample.count_rows_by_file()
        files = [file for file in row_counts if name not in sample.file_columns[file]]
        absent_count = sum(row_counts[file] for file in files)
        if absent_count > _MAX_ABSENT_FRACTION * len(sample) or list(row_counts)[-1] in files:
            reason = f"{len(files)} of {len(row_counts)} sampled files lack it, such as {files[-1]}"
            return InferredColumn(None, reason, sample.columns[name])
        return None

    def _infer_column(self, name: str, is_key: bool) -> InferredColumn:
        cells, dtype = self._sample.columns[name], self._sample.types.get(name)
        if dtype is not None and _get_element_type(dtype).is_nested():
            return InferredColumn(None, "no kind of field reads its nested values", cells)
        if cells.dtype == pl.List:
            return _infer_list_column(cells, dtype)
        texts = values.strip_missing(cells)
        if texts.n_unique() < 2:
            return InferredColumn(None, "it is constant" if texts.count() else "it is empty", texts)
        if is_key:
            return _infer_category(texts, "the key of a table", bool(get_entity_role(name)))
        if get_entity_role(name) and texts.n_unique() > _MIN_UNIQUE_FRACTION * texts.count():
            # In a sample of large logs, even a returning user is rarely seen twice.
            return _infer_category(texts, "named like an id", self._sample.is_truncated)
        if dtype in (pl.Date, pl.Datetime, pl.Time) or is_time_column(name, texts):
            return InferredColumn(None, "it is a date or a time, which never recurs", texts)
        if dtype in (pl.Boolean, pl.Binary, pl.Categorical, pl.Enum):
            return _infer_category(texts, f"declared as {dtype.base_type() if dtype else ''}")
        return self._infer_number(name, texts, dtype) or _infer_text(texts)

    def _infer_number(
        self, name: str, texts: pl.Series, dtype: pl.DataType | None
    ) -> InferredColumn | None:
        """Return None unless the cells are written as numbers."""
        words, present = set(split_words(name)), texts.drop_nulls()
        is_declared = dtype is not None and dtype != pl.String
        parsed = values.parse_numbers(texts, "." if is_declared else self.decimal_mark)
        numbers, is_finite = parsed.values, parsed.values.is_finite().fill_null(False)
        invalid = texts.clear() if parsed.bad is None else texts.filter(parsed.bad)
        tokens = _list_missing_tokens(invalid, numbers)
        invalid_count = len(invalid) - invalid.is_in(tokens).sum()
        is_list = words & _LIST_WORDS and present.str.contains(",", literal=True).any()
        if is_list or not is_finite.any() or invalid_count > _MAX_INVALID_FRACTION * len(texts):
            return None
        if present.str.contains(r"^0\d+$|^(?i:true|false)$").any():
            return _infer_category(texts)

        finite = numbers.filter(is_finite).to_numpy()
        is_integer = bool((finite == np.round(finite)).all())
        has_id_name, reason = words & ID_WORDS and not words & QUANTITY_WORDS, ""
        if not is_integer and _is_version(words, present, numbers):
            return _infer_category(texts, "versions, in which 1.1 and 1.10 differ")
        if dtype == pl.String and not tokens and not words & QUANTITY_WORDS:
            if is_integer or numbers.n_unique() <= 30:
                return _infer_category(texts, "declared as text")
        elif dtype == pl.Duration:
            reason = "a duration in seconds"
        elif is_integer:
            is_quantity, reason = classify_integers(
                name,
                finite,
                self._click_rates[is_finite.to_numpy()],
                lambda: self._is_attribute(name),
                # pandas also stores integers as floats, if any of them is missing.
                is_declared_float=dtype is not None and dtype.is_float() and bool(is_finite.all()),
            )
            if not is_quantity:
                return _infer_category(texts, reason)
        elif not is_declared and has_id_name and numbers.n_unique() <= _MAX_VERSION_COUNT:
            return _infer_category(texts, "named like an id")  # Codes such as 250.01.
        summary = f"numbers from {finite.min():.6g} to {finite.max():.6g}"
        column = Column("numeric", missing=tuple(tokens) or None)
        return InferredColumn(column, _join_reasons(summary, reason), numbers)

    def _is_attribute(self, name: str) -> bool:
        """Return whether a column with recurring values determines the column `name`."""
        cells = self._sample.columns[name]
        if cells.n_unique() > len(cells) / 2:
            return True
        for other_name, other in self._sample.columns.items():
            is_scalar = other_name != name and other.dtype == pl.String
            if is_scalar and cells.n_unique() <= other.n_unique() <= 0.8 * len(other):
                pair_count = pl.DataFrame({"value": cells, "key": other}).n_unique()
                if pair_count - other.n_unique() <= 0.2 * (len(other) - other.n_unique()):
                    return True
        return False


def _get_element_type(dtype: pl.DataType) -> pl.DataType:
    return pl.Schema({"": dtype.inner})[""] if isinstance(dtype, pl.List | pl.Array) else dtype


def _join_reasons(*reasons: str) -> str:
    return "; ".join(filter(None, reasons))


def _list_missing_tokens(invalid: pl.Series, numbers: pl.Series) -> list[str]:
    """Return the words, such as "unknown", that stand for a missing number."""
    tokens = invalid.filter(~invalid.str.contains(r"\d")).unique().sort().to_list()
    is_few = len(tokens) <= _MAX_MISSING_TOKEN_COUNT and 2 * len(tokens) < numbers.n_unique()
    return tokens if is_few else []


def _is_version(words: set[str], texts: pl.Series, numbers: pl.Series) -> bool:
    """Return whether decimals are versions: a number has a fixed width, or no trailing zero."""
    if numbers.n_unique() > _MAX_VERSION_COUNT or words & QUANTITY_WORDS:
        return False
    fractions = texts.unique().str.extract(r"^\d{1,4}\.(\d+)$").drop_nulls()
    has_trailing_zero = fractions.str.contains(r"^[1-9]0$").any()
    is_unpadded = (fractions.str.len_chars() == 1).any() and not fractions.str.contains(
        r"^0\d"
    ).any()
    return bool(words & _VERSION_WORDS or (has_trailing_zero and is_unpadded))


def _infer_category(
    texts: pl.Series, reason: str = "", can_be_unique: bool = False
) -> InferredColumn:
    categories = values.parse_categories(texts)
    distinct_count, count = texts.drop_nulls().n_unique(), texts.count()
    if not can_be_unique and distinct_count > _MIN_UNIQUE_FRACTION * count and count >= 50:
        return InferredColumn(None, "it has a new value in nearly every row, like a row id", texts)
    if categories.bad is not None and categories.bad.sum() > _MAX_INVALID_FRACTION * len(texts):
        return InferredColumn(None, "its ids were saved as rounded numbers", texts)
    reason = _join_reasons(f"{format_count(distinct_count, 'value')} in the sample", reason)
    return InferredColumn(Column("categorical"), reason, categories.values)


def _infer_text(texts: pl.Series) -> InferredColumn:
    present = texts.drop_nulls()
    is_bracketed = _has_bracketed_lists(present)
    for separator in _LIST_SEPARATORS:
        if present.str.contains(separator, literal=True).sum() <= 0.02 * len(present):
            continue
        if vector := _infer_vector(texts, separator):
            return vector
        items = values.remove_brackets(texts, separator) if is_bracketed else texts
        if _is_list(items.drop_nulls(), separator):
            column = Column("multi", separator=separator, brackets=is_bracketed or None)
            lists = values.parse_lists(items, separator).values
            return InferredColumn(column, f'lists, separated by "{separator}"', lists)
    return _infer_category(texts)


def _has_bracketed_lists(texts: pl.Series) -> bool:
    """Return whether `texts` are flat lists in brackets, unlike JSON objects or intervals."""
    is_list = texts.str.contains(r"^(\[[^\[{]*\]|\{[^\[{:]*\})$")
    return bool(is_list.all())


def _is_list(texts: pl.Series, separator: str) -> bool:
    """Return whether splitting gives fewer distinct items than there are distinct cells."""
    distinct_texts = texts.unique()
    if distinct_texts.str.contains(r"^[\[({].*[\])}]$").any():  # Intervals, or JSON objects.
        return False
    items = distinct_texts.str.split(separator).explode().str.strip_chars()
    if separator in "\x02|^":  # These occur in no ordinary value, so items need only recur.
        return items.n_unique() < 0.9 * len(items)
    return items.n_unique() < (0.9 if separator in ",;" else 0.5) * len(distinct_texts)


def _infer_vector(cells: pl.Series, separator: str) -> InferredColumn | None:
    """Return a vector field if nearly all cells are lists of as many fractional numbers."""
    head = cells.drop_nulls().head(200)
    if head.dtype != pl.List:
        head = head.str.strip_chars("[]{}() ").str.replace_all(r"\s+", " ").str.split(separator)
    lengths, elements = head.list.len(), head.explode().drop_nulls()
    size = max(lengths.filter(lengths > 0).mode(), default=0)
    if not 2 <= size <= MAX_VECTOR_SIZE or not elements.str.contains(r"\.\d*[1-9]|e-").any():
        return None
    vectors = values.parse_vectors(cells, size, separator)
    if vectors.bad is not None and vectors.bad.sum() > _MAX_INVALID_FRACTION * len(cells):
        return None
    column = Column("vector", separator=separator, size=size)
    return InferredColumn(column, f"lists of {size} numbers", vectors.values)


def _infer_list_column(cells: pl.Series, dtype: pl.DataType | None) -> InferredColumn:
    element_type = _get_element_type(dtype or pl.String())
    elements = cells.explode().drop_nulls()
    if elements.is_empty():
        return InferredColumn(None, "it is empty", cells)
    if element_type in (pl.Date, pl.Datetime):
        return InferredColumn(None, "it is a list of times, which never recur", cells)
    if element_type.is_float() or element_type.is_decimal():
        if vector := _infer_vector(cells, ","):
            return vector
        if elements.str.contains(r"\.\d*[1-9]").any():
            reason = (
                f"a vector needs the same number of components, 2 to {MAX_VECTOR_SIZE}, in each row"
            )
            return InferredColumn(None, reason, cells)
    reason = f"lists with {elements.n_unique():,} values in the sample"
    return InferredColumn(Column("multi"), reason, values.parse_lists(cells, ",").values)
