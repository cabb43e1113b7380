"""Converts typed values to ids and weights. Training, scoring and the gate share one encoder."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fibinet.config.schema import LABEL, TIME
from fibinet.dataset.vector_codec import VectorCodec
from fibinet.filesystem import format_json
from fibinet.model.fields import RARE, Field
from fibinet.model.rows import EncodedRows

EncodedField = tuple[NDArray[np.integer], NDArray[np.floating] | None]
"""A field's ids and weights, each of shape (rows, slots). None means that all weights are 1."""

MISSING_CATEGORY = ""
"""Represents a missing category. It gets its own id if it is frequent enough in training."""
_MAX_DIRECT_CAST_VALUES = 1000
"""Polars hashes all values of an Enum that is passed to `cast`, but not of a column's dtype."""


@dataclass(frozen=True)
class CategoricalCodec:
    """Encodes a category, or a list of categories. Ids follow the vocabulary's order, from 1.

    Attributes:
        name: The input column.
        vocabulary: The values that have their own id.
        slots: For a list, how many of its first values are kept.
        recent_of: For a list of recent clicks, the field whose vocabulary it shares.
    """

    name: str
    vocabulary: pl.Series
    slots: int | None = None
    recent_of: str | None = None

    @property
    def field(self) -> Field:
        return Field(self.name, len(self.vocabulary) + 1, self.slots or 1, False, self.recent_of)

    # These methods prefer NumPy, since a Polars expression costs far more on a request's few rows.

    def look_up_ids(self, values: pl.Series) -> NDArray[np.int32]:
        """Return the id of each value, or `RARE` for one that is not in the vocabulary."""
        indices = self._cast_to_enum(values).to_physical().cast(pl.Float64).to_numpy()
        ids = np.fmax(indices + 1, RARE).astype(np.int32)
        if values.has_nulls():
            ids[values.is_null().to_numpy()] = self._missing_id
        return ids

    def encode(self, rows: pl.DataFrame) -> EncodedField:
        """Encode this field's column of `rows`. A list's weights average its values."""
        values = rows[self.name]
        if self.slots is None:
            return self.look_up_ids(values)[:, None], None
        lists = values.to_arrow()
        lengths = lists.value_lengths().fill_null(0).to_numpy()[:, None]
        item_ids = self.look_up_ids(pl.Series(lists.flatten(), dtype=pl.String))
        item_ids = np.append(item_ids, self._missing_id)  # Index -1 pads the short lists.
        slots = np.arange(self.slots)
        indices = np.where(slots < lengths, lengths.cumsum(0) - lengths + slots, -1)
        # An empty list counts as one missing value; an empty list of recent clicks has weight 0.
        counts = lengths.clip(0 if self.recent_of else 1, self.slots)
        return item_ids[indices], (slots < counts) / np.maximum(counts, 1)

    @cached_property
    def _enum(self) -> pl.Enum:
        return pl.Enum(self.vocabulary)

    @cached_property
    def _prototype(self) -> pl.Series:
        return pl.Series("prototype", [None], self._enum)

    @cached_property
    def _missing_id(self) -> int:
        index = self.vocabulary.index_of(MISSING_CATEGORY)
        return RARE if index is None else index + 1

    def _cast_to_enum(self, values: pl.Series) -> pl.Series:
        if len(self.vocabulary) <= _MAX_DIRECT_CAST_VALUES:
            return values.cast(self._enum, strict=False)
        prototype = self._prototype.new_from_index(0, len(values))
        cast = pl.col("value").cast(pl.dtype_of("prototype"), strict=False)
        return pl.DataFrame([values.alias("value"), prototype]).select(cast).to_series()


@dataclass(frozen=True)
class NumericCodec:
    """Encodes a number. Id 0 means missing.

    Attributes:
        name: The input column.
        method: Interpolate between two edges, take the bin's id, or scale one vector.
        edges: Increasing quantiles of the training values, from the minimum to the maximum.
        is_timestamp: Whether the column is a time, which is encoded as its age at the impression.
    """

    name: str
    method: Literal["knots", "bins", "scaled"]
    edges: list[float]
    is_timestamp: bool = False

    @property
    def field(self) -> Field:
        if self.method == "scaled":
            return Field(self.name, 2, scaled=True)
        return Field(self.name, len(self.edges) + 1, slots=2 if self.method == "knots" else 1)

    def encode(self, rows: pl.DataFrame) -> EncodedField:
        """Encode this field's column of `rows`, clipped to the range of the training values."""
        values = get_numeric_values(rows, self.name, self.is_timestamp).to_numpy()
        edges, is_missing = np.array(self.edges), np.isnan(values)
        if not self.edges:  # The field was always missing in training.
            ids = np.full((len(values), self.field.slots), RARE)
            return ids, self._create_knot_weights(np.ones(len(values)))
        values = np.minimum(np.fmax(values, edges[0]), edges[-1])
        if self.method == "scaled":
            # The terms are halved so that the differences cannot overflow.
            fractions = (values / 2 - edges[0] / 2) / (edges[-1] / 2 - edges[0] / 2 or 1)
            ids = (~is_missing)[:, None].astype(np.int32)
            return ids, np.where(is_missing, 1, fractions)[:, None]
        if self.method == "bins":
            bins = np.searchsorted(edges, values, "right")
            return np.where(is_missing, RARE, bins)[:, None], None
        positions = np.interp(np.arcsinh(values), np.arcsinh(edges), np.arange(len(edges)))
        lower_knots = positions.astype(np.int32)
        ids = np.array([lower_knots + 1, np.minimum(lower_knots + 2, len(edges))])
        weights = self._create_knot_weights(1 - (positions - lower_knots))
        return np.where(is_missing, RARE, ids).T, weights

    def _create_knot_weights(self, lower: NDArray[np.floating]) -> NDArray[np.floating] | None:
        return np.array([lower, 1 - lower]).T if self.method == "knots" else None


