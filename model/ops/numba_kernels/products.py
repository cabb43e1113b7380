"""The products left_i ⊙ x_j for i < j, and their gradients. Both factors are (F, k, B).

A tile holds the pairs of the left fields from `first` up to `end`, as (pairs, k, B). It is float32,
or the bits of bfloat16, for which NumPy has no type. Each job takes one of the k elements and a
range of the batch, so no two threads write to the same address, and their reads stay in the cache.
"""

from collections.abc import Sequence

import numpy as np
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from fibinet.model.ops.numba_kernels.launch import Floats, Kernel, call_kernel, jit_kernel
from fibinet.model.ops.torch_kernels.pair_factors import LeftField, PairFactors

Tile = NDArray[np.float32 | np.uint16]
_COLUMNS_PER_JOB, _ROWS_PER_JOB = 1024, 16
UNROLLED_TERMS = 10
"""Long sums are taken this many terms at a time, since the compiler unrolls a fixed count."""


class NumbaPairFactors(PairFactors):
    """`PairFactors` in one pass over the tile, from float32 factors. Not for `per_pair`."""

    def fill_tile(self, fields: Sequence[LeftField], tile: Tensor) -> None:
        self._call(fill_tile, fields, tile)

    def add_gradients(
        self, fields: Sequence[LeftField], tile: Tensor, x_grad: Tensor, left_grad: Tensor
    ) -> None:
        self._call(add_gradients, fields, tile, left_grad, x_grad)

    def _call(
        self, kernel: Kernel, fields: Sequence[LeftField], tile: Tensor, *grads: Tensor
    ) -> None:
        size = fields[0].elements.stop - fields[0].elements.start
        first, end = fields[0].elements.start // size, fields[-1].elements.stop // size
        arrays = [matrix.unflatten(0, (-1, size)) for matrix in (tile, self.left, self.x, *grads)]
        call_kernel(kernel, *arrays[:3], first, end, *arrays[3:])


@jit_kernel
def fill_tile(tile: Tile, left: Floats, x: Floats, first: int, end: int) -> None:
    for job in prange(_count_jobs(x)):
        _fill_job(tile, left, x, first, end, np.int64(job))


@jit_kernel
def add_gradients(
    tile: Tile, left: Floats, x: Floats, first: int, end: int, left_grad: Floats, x_grad: Floats
) -> None:
    """`tile` holds the products' gradients."""
    for job in prange(_count_jobs(x)):
        _add_job_gradients(tile, left, x, first, end, left_grad, x_grad, np.int64(job))


@jit_kernel
def fill_by_distance(tile: Tile, left: Floats, x: Floats, first: int) -> None:
    """Fill a batch-first tile from row `first` on, with the pairs sorted by j - i, then by i."""
    for job in prange(-(-len(tile) // _ROWS_PER_JOB)):
        start = np.int64(job) * _ROWS_PER_JOB
        _fill_by_distance(tile[start : start + _ROWS_PER_JOB], left, x, first + start)


@jit_kernel
def fill_transformed(tile: Tile, matrices: Floats, x: Floats, first: int) -> None:
    """Fill a batch-first tile with (x_i W_ij) ⊙ x_j, from row `first` on.

    `matrices` concatenates all W_ij, with zero rows up to a multiple of `UNROLLED_TERMS`.
    """
    for job in prange(-(-len(tile) // _ROWS_PER_JOB)):
        start = np.int64(job) * _ROWS_PER_JOB
        _fill_transformed(tile[start : start + _ROWS_PER_JOB], matrices, x, first + start)


@jit_kernel
def _count_jobs(x: Floats) -> int:
    return x.shape[1] * -(-x.shape[2] // _COLUMNS_PER_JOB)


@jit_kernel
def _get_job_range(x: Floats, job: int) -> tuple[int, np.uint64, np.uint64]:
    """Return an element and a column range. Unsigned indices skip Numba's wraparound check."""
    start = job // x.shape[1] * _COLUMNS_PER_JOB
    return job % x.shape[1], np.uint64(start), np.uint64(min(start + _COLUMNS_PER_JOB, x.shape[2]))


@jit_kernel
def _fill_job(tile: Tile, left: Floats, x: Floats, first: int, end: int, job: int) -> None:
    (n, start, stop), pair = _get_job_range(x, job), 0
    for i in range(first, end):
        for j in range(i + 1, len(x)):
            for b in range(start, stop):
                tile[pair, n, b] = _round_like(left[i, n, b] * x[j, n, b], tile[pair, n, b])
            pair += 1


@jit_kernel
def _to_batch_first(x: Floats, first: int, count: int) -> Floats:
    """Return `count` rows from `first` on, each followed by `UNROLLED_TERMS` zeros."""
    columns = x.reshape(-1, x.shape[2])
    rows = np.zeros((count, len(columns) + UNROLLED_TERMS), np.float32)
    for b in range(count):
        for n in range(len(columns)):
            rows[b, n] = columns[n, first + b]
    return rows


@jit_kernel
def _fill_by_distance(tile: Tile, left: Floats, x: Floats, first: int) -> None:
    k, width = x.shape[1], len(x) * x.shape[1]
    for b in range(len(tile)):
        lefts, row = _to_batch_first(left, first + b, 1)[0], _to_batch_first(x, first + b, 1)[0]
        start = 0
        for shift in range(k, width, k):
            out, rights = tile[b, start : start + width - shift], row[shift:]
            for n in range(len(out)):
                out[n] = _round_like(lefts[n] * rights[n], out[n])
            start += len(out)


@jit_kernel
def _fill_transformed(tile: Tile, matrices: Floats, x: Floats, first: int) -> None:
    """Process one left field at a time, so that its matrices stay in the cache for all rows."""
    k, width = x.shape[1], len(x) * x.shape[1]
    rows, sums, start = _to_batch_first(x, first, len(tile)), np.empty(width, np.float32), 0
    for later_start in range(k, width, k):
        for b in range(len(tile)):
            out, rights = tile[b, start : start + width - later_start], rows[b, later_start:]
            for first_term in range(0, k, UNROLLED_TERMS):
                elements, weights = rows[b, later_start - k + first_term :], matrices[first_term:]
                for n in range(len(out)):
                    total = sums[n] if first_term else np.float32(0)
                    for m in range(UNROLLED_TERMS):
                        total += elements[m] * weights[m, np.uint64(start + n)]
                    if first_term + UNROLLED_TERMS < k:
                        sums[n] = total
                    else:
                        out[n] = _round_like(total * rights[n], out[n])
        start += width - later_start


@jit_kernel
def _add_job_gradients(
    tile: Tile,
    left: Floats,
    x: Floats,
    first: int,
    end: int,
    left_grad: Floats,
    x_grad: Floats,
    job: int,
) -> None:
    (n, start, stop), pair = _get_job_range(x, job), 0
    for i in range(first, end):
        for j in range(i + 1, len(x)):
            for b in range(start, stop):
                grad = _to_float32(tile[pair, n, b])
                left_grad[i, n, b] += grad * x[j, n, b]
                x_grad[j, n, b] += grad * left[i, n, b]
            pair += 1


@jit_kernel
def _to_float32(value: np.float32 | np.uint16) -> np.float32:
    if isinstance(value, np.float32):
        return value
    return np.uint32(np.uint32(value) << np.uint32(16)).view(np.float32)


@jit_kernel
def _round_like(value: np.float32, like: np.float32 | np.uint16) -> np.float32 | np.uint16:
    if isinstance(like, np.float32):
        return value
    return np.uint16(np.uint32(np.float32(value).view(np.uint32) + np.uint32(0x8000)) >> 16)
