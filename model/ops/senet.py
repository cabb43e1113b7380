"""The operations of SENet+. Embeddings are (D, B)."""

import torch
from torch import Tensor

from fibinet.model.ops.backend import Backend
from fibinet.model.ops.segments import Segments

NORM_EPSILON = 1e-5


def squeeze_groups(x: Tensor, groups: Segments, backend: Backend) -> Tensor:
    """Return each group's maximum, followed by each group's mean: (2 · groups, B)."""
    if backend is Backend.NUMBA:
        from fibinet.model.ops.numba_kernels import launch, senet

        return launch.apply_kernel(senet.squeeze, senet.squeeze_backward, x, groups.bounds)
    return torch.cat([groups.reduce(x, "max"), groups.reduce(x, "mean")])


def reweight_and_normalize(
    x: Tensor, gates: Tensor, scale: Tensor, shift: Tensor, fields: Segments, backend: Backend
) -> Tensor:
    """Return the layer norm of each field of x + gates ⊙ x, with a shared `scale` and `shift`."""
    if backend is Backend.NUMBA:
        from fibinet.model.ops.numba_kernels import launch, senet

        operands = x, gates, scale, shift, fields.bounds
        return launch.apply_kernel(senet.reweight, senet.reweight_backward, *operands)
    y = torch.addcmul(x, x, gates.to(x.dtype))
    y = fields.apply_broadcast(torch.sub, y, fields.reduce(y, "mean"))
    y = fields.apply_broadcast(torch.mul, y, (fields.reduce(y * y, "mean") + NORM_EPSILON).rsqrt())
    return torch.addcmul(shift[fields.positions, None], y, scale[fields.positions, None])