type Codec = CategoricalCodec | NumericCodec | VectorCodec


def get_numeric_values(rows: pl.DataFrame, name: str, is_timestamp: bool) -> pl.Series:
    """Return the column `name` as floats; for a timestamp, its age in hours at the impression."""
    values = rows[name].cast(pl.Float64)
    return (rows[TIME].to_physical() / 1e6 - values) / 3600 if is_timestamp else values


@dataclass(frozen=True)
class Encoder:
    """One codec for each model input, in the order of their slots."""

    codecs: list[Codec]

    @cached_property
    def fields(self) -> list[Field]:
        return [codec.field for codec in self.codecs]

    @cached_property
    def slots(self) -> dict[str, slice]:
        """Each field's columns in the ids and the weights."""
        ends = np.cumsum([field.slots for field in self.fields]).tolist()
        return {f.name: slice(end - f.slots, end) for f, end in zip(self.fields, ends, strict=True)}

    @cached_property
    def width(self) -> int:
        """The number of slots in a row."""
        return sum(field.slots for field in self.fields)

    @cached_property
    def weighted(self) -> bool:
        """Whether any weight can differ from 1."""
        return any(field.slots > 1 or field.scaled or field.recent_of for field in self.fields)

    def encode(self, rows: pl.DataFrame) -> EncodedRows:
        """Encode `rows`, which have a column for each field. Without labels, all labels are 0."""
        # The arrays are filled by column, so they are column-major until the end.
        shape = len(rows), self.width
        ids = np.empty(shape, np.int32, order="F")
        weights = np.ones(shape, np.float16, order="F") if self.weighted else None
        for codec in self.codecs:
            slots = self.slots[codec.name]
            ids[:, slots], field_weights = codec.encode(rows)
            if field_weights is not None and weights is not None:
                weights[:, slots] = field_weights
        labels = rows[LABEL].to_numpy() if LABEL in rows.columns else np.zeros(len(rows))
        weights = None if weights is None else np.ascontiguousarray(weights)
        return EncodedRows(np.ascontiguousarray(ids), weights, labels.astype(np.uint8))

    def create_unseen_rows(self, row_count: int) -> EncodedRows:
        """Return `row_count` rows in which every value is unseen."""
        ids = np.full((row_count, self.width), RARE, np.int32)
        weights = np.ones(ids.shape, np.float16) if self.weighted else None
        return EncodedRows(ids, weights, np.zeros(row_count, np.uint8))

    def list_categorical_codecs(self) -> list[CategoricalCodec]:
        """Return the codecs of the fields that hold one category each."""
        return [c for c in self.codecs if isinstance(c, CategoricalCodec) and c.slots is None]

    def count_unseen(self, rows: EncodedRows) -> dict[str, int]:
        """Count, for each single-category field, the rows whose value has no id of its own."""
        counts = (rows.ids == RARE).sum(0)
        return {
            c.name: int(counts[self.slots[c.name].start]) for c in self.list_categorical_codecs()
        }

    def to_files(self) -> dict[str, bytes]:
        """Serialize the codecs to `encoder.json`, and the vocabularies to `encoder.parquet`."""
        vocabularies = pl.DataFrame(schema={"field": pl.String, "values": pl.List(pl.String)})
        for codec in self.codecs:
            if isinstance(codec, CategoricalCodec) and not codec.recent_of:
                row = {"field": codec.name, "values": codec.vocabulary.implode()}
                vocabularies = vocabularies.vstack(pl.DataFrame(row))
        vocabularies.write_parquet(buffer := io.BytesIO())
        entries = format_json([_serialize_codec(codec) for codec in self.codecs])
        return {"encoder.json": entries.encode(), "encoder.parquet": buffer.getvalue()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Encoder:
        """Restore an encoder from the files of `to_files`."""
        table = pl.read_parquet(files["encoder.parquet"])
        vocabularies = dict(zip(table["field"], table["values"], strict=True))
        entries = json.loads(files["encoder.json"])
        return cls([_deserialize_codec(entry, vocabularies) for entry in entries])


def _serialize_codec(codec: Codec) -> dict[str, Any]:
    if isinstance(codec, CategoricalCodec):
        return {"name": codec.name, "slots": codec.slots, "recent_of": codec.recent_of}
    if isinstance(codec, VectorCodec):
        return codec.to_dict()
    return {
        "name": codec.name,
        "how": codec.method,
        "edges": codec.edges,
        "moment": codec.is_timestamp,
    }


def _deserialize_codec(entry: dict[str, Any], vocabularies: Mapping[str, pl.Series]) -> Codec:
    if "projection" in entry:
        return VectorCodec.from_dict(entry)
    if "edges" in entry:
        return NumericCodec(entry["name"], entry["how"], entry["edges"], entry["moment"])
    return CategoricalCodec(vocabulary=vocabularies[entry["recent_of"] or entry["name"]], **entry)
