"""Factorization-machine supported neural network (Zhang, Du and Wang, 2016)."""

from collections.abc import Sequence

from torch import Tensor, nn

from fibinet.model import settings
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.embeddings import Embeddings
from fibinet.model.layers.mlp import MLP


class FNN(nn.Module):
    """An MLP on embeddings, with a linear term. The trainer initializes both from an FM."""

    def __init__(self, fields: Sequence[Field], config: settings.Deep) -> None:
        super().__init__()
        self.embed = Embeddings(fields, config)
        self.mlp = MLP(sum(self.embed.sizes), config)

    def forward(self, batch: Batch) -> Tensor:
        linear, vectors = self.embed(batch)
        return linear + self.mlp(vectors.flatten(1))
