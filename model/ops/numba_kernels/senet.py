"""SENet+ on (D, B). `bounds` holds the first row of each group or field, and then D."""

import numpy as np
from numba import prange

from fibinet.model.ops.numba_kernels.launch import Floats, Integers, jit_kernel
from fibinet.model.ops.senet import NORM_EPSILON


@jit_kernel
def squeeze(x: Floats, bounds: Integers) -> Floats:
    """Return each group's maximum, followed by each group's mean."""
    group_count, row_count = len(bounds) - 1, x.shape[1]
    out = np.empty((2 * group_count, row_count), np.float32)
    for g in prange(group_count):
        _squeeze_group(x[bounds[g] : bounds[g + 1]], out[g], out[group_count + g])
    return out


@jit_kernel
def squeeze_backward(grad: Floats, x: Floats, bounds: Integers) -> Floats:
    group_count, x_grad = len(bounds) - 1, np.empty_like(x)
    for g in prange(group_count):
        rows = slice(bounds[g], bounds[g + 1])
        _squeeze_group_backward(x[rows], grad[g], grad[group_count + g], x_grad[rows])
    return x_grad


@jit_kernel
def reweight(x: Floats, gates: Floats, scale: Floats, shift: Floats, bounds: Integers) -> Floats:
    """Return the layer norm of each field's x ⊙ (1 + gates)."""
    out = np.empty_like(x)
    for f in prange(len(bounds) - 1):
        rows = slice(bounds[f], bounds[f + 1])
        y = out[rows]
        inverse_std = _center_field(x[rows], gates[rows], y)
        for n in range(len(y)):
            for b in range(len(inverse_std)):
                y[n, b] = y[n, b] * inverse_std[b] * scale[n] + shift[n]
    return out


@jit_kernel
def reweight_backward(
    grad: Floats, x: Floats, gates: Floats, scale: Floats, shift: Floats, bounds: Integers
) -> tuple[Floats, Floats, Floats, Floats]:
    x_grad, gate_grad = np.empty_like(x), np.empty_like(x)
    norm_grads = np.empty((len(bounds) - 1, 2, len(scale)), np.float32)
    for f in prange(len(bounds) - 1):
        rows = slice(bounds[f], bounds[f + 1])
        _reweight_field_backward(
            grad[rows], x[rows], gates[rows], scale, x_grad[rows], gate_grad[rows], norm_grads[f]
        )
    scale_grad, shift_grad = _sum_over_fields(norm_grads)
    return x_grad, gate_grad, scale_grad, shift_grad


@jit_kernel
def _squeeze_group(x: Floats, maximum: Floats, mean: Floats) -> None:
    inverse_size = np.float32(1 / len(x))
    for b in range(len(maximum)):
        maximum[b], mean[b] = x[0, b], x[0, b] * inverse_size
    for n in range(1, len(x)):
        for b in range(len(maximum)):
            maximum[b] = max(maximum[b], x[n, b])
            mean[b] += x[n, b] * inverse_size


@jit_kernel
def _squeeze_group_backward(
    x: Floats, maximum_grad: Floats, mean_grad: Floats, x_grad: Floats
) -> None:
    """Elements that tie for the maximum share its gradient, as in torch."""
    maximum, tie_counts, inverse_size = (
        np.empty_like(maximum_grad),
        np.zeros_like(maximum_grad),
        np.float32(1 / len(x)),
    )
    _squeeze_group(x, maximum, x_grad[0])
    for n in range(len(x)):
        for b in range(len(maximum)):
            tie_counts[b] += np.float32(x[n, b] == maximum[b])
    for n in range(len(x)):
        for b in range(len(maximum)):
            x_grad[n, b] = (
                mean_grad[b] * inverse_size
                + np.float32(x[n, b] == maximum[b]) * maximum_grad[b] / tie_counts[b]
            )


@jit_kernel
def _center_field(x: Floats, gates: Floats, y: Floats) -> Floats:
    """Fill y with x ⊙ (1 + gates) minus its mean, and return its inverse deviation."""
    mean, variance, inverse_size = np.zeros_like(x[0]), np.zeros_like(x[0]), np.float32(1 / len(x))
    for n in range(len(x)):
        for b in range(len(mean)):
            y[n, b] = x[n, b] + x[n, b] * gates[n, b]
            mean[b] += y[n, b] * inverse_size
    for n in range(len(x)):
        for b in range(len(mean)):
            y[n, b] -= mean[b]
            variance[b] += y[n, b] * y[n, b] * inverse_size
    for b in range(len(mean)):
        variance[b] = np.float32(1) / np.sqrt(variance[b] + np.float32(NORM_EPSILON))
    return variance


@jit_kernel
def _reweight_field_backward(
    grad: Floats,
    x: Floats,
    gates: Floats,
    scale: Floats,
    x_grad: Floats,
    gate_grad: Floats,
    norm_grad: Floats,
) -> None:
    y, inverse_size = np.empty_like(x), np.float32(1 / len(x))
    inverse_std = _center_field(x, gates, y)
    mean, projection = np.zeros_like(inverse_std), np.zeros_like(inverse_std)
    norm_grad.fill(0)
    for n in range(len(x)):
        scale_grad = shift_grad = np.float32(0)
        for b in range(len(inverse_std)):
            y[n, b] *= inverse_std[b]
            scale_grad += grad[n, b] * y[n, b]
            shift_grad += grad[n, b]
            mean[b] += grad[n, b] * scale[n] * inverse_size
            projection[b] += grad[n, b] * scale[n] * y[n, b] * inverse_size
        norm_grad[0, n], norm_grad[1, n] = scale_grad, shift_grad
    for n in range(len(x)):
        for b in range(len(inverse_std)):
            y[n, b] = (grad[n, b] * scale[n] - mean[b] - y[n, b] * projection[b]) * inverse_std[b]
        for b in range(len(inverse_std)):
            x_grad[n, b], gate_grad[n, b] = y[n, b] + y[n, b] * gates[n, b], y[n, b] * x[n, b]


@jit_kernel
def _sum_over_fields(norm_grads: Floats) -> tuple[Floats, Floats]:
    scale_grad, shift_grad = np.zeros_like(norm_grads[0, 0]), np.zeros_like(norm_grads[0, 0])
    for f in range(len(norm_grads)):
        for n in range(len(scale_grad)):
            scale_grad[n] += norm_grads[f, 0, n]
            shift_grad[n] += norm_grads[f, 1, n]
    return scale_grad, shift_grad
