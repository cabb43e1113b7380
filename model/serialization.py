"""Prepares tensors for safetensors, which refuses tied weights and non-contiguous tensors."""

from collections.abc import Mapping

from torch import Tensor


def untie_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous tensors that share no storage, copying only where that is needed."""
    untied, storages = {}, set()
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        untied[name] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    return untied
