"""The base class of layers whose operations have several backends."""

from torch import nn

from fibinet.model.ops.backend import Backend


class BackendModule(nn.Module):
    """A module that passes its `backend` to each operation that it calls."""

    backend = Backend.TORCH


def set_backend(module: nn.Module, backend: Backend) -> None:
    """Select `backend` for `module` and all its submodules."""
    for layer in module.modules():
        if isinstance(layer, BackendModule):
            layer.backend = backend
