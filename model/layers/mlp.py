"""The multilayer perceptron of every deep model."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from fibinet.model.ops.branch_products import LazyProducts
from fibinet.model.ops.inference.frozen_mlp import FrozenMLP
from fibinet.model.ops.mlp import apply_mlp
from fibinet.model.settings import Deep


class MLP(nn.Module):
    """ReLU layers with dropout, and a linear output layer: (B, inputs) to (B,) logits.

    By default, dropout removes the same units for all rows of a batch (Graham et al., 2015,
    "Efficient batchwise dropout training using submatrices"). Each row gets the usual noise, but
    dropped units are never computed.
    """

    def __init__(self, inputs: int, settings: Deep) -> None:
        super().__init__()
        widths = inputs, *settings.hidden, 1
        self.layers = nn.ModuleList(nn.Linear(*shape) for shape in pairwise(widths))
        self.dropout, self.batchwise = settings.dropout, settings.dropout_by == "batch"
        self.frozen: FrozenMLP | None = None

    def freeze(self, dtype: torch.dtype) -> None:
        """Convert the weights once, for inference in `dtype` on a CPU."""
        self.frozen = FrozenMLP(self._list_parameters(), dtype)

    def forward(self, x: Tensor | LazyProducts) -> Tensor:
        if self.frozen:
            return self.frozen(x)
        dropout = self.dropout if self.training else 0.0
        return apply_mlp(x, self._list_parameters(), dropout, self.batchwise)

    def _list_parameters(self) -> list[tuple[Tensor, Tensor]]:
        return [(layer.weight, layer.bias) for layer in self.layers if isinstance(layer, nn.Linear)]
