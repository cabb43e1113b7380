"""Data-parallel training under `torchrun`.

Every process holds the whole model and draws the same batches. Each computes its shard of a batch,
and the gradients are summed, so all take the step that a single process would have taken.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed


@contextmanager
def init_distributed() -> Iterator[None]:
    """Join the process group, if `torchrun` started this process."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpu_count:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpu_count)
    use_nccl = gpu_count >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # It needs a GPU per rank.
    distributed.init_process_group("cpu:gloo,cuda:nccl" if use_nccl else "gloo")
    try:
        yield
    finally:
        distributed.destroy_process_group()


def get_world_size() -> int:
    """Return the number of training processes."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def get_rank() -> int:
    """Return the index of this process."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def all_reduce_sum(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the processes, in one collective operation."""
    if get_world_size() > 1 and tensors:
        distributed.all_reduce(buffer := torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, total in zip(tensors, buffer.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))


class AllReduceSum(torch.autograd.Function):
    """The sum over the processes, with a gradient."""

    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        all_reduce_sum([total := local.clone()])
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return AllReduceSum.forward(ctx, grad)


@dataclass(frozen=True)
class Shard:
    """This process's part of `row_count` rows."""

    row_count: int

    @property
    def indices(self) -> slice:
        rank, world_size = get_rank(), get_world_size()
        return slice(self.row_count * rank // world_size, self.row_count * (rank + 1) // world_size)

    def pad(self, local: Tensor) -> Tensor:
        """Return all rows, with zeros for those of the other processes."""
        if get_world_size() == 1:
            return local
        padded = local.new_zeros(self.row_count, *local.shape[1:])
        padded[self.indices] = local
        return padded

    def all_gather(self, local: Tensor) -> Tensor:
        """Return the rows of all processes."""
        all_reduce_sum([gathered := self.pad(local)])
        return gathered
