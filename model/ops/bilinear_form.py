"""The weights of a bilinear interaction, in the arrangements that its operations need."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fibinet.model.settings import Sharing


class BilinearForm(NamedTuple):
    """Defines p_ij = (x_i W) ⊙ x_j for all pairs i < j."""

    sizes: list[int]
    sharing: Sharing | None
    weight: Tensor | None
    """(k, k) for `all`, (F - 1, k, k) for `each`, flat for `interaction`, None for W = I."""
    pairs: Tensor
    """(2, P): the left and the right field of each pair."""

    @property
    def has_equal_sizes(self) -> bool:
        return len(set(self.sizes)) == 1

    def transform_left(self, columns: Tensor) -> Tensor:
        """Return x_i W, from and to (F, k, B). If W depends on j, return x_i unchanged."""
        weight = self.weight
        if weight is None or self.sharing == "interaction":
            return columns
        if self.sharing == "each":  # The last field is never a left factor, so it has no W.
            weight = F.pad(weight, (0, 0, 0, 0, 0, 1))
        with torch.autocast(columns.device.type, enabled=False):  # Too small to repay conversion.
            return weight.mT.expand(len(columns), -1, -1) @ columns.to(weight.dtype)

    def get_pair_matrices(self) -> Tensor:
        """Return each pair's W, (P, k, k), for equal sizes."""
        size = self.sizes[0]
        weight = torch.eye(size) if self.weight is None else self.weight
        if self.sharing == "interaction":
            return weight.view(-1, size, size).mT
        if self.sharing == "each":
            return weight[self.pairs[0]]
        return weight.expand(self.pairs.shape[1], size, size)
