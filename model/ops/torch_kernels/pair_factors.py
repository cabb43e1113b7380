"""Writes the products `left_ij ⊙ x_j` for i < j into a buffer, and backpropagates through them.

The batch is the last axis, so the pairs of one left field are a slice and need no gather. `x` is
(D, B). `left` is (D, B) too, with left_ij = left_i. With `per_pair`, it is instead the matrices
that map x_i to left_ij, stacked in the order of the products and flattened.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class LeftField(NamedTuple):
    """One left field and its pairs with all later fields."""

    elements: slice
    """Its rows of the embeddings. The later fields are all the rows after these."""
    products: slice
    """Its rows of the products."""
    matrices: slice
    """Its part of the flattened matrices."""

    def get_matrix(self, flattened: Tensor) -> Tensor:
        """Return its W_ij, transposed and stacked over j: (sizes after i, k_i)."""
        return flattened[self.matrices].view(-1, self.elements.stop - self.elements.start)


@lru_cache
def list_left_fields(sizes: tuple[int, ...]) -> list[LeftField]:
    """Return the slices of every field but the last, given the embedding sizes."""
    fields, element, product, weight = [], 0, 0, 0
    for size in sizes[:-1]:
        later_size = sum(sizes) - element - size
        ranges = (element, size), (product, later_size), (weight, later_size * size)
        fields.append(LeftField(*(slice(start, start + count) for start, count in ranges)))
        element, product, weight = (indices.stop for indices in fields[-1])
    return fields


class PairFactors:
    """Processes one left field at a time. A tile holds the products of consecutive left fields."""

    def __init__(self, x: Tensor, left: Tensor, per_pair: bool) -> None:
        self.x, self.left, self.per_pair = x, left, per_pair
        self._operands: list[tuple[Tensor, Tensor, Tensor]] = []

    def fill_tile(self, fields: Sequence[LeftField], tile: Tensor) -> None:
        self._operands = []
        for field, products in zip(fields, _split_tile(fields, tile), strict=True):
            right = self.x[field.elements.stop :]
            if self.per_pair:
                left = field.get_matrix(self.left) @ self.x[field.elements]
            else:
                left = self.left[field.elements]
                right = right.view(-1, *left.shape)
            self._operands.append(
                (left, right, torch.mul(left, right, out=products.view_as(right)))
            )

    def add_gradients(
        self, fields: Sequence[LeftField], tile: Tensor, x_grad: Tensor, left_grad: Tensor
    ) -> None:
        """`tile` was filled last, now holds the products' gradients, and is overwritten."""
        for field, (left, right, grad) in zip(fields, self._operands, strict=True):
            x_grad[field.elements.stop :].view_as(right).addcmul_(grad, left)
            grad.mul_(right)
            if self.per_pair:
                torch.mm(grad, self.x[field.elements].t(), out=field.get_matrix(left_grad))
                x_grad[field.elements].addmm_(field.get_matrix(self.left).t(), grad)
            else:
                torch.sum(grad, 0, out=left_grad[field.elements])


class PairProducts(torch.autograd.Function):
    """The products of `left` and `x`, both (F, k, B), as (P, k, B)."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(left, x)
        ctx.pair_counts = list(range(len(x) - 1, 0, -1))
        dtype = torch.result_type(left, x)
        products = x.new_empty(sum(ctx.pair_counts), *x.shape[1:], dtype=dtype)
        for i, output in enumerate(products.split(ctx.pair_counts)):
            torch.mul(left[i], x[i + 1 :], out=output)
        return products

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        left, x = ctx.saved_tensors
        left_grad, x_grad = torch.zeros_like(left), torch.zeros_like(x)
        for i, field_grad in enumerate(grad.split(ctx.pair_counts)):
            field_grad = field_grad.contiguous()  # Per field, so that the copy stays in the cache.
            x_grad[i + 1 :].addcmul_(field_grad, left[i])
            left_grad[i] = (field_grad * x[i + 1 :]).sum(0)
        return left_grad, x_grad


def _split_tile(fields: Sequence[LeftField], tile: Tensor) -> Sequence[Tensor]:
    return tile.split([field.products.stop - field.products.start for field in fields])
