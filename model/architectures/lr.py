"""Logistic regression."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fibinet.model import settings
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.table import Table


class LR(nn.Module):
    """One weight for each value: the baseline for all other models."""

    def __init__(self, fields: Sequence[Field], config: settings.LR) -> None:
        super().__init__()
        self.table = Table(fields, size=0, linear=True)
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, batch: Batch) -> Tensor:
        return self.bias + self.table.look_up_terms(batch)[0]
