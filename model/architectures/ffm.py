"""Field-aware factorization machine (Juan et al., 2016)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fibinet.model import settings
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.table import Table


class FFM(nn.Module):
    """An FM in which each value has one vector for each other field."""

    def __init__(self, fields: Sequence[Field], config: settings.FFM) -> None:
        super().__init__()
        self.linear = Table(fields, size=0, linear=True)
        self.vectors = Table(fields, size=len(fields) * config.dim, linear=False)
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, batch: Batch) -> Tensor:
        linear, _ = self.linear.look_up_terms(batch)
        return self.bias + linear + self.vectors.compute_ffm_interaction(batch)
