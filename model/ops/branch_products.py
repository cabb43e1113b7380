"""The concatenated pair products of FiBiNET's branches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fibinet.model.ops.backend import Backend
from fibinet.model.ops.bilinear import project_products
from fibinet.model.ops.bilinear_form import BilinearForm
from fibinet.model.ops.inference.frozen_pairs import FrozenPairs


class LazyProducts(NamedTuple):
    """Stands for the (B, products) matrix, which is too large for a CPU to store efficiently."""

    inputs: Sequence[Tensor]
    forms: Sequence[BilinearForm]
    backend: Backend
    frozen: Sequence[FrozenPairs]
    """For inference: each branch with its part of the MLP's first weight. May be empty."""

    def project(self, weight: Tensor) -> Tensor:
        """Return the matrix times the transpose of `weight`."""
        branches = zip(self.inputs, self.forms, weight.chunk(len(self.forms), 1), strict=True)
        return _add_branches([project_products(*branch, self.backend) for branch in branches])

    def project_frozen(self) -> Tensor:
        """Return the matrix times the transpose of the weight in `frozen`."""
        return _add_branches([layer(x) for layer, x in zip(self.frozen, self.inputs, strict=True)])


def apply_linear(x: Tensor | LazyProducts, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(x, weight, bias)`, also for products that are not stored."""
    if isinstance(x, Tensor):
        return F.linear(x, weight, bias)
    return x.project(weight) if bias is None else x.project(weight) + bias


def _add_branches(outputs: list[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.add(*outputs)
