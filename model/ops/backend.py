"""The backends of the operations, and the dtype and memory layout that they compute in."""

from enum import Enum, auto

import torch
from torch import Tensor


class Backend(Enum):
    """An operation uses TORCH wherever it has no kernel for the requested backend."""

    TORCH = auto()
    """PyTorch operators: any device and dtype, and the only backend that can be exported."""
    NUMBA = auto()
    """Compiled loops on a CPU."""


def is_numba_inference(backend: Backend) -> bool:
    """Return whether the Numba kernels that have no backward pass may be used."""
    return backend is Backend.NUMBA and not torch.is_grad_enabled()


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of matrix products with `x`: that of autocast if it is enabled."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def to_batch_last(x: Tensor) -> Tensor:
    """Convert (B, ...) to a contiguous (D, B), in which short reductions vectorize over the batch.

    Layers return transposed views of such matrices, so the next layer needs no copy.
    """
    return x.flatten(1).t().contiguous()
