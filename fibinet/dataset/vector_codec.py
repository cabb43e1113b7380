"""Encodes a vector, such as a pre-computed embedding, so that every model learns to project it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fibinet.model.fields import RARE, Field

MAX_COMPONENTS = 64
"""A longer vector is reduced to this many principal components, since each one takes a slot."""
_MAX_WEIGHT = 10
_MIN_DEVIATION = 1e-30
"""The inverse of a smaller standard deviation could overflow float32."""
_CHUNK_ROWS = 8192
_PRESENT = 1


@dataclass(frozen=True)
class VectorCodec:
    """Gives each component a fixed id, with its standardized value as the weight.

    The field's embedding is then a learned linear function of the vector. The first slot holds that
    function's bias, or `RARE` for a missing vector.

    Attributes:
        name: The input column.
        mean: The training mean, of shape (size,).
        projection: Maps a centered vector to its components; of shape (size, components).
    """

    name: str
    mean: NDArray[np.float32]
    projection: NDArray[np.float32]

    @classmethod
    def fit(cls, name: str, sample: pl.Series, size: int) -> VectorCodec:
        """Fit the codec to a `sample` of the training vectors, which have `size` components."""
        component_count = min(size, MAX_COMPONENTS)
        if sample.null_count() == len(sample):
            return cls(name, np.zeros(size, "f4"), np.zeros((size, component_count), "f4"))
        matrix = _stack_vectors(sample, size).astype(np.float64)
        mean, deviations = matrix.mean(0), matrix.std(0)
        is_varying = (np.ptp(matrix, 0) > 0) & (deviations > _MIN_DEVIATION)
        scales = np.divide(1, deviations, out=np.zeros(size), where=is_varying)
        basis = np.eye(size)
        if size > component_count:
            standardized = (matrix - mean) * scales
            variances, basis = np.linalg.eigh(standardized.T @ standardized / len(matrix))
            variance = variances[-component_count:].mean()
            basis = basis[:, : -component_count - 1 : -1] / np.sqrt(variance or 1)
        # At unit variance each, many components would outweigh the one row of another field.
        projection = scales[:, None] * basis / component_count**0.25
        return cls(name, mean.astype(np.float32), projection.astype(np.float32))

    @classmethod
    def from_dict(cls, entry: dict[str, Any]) -> VectorCodec:
        """Restore a codec from the result of `to_dict`."""
        mean, projection = (np.array(entry[key], np.float32) for key in ("mean", "projection"))
        return cls(entry["name"], mean, projection)

    def to_dict(self) -> dict[str, Any]:
        """Serialize the codec to JSON-compatible values."""
        return {
            "name": self.name,
            "mean": self.mean.tolist(),
            "projection": self.projection.tolist(),
        }

    @property
    def field(self) -> Field:
        component_count = self.projection.shape[1]
        return Field(self.name, component_count + 2, component_count + 1)

    def encode(self, rows: pl.DataFrame) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Return the ids and the weights of this field's column of `rows`."""
        vectors, slot_count = rows[self.name], self.field.slots
        is_present = vectors.is_not_null().to_numpy()
        ids = np.tile(np.arange(slot_count, dtype=np.int32) + _PRESENT, (len(rows), 1))
        ids[~is_present, 0] = RARE
        weights = np.zeros(ids.shape, np.float32)
        weights[:, 0] = 1
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            centered = _stack_vectors(vectors[chunk], len(self.mean)) - self.mean.astype(np.float64)
            components = centered @ self.projection
            weights[chunk][is_present[chunk], 1:] = components.clip(-_MAX_WEIGHT, _MAX_WEIGHT)
        return ids, weights

    def map_rows_from(self, old: VectorCodec) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
        """Express each row but `RARE` as the sum of `old`'s rows that keeps the field's embedding.

        Returns:
            The old rows' ids and their weights, both of shape (slots, old slots).
        """
        weights = np.zeros((self.field.slots, old.field.slots))
        weights[0] = 1, *((self.mean - old.mean) @ old.projection)
        weights[1:, 1:] = np.linalg.pinv(self.projection.astype(np.float64)) @ old.projection
        old_ids = np.arange(old.field.slots, dtype=np.int32) + _PRESENT
        return np.tile(old_ids, (len(weights), 1)), weights


def _stack_vectors(vectors: pl.Series, size: int) -> NDArray[np.floating]:
    """Return the vectors that are not null, in an array of shape (vectors, size)."""
    components: NDArray[np.floating] = vectors.to_arrow().flatten().to_numpy(zero_copy_only=False)
    return components.reshape(-1, size)
