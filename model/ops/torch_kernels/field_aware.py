"""The second-order term of a field-aware factorization machine."""

from typing import Any

import torch
from torch import Tensor


def sum_field_aware_pairs(v: Tensor) -> Tensor:
    """Return Σ ⟨v_ij, v_ji⟩ over i < j, for (B, F, F, k)."""
    if torch.compiler.is_exporting():
        return (v * v.transpose(1, 2)).sum(3).triu(1).sum((1, 2))
    return _FieldAwareSum.apply(v)


class _FieldAwareSum(torch.autograd.Function):
    """The transposed vectors of the forward pass are also the gradient."""

    @staticmethod
    def forward(ctx: Any, v: Tensor) -> Tensor:
        # Transposing 16 bytes at a time is several times faster than transposing single numbers.
        is_aligned = v.shape[3] * v.element_size() % 16 == 0
        units = v.view(torch.complex128) if is_aligned else v
        partners = units.transpose(1, 2).clone(memory_format=torch.contiguous_format).view(v.dtype)
        partners.diagonal(dim1=1, dim2=2).zero_()
        ctx.save_for_backward(partners)
        with torch.autocast(v.device.type, enabled=False):
            return 0.5 * (partners.view(len(v), 1, -1) @ v.view(len(v), 1, -1).mT).flatten()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0].mul_(grad[:, None, None, None])
