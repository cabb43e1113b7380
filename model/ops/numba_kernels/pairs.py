"""Sums over pairs of fields. A pair that is constant over a batch is computed once."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from fibinet.model.ops.numba_kernels.embedding import has_equal_rows
from fibinet.model.ops.numba_kernels.launch import (
    Flags,
    Floats,
    apply_kernel,
    call_kernel,
    jit_kernel,
)


def compute_scores(left: Tensor, x: Tensor) -> Tensor:
    """Return ⟨left_i, x_j⟩ for i < j: (P, B) from two (F, k, B)."""
    if torch.is_grad_enabled():
        is_constant = torch.zeros(len(x), dtype=torch.bool)
    else:
        is_constant = find_constant_fields(x)
    return apply_kernel(_compute_dots, _compute_dots_backward, left, x, is_constant)


def find_constant_fields(x: Tensor) -> Tensor:
    """Return the mask of the fields of (F, k, B) that are equal in all rows, as a context's are."""
    return call_kernel(_mark_constant_fields, x.permute(2, 0, 1).float())[0]


@jit_kernel
def _mark_constant_fields(x: Floats) -> Flags:
    is_constant = np.empty(x.shape[1], np.bool_)
    for f in range(len(is_constant)):
        is_constant[f] = has_equal_rows(x[:, f])
    return is_constant


@jit_kernel
def _compute_dots(left: Floats, x: Floats, is_constant: Flags) -> Floats:
    field_count, _, row_count = x.shape
    out = np.empty((field_count * (field_count - 1) // 2, row_count), np.float32)
    for job in prange(field_count):
        i = _get_balanced_field(np.int64(job), field_count)
        for j in range(i + 1, field_count):
            _compute_dot(
                left[i],
                x[j],
                is_constant[i] and is_constant[j],
                out[_get_pair_index(i, j, field_count)],
            )
    return out


@jit_kernel
def _compute_dots_backward(
    grad: Floats, left: Floats, x: Floats, is_constant: Flags
) -> tuple[Floats, Floats]:
    field_count, left_grad, x_grad = len(x), np.empty_like(x), np.empty_like(x)
    for i in prange(field_count):
        _gather_gradients(np.int64(i), grad, left, x, left_grad[i], x_grad[i])
    return left_grad, x_grad


@jit_kernel
def compute_fm_interaction(x: Floats) -> Floats:
    """Return FM's term for (B, F, k)."""
    row_count, field_count, k = x.shape
    flat, out = x.reshape(row_count, field_count * k), np.empty(row_count, np.float32)
    for b in prange(row_count):
        total = np.float32(0)
        for n in range(field_count * k):
            total -= flat[b, n] * flat[b, n]
        for n in range(k):
            element_sum = np.float32(0)
            for f in range(field_count):
                element_sum += x[b, f, n]
            total += element_sum * element_sum
        out[b] = total / 2
    return out


@jit_kernel
def _get_balanced_field(job: int, field_count: int) -> int:
    """Early fields have the most pairs, so consecutive jobs alternate early and late fields."""
    half = job // 2
    return field_count - 1 - half if job % 2 else half


@jit_kernel
def _get_pair_index(i: int, j: int, field_count: int) -> int:
    return i * field_count - i * (i + 1) // 2 + j - i - 1


@jit_kernel
def _compute_dot(left: Floats, right: Floats, is_constant: bool, out: Floats) -> None:
    row_count = 1 if is_constant else len(out)
    for b in range(row_count):
        out[b] = left[0, b] * right[0, b]
    for n in range(1, len(left)):
        for b in range(row_count):
            out[b] += left[n, b] * right[n, b]
    if is_constant:
        out.fill(out[0])


@jit_kernel
def _gather_gradients(
    i: int, grad: Floats, left: Floats, x: Floats, left_grad: Floats, x_grad: Floats
) -> None:
    left_grad.fill(0)
    x_grad.fill(0)
    for j in range(len(x)):
        if j != i:
            pair = grad[_get_pair_index(min(i, j), max(i, j), len(x))]
            partner, total = (x[j], left_grad) if j > i else (left[j], x_grad)
            for n in range(len(total)):
                for b in range(len(pair)):
                    total[n, b] += pair[b] * partner[n, b]
