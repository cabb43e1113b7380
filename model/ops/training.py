"""The operations of a training step outside the model: id dropout, the loss and AdamW."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.adamw import adamw

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


class AdamState(NamedTuple):
    mean: Tensor
    mean_square: Tensor
    step_count: Tensor


def drop_ids(ids: Tensor, offsets: Tensor, probabilities: Tensor) -> Tensor:
    """Replace each of the (B, S) ids by 0 with the probability at `id + offsets[slot]`.

    One draw per row and one per slot, added modulo 1, cost far less than B × S draws.
    """
    thresholds = probabilities.index_select(0, (ids + offsets).flatten()).view_as(ids)
    draws = torch.rand_like(thresholds[:, :1]) + torch.rand_like(thresholds[0])
    return ids * (draws.frac_() >= thresholds)


def backpropagate_loss(
    logits: Tensor,
    labels: Tensor,
    divisor: int,
    sample_weights: Tensor | None = None,
) -> Tensor:
    """Backpropagate the summed binary cross-entropy over `divisor`, and return it detached."""
    loss = F.binary_cross_entropy_with_logits(logits, labels, sample_weights, reduction="sum")
    loss = loss / divisor
    loss.backward()
    return loss.detach()


def apply_adamw(
    parameters: Sequence[Tensor],
    states: Sequence[AdamState],
    learning_rate: float,
    weight_decay: float,
) -> None:
    """Update `parameters` and `states` in place, from the parameters' `grad`."""
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    means, mean_squares, step_counts = map(list, zip(*states, strict=True))
    # The optimizer class would spend seconds importing the compiler.
    adamw(
        list(parameters), grads, means, mean_squares, [], step_counts,
        fused=True, amsgrad=False, maximize=False, beta1=_BETAS[0], beta2=_BETAS[1], eps=_EPSILON,
        lr=learning_rate, weight_decay=weight_decay,
    )  # fmt: skip
