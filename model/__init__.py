"""Layers, models and their trainer. Numba is optional.

Shapes are written with these letters throughout:

    B  rows in a batch        F  fields              k  size of one embedding
    S  slots in a row         P  pairs of fields     D  the sum of all embedding sizes
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fibinet.model.fields import Batch, Field
    from fibinet.model.layers.bilinear import Bilinear, BilinearPlus
    from fibinet.model.layers.embeddings import Embeddings
    from fibinet.model.layers.mlp import MLP
    from fibinet.model.layers.senet import SENet, SENetPlus

__all__ = ["MLP", "Batch", "Bilinear", "BilinearPlus", "Embeddings", "Field", "SENet", "SENetPlus"]

_EXPORTS_BY_MODULE = {
    "fields": ("Batch", "Field"),
    "layers.bilinear": ("Bilinear", "BilinearPlus"),
    "layers.embeddings": ("Embeddings",),
    "layers.mlp": ("MLP",),
    "layers.senet": ("SENet", "SENetPlus"),
}


def __getattr__(name: str) -> object:
    # Every stage reads `model.settings`, and most have no use for torch, which is slow to import.
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
