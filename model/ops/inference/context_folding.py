"""A linear layer on the pair products of a request, whose context is the same in every row.

Pairs within the context sum to a bias. Pairs of the context with a candidate's field sum to one
matrix for that field. Only pairs within the candidate remain to be computed for each row.
"""

import torch
from torch import Tensor

from fibinet.model.ops.backend import Backend
from fibinet.model.ops.bilinear_form import BilinearForm
from fibinet.model.ops.pair_linear import apply_pair_linear

_COST_IN_ROWS, _COST_IN_PRODUCTS_PER_ROW = 400, 900
"""The overhead of folding, in units of the work that it saves."""


def fold_context(x: Tensor, form: BilinearForm, weight: Tensor) -> Tensor | None:
    """Project the products of x, (F, k, B), to (B, outputs). Return None if that saves no time."""
    row_count, width = x.shape[2], weight.shape[1]
    if row_count <= _COST_IN_ROWS:
        return None
    from fibinet.model.ops.numba_kernels.pairs import find_constant_fields

    is_constant = find_constant_fields(x)
    varying_count = int((~is_constant).sum())
    saved_products = width - form.sizes[0] * varying_count * (varying_count + 1) // 2
    savings = (saved_products - _COST_IN_PRODUCTS_PER_ROW) * row_count
    if varying_count < 2 or savings <= _COST_IN_ROWS * width:
        return None
    return _project_folded(x, form.get_pair_matrices(), weight, is_constant).t()


def _project_folded(x: Tensor, matrices: Tensor, weight: Tensor, is_constant: Tensor) -> Tensor:
    field_count, size, _ = x.shape
    i, j = torch.triu_indices(field_count, field_count, 1)
    pair_weights = weight.t().unflatten(0, (-1, size))
    context, varying = x[:, :, 0].float(), x[~is_constant]
    with torch.autocast("cpu", enabled=False):
        left = (context[i, None] @ matrices).squeeze(1)
        bias = (left * context[j] * (is_constant[i] & is_constant[j])[:, None]).flatten()
        mixed_pairs = (is_constant[i] != is_constant[j]).nonzero().squeeze(1)
        slopes = torch.where(
            is_constant[i[mixed_pairs], None, None],
            left[mixed_pairs].diag_embed(),
            matrices[mixed_pairs] * context[j[mixed_pairs], None],
        )
    varying_fields = torch.where(is_constant[i], j, i)[mixed_pairs]
    parts = slopes.to(weight.dtype) @ pair_weights.index_select(0, mixed_pairs)
    folded = (varying_fields == (~is_constant).nonzero()).to(parts.dtype) @ parts.flatten(1)
    varying_pairs = (~is_constant[i] & ~is_constant[j]).nonzero().squeeze(1)
    products = apply_pair_linear(
        varying.flatten(0, 1),
        matrices[varying_pairs].mT.flatten(),
        pair_weights.index_select(0, varying_pairs).flatten(0, 1).t(),
        [size] * len(varying),
        per_pair=True,
        backend=Backend.TORCH,
    )
    linear = folded.view(-1, len(weight)).t() @ varying.flatten(0, 1).to(folded.dtype)
    return products.float() + linear + weight @ bias.to(weight.dtype)[:, None]
