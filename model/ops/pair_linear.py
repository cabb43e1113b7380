"""A linear layer on the products of all pairs of fields."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fibinet.model.ops.backend import Backend, get_compute_dtype
from fibinet.model.ops.torch_kernels.one_hot_pair_linear import apply_one_hot_pair_linear
from fibinet.model.ops.torch_kernels.pair_factors import PairFactors
from fibinet.model.ops.torch_kernels.tiled_pair_linear import TiledPairLinear


def apply_pair_linear(
    x: Tensor, left: Tensor, weight: Tensor, sizes: Sequence[int], per_pair: bool, backend: Backend
) -> Tensor:
    """Return `weight` times the products left_ij ⊙ x_j for i < j: (outputs, B).

    Args:
        x: The embeddings, (D, B).
        left: The left factors, (D, B), or with `per_pair` the flattened matrices W_ij.
        weight: (outputs, products).
        sizes: The embedding size of each field.
        per_pair: Whether left_ij is x_i W_ij, and not the same for every j.
        backend: NUMBA has a kernel only without `per_pair`.
    """
    dtype = get_compute_dtype(x)
    factors: PairFactors
    if backend is Backend.NUMBA and not per_pair:
        from fibinet.model.ops.numba_kernels.products import NumbaPairFactors

        factors = NumbaPairFactors(x.float().contiguous(), left.float().contiguous(), per_pair)
    else:  # Accumulating in a wider dtype would convert every operand, and triple the time.
        factors = PairFactors(x.to(dtype).contiguous(), left.to(dtype).contiguous(), per_pair)
    with torch.autocast(x.device.type, enabled=False):
        if x.is_cuda and len(set(sizes)) == 1:
            return apply_one_hot_pair_linear(factors.x, factors.left, weight, len(sizes), per_pair)
        return TiledPairLinear.apply(
            factors.x, factors.left, weight.to(dtype), tuple(sizes), factors
        )
