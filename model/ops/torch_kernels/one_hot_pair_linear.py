"""A linear layer on the pair products in a few large operations, for a GPU and equal sizes.

One-hot matrices select each pair's fields. Unlike `index_select`, they sum the gradients in a fixed
order, so results are reproducible.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

_ALIGNMENT = 8
"""cuBLAS's fast kernels need rows of a multiple of 16 bytes, so the pairs are padded."""


def apply_one_hot_pair_linear(
    x: Tensor, left: Tensor, weight: Tensor, field_count: int, per_pair: bool
) -> Tensor:
    """Return `weight` times the products that `pair_factors` defines: (outputs, B)."""
    size, selectors = len(x) // field_count, _create_selectors(field_count, x.device, x.dtype)
    lefts, rights = (
        (selector.t() @ source.view(field_count, -1)).unflatten(1, (size, -1))
        for selector, source in zip(selectors, (x if per_pair else left, x), strict=True)
    )
    padding = len(lefts) * size - weight.shape[1]
    if per_pair:
        lefts = F.pad(left, (0, padding * size)).view(-1, size, size) @ lefts
    weight = torch.cat([weight, weight.new_zeros(len(weight), padding)], 1)
    return weight.to(x.dtype) @ (lefts * rights).flatten(0, 1)


@cache
@torch.inference_mode(False)  # The cached result may be created in scoring and used in training.
def _create_selectors(field_count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return (2, F, padded P): the one-hot left and right field of each pair."""
    one_hot = F.one_hot(torch.triu_indices(field_count, field_count, 1), field_count).mT
    return F.pad(one_hot, (0, -one_hot.shape[2] % _ALIGNMENT)).contiguous().to(device, dtype)
