"""Many quadratic forms of the same vectors."""

import torch
from torch import Tensor

from fibinet.model.ops.backend import Backend
from fibinet.model.ops.pair_linear import apply_pair_linear

_MIN_SLICED_COLUMNS = 240
"""For fewer columns, a loop over the fields is slower than gathering all pairs at once."""


class QuadraticForms:
    """Holds (forms, F, F) matrices A as their diagonals and their weights for the pairs i < j."""

    def __init__(self, matrices: Tensor, dtype: torch.dtype) -> None:
        field_count = matrices.shape[1]
        self.i, self.j = torch.triu_indices(field_count, field_count, 1, device=matrices.device)
        symmetric = (matrices + matrices.mT).flatten(1)
        self.pair_weights = symmetric.index_select(1, self.i * field_count + self.j).to(dtype)
        self.diagonals = matrices.diagonal(0, 1, 2).contiguous().to(dtype)

    def evaluate(self, x: Tensor, backend: Backend) -> Tensor:
        """Return xᵀ A x for each matrix A and each column of x, (F, N): (forms, N)."""
        squares = self.diagonals @ (x * x)
        if torch.compiler.is_exporting() or len(x) == 1 or x.shape[1] < _MIN_SLICED_COLUMNS:
            products = x.index_select(0, self.i) * x.index_select(0, self.j)
            return squares + self.pair_weights @ products
        return squares + apply_pair_linear(x, x, self.pair_weights, [1] * len(x), False, backend)
