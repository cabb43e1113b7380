"""Logistic regression or an FM on NumPy arrays. Their work takes less time than calling torch."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fibinet.model.ops.numba_kernels import embedding, pairs
from fibinet.model.ops.numba_kernels.launch import call_on_arrays
from fibinet.model.ops.table_state import SlotLayout
from fibinet.model.rows import EncodedRows

_BATCH_SIZE = 2048


class FrozenFM:
    """Computes the table's linear term and FM interaction, times `slope`, plus `shift`."""

    def __init__(
        self, table: Tensor, layout: SlotLayout, size: int, slope: float, shift: float
    ) -> None:
        self.table, self.slope, self.shift = table.detach().numpy(), slope, shift
        self.layout = layout.offsets.numpy(), layout.field_ids.numpy(), size
        self.no_weights = np.empty((0, len(layout.offsets)), np.float32)

    def __call__(self, rows: EncodedRows) -> NDArray[np.float32]:
        if len(rows) > _BATCH_SIZE:
            return np.concatenate([self(batch) for batch in rows.iter_batches(_BATCH_SIZE)])
        # Copy, since Numba would compile again for the read-only memory of a mapped file.
        ids = rows.ids.copy()
        weights = self.no_weights if rows.weights is None else rows.weights.astype(np.float32, "C")
        logits, vectors = call_on_arrays(embedding.look_up, self.table, ids, weights, *self.layout)
        if vectors.size:
            logits += call_on_arrays(pairs.compute_fm_interaction, vectors)
        return logits * self.slope + self.shift
