"""Interactions of all pairs of fields (i, j) with i < j, in the order (0, 1), (0, 2), …

Both modules are built from the fields' embedding sizes, such as `[10] * 39`. They take (B, F, k),
or (B, D) with the embeddings concatenated. Only `interaction` allows unequal sizes.
"""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor, nn

from fibinet.model.layers.base import BackendModule
from fibinet.model.ops.bilinear import compute_products, project_scores
from fibinet.model.ops.bilinear_form import BilinearForm
from fibinet.model.ops.segments import Segments
from fibinet.model.settings import Sharing


class Bilinear(nn.Module):
    """p_ij = (x_i W) ⊙ x_j (Huang et al., 2019): (B, P, k) for (B, F, k), concatenated for (B, D).

    Args:
        sizes: The embedding size of each field.
        sharing: One W for `all` pairs, for `each` left field, or per `interaction`. With None, W is
            the identity, which gives the Hadamard product.
        gain: The initial ratio of the norms of x_i W and x_i.
    """

    pairs: Tensor

    def __init__(
        self, sizes: Sequence[int], sharing: Sharing | None = "all", gain: float = 1.0
    ) -> None:
        super().__init__()
        if len(sizes) < 2:
            raise ValueError(f"pair interactions need at least two fields, not {len(sizes)}")
        if sharing != "interaction" and len(set(sizes)) > 1:
            raise ValueError(
                f'embedding sizes {sorted(set(sizes))} differ, which needs sharing="interaction"'
            )
        self.sizes, self.sharing = list(sizes), sharing
        pairs = list(combinations(range(len(sizes)), 2))
        self.pair_sizes = [sizes[j] for _, j in pairs]
        self.width = sum(self.pair_sizes)
        self.register_buffer("pairs", torch.tensor(pairs).t().contiguous(), persistent=False)
        k = max(sizes)
        if sharing is not None:
            shape = {
                "all": (k, k),
                "each": (len(sizes) - 1, k, k),
                "interaction": (sum(sizes[i] * sizes[j] for i, j in pairs),),
            }[sharing]
            self.weight = nn.Parameter(torch.randn(shape) * gain / k**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return compute_products(x, self.get_form())

    def get_form(self) -> BilinearForm:
        """Return the layer's weights as the operations take them."""
        weight = self.weight if self.sharing else None
        return BilinearForm(self.sizes, self.sharing, weight, self.pairs)


class BilinearPlus(BackendModule):
    """A linear layer on the P scores x_i W x_jᵀ (Zhang et al., 2023): (B, compressed)."""

    def __init__(
        self, sizes: Sequence[int], compressed: int = 50, sharing: Sharing = "all"
    ) -> None:
        super().__init__()
        self.products = Bilinear(sizes, sharing)
        self.pairs = Segments(self.products.pair_sizes)
        self.compress = nn.Linear(self.pairs.count, compressed)

    def forward(self, x: Tensor) -> Tensor:
        form, linear = self.products.get_form(), self.compress
        return project_scores(x, form, self.pairs, linear.weight, linear.bias, self.backend)
