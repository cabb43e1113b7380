"""Batch norm with statistics over the batch, the fields and all training processes."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from fibinet.model import distributed


class BatchNormState(Protocol):
    training: bool
    momentum: float
    eps: float
    running_mean: Tensor
    running_var: Tensor

    @property
    def weight(self) -> Tensor: ...
    @property
    def bias(self) -> Tensor: ...


def apply_batch_norm(x: Tensor, norm: BatchNormState) -> Tensor:
    """Normalize the k channels of a contiguous (F, k, B). Training updates the statistics."""
    if norm.training and distributed.get_world_size() > 1:
        return _normalize_across_processes(x, norm)
    use_batch_statistics = norm.training and x.shape[0] * x.shape[2] > 1
    state = norm.running_mean, norm.running_var, norm.weight, norm.bias
    return F.batch_norm(x, *state, use_batch_statistics, norm.momentum, norm.eps)


def _normalize_across_processes(x: Tensor, norm: BatchNormState) -> Tensor:
    local_sums = torch.ones_like(norm.weight) * x[:, 0].numel(), x.sum((0, 2)), (x * x).sum((0, 2))
    count, total, square_total = distributed.AllReduceSum.apply(torch.stack(local_sums))
    mean = total / count
    variance = (square_total / count - mean * mean).clamp_min(0)
    norm.running_mean.lerp_(mean.detach(), norm.momentum)
    norm.running_var.lerp_((variance * count / (count - 1)).detach(), norm.momentum)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return torch.addcmul((norm.bias - mean * scale)[:, None], x, scale[:, None])
