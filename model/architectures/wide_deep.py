"""Wide & Deep (Cheng et al., 2016)."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from fibinet.errors import FibinetError, suggest_choice
from fibinet.model import settings
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.embeddings import Embeddings
from fibinet.model.layers.mlp import MLP
from fibinet.model.layers.table import Table


class WideDeep(nn.Module):
    """A linear term on the fields and on hashed crosses of them, and an MLP."""

    def __init__(self, fields: Sequence[Field], config: settings.WideDeep) -> None:
        super().__init__()
        self.embed = Embeddings(fields, config, project=False)
        self.mlp = MLP(sum(self.embed.sizes), config)
        first_slots = accumulate((field.slots for field in fields), initial=0)
        slots = {f.name: slot for f, slot in zip(fields, first_slots, strict=False) if f.slots == 1}
        for name in {name for cross in config.crosses for name in cross} - slots.keys():
            raise FibinetError(
                f'crosses names "{name}", which is not a categorical field. '
                f"{suggest_choice(name, slots)}"
            )
        self.crosses = [[slots[name] for name in cross] for cross in config.crosses]
        self.bucket_count = config.cross_rows
        crossed = [Field("×".join(cross), self.bucket_count) for cross in config.crosses]
        self.wide = Table(crossed, size=0, linear=True) if crossed else None

    def forward(self, batch: Batch) -> Tensor:
        linear, vectors = self.embed(batch)
        if self.wide:
            hashes = [self._hash_cross(batch.ids, slots) for slots in self.crosses]
            linear = linear + self.wide(Batch(torch.stack(hashes, 1))).sum((1, 2))
        return linear + self.mlp(vectors.flatten(1))

    def _hash_cross(self, ids: Tensor, slots: list[int]) -> Tensor:
        hashed = torch.zeros(ids.shape[0], dtype=torch.int64, device=ids.device)
        for slot in slots:
            hashed = (hashed * 2_654_435_761 + ids[:, slot]) % self.bucket_count
        return hashed
