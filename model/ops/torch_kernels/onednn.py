"""Matrix products through oneDNN, which in float32 is faster than MKL on AMD processors."""

import torch
from torch import Tensor

_TYPICAL_ROW_COUNT = 512


def pack_weight(weight: Tensor) -> Tensor:
    """Reorder an (outputs, inputs) weight into oneDNN's blocked layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROW_COUNT)


def apply_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False
) -> Tensor:
    """Return `F.linear(x, weight, bias)`, with an optional fused ReLU. `weight` may be packed."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "relu" if relu else "none", [], "")


def multiply_matrices(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `a @ b`, through oneDNN where that is faster.

    oneDNN copies a transposed left factor, so the smaller factor goes left. A second copy, into
    `out`, would cancel the gain.
    """
    is_transposed = a.stride(1) != 1
    use_onednn = a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if not use_onednn or (is_transposed and out is not None):
        return torch.mm(a, b, out=out)
    if is_transposed and a.numel() > b.numel():
        return multiply_matrices(b.t(), a.t()).t()
    product = apply_linear(a, b.t())
    return product if out is None else out.copy_(product)
