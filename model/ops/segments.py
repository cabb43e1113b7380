"""Reductions and broadcasts over concatenated vectors that may differ in size."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from fibinet.model.settings import Squeeze


class Segments(nn.Module):
    """Splits the first axis of a (D, B) matrix into consecutive segments of the given sizes."""

    segment_ids: Tensor
    """(D,): the segment of each element."""
    positions: Tensor
    """(D,): each element's index within its segment."""
    bounds: Tensor
    """The first index of each segment, and then D."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.count, self.max_size, self.is_uniform = len(sizes), max(sizes), len(set(sizes)) == 1
        for name, values in {
            "segment_ids": [segment for segment, size in enumerate(sizes) for _ in range(size)],
            "positions": [position for size in sizes for position in range(size)],
            "bounds": [0, *accumulate(sizes)],
        }.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def reduce(self, x: Tensor, reduction: Squeeze) -> Tensor:
        """Reduce (D, B) to (segments, B)."""
        if self.is_uniform:
            segments = x.unflatten(0, (self.count, -1))
            if reduction == "max":
                return segments.amax(1)
            return segments.sum(1) / segments.shape[1] if reduction == "mean" else segments.sum(1)
        operation = "amax" if reduction == "max" else reduction
        return x.new_zeros(self.count, x.shape[1]).scatter_reduce(
            0, self.segment_ids[:, None].expand_as(x), x, operation, include_self=False
        )

    def apply_broadcast(self, operation: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
        """Apply `operation` to each segment of x, (D, B), and its row of y, (segments, B)."""
        if self.is_uniform:
            return operation(x.unflatten(0, (self.count, -1)), y[:, None]).flatten(0, 1)
        return operation(x, y.index_select(0, self.segment_ids))
