"""DeepFM (Guo et al., 2017)."""

from collections.abc import Sequence

from torch import Tensor

from fibinet.model import settings
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.base import BackendModule
from fibinet.model.layers.embeddings import Embeddings
from fibinet.model.layers.mlp import MLP
from fibinet.model.ops.interactions import compute_fm_interaction


class DeepFM(BackendModule):
    """An FM and an MLP on shared embeddings."""

    def __init__(self, fields: Sequence[Field], config: settings.Deep) -> None:
        super().__init__()
        self.embed = Embeddings(fields, config)
        self.mlp = MLP(sum(self.embed.sizes), config)

    def forward(self, batch: Batch) -> Tensor:
        linear, vectors = self.embed(batch)
        interaction = compute_fm_interaction(vectors, self.backend)
        return linear + interaction + self.mlp(vectors.flatten(1))
