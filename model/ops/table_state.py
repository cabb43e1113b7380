"""The data structures of the embedding table's lookup and update."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fibinet.model.fields import Batch, Field

FIXED_POINT_UNIT = 2.0**-44
"""A GPU sums gradients as integer multiples of this, so the order of its threads has no effect."""


class SlotLayout(nn.Module):
    """Maps the slots of a batch to the fields and rows of one table.

    Args:
        fields: All fields of the batch.
        selected: The indices of the table's fields.
        first_rows: The first table row of each of those fields, by name.
    """

    slots: Tensor
    """The index in the batch of each of the table's slots."""
    offsets: Tensor
    """The first table row of each slot's field."""
    field_ids: Tensor
    """The index of each slot's field among the table's fields."""
    starts: Tensor
    """The first slot of each field."""
    bounds: Tensor
    """`starts`, followed by the slot count."""

    def __init__(
        self, fields: Sequence[Field], selected: Sequence[int], first_rows: Mapping[str, int]
    ) -> None:
        super().__init__()
        self.field_count, self.covers_batch = len(selected), len(selected) == len(fields)
        first_slots = list(accumulate((field.slots for field in fields), initial=0))
        bounds = list(accumulate((fields[i].slots for i in selected), initial=0))
        for name, values in {
            "slots": [slot for i in selected for slot in range(*first_slots[i : i + 2])],
            "offsets": [
                first_rows[fields[i].name] for i in selected for _ in range(fields[i].slots)
            ],
            "field_ids": [n for n, i in enumerate(selected) for _ in range(fields[i].slots)],
            "starts": bounds[:-1],
            "bounds": bounds,
        }.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.int32), persistent=False)

    def select_slots(self, batch: Batch) -> Batch:
        """Return the columns of `batch` that belong to the table."""
        if self.covers_batch:
            return batch
        weights = None if batch.weights is None else batch.weights.index_select(1, self.slots)
        return Batch(batch.ids.index_select(1, self.slots), weights)

    def locate_rows(self, batch: Batch) -> Batch:
        """Return the table's columns of `batch`, with table row indices in place of the ids."""
        ids, weights = self.select_slots(batch)
        return Batch(ids.int() + self.offsets, weights)


class AdagradState(NamedTuple):
    """The state of sparse Adagrad with lazy L2 decay. Time is counted in training rows."""

    square_sums: Tensor
    """The sum of each weight's squared gradients."""
    decay_rates: Tensor
    """(width,): the log of each column's decay per training row, at a square sum of 1."""
    clock: Tensor
    decayed_until: Tensor
    """The time up to which each table row has been decayed."""

    def compute_decay(self, square_sums: Tensor, elapsed: Tensor) -> Tensor:
        """Return the factors by which rows with these `square_sums` decay in `elapsed` time."""
        rates = square_sums.rsqrt().mul_(self.decay_rates)
        return rates.mul_(elapsed[:, None].to(rates.dtype)).exp_()
