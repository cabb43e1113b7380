"""Checkpoints, from which an interrupted training run resumes."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from fibinet.filesystem import replace_atomically
from fibinet.model.serialization import untie_tensors

TensorGroups = dict[str, dict[str, Tensor]]


class Checkpoint:
    """One file with groups of tensors, torch's random state and JSON metadata."""

    def __init__(self, path: Path, interval_seconds: float = 60) -> None:
        self.path, self.interval_seconds, self.saved_at = path, interval_seconds, time.monotonic()

    def save_if_due(self, groups: TensorGroups, metadata: Any) -> None:
        """Save, unless the last save was less than `interval_seconds` ago."""
        if time.monotonic() - self.saved_at < self.interval_seconds:
            return
        tensors = _flatten_groups(groups) | {"random/cpu": torch.get_rng_state()}
        if any(tensor.is_cuda for tensor in tensors.values()):
            tensors["random/cuda"] = torch.cuda.get_rng_state()
        with replace_atomically(self.path) as temp_path:
            save_file(untie_tensors(tensors), temp_path, {"metadata": json.dumps(metadata)})
        self.saved_at = time.monotonic()

    def restore(self, groups: TensorGroups) -> Any:
        """Fill the tensors in place and return the metadata, or None if nothing was saved."""
        if not self.path.exists():
            return None
        saved = load_file(self.path)
        for name, tensor in _flatten_groups(groups).items():
            tensor.copy_(saved[name])
        torch.set_rng_state(saved["random/cpu"])
        if "random/cuda" in saved and torch.cuda.is_available():
            torch.cuda.set_rng_state(saved["random/cuda"])
        with safe_open(self.path, "pt") as file:
            return json.loads(file.metadata()["metadata"])


def _flatten_groups(groups: TensorGroups) -> dict[str, Tensor]:
    return {
        f"{group}/{name}": t for group, tensors in groups.items() for name, t in tensors.items()
    }
