"""Replaces ids by `RARE` during training, so that this row learns to represent unseen ids."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from fibinet.model.fields import Field
from fibinet.model.ops.training import drop_ids
from fibinet.model.rows import EncodedRows


class IdDropout:
    """Drops an id that occurs n times in `rows` with probability c / (c + n).

    Future new ids resemble today's infrequent ones, and frequent ids are almost never dropped.
    """

    def __init__(
        self, fields: Sequence[Field], rows: EncodedRows, c: float, device: torch.device
    ) -> None:
        *first_ids, id_count = accumulate((field.rows for field in fields), initial=0)
        offsets = np.repeat(first_ids, [field.slots for field in fields]).astype(np.int32)
        counts = torch.from_numpy(rows.count_ids(offsets, id_count)).double()
        self.offsets = torch.from_numpy(offsets).to(device)
        self.probabilities = (c / (c + counts)).float().to(device)

    def __call__(self, ids: Tensor) -> Tensor:
        return drop_ids(ids, self.offsets, self.probabilities)
