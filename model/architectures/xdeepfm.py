"""xDeepFM (Lian et al., 2018)."""

from collections.abc import Sequence

from torch import Tensor, nn

from fibinet.model import settings
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.cin import CIN
from fibinet.model.layers.embeddings import Embeddings
from fibinet.model.layers.mlp import MLP


class XDeepFM(nn.Module):
    """A linear term, a compressed interaction network and an MLP on shared embeddings."""

    def __init__(self, fields: Sequence[Field], config: settings.XDeepFM) -> None:
        super().__init__()
        self.embed = Embeddings(fields, config)
        self.cin = CIN(len(fields), config.cin)
        self.mlp = MLP(sum(self.embed.sizes), config)

    def forward(self, batch: Batch) -> Tensor:
        linear, vectors = self.embed(batch)
        return linear + self.cin(vectors) + self.mlp(vectors.flatten(1))
