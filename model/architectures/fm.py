"""Factorization machine (Rendle, 2010)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fibinet.model import settings
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.base import BackendModule
from fibinet.model.layers.embeddings import Embeddings
from fibinet.model.ops.interactions import compute_fm_interaction


class FM(BackendModule):
    """A linear term and the inner products of all pairs of embeddings."""

    def __init__(self, fields: Sequence[Field], config: settings.FM) -> None:
        super().__init__()
        self.embed = Embeddings(fields, config)
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, batch: Batch) -> Tensor:
        linear, vectors = self.embed(batch)
        return self.bias + linear + compute_fm_interaction(vectors, self.backend)
