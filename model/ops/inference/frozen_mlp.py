"""An MLP with its weights laid out for inference."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from fibinet.model.ops.branch_products import LazyProducts
from fibinet.model.ops.torch_kernels import onednn


class FrozenMLP:
    """Converts each weight to `dtype` once. oneDNN fuses the bias and ReLU into each product."""

    def __init__(self, layers: Sequence[tuple[Tensor, Tensor]], dtype: torch.dtype) -> None:
        self.layers, self.dtype = [_FrozenLinear(*layer, dtype) for layer in layers], dtype

    def __call__(self, x: Tensor | LazyProducts) -> Tensor:
        if isinstance(x, Tensor) and x.shape[0] == 1:
            return self._apply_to_row(x[0].float())
        for layer in self.layers:
            is_hidden = layer is not self.layers[-1]
            if not isinstance(x, Tensor):
                x = (x.project_frozen() if x.frozen else x.project(layer.column_major)) + layer.bias
            elif x.is_contiguous() and is_hidden:
                x = onednn.apply_linear(x.to(self.dtype), layer.packed, layer.bias, relu=True)
                continue
            else:
                x = F.linear(x.to(self.dtype), layer.column_major, layer.bias)
            x = x.relu_() if is_hidden else x
        assert isinstance(x, Tensor)
        return x.squeeze(1).float()

    def _apply_to_row(self, x: Tensor) -> Tensor:
        """Compute in float32, since calling oneDNN would take longer than the work."""
        *hidden_layers, output_layer = self.layers
        for layer in hidden_layers:
            x = torch.addmv(layer.float32_bias, layer.weight, x).relu_()
        return torch.addmv(output_layer.float32_bias, output_layer.weight, x)


class _FrozenLinear:
    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self.weight, self.float32_bias = weight.detach(), bias.detach()
        self.bias = self.float32_bias.to(dtype)

    @cached_property
    def packed(self) -> Tensor:
        return onednn.pack_weight(self.weight.to(self.bias.dtype))

    @cached_property
    def column_major(self) -> Tensor:
        """The weight in a layout in which any range of inputs is contiguous."""
        return self.weight.to(self.bias.dtype).t().contiguous().t()
