"""Updates only the table rows that a batch reads, and still applies the L2 penalty to all rows."""

import torch

from fibinet.model import distributed
from fibinet.model.layers.table import Table
from fibinet.model.ops.table_state import AdagradState
from fibinet.model.ops.torch_kernels.embedding import RowUpdater

INITIAL_SQUARE_SUM = 0.1
"""Keeps a row's first steps proportional to their gradients."""


class SparseAdagrad:
    """Adagrad on the summed loss plus an L2 penalty, at a cost independent of the table's size.

    The penalty decays every row at every step. For a row that a step does not read, the decay is
    deferred until the row is next read, which gives the same result.

    Args:
        table: The table to optimize. Its lookups must go through `updater`.
        learning_rate: Adagrad's step size.
        l2: The penalty on the vectors, and that on the linear term.
        epoch_rows: The rows in an epoch, each of which carries an equal part of the penalty.
    """

    def __init__(
        self,
        table: Table,
        learning_rate: float,
        l2: tuple[float, float],
        epoch_rows: int,
    ) -> None:
        self.weight, self.learning_rate = table.weight, learning_rate
        self.sums = torch.full_like(self.weight, INITIAL_SQUARE_SUM)
        """The sum of each weight's squared gradients. A warm start stores and restores it."""
        decay_rates = torch.full_like(self.sums[0], -learning_rate * l2[1] / epoch_rows)
        decay_rates[: table.size] = -learning_rate * l2[0] / epoch_rows
        decayed_until = self.sums.new_zeros(len(self.sums), dtype=torch.int64)
        self.state = AdagradState(
            self.sums, decay_rates, decayed_until.new_zeros(()), decayed_until
        )
        deduplicate = self.weight.is_cpu or distributed.get_world_size() > 1
        self.updater = RowUpdater(self.weight, self.state, deduplicate)

    @torch.no_grad()
    def step(self, batch_size: int) -> None:
        """Apply the gradients of a loss that was averaged over `batch_size` rows."""
        self.updater.update_rows(self.learning_rate, batch_size)
        if (grad := self.weight.grad) is not None:  # The weight is tied to a dense layer.
            distributed.all_reduce_sum([grad])
            self.apply_pending_decay()
            self.sums.addcmul_(grad, grad, value=batch_size**2)
            self.weight.addcmul_(grad, self.sums.rsqrt(), value=-self.learning_rate * batch_size)
            self.weight.grad = None
        self.state.clock.add_(batch_size)

    @torch.no_grad()
    def apply_pending_decay(self) -> None:
        """Bring every row up to date. Call this before the table is read as a whole."""
        state = self.state
        self.weight.mul_(state.compute_decay(self.sums, state.clock - state.decayed_until))
        state.decayed_until.fill_(state.clock)
