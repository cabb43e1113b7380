"""FiBiNET (Huang, Zhang and Zhang, 2019, arXiv:1905.09433)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fibinet.model import settings
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.branches import BranchInputs, BranchProducts, needs_equal_sizes
from fibinet.model.layers.embeddings import Embeddings
from fibinet.model.layers.mlp import MLP
from fibinet.model.ops.branch_products import apply_linear


class FiBiNET(nn.Module):
    """A linear term, and an MLP on the pair products of raw and SENET-weighted embeddings."""

    def __init__(self, fields: Sequence[Field], config: settings.FiBiNET) -> None:
        super().__init__()
        project = config.pairs and needs_equal_sizes(config)
        # The MLP sees only products. With a smaller init_std or gain, the L2 penalty decays them
        # faster than they are learned.
        self.embed = Embeddings(fields, config, project=project, init_std=0.03)
        sizes = self.embed.sizes
        self.branches = BranchInputs(sizes, config)
        self.pairs = BranchProducts(sizes, config, gain=5) if config.pairs else None
        branch_count = 2 if config.branches == "both" else 1
        width = self.pairs.width if self.pairs else branch_count * sum(sizes)
        self.mlp = MLP(width, config)
        self.direct = nn.Parameter(torch.zeros(1, width)) if config.linear_on_pairs else None

    def freeze_pairs(self) -> None:
        """Fuse the pair products with the first layer of the MLP, if that is frozen."""
        if self.pairs and self.mlp.frozen:
            self.pairs.freeze(self.mlp.frozen.layers[0].column_major)

    def forward(self, batch: Batch) -> Tensor:
        linear, vectors = self.embed(batch)
        inputs = self.branches(vectors)
        c = self.pairs(inputs) if self.pairs else torch.cat(inputs, 1)
        if self.direct is not None:
            linear = linear + apply_linear(c, self.direct).squeeze(1)
        return linear + self.mlp(c)
