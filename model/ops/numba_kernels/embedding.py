"""Embedding lookups for inference. Slots that are equal in all rows (the context) are read once."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from fibinet.model.fields import Batch
from fibinet.model.ops.numba_kernels.launch import Flags, Floats, Integers, jit_kernel
from fibinet.model.ops.table_state import SlotLayout

_ROWS_PER_JOB = 32


def prepare_operands(
    table: Tensor, layout: SlotLayout, batch: Batch, size: int
) -> tuple[Tensor | int, ...]:
    """Return the arguments of `look_up`, `look_up_columns` and `compute_ffm_interaction`."""
    ids, weights = layout.select_slots(batch)
    weights = torch.empty(0, ids.shape[1]) if weights is None else weights.contiguous()
    return table, ids, weights, layout.offsets, layout.field_ids, size


@jit_kernel
def look_up(
    table: Floats, ids: Integers, weights: Floats, offsets: Integers, field_ids: Integers, size: int
) -> tuple[Floats, Floats]:
    """Return the sum of column `size` if it exists, (B,), and the earlier columns, (B, F, size).

    `field_ids` holds each slot's field. With no rows in `weights`, each weight is 1.
    """
    varying_slots, context_sum, context = _look_up_context(
        table, ids, weights, offsets, field_ids, size
    )
    linear = np.empty(len(ids), np.float32)
    vectors = np.empty((len(ids), context.shape[1], size), np.float32)
    for job in prange(-(-len(ids) // _ROWS_PER_JOB)):
        rows = slice(np.int64(job) * _ROWS_PER_JOB, np.int64(job) * _ROWS_PER_JOB + _ROWS_PER_JOB)
        _broadcast_context(context_sum, context, linear[rows], vectors[rows])
        _add_slots(
            table,
            ids[rows],
            weights[rows],
            offsets,
            field_ids,
            varying_slots,
            linear[rows],
            vectors[rows],
        )
    return linear, vectors


@jit_kernel
def look_up_columns(
    table: Floats, ids: Integers, weights: Floats, offsets: Integers, field_ids: Integers, size: int
) -> Floats:
    """Return only the vectors, with the batch last: (F, size, B)."""
    out = np.empty((field_ids[-1] + 1, size, len(ids)), np.float32)
    for f in prange(len(out)):
        _pool_field(table, ids, weights, offsets, np.nonzero(field_ids == f)[0], out[f])
    return out


@jit_kernel
def compute_ffm_interaction(
    table: Floats, ids: Integers, weights: Floats, offsets: Integers, field_ids: Integers, size: int
) -> Floats:
    """Return FFM's term. A row's F × F vectors are used while in the cache, and never stored."""
    varying_slots, _, context = _look_up_context(table, ids, weights, offsets, field_ids, size)
    out, is_varying = np.empty(len(ids), np.float32), _mark_varying_fields(field_ids, varying_slots)
    context_sum = _sum_field_aware_pairs(context[0], is_varying, False)
    for b in prange(len(ids)):
        row, vectors = slice(np.int64(b), np.int64(b) + 1), context.copy()
        _add_slots(
            table, ids[row], weights[row], offsets, field_ids, varying_slots, out[row], vectors
        )
        out[b] = context_sum + _sum_field_aware_pairs(vectors[0], is_varying, True)
    return out


@jit_kernel
def _mark_varying_fields(field_ids: Integers, varying_slots: Integers) -> Flags:
    is_varying = np.zeros(field_ids[-1] + 1, np.bool_)
    for slot in varying_slots:
        is_varying[field_ids[slot]] = True
    return is_varying


@jit_kernel
def _sum_field_aware_pairs(vectors: Floats, is_varying: Flags, varying: bool) -> np.float32:
    """Sum over the pairs with a varying field if `varying`, and otherwise over the others."""
    v, total = vectors.reshape(len(vectors), len(vectors), -1), np.float32(0)
    for i in range(len(v)):
        for n in range(v.shape[2]):
            for j in range(i):
                if (is_varying[i] or is_varying[j]) == varying:
                    total += v[i, j, n] * v[j, i, n]
    return total


@jit_kernel
def _look_up_context(
    table: Floats, ids: Integers, weights: Floats, offsets: Integers, field_ids: Integers, size: int
) -> tuple[Integers, Floats, Floats]:
    """Return the slots that differ between rows, and the lookup of the others as one row."""
    is_constant = np.zeros(ids.shape[1], np.bool_)
    for s in range(len(is_constant) if len(ids) else 0):
        is_constant[s] = _is_constant_slot(ids, weights, s)
    linear, vectors = np.zeros(1, np.float32), np.zeros((1, field_ids[-1] + 1, size), np.float32)
    _add_slots(
        table, ids[:1], weights[:1], offsets, field_ids, np.nonzero(is_constant)[0], linear, vectors
    )
    return np.nonzero(~is_constant)[0], linear, vectors


@jit_kernel
def _is_constant_slot(ids: Integers, weights: Floats, slot: int) -> bool:
    return has_equal_rows(ids[:, slot : slot + 1]) and has_equal_rows(weights[:, slot : slot + 1])


@jit_kernel
def has_equal_rows(x: Floats | Integers) -> bool:
    """Return whether all rows of the matrix x are equal."""
    for b in range(1, len(x)):
        for n in range(x.shape[1]):
            if x[b, n] != x[0, n]:
                return False
    return True


@jit_kernel
def _broadcast_context(
    context_sum: Floats, context: Floats, linear: Floats, vectors: Floats
) -> None:
    source, target = context.reshape(context.size), vectors.reshape(len(linear), context.size)
    for b in range(len(linear)):
        linear[b] = context_sum[0]
        for n in range(len(source)):
            target[b, n] = source[n]


@jit_kernel
def _add_slots(
    table: Floats,
    ids: Integers,
    weights: Floats,
    offsets: Integers,
    field_ids: Integers,
    slots: Integers,
    linear: Floats,
    vectors: Floats,
) -> None:
    """Process one slot at a time for all rows, so that many table reads are in flight."""
    rows, scales = np.empty(len(ids), np.uint32), np.empty(len(ids), np.float32)
    size = vectors.shape[2]
    for slot in slots:
        field = np.uint32(field_ids[slot])
        _locate_rows(table, ids, weights, offsets, slot, rows, scales)
        for b in range(len(ids) if size < table.shape[1] else 0):
            linear[b] += scales[b] * table[rows[b], size]
        for b in range(len(ids)):
            row, scale = rows[b], scales[b]
            for n in range(size):
                vectors[b, field, n] += scale * table[row, n]


@jit_kernel
def _pool_field(
    table: Floats, ids: Integers, weights: Floats, offsets: Integers, slots: Integers, out: Floats
) -> None:
    """Fill `out`, (size, B), with one field's vectors."""
    count = min(1, len(ids))
    for slot in slots:
        if not _is_constant_slot(ids, weights, slot):
            count = len(ids)
    rows, scales = np.empty(count, np.uint32), np.empty(count, np.float32)
    out.fill(0)
    for slot in slots:
        _locate_rows(table, ids, weights, offsets, slot, rows, scales)
        for n in range(len(out)):
            for b in range(count):
                out[n, b] += scales[b] * table[rows[b], n]
    for n in range(len(out) if count < len(ids) else 0):
        out[n].fill(out[n, 0])


@jit_kernel
def _locate_rows(
    table: Floats,
    ids: Integers,
    weights: Floats,
    offsets: Integers,
    slot: int,
    rows: Integers,
    scales: Floats,
) -> None:
    """Fill `rows` with the slot's table rows, and `scales` with their weights."""
    for b in range(len(rows)):
        rows[b] = ids[b, slot] + offsets[slot]
        scales[b] = weights[b, slot] if len(weights) else np.float32(1)
        if rows[b] >= len(table):  # Numba does not check bounds.
            rows[b], scales[b] = 0, np.nan
