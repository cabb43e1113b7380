"""A linear layer on the pair products, with a hand-written backward pass.

The products are written into one buffer, which is reused for their gradients. If there are more
than `TILE_ELEMENTS`, they are computed one tile at a time, and recomputed in the backward pass.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fibinet.model.ops.torch_kernels.onednn import multiply_matrices
from fibinet.model.ops.torch_kernels.pair_factors import LeftField, PairFactors, list_left_fields

TILE_ELEMENTS = 8_000_000


class TiledPairLinear(torch.autograd.Function):
    """`weight` times the products of `factors`, which holds `x` and `left`: (outputs, B)."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        left: Tensor,
        weight: Tensor,
        sizes: tuple[int, ...],
        factors: PairFactors,
    ) -> Tensor:
        ctx.save_for_backward(x, left, weight)
        ctx.factors, ctx.tiles = factors, list(_plan_tiles(x, sizes, weight.dtype))
        ctx.is_filled = len(ctx.tiles) == 1
        # Many partial sums would lose too much precision in bfloat16.
        output, sum_dtype = None, torch.promote_types(weight.dtype, torch.float32)
        for columns, fields, tile in ctx.tiles:
            factors.fill_tile(fields, tile)
            partial_sum = multiply_matrices(weight[:, columns], tile)
            output = partial_sum if output is None else output.to(sum_dtype).add_(partial_sum)
        assert output is not None
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        x, left, weight = ctx.saved_tensors
        grad = grad.to(weight.dtype).contiguous()
        x_grad, left_grad = torch.zeros_like(x), torch.zeros_like(left)
        weight_grad = torch.empty_like(weight, memory_format=torch.contiguous_format)
        for columns, fields, tile in ctx.tiles:
            if not ctx.is_filled:
                ctx.factors.fill_tile(fields, tile)
            multiply_matrices(grad, tile.t(), weight_grad[:, columns])
            multiply_matrices(weight[:, columns].t(), grad, tile)
            ctx.factors.add_gradients(fields, tile, x_grad, left_grad)
        ctx.is_filled = False
        return x_grad, left_grad, weight_grad, None, None


def _plan_tiles(
    x: Tensor, sizes: tuple[int, ...], dtype: torch.dtype
) -> Iterator[tuple[slice, list[LeftField], Tensor]]:
    """Yield each tile's range among the products, its left fields, and a buffer of its shape."""
    (width, row_count), fields = x.shape, list_left_fields(sizes)
    # A GPU is fastest with one large matrix product.
    max_height = max(width, TILE_ELEMENTS // row_count) if x.is_cpu else width * len(sizes)
    tiles = [fields[:1]]
    for field in fields[1:]:
        if field.products.stop - tiles[-1][0].products.start > max_height:
            tiles.append([])
        tiles[-1].append(field)
    buffer = x.new_empty(min(max_height, fields[-1].products.stop), row_count, dtype=dtype)
    for tile_fields in tiles:
        products = slice(tile_fields[0].products.start, tile_fields[-1].products.stop)
        yield products, tile_fields, buffer[: products.stop - products.start]
