"""Simulated logs in Criteo's format, with its long tail, for testing the pipeline at scale.

45 million rows hold some 35 million distinct values.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from fibinet.config.params import SimulationConfig
from fibinet.metrics import sigmoid

_CHUNK_ROW_COUNT = 100_000
_NUMERIC_FIELD_COUNT = 13
_CARDINALITIES = [
    1460, 580, 100_000_000, 2_700_000, 300, 24, 12_500, 630, 3, 93_000, 5700, 50_000_000, 3200,
    27, 15_000, 15_000_000, 10, 5650, 2170, 4, 30_000_000, 18, 15, 290_000, 105, 143_000,
]  # fmt: skip
"""How many values each category can take. The n-th is drawn about 1/n as often as the first."""
_INTERACTING_FIELDS = 5, 8, 13, 16, 19, 21
"""The categorical fields that each interact with the next one."""


def simulate_criteo_day(simulation: SimulationConfig, day: int) -> Iterator[pl.DataFrame]:
    """Yield the impressions of the day with this index, in chunks."""
    rng = np.random.default_rng([simulation.seed, day])
    digits = np.frombuffer(np.arange(2**16, dtype=">u2").tobytes().hex().encode(), np.uint32)
    for offset in range(0, simulation.rows_per_day, _CHUNK_ROW_COUNT):
        row_count = min(_CHUNK_ROW_COUNT, simulation.rows_per_day - offset)
        columns, logits, effects = dict[str, pa.Array](), np.full(row_count, -1.4, np.float32), []
        for field in range(_NUMERIC_FIELD_COUNT):
            latent = rng.standard_normal(row_count, np.float32)
            missing = rng.random(row_count, np.float32) < field % 3 * 0.2
            logits += 0.15 * (-1) ** field * latent * ~missing
            counts = np.exp(field % 5 + 1.5 * latent).astype(np.int32)
            columns[f"I{field + 1}"] = pa.array(counts, mask=missing)
        for field, cardinality in enumerate(_CARDINALITIES):
            draws = rng.random(row_count)
            hashes = _hash_ids(np.exp(draws * np.log(cardinality + 1)).astype(np.uint32), field)
            effects.append(hashes.astype(np.float32) / 2**31 - 1)
            text = np.stack([digits[hashes >> 16], digits[hashes & 0xFFFF]], 1).view("S8").ravel()
            ids = pa.array(text, pa.binary(8), mask=draws < field % 4 // 3 * 0.04)
            columns[f"C{field + 1}"] = ids.cast(pa.string())
        logits += 0.25 * sum(effects) + 0.8 * sum(
            effects[f] * effects[f + 1] for f in _INTERACTING_FIELDS
        )
        labels = (rng.random(row_count) < sigmoid(logits)).astype(np.int8)
        yield pl.DataFrame(pa.table({"label": labels, **columns}))


def _hash_ids(values: NDArray[np.uint32], field: int) -> NDArray[np.uint32]:
    """Apply a bijective 32-bit hash, so that distinct values stay distinct."""
    x: NDArray[Any] = values + np.uint32(field * 0x9E3779B9 % 2**32)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ (x >> 16)) * np.uint32(multiplier)
    return x ^ (x >> 16)
