"""The second-order terms of factorization machines."""

from torch import Tensor

from fibinet.model.fields import Batch
from fibinet.model.ops.backend import Backend, is_numba_inference
from fibinet.model.ops.embedding import look_up_rows
from fibinet.model.ops.table_state import SlotLayout
from fibinet.model.ops.torch_kernels.embedding import RowUpdater
from fibinet.model.ops.torch_kernels.field_aware import sum_field_aware_pairs


def compute_fm_interaction(vectors: Tensor, backend: Backend) -> Tensor:
    """Return Σ ⟨x_i, x_j⟩ over i < j for (B, F, k), in O(Fk)."""
    if is_numba_inference(backend):
        from fibinet.model.ops.numba_kernels import launch, pairs

        return launch.call_kernel(pairs.compute_fm_interaction, vectors.float().contiguous())[0]
    return 0.5 * (vectors.sum(1).square().sum(1) - vectors.square().sum((1, 2)))


def compute_ffm_interaction(
    table: Tensor, layout: SlotLayout, batch: Batch, updater: RowUpdater | None, backend: Backend
) -> Tensor:
    """Return Σ ⟨v_ij, v_ji⟩ over i < j, from a table whose rows hold one vector for each field."""
    if is_numba_inference(backend):
        from fibinet.model.ops.numba_kernels import embedding, launch

        operands = embedding.prepare_operands(table, layout, batch, table.shape[1])
        return launch.call_kernel(embedding.compute_ffm_interaction, *operands)[0]
    vectors = updater.look_up_rows(layout, batch) if updater else look_up_rows(table, layout, batch)
    return sum_field_aware_pairs(vectors.unflatten(2, (layout.field_count, -1)))
