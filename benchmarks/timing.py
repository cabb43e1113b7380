"""The shapes, simulated batches and timer that the speed benchmarks share."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from fibinet.model.rows import EncodedRows

# Criteo's 39 fields once rare values are dropped: about a million values.
CRITEO = [60] * 13 + [
    1400, 550, 180_000, 140_000, 300, 17, 12_000, 600, 4, 48_000, 5200, 180_000, 3200,
    27, 11_000, 165_000, 11, 4600, 2000, 4, 170_000, 15, 16, 55_000, 90, 42_000,
]  # fmt: skip


class Shape(NamedTuple):
    sizes: list[int]
    dim: int = 10
    width: int = 400


SHAPES = {
    "criteo": Shape(CRITEO),
    "avazu": Shape(CRITEO[17:], 50, 2000),
    "8-fields": Shape(CRITEO[11:19]),
    "100-fields": Shape((CRITEO * 3)[:100]),
    "small-table": Shape([max(4, size // 10) for size in CRITEO]),
    "large-table": Shape([size * 10 for size in CRITEO]),
}


def simulate_long_tailed_rows(
    sizes: list[int], row_count: int, rng: np.random.Generator
) -> EncodedRows:
    """Return Zipf-distributed ids for fields of these vocabulary `sizes`, with random labels."""
    ids = np.column_stack([(rng.zipf(1.2, row_count) - 1) % size for size in sizes])
    return EncodedRows(ids.astype(np.int32), None, (rng.random(row_count) < 0.25).astype(np.uint8))


def measure_median_seconds(
    function: Callable[[Any], object], inputs: Sequence[Any], seconds: float
) -> float:
    """Call `function` on each input in turn for about `seconds`, and return the median time."""
    for argument in inputs[:2]:
        function(argument)
    durations: list[float] = []
    for argument in cycle(inputs):
        start_time = time.perf_counter()
        function(argument)
        durations.append(time.perf_counter() - start_time)
        if len(durations) >= 3 and sum(durations) >= seconds:
            break
    return statistics.median(durations)
