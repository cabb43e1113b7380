"""FiBiNET++ (Zhang, Zheng and Zhang, 2023, arXiv:2209.05016)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fibinet.model import settings
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.bilinear import BilinearPlus
from fibinet.model.layers.embeddings import Embeddings
from fibinet.model.layers.mlp import MLP
from fibinet.model.layers.senet import SENetPlus


class FiBiNETPlusPlus(nn.Module):
    """An MLP on Bi-Linear+ and SENet+ of normalised embeddings."""

    def __init__(self, fields: Sequence[Field], config: settings.FiBiNETPlusPlus) -> None:
        super().__init__()
        project = config.sharing != "interaction"
        # The norm would scale a rare id's random initial vector to full size, so init_std is small.
        self.embed = Embeddings(
            fields, config, linear=False, project=project, normalize=True, init_std=0.001
        )
        sizes = self.embed.sizes
        self.bilinear = BilinearPlus(sizes, config.compressed, config.sharing)
        self.senet = SENetPlus(sizes, config.groups, config.reduction)
        self.mlp = MLP(config.compressed + sum(sizes), config)

    def forward(self, batch: Batch) -> Tensor:
        _, vectors = self.embed(batch)
        pairs, weighted = self.bilinear(vectors), self.senet(vectors.flatten(1))
        # Both outputs have the batch last in memory, so this concatenation transposes nothing.
        return self.mlp(torch.cat([pairs.t(), weighted.t().to(pairs.dtype)]).t())
