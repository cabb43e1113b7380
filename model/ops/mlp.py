"""A multilayer perceptron with one output."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fibinet.model.ops.branch_products import LazyProducts, apply_linear


def apply_mlp(
    x: Tensor | LazyProducts,
    layers: Sequence[tuple[Tensor, Tensor]],
    dropout: float,
    batchwise: bool,
) -> Tensor:
    """Map (B, inputs) to (B,) logits, with a ReLU and dropout after each hidden layer.

    Args:
        x: The input.
        layers: Each layer's weight and bias.
        dropout: The fraction of hidden units to drop.
        batchwise: Whether all rows drop the same units, which are then never computed.
    """
    kept_counts = [len(bias) for _, bias in layers]
    if dropout and batchwise:
        kept_counts[:-1] = [max(1, count - round(count * dropout)) for count in kept_counts[:-1]]
    kept_inputs, input_scale = None, 1.0
    for index, ((weight, bias), kept_count) in enumerate(zip(layers, kept_counts, strict=True)):
        is_hidden, unit_count, kept_units = index < len(layers) - 1, len(bias), None
        if dropout and batchwise and is_hidden:
            kept_units = torch.randperm(unit_count, device=bias.device)[-kept_count:]
            weight, bias = weight.index_select(0, kept_units), bias.index_select(0, kept_units)
        if kept_inputs is not None:
            weight = weight.index_select(1, kept_inputs) * input_scale
        x = output = apply_linear(x, weight, bias)
        if is_hidden:
            x = F.dropout(output.relu_(), dropout, bool(dropout) and not batchwise)
        kept_inputs, input_scale = kept_units, unit_count / kept_count
    return output.squeeze(1).to(bias.dtype)
