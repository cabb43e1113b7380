"""Deep & Cross network (Wang et al., 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fibinet.model import settings
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.embeddings import Embeddings
from fibinet.model.layers.mlp import MLP


class DCN(nn.Module):
    """Cross layers x' = x0 (x·w) + b + x beside an MLP, with the other models' linear term."""

    def __init__(self, fields: Sequence[Field], config: settings.DCN) -> None:
        super().__init__()
        self.embed = Embeddings(fields, config, project=False)
        width = sum(self.embed.sizes)
        self.weights = nn.Parameter(torch.randn(config.cross_layers, width) / width**0.5)
        self.biases = nn.Parameter(torch.zeros(config.cross_layers, width))
        self.output = nn.Linear(width, 1, bias=False)
        self.mlp = MLP(width, config)

    def forward(self, batch: Batch) -> Tensor:
        linear, vectors = self.embed(batch)
        x = x0 = vectors.flatten(1)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = torch.addcmul(x + bias, x0, x.mv(weight).unsqueeze(1))
        return linear + x.mv(self.output.weight[0]) + self.mlp(x0)
