"""Captures a training step as a CUDA graph, since its kernels take longer to launch than to run."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from fibinet.model.fields import Batch

_WARM_UP_STEPS = 3
"""Libraries initialize themselves on first use, which cannot be captured."""

StepFunction = Callable[[Batch, Tensor], Tensor]


class GraphedStep:
    """Captures a step for the first batch size that recurs. Other sizes run eagerly.

    The step must not depend on Python values that change, and must update its state in place.
    """

    def __init__(self) -> None:
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.call_counts: Counter[int] = Counter()
        self.batch_size: int | None = None

    def __call__(self, step: StepFunction, batch: Batch, labels: Tensor) -> Tensor:
        batch_size = len(labels)
        if self.batch_size is None:
            self.call_counts[batch_size] += 1
            if self.call_counts[batch_size] <= _WARM_UP_STEPS:
                return self._warm_up(step, batch, labels)
            self._capture_graph(step, batch, labels)
        if batch_size != self.batch_size:
            return step(batch, labels)
        for static_input, tensor in zip(self.inputs, (*batch, labels), strict=True):
            if static_input is not None and tensor is not None:
                static_input.copy_(tensor)
        self.graph.replay()
        return self.output.clone()

    def _capture_graph(self, step: StepFunction, batch: Batch, labels: Tensor) -> None:
        # The arguments may be views of the dataset, so the graph needs its own input buffers.
        batch = Batch(batch.ids.clone(), None if batch.weights is None else batch.weights.clone())
        labels = labels.clone()
        self.batch_size, self.inputs = len(labels), (*batch, labels)
        with torch.cuda.graph(self.graph, stream=self.stream):
            self.output = step(batch, labels)

    def _warm_up(self, step: StepFunction, batch: Batch, labels: Tensor) -> Tensor:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            output = step(batch, labels)
        torch.cuda.current_stream().wait_stream(self.stream)
        return output
