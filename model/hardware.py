"""Selects the device, the precision and the backend."""

from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from torch import Tensor

from fibinet.errors import ResourceError
from fibinet.model.fields import Batch
from fibinet.model.ops.backend import Backend
from fibinet.model.settings import TrainingConfig

NUMBA_ROWS = 250_000
"""A job of fewer rows does not repay the second that it takes to load Numba."""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bfloat16: bool
    """Whether matrix products use bfloat16. Weights, logits and the loss stay in float32."""
    backend: Backend = Backend.TORCH

    @classmethod
    def choose(cls, training: TrainingConfig, row_count: int = NUMBA_ROWS) -> "Hardware":
        """Choose for a job of about `row_count` rows; by default, a long one."""
        use_cuda = training.device != "cpu" and torch.cuda.is_available()
        if training.device == "cuda" and not use_cuda:
            raise ResourceError("training.device is cuda, but PyTorch finds no CUDA device.")
        device = torch.device("cuda" if use_cuda else "cpu")
        bfloat16 = training.precision == "bfloat16" or (
            training.precision == "auto" and supports_bfloat16(device)
        )
        if not use_cuda and row_count >= NUMBA_ROWS and find_spec("numba"):
            return cls(device, bfloat16, Backend.NUMBA)
        return cls(device, bfloat16)

    @classmethod
    def for_scoring(cls, training: TrainingConfig, row_count: int = NUMBA_ROWS) -> "Hardware":
        """Choose as for training, but fall back to the CPU if there is no CUDA device."""
        if training.device == "cuda":
            training = replace(training, device="auto")
        return cls.choose(training, row_count)

    def autocast(self) -> torch.autocast:
        """Return the context in which matrix products use the chosen precision."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def move_tensor(self, tensor: Tensor) -> Tensor:
        """Copy `tensor` to the device, from pinned memory so that the host does not wait."""
        if self.device.type == "cpu" or tensor.is_cuda:
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def move_batch(self, batch: Batch) -> Batch:
        """Copy `batch` to the device."""
        ids, weights = batch
        return Batch(self.move_tensor(ids), None if weights is None else self.move_tensor(weights))

    def __str__(self) -> str:
        return f"{self.device.type}, {'bfloat16' if self.bfloat16 else 'float32'}"


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 matrices natively."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
