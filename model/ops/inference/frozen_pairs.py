"""A linear layer on the pair products, with its weight packed for oneDNN.

oneDNN needs the batch first. In that layout, the pairs (i, i + d) of one distance d are a row times
itself, shifted by d fields. So the weight's columns are sorted by distance, unless each pair has
its own W.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fibinet.model.ops.backend import to_batch_last
from fibinet.model.ops.bilinear_form import BilinearForm
from fibinet.model.ops.inference.context_folding import fold_context
from fibinet.model.ops.torch_kernels import onednn

_TILE_ELEMENTS, _MIN_TILE_ROWS = 2_000_000, 256
"""A tile should fit in the cache, but the whole weight is read for each."""


class FrozenPairs:
    """`project_products(x, form, weight, Backend.NUMBA)`, for equal embedding sizes."""

    def __init__(self, form: BilinearForm, weight: Tensor) -> None:
        from fibinet.model.ops.numba_kernels import products

        self.form, self.weight, self.size = form, weight, form.sizes[0]
        self.matrices = None
        if form.sharing == "interaction":
            matrices = form.get_pair_matrices().transpose(0, 1).flatten(1)
            padding = -self.size % products.UNROLLED_TERMS
            self.matrices = F.pad(matrices, (0, 0, 0, padding)).contiguous()
        else:
            order = (form.pairs[1] - form.pairs[0]).argsort(stable=True)
            weight = weight.unflatten(1, (-1, self.size))[:, order].flatten(1)
        self.packed = onednn.pack_weight(weight)
        self.tile_rows = max(_MIN_TILE_ROWS, _TILE_ELEMENTS // weight.shape[1])

    def __call__(self, x: Tensor) -> Tensor:
        from fibinet.model.ops.numba_kernels import launch, products

        columns = to_batch_last(x).float().unflatten(0, (-1, self.size))
        if (folded := fold_context(columns, self.form, self.weight)) is not None:
            return folded
        if self.matrices is None:
            kernel, left = products.fill_by_distance, self.form.transform_left(columns)
        else:
            kernel, left = products.fill_transformed, self.matrices
        buffer = self.weight.new_empty(min(len(x), self.tile_rows), self.weight.shape[1])
        outputs = []
        for start in range(0, len(x), self.tile_rows):
            tile = buffer[: len(x) - start]
            launch.call_kernel(kernel, tile, left, columns, start)
            outputs.append(onednn.apply_linear(tile, self.packed))
        return torch.cat(outputs)
