"""Shallow FiBiNET (Huang, Zhang and Zhang, 2019, arXiv:1905.09433)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fibinet.model import settings
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.branches import BranchInputs, BranchProducts, needs_equal_sizes
from fibinet.model.layers.embeddings import Embeddings
from fibinet.model.ops.branch_products import apply_linear
from fibinet.model.ops.segments import Segments


class SEFM(nn.Module):
    """A linear term and the sum of both branches' products, plain or weighted by pair."""

    pair_weights: Tensor

    def __init__(self, fields: Sequence[Field], config: settings.SEFM) -> None:
        super().__init__()
        self.embed = Embeddings(fields, config, project=needs_equal_sizes(config))
        self.branches = BranchInputs(self.embed.sizes, config)
        self.pairs = BranchProducts(self.embed.sizes, config)
        self.segments = Segments(self.pairs.pair_sizes)
        self.bias = nn.Parameter(torch.zeros(()))
        ones = torch.ones(1, self.segments.count)
        if config.head == "weighted":
            self.pair_weights = nn.Parameter(ones)
        else:
            self.register_buffer("pair_weights", ones, persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        linear, vectors = self.embed(batch)
        products = self.pairs(self.branches(vectors))
        weight = self.pair_weights[:, self.segments.segment_ids]
        return self.bias + linear + apply_linear(products, weight).squeeze(1)
