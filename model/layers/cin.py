"""xDeepFM's compressed interaction network (Lian et al., 2018)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fibinet.model.layers.base import BackendModule
from fibinet.model.ops.quadratic import QuadraticForms


class _FoldedLayers(NamedTuple):
    first: QuadraticForms
    last_two: tuple[Tensor, QuadraticForms] | None
    """With three or more layers: the linear and the quadratic form that the last two expand to."""


class CIN(BackendModule):
    """Layer l is x^l_h = Σ_ij W^l_hij x^(l-1)_i ⊙ x^0_j; the logit is a weighted sum of all layers.

    The paper's CIN has no activation, so the last two layers and their output weights expand,
    exactly, into one quadratic form in x^0 for each unit of the layer before them. At 3×100 on 39
    fields, that takes a sixth of the arithmetic.
    """

    def __init__(self, field_count: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            torch.randn(units, inputs, field_count) / (inputs * field_count) ** 0.5
            for inputs, units in zip((field_count, *widths), widths, strict=False)
        )
        self.outputs = nn.ParameterList(torch.randn(units) / sum(widths) ** 0.5 for units in widths)
        self.frozen: _FoldedLayers | None = None

    def freeze(self, dtype: torch.dtype) -> None:
        """Fold the layers once, for inference in `dtype`."""
        self.frozen = self._fold_layers(dtype)

    def forward(self, vectors: Tensor) -> Tensor:
        """Map (B, F, k) to (B,) logits."""
        row_count, field_count, _ = vectors.shape
        x0 = vectors.permute(1, 0, 2).reshape(field_count, -1)  # B · k independent columns.
        first, last_two = self.frozen or self._fold_layers(self.weights[0].dtype)
        x = first.evaluate(x0, self.backend)
        total = (self.outputs[0] @ x).to(x0.dtype)
        for layer in range(1, len(self.weights) - 2 if last_two else len(self.weights)):
            x = self.weights[layer].flatten(1) @ (x[:, None] * x0).flatten(0, 1)
            total = total + self.outputs[layer] @ x
        if last_two:
            linear, quadratic = last_two
            total = total + (x * (linear @ x0 + quadratic.evaluate(x0, self.backend))).sum(0)
        return total.view(row_count, -1).sum(1)

    def _fold_layers(self, dtype: torch.dtype) -> _FoldedLayers:
        first = QuadraticForms(self.weights[0], dtype)
        if len(self.weights) < 3:
            return _FoldedLayers(first, None)
        penultimate, last = self.weights[-2], self.weights[-1]
        linear = torch.einsum("h,hij->ij", self.outputs[-2], penultimate)
        forms = torch.einsum("hij,hm->ijm", penultimate, torch.tensordot(self.outputs[-1], last, 1))
        return _FoldedLayers(first, (linear.to(dtype), QuadraticForms(forms, dtype)))
