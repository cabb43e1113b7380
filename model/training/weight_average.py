"""The moving average of a model's weights, and the best average so far."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


class WeightAverage:
    """Keeps the fraction `momentum` of the average at each update."""

    def __init__(self, model: nn.Module, momentum: float) -> None:
        self.momentum = momentum
        # A tied weight has several names, but must be swapped only once.
        names = {(t.data_ptr(), t.numel()): name for name, t in model.state_dict().items()}
        self.current = {name: t for name, t in model.state_dict().items() if name in names.values()}
        self.best = {name: t.clone() for name, t in self.current.items()}
        self.average = {
            name: t.clone() for name, t in self.current.items() if t.is_floating_point()
        }

    def update_average(self, is_first: bool) -> None:
        """Move the average toward the model's weights; if `is_first`, set it to them."""
        for name, average in self.average.items():
            average.lerp_(self.current[name], 1.0 if is_first else 1 - self.momentum)

    @contextmanager
    def use_average(self) -> Iterator[None]:
        """Give the model the averaged weights for the duration of the context."""
        self._swap_weights()
        try:
            yield
        finally:
            self._swap_weights()

    def save_best(self) -> None:
        """Record the model's weights as the best."""
        for name, best in self.best.items():
            best.copy_(self.current[name])

    def restore_best(self) -> None:
        """Give the model the weights that `save_best` recorded."""
        for name, best in self.best.items():
            self.current[name].copy_(best)

    def get_state(self) -> dict[str, dict[str, Tensor]]:
        """Return the tensors that a checkpoint saves and restores in place."""
        return {"current": self.current, "average": self.average, "best": self.best}

    def _swap_weights(self) -> None:
        for name, average in self.average.items():
            current = self.current[name].clone()
            self.current[name].copy_(average)
            average.copy_(current)
