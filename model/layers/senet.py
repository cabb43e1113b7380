"""Squeeze-and-excitation over fields.

Both modules are built from the fields' embedding sizes, such as `[10] * 39`. They take (B, F, k),
or (B, D) with the embeddings concatenated, and return the same shape.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fibinet.model.layers.base import BackendModule
from fibinet.model.ops import senet
from fibinet.model.ops.backend import to_batch_last
from fibinet.model.ops.segments import Segments
from fibinet.model.settings import Activation, Squeeze

_ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}


class SENet(nn.Module):
    """v_i = a_i x_i, with a = f2(W2 f1(W1 z)) and z_i = squeeze(x_i) (Huang et al., 2019).

    Args:
        sizes: The embedding size of each field.
        reduction: The ratio of the field count to the hidden size.
        squeeze: The reduction of each embedding to one number.
        excitation: The activations f1 and f2.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        reduction: int = 3,
        squeeze: Squeeze = "mean",
        excitation: tuple[Activation, Activation] = ("relu", "relu"),
    ) -> None:
        super().__init__()
        field_count, hidden_size = len(sizes), max(1, len(sizes) // reduction)
        self.fields, self.squeeze = Segments(sizes), squeeze
        self.excite = nn.Sequential(
            nn.Linear(field_count, hidden_size, bias=False),
            _ACTIVATIONS[excitation[0]](),
            nn.Linear(hidden_size, field_count, bias=False),
            _ACTIVATIONS[excitation[1]](),
        )

    def forward(self, x: Tensor) -> Tensor:
        columns = to_batch_last(x)
        gates = self._compute_gates(columns).contiguous()
        return self.fields.apply_broadcast(torch.mul, columns, gates).t().reshape(x.shape)

    def compute_field_weights(self, x: Tensor) -> Tensor:
        """Return the weights a: (B, F)."""
        return self._compute_gates(to_batch_last(x)).t()

    def _compute_gates(self, columns: Tensor) -> Tensor:
        squeezed = self.fields.reduce(columns, self.squeeze).t()
        if squeezed.is_cpu:
            return self.excite(squeezed).t()
        with torch.autocast(squeezed.device.type, enabled=False):  # Too small to repay conversion.
            return self.excite(squeezed.to(next(self.parameters()).dtype)).t()


class SENetPlus(BackendModule):
    """LayerNorm(x + a ⊙ x) by field, with a = W2 relu(W1 z) (Zhang et al., 2023).

    Args:
        sizes: The embedding size of each field.
        groups: z holds the maximum and the mean of this many parts of each embedding.
        reduction: The ratio of the size of z to the hidden size.
    """

    def __init__(self, sizes: Sequence[int], groups: int = 2, reduction: int = 3) -> None:
        super().__init__()
        if min(sizes) < groups:
            raise ValueError(f"groups is {groups}, which exceeds an embedding size of {min(sizes)}")
        self.fields = Segments(sizes)
        self.groups = Segments([(size + g) // groups for size in sizes for g in range(groups)])
        squeezed_size = 2 * groups * len(sizes)
        hidden_size = max(1, squeezed_size // reduction)
        self.reduce = nn.Linear(squeezed_size, hidden_size, bias=False)
        self.restore = nn.Linear(hidden_size, sum(sizes), bias=False)
        self.scale = nn.Parameter(torch.ones(max(sizes)))
        self.shift = nn.Parameter(torch.zeros(max(sizes)))

    def forward(self, x: Tensor) -> Tensor:
        columns = to_batch_last(x)
        y = senet.reweight_and_normalize(
            columns, self._compute_gates(columns), self.scale, self.shift, self.fields, self.backend
        )
        return y.t().reshape(x.shape)

    def compute_field_weights(self, x: Tensor) -> Tensor:
        """Return the mean of |1 + a| over each field's elements: (B, F)."""
        return self.fields.reduce((1 + self._compute_gates(to_batch_last(x))).abs(), "mean").t()

    def _compute_gates(self, columns: Tensor) -> Tensor:
        squeezed = senet.squeeze_groups(columns, self.groups, self.backend)
        return self.restore.weight @ (self.reduce.weight @ squeezed).relu()
