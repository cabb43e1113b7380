"""The operations of the bilinear interactions. Embeddings are (B, F, k) or (B, D)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fibinet.model.ops.backend import Backend, is_numba_inference, to_batch_last
from fibinet.model.ops.bilinear_form import BilinearForm
from fibinet.model.ops.inference.context_folding import fold_context
from fibinet.model.ops.pair_linear import apply_pair_linear
from fibinet.model.ops.segments import Segments
from fibinet.model.ops.torch_kernels.pair_factors import PairProducts, list_left_fields

_MIN_SLICED_ROWS = 24
"""For fewer rows, a loop over the left fields is slower than gathering all pairs at once."""


def compute_products(x: Tensor, form: BilinearForm) -> Tensor:
    """Return the products (x_i W) ⊙ x_j: (B, P, k) for (B, F, k), and concatenated for (B, D)."""
    if not form.has_equal_sizes:
        assert form.weight is not None
        parts = [
            F.linear(x[:, field.elements], field.get_matrix(form.weight))
            * x[:, field.elements.stop :]
            for field in list_left_fields(tuple(form.sizes))
        ]
        return torch.cat(parts, 1)
    products = _multiply_pairs(_split_fields(x, form), form)
    return products.permute(2, 0, 1) if x.dim() == 3 else products.flatten(0, 1).t()


def project_products(x: Tensor, form: BilinearForm, weight: Tensor, backend: Backend) -> Tensor:
    """Return `F.linear(compute_products(x).flatten(1), weight)` in less time and memory."""
    if torch.compiler.is_exporting() or len(x) < _MIN_SLICED_ROWS:
        return F.linear(compute_products(x, form).flatten(1), weight)
    columns = to_batch_last(x)
    if form.has_equal_sizes:
        fields = columns.unflatten(0, (len(form.sizes), -1))
        if (
            is_numba_inference(backend)
            and (folded := fold_context(fields, form, weight)) is not None
        ):
            return folded
    per_pair = form.sharing == "interaction"
    left = form.weight if per_pair else form.transform_left(fields).flatten(0, 1)
    assert left is not None
    return apply_pair_linear(columns, left, weight, form.sizes, per_pair, backend).t()


def project_scores(
    x: Tensor, form: BilinearForm, pairs: Segments, weight: Tensor, bias: Tensor, backend: Backend
) -> Tensor:
    """Apply a linear layer to the P scores x_i W x_jᵀ: (B, outputs).

    `pairs` has one segment of the concatenated products for each pair.
    """
    if form.sharing == "interaction":
        return project_products(x, form, weight[:, pairs.segment_ids], backend) + bias
    columns = _split_fields(x, form)
    if backend is Backend.NUMBA:
        from fibinet.model.ops.numba_kernels.pairs import compute_scores

        scores = compute_scores(form.transform_left(columns), columns)
        return torch.addmm(bias[:, None], weight, scores).t()
    # All F × F scores, with zero weights for i ≥ j, take less time than selecting the pairs.
    square_weight = weight.new_zeros(len(weight), len(columns), len(columns))
    square_weight[:, form.pairs[0], form.pairs[1]] = weight
    scores = form.transform_left(columns).permute(2, 0, 1) @ columns.permute(2, 1, 0)
    return F.linear(scores.flatten(1), square_weight.flatten(1), bias)


def _split_fields(x: Tensor, form: BilinearForm) -> Tensor:
    return to_batch_last(x).unflatten(0, (len(form.sizes), -1))


def _multiply_pairs(columns: Tensor, form: BilinearForm) -> Tensor:
    """Map (F, k, B) to (P, k, B)."""
    left, per_pair = form.transform_left(columns), form.sharing == "interaction"
    # A GPU is faster with one gather than with a kernel for each field.
    if torch.compiler.is_exporting() or columns.shape[2] < _MIN_SLICED_ROWS or columns.is_cuda:
        left = left.index_select(0, form.pairs[0])
        if per_pair:
            left = form.get_pair_matrices().mT @ left
        return left * columns.index_select(0, form.pairs[1])
    if not per_pair:
        return PairProducts.apply(left, columns)
    assert form.weight is not None
    matrices = form.weight.view(-1, form.sizes[0]).split(
        [later_count * form.sizes[0] for later_count in range(len(columns) - 1, 0, -1)]
    )
    parts = [
        (matrix @ field).unflatten(0, (-1, len(field))) * columns[i + 1 :]
        for i, (matrix, field) in enumerate(zip(matrices, left.unbind(), strict=False))
    ]
    return torch.cat(parts)
