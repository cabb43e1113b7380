"""The embedding lookup and the sparse Adagrad update."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fibinet.model import distributed
from fibinet.model.fields import Batch
from fibinet.model.ops.table_state import FIXED_POINT_UNIT, AdagradState, SlotLayout


def pool_rows(table: Tensor, layout: SlotLayout, indices: Tensor, weights: Tensor | None) -> Tensor:
    """Sum the table rows at `indices`, (B, slots), by field: (B, F, width)."""
    if torch.compiler.is_exporting():  # ONNX would run `embedding_bag` as a loop over bags.
        rows = F.embedding(indices, table)
        rows = rows if weights is None else rows * weights[:, :, None]
        return F.one_hot(layout.field_ids.long(), layout.field_count).t().to(rows.dtype) @ rows
    row_count, slot_count = indices.shape
    row_starts = torch.arange(
        0, indices.numel(), slot_count, dtype=torch.int32, device=table.device
    )
    pooled = F.embedding_bag(
        indices.flatten(),
        table if torch.is_grad_enabled() else table.detach(),
        (row_starts[:, None] + layout.starts).flatten(),
        mode="sum",
        per_sample_weights=None if weights is None else weights.flatten().to(table.dtype),
    )
    return pooled.view(row_count, layout.field_count, -1)


def split_terms(pooled: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Split (B, F, width) into the linear term, (B,), and the vectors, (B, F, size)."""
    if pooled.shape[2] == size:
        return pooled.new_zeros(pooled.shape[0]), pooled
    vectors, linear = pooled.split([size, 1], dim=2)
    return linear.sum((1, 2)), vectors.contiguous()


class _Lookup(NamedTuple):
    """A lookup that awaits its gradient. The ids are in sorted order."""

    pooled: Tensor
    indices: Tensor
    values: Tensor
    square_sums: Tensor
    pooled_indices: Tensor
    """For each id, the index of the vector in `pooled` that it was added to."""
    weights: Tensor | None
    runs: Tensor
    """The start of each run of equal ids or, without deduplication, the run of each id."""


class RowUpdater:
    """Replaces a table's lookup during training, and updates only the rows that were read.

    In distributed training, all processes update the rows of the whole batch, and exchange only
    those rows' gradients. Without `deduplicate`, no shape depends on the data, so a GPU never has
    to synchronize with the host.
    """

    def __init__(self, table: Tensor, state: AdagradState, deduplicate: bool) -> None:
        self.table, self.state, self.deduplicate = table.detach(), state, deduplicate
        self.shard = distributed.Shard(0)
        """In distributed training, this process's part of the current batch."""
        self.pending: list[_Lookup] = []

    def look_up_terms(self, layout: SlotLayout, batch: Batch, size: int) -> tuple[Tensor, Tensor]:
        return split_terms(self.look_up_rows(layout, batch), size)

    @torch.no_grad()
    def look_up_rows(self, layout: SlotLayout, batch: Batch) -> Tensor:
        local, state = layout.locate_rows(batch), self.state
        all_indices = self.shard.all_gather(local.ids)
        indices, order = all_indices.flatten().sort(stable=True)
        if self.deduplicate:
            indices, counts = indices.unique_consecutive(return_counts=True)
            runs = counts.cumsum(0) - counts
        else:
            runs = F.pad((indices[1:] != indices[:-1]).cumsum(0), (1, 0))
        indices = indices.long()
        square_sums = state.square_sums.index_select(0, indices)
        elapsed = state.clock - state.decayed_until.index_select(0, indices)
        values = self.table.index_select(0, indices).mul_(state.compute_decay(square_sums, elapsed))
        self.table.index_copy_(0, indices, values)
        state.decayed_until.index_copy_(0, indices, state.clock.expand(len(indices)))
        pooled = pool_rows(self.table, layout, *local).requires_grad_()

        pooled_indices, weights = order, None
        if all_indices.shape[1] != layout.field_count:
            row_starts = torch.arange(len(all_indices), device=order.device) * layout.field_count
            pooled_indices = (
                (row_starts[:, None] + layout.field_ids).flatten().index_select(0, order)
            )
        if local.weights is not None:
            weights = self.shard.all_gather(local.weights).flatten().index_select(0, order)
            weights = weights.to(values.dtype)
        self.pending.append(
            _Lookup(pooled, indices, values, square_sums, pooled_indices, weights, runs)
        )
        return pooled

    def update_rows(self, learning_rate: float, batch_size: int) -> None:
        """Apply the gradients of a loss that was averaged over `batch_size` rows."""
        for lookup in self.pending:
            if lookup.pooled.grad is None:
                continue
            values, sums = lookup.values, lookup.square_sums
            if lookup is not self.pending[0]:  # An earlier lookup may have updated these rows.
                values, sums = self.table[lookup.indices], self.state.square_sums[lookup.indices]
            grad = self._sum_by_row(self.shard.pad(lookup.pooled.grad).flatten(0, 1), lookup)
            distributed.all_reduce_sum([grad])
            sums.addcmul_(grad, grad, value=batch_size**2)
            self.state.square_sums.index_copy_(0, lookup.indices, sums)
            values.addcmul_(grad, sums.rsqrt_(), value=-learning_rate * batch_size)
            self.table.index_copy_(0, lookup.indices, values)
        self.pending.clear()

    def _sum_by_row(self, pooled_grad: Tensor, lookup: _Lookup) -> Tensor:
        """Return the gradient of each table row in `lookup.indices`."""
        indices, weights = lookup.pooled_indices, lookup.weights
        if self.deduplicate:
            return F.embedding_bag(
                indices, pooled_grad, lookup.runs, mode="sum", per_sample_weights=weights
            )
        # `embedding_bag` would assign all repeats of a frequent id to one thread.
        scale = 1 / FIXED_POINT_UNIT if weights is None else weights[:, None] / FIXED_POINT_UNIT
        units = pooled_grad.index_select(0, indices).mul_(scale).long()
        totals = torch.zeros_like(units).index_add_(0, lookup.runs, units)
        return totals.index_select(0, lookup.runs).to(pooled_grad.dtype).mul_(FIXED_POINT_UNIT)
