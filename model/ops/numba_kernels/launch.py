"""Compiles the kernels, and calls them on tensors with torch's thread count."""

import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]
Integers = NDArray[np.integer]
Flags = NDArray[np.bool_]
Kernel = Callable[..., Any]

# Sums may be reordered, which lets them use vector instructions. NaN and infinity still propagate.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "nogil": True,
}
_MAX_THREADS = vars(numba.config)["NUMBA_NUM_THREADS"]
_THREAD_STATE = threading.local()
_WORKQUEUE_LOCK = threading.Lock()


def jit_kernel(function: Kernel) -> Any:
    """Compile on first use and cache on disk. A `prange` in `function` runs in parallel."""
    compiled = numba.njit(parallel="prange" in function.__code__.co_names, **_OPTIONS)(function)
    with suppress(RuntimeError):  # Without a writable cache directory, each process compiles.
        compiled.enable_caching()
    return compiled


def apply_kernel(forward: Kernel, backward: Kernel, *tensors: Tensor) -> Tensor:
    """Call `forward` in float32, as a differentiable operation.

    `backward(grad, *tensors)` returns the gradient of each floating-point tensor.
    """
    operands = [(t.float() if t.is_floating_point() else t).contiguous() for t in tensors]
    if torch.is_grad_enabled():
        return _KernelFunction.apply(forward, backward, *operands)
    return call_kernel(forward, *operands)[0]


def call_kernel(kernel: Kernel, *arguments: Tensor | int) -> list[Tensor]:
    """Call `kernel` on views of the tensors, and return its results as tensors."""
    result = call_on_arrays(kernel, *map(_to_array, arguments))
    arrays = () if result is None else result if isinstance(result, tuple) else [result]
    return list(map(torch.from_numpy, arrays))


def call_on_arrays(kernel: Kernel, *arguments: object) -> Any:
    """Call `kernel` from any thread."""
    thread_count = torch.get_num_threads()
    if getattr(_THREAD_STATE, "thread_count", None) != thread_count:
        _configure_thread(thread_count)
    with _THREAD_STATE.guard:
        return kernel(*arguments)


def _configure_thread(thread_count: int) -> None:
    """Numba keeps a separate thread count for each calling thread."""
    numba.set_num_threads(min(thread_count, _MAX_THREADS))
    if torch.get_num_threads() != thread_count:  # Numba's first call resets OpenMP's count.
        torch.set_num_threads(thread_count)
    # Without OpenMP or TBB, Numba uses `workqueue`, which aborts the process on concurrent calls.
    is_thread_safe = numba.threading_layer() != "workqueue"
    _THREAD_STATE.guard = nullcontext() if is_thread_safe else _WORKQUEUE_LOCK
    _THREAD_STATE.thread_count = thread_count


def _to_array(argument: Tensor | int) -> object:
    if not isinstance(argument, Tensor):
        return argument
    tensor = argument.detach() if argument.requires_grad else argument
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class _KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Kernel, backward: Kernel, *operands: Tensor) -> Tensor:
        ctx.backward_kernel = backward
        ctx.save_for_backward(*operands)
        return call_kernel(forward, *operands)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands = ctx.saved_tensors
        grads = iter(call_kernel(ctx.backward_kernel, grad.contiguous(), *operands))
        return None, None, *(next(grads) if t.is_floating_point() else None for t in operands)
