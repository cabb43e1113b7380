"""Embedding lookups. A table is (rows, width); its last column may hold the linear term."""

from torch import Tensor

from fibinet.model.fields import Batch
from fibinet.model.ops.backend import Backend, is_numba_inference
from fibinet.model.ops.table_state import SlotLayout
from fibinet.model.ops.torch_kernels.embedding import pool_rows, split_terms


def look_up_rows(table: Tensor, layout: SlotLayout, batch: Batch) -> Tensor:
    """Return the weighted sum of each field's table rows: (B, F, width)."""
    return pool_rows(table, layout, *layout.locate_rows(batch))


def look_up_terms(
    table: Tensor, layout: SlotLayout, batch: Batch, size: int, batch_last: bool, backend: Backend
) -> tuple[Tensor, Tensor]:
    """Return the linear term, (B,), and the vectors, (B, F, size).

    The linear term is the sum of column `size` over the fields, or 0 without such a column.
    `batch_last` is a hint that the caller prefers vectors with the batch last in memory.
    """
    if is_numba_inference(backend):
        from fibinet.model.ops.numba_kernels import embedding, launch

        operands = embedding.prepare_operands(table, layout, batch, size)
        if batch_last and table.shape[1] == size:
            (columns,) = launch.call_kernel(embedding.look_up_columns, *operands)
            return columns.new_zeros(columns.shape[2]), columns.permute(2, 0, 1)
        linear, vectors = launch.call_kernel(embedding.look_up, *operands)
        return linear, vectors
    return split_terms(pool_rows(table, layout, *layout.locate_rows(batch)), size)
