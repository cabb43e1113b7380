"""Attentional factorization machine (Xiao et al., 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fibinet.model import settings
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.bilinear import Bilinear
from fibinet.model.layers.embeddings import Embeddings


class AFM(nn.Module):
    """An FM whose Hadamard pairs are averaged by attention."""

    def __init__(self, fields: Sequence[Field], config: settings.AFM) -> None:
        super().__init__()
        self.embed = Embeddings(fields, config)
        self.pairs = Bilinear(self.embed.sizes, sharing=None)
        self.attend = nn.Sequential(
            _BatchLastLinear(config.dim, config.attention),
            nn.ReLU(inplace=True),
            _BatchLastLinear(config.attention, 1, bias=False),
        )
        self.output = nn.Linear(config.dim, 1)
        # Attention starts as a plain mean over the pairs; these weights make that FM's sum.
        nn.init.constant_(self.output.weight, len(self.pairs.pair_sizes))

    def forward(self, batch: Batch) -> Tensor:
        linear, vectors = self.embed(batch)
        pairs = self.pairs(vectors).permute(1, 2, 0)  # (P, k, B), which is contiguous.
        with torch.autocast(pairs.device.type, enabled=False):  # Too small to repay conversion.
            attention = self.attend(pairs).softmax(0)
            return linear + self.output((attention * pairs).sum(0).t()).flatten()


class _BatchLastLinear(nn.Linear):
    """Maps (P, inputs, B) to (P, outputs, B)."""

    def forward(self, x: Tensor) -> Tensor:
        y = self.weight.expand(x.shape[0], -1, -1) @ x
        return y if self.bias is None else y.add_(self.bias[:, None])
