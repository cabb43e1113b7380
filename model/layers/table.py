"""One embedding table for many fields."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from fibinet.errors import FibinetError
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.base import BackendModule
from fibinet.model.ops.embedding import look_up_rows, look_up_terms
from fibinet.model.ops.interactions import compute_ffm_interaction
from fibinet.model.ops.table_state import SlotLayout
from fibinet.model.ops.torch_kernels.embedding import RowUpdater

INIT_STD = 0.01
MAX_WEIGHTS = 500_000_000
"""2 GB. Training holds four copies: the weights, Adagrad's sums, the average and the best."""


class Table(BackendModule):
    """Maps a batch to the weighted sum of each field's rows: (B, F, size + linear).

    Args:
        fields: All fields of the batch. Fields with the same name share their rows.
        size: The embedding size.
        linear: Whether a last column holds the linear term's weights, so one lookup serves both.
        selected: The indices of the fields to look up. By default, all.
        init_std: The initial standard deviation of the vectors.
    """

    def __init__(
        self,
        fields: Sequence[Field],
        size: int,
        linear: bool,
        selected: Sequence[int] | None = None,
        init_std: float = INIT_STD,
    ) -> None:
        super().__init__()
        selected = range(len(fields)) if selected is None else selected
        row_counts = {fields[i].name: fields[i].rows for i in selected}
        _check_weight_count(row_counts, size + linear)
        self.size = size
        self.weight = nn.Parameter(torch.zeros(sum(row_counts.values()), size + linear))
        nn.init.normal_(self.weight[:, :size], std=init_std)
        first_rows = accumulate(row_counts.values(), initial=0)
        self.first_row = dict(zip(row_counts, first_rows, strict=False))
        self.layout = SlotLayout(fields, selected, self.first_row)
        self.updater: RowUpdater | None = None
        """Set by the sparse optimizer, which must see the rows that a training step reads."""

    def forward(self, batch: Batch) -> Tensor:
        if self.training and self.updater:
            return self.updater.look_up_rows(self.layout, batch)
        return look_up_rows(self.weight, self.layout, batch)

    def look_up_terms(self, batch: Batch, batch_last: bool = False) -> tuple[Tensor, Tensor]:
        """Return the linear term, (B,), and the vectors, (B, F, size).

        `batch_last` is a hint that the caller prefers vectors with the batch last in memory.
        """
        if self.training and self.updater:
            return self.updater.look_up_terms(self.layout, batch, self.size)
        return look_up_terms(self.weight, self.layout, batch, self.size, batch_last, self.backend)

    def compute_ffm_interaction(self, batch: Batch) -> Tensor:
        """Return Σ ⟨v_ij, v_ji⟩ over i < j, if each row holds one vector for each field."""
        updater = self.updater if self.training else None
        return compute_ffm_interaction(self.weight, self.layout, batch, updater, self.backend)


def _check_weight_count(row_counts: dict[str, int], width: int) -> None:
    weight_count = sum(row_counts.values()) * width
    if weight_count > MAX_WEIGHTS:
        largest = max(row_counts, key=row_counts.__getitem__)
        raise FibinetError(
            f"The embedding table would hold {weight_count:,} weights; the limit is "
            f"{MAX_WEIGHTS:,}. The largest field is {largest}, with {row_counts[largest]:,} values "
            f"of {width} weights. Remove that field, lower dataset.max_values, or lower dim."
        )
