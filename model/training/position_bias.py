"""The effect of the logged position on a click. It is learned with a model, and never served."""

import numpy as np
import torch
from torch import Tensor, nn

from fibinet import metrics
from fibinet.model.rows import EncodedRows

LEARNING_RATE = 0.01
"""Larger than the network's, so that the features have no time to absorb the position's effect."""
DROPOUT = 0.15
"""The fraction of rows whose position is hidden in each step.

A production ranker puts relevant items first, so the biases also absorb any relevance that the
network has not learned, and then overcorrect. The rows without a position offset that.
"""
_NEWTON_STEPS, _PRIOR_PRECISION = 10, 1.0


class PositionBias(nn.Module):
    """Adds one learned logit for each position to a model's logits.

    Args:
        position_count: The number of position ids. The next id stands for a hidden position.
    """

    ids: Tensor

    def __init__(self, position_count: int) -> None:
        super().__init__()
        self.biases = nn.Parameter(torch.zeros(position_count + 1))
        self.register_buffer("ids", torch.arange(position_count + 1, dtype=torch.float32))

    def forward(self, logits: Tensor, positions: Tensor) -> Tensor:
        """Return the click logits at the position ids `positions`. All have the shape (B,)."""
        # Unlike that of an indexing operation, this gradient is deterministic on a GPU.
        biases = ((positions[:, None] == self.ids) * self.biases).sum(1)
        return logits + biases

    def drop_positions(self, targets: Tensor) -> Tensor:
        """Return the (B, C) `targets` with the position, their last column, hidden in some rows."""
        positions = targets[:, -1:]
        positions = torch.where(torch.rand_like(positions) < DROPOUT, self.ids[-1], positions)
        return torch.cat([targets[:, :-1], positions], 1)

    @torch.no_grad()
    def fit(self, rows: EncodedRows, logits: metrics.Array) -> None:
        """Set the biases to the values that best explain the labels, given a model's `logits`."""
        assert rows.positions is not None
        weights = 1 if rows.sample_weights is None else rows.sample_weights
        biases = np.zeros(len(self.biases))
        for _ in range(_NEWTON_STEPS):
            probabilities = metrics.sigmoid(logits + biases[rows.positions])
            gradient, curvature = (
                np.bincount(rows.positions, weights * term, len(biases))
                for term in (probabilities - rows.labels, probabilities * (1 - probabilities))
            )
            step = (gradient + _PRIOR_PRECISION * biases) / (curvature + _PRIOR_PRECISION)
            biases -= step.clip(-1, 1)
        self.biases.copy_(torch.from_numpy(biases))
