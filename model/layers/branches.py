"""FiBiNET's two branches, which its deep and shallow heads share."""

from collections.abc import Sequence

from torch import Tensor, nn

from fibinet.model.layers.base import BackendModule
from fibinet.model.layers.bilinear import Bilinear
from fibinet.model.layers.senet import SENet
from fibinet.model.ops.backend import to_batch_last
from fibinet.model.ops.bilinear_form import BilinearForm
from fibinet.model.ops.branch_products import LazyProducts
from fibinet.model.ops.inference.frozen_pairs import FrozenPairs
from fibinet.model.settings import Branches, Sharing


def list_sharing_modes(settings: Branches) -> list[Sharing | None]:
    """Return how each enabled branch shares its W. None is the Hadamard product."""
    return [
        settings.sharing if bit == "1" else None
        for branch, bit in zip(("raw", "senet"), settings.combination, strict=True)
        if settings.branches in (branch, "both")
    ]


def needs_equal_sizes(settings: Branches) -> bool:
    """Return whether any branch needs all fields to have the same embedding size."""
    return any(sharing != "interaction" for sharing in list_sharing_modes(settings))


class BranchInputs(nn.Module):
    """The input of each enabled branch, (B, D): the embeddings, and the embeddings after SENET."""

    def __init__(self, sizes: Sequence[int], settings: Branches) -> None:
        super().__init__()
        self.has_raw_branch = settings.branches != "senet"
        self.senet = None
        if settings.branches != "raw":
            self.senet = SENet(sizes, settings.reduction, settings.squeeze, settings.excitation)

    def forward(self, vectors: Tensor) -> list[Tensor]:
        vectors = to_batch_last(vectors).t()  # One copy serves SENET and the pair products.
        weighted = [self.senet(vectors)] if self.senet else []
        return [vectors, *weighted] if self.has_raw_branch else weighted


class BranchProducts(BackendModule):
    """The paper's c: the pair products of all branches, concatenated to (B, width)."""

    def __init__(self, sizes: Sequence[int], settings: Branches, gain: float = 1.0) -> None:
        super().__init__()
        branches = [Bilinear(sizes, sharing, gain) for sharing in list_sharing_modes(settings)]
        self.branches = nn.ModuleList(branches)
        self.pair_sizes = [size for branch in branches for size in branch.pair_sizes]
        self.width = sum(self.pair_sizes)
        self.frozen: list[FrozenPairs] = []

    def forward(self, inputs: list[Tensor]) -> LazyProducts:
        return LazyProducts(inputs, self._list_forms(), self.backend, self.frozen)

    def freeze(self, weight: Tensor) -> None:
        """Pack the first `weight` of the frozen MLP that takes the products."""
        forms = self._list_forms()
        if forms[0].has_equal_sizes:
            self.frozen = list(map(FrozenPairs, forms, weight.chunk(len(forms), 1)))

    def _list_forms(self) -> list[BilinearForm]:
        return [branch.get_form() for branch in self.branches if isinstance(branch, Bilinear)]
