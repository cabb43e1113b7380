"""FiBiNET++'s norms of the embeddings, (B, F, k)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fibinet.model.ops.backend import to_batch_last
from fibinet.model.ops.batch_norm import apply_batch_norm


class CategoricalNorm(nn.BatchNorm1d):
    """One batch norm of k channels, with statistics over the batch and the fields."""

    momentum: float
    running_mean: Tensor
    running_var: Tensor

    def forward(self, vectors: Tensor) -> Tensor:
        x = to_batch_last(vectors).unflatten(0, vectors.shape[1:]).to(self.weight.dtype)
        return apply_batch_norm(x, self).permute(2, 0, 1)


class NumericNorm(nn.Module):
    """A layer norm with a separate scale and shift for each field."""

    # The norm erases a number's magnitude except through this epsilon, so it is part of the model.
    EPSILON = 1e-6

    def __init__(self, field_count: int, size: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(field_count, size))
        self.shift = nn.Parameter(torch.zeros(field_count, size))

    def forward(self, vectors: Tensor) -> Tensor:
        return F.layer_norm(vectors, vectors.shape[-1:], eps=self.EPSILON) * self.scale + self.shift
