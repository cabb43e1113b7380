"""A custom model: a two-tower scorer with SENet+ and Bi-Linear+ in each tower.

Copy this file into a project, and add to `params.yaml`:

    models:
      towers: {kind: "two_tower:TwoTower", user_fields: [user_id, segment, age]}
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fibinet.model import Batch, BilinearPlus, Embeddings, Field, SENetPlus
from fibinet.model.settings import FM


class Tower(nn.Module):
    def __init__(self, sizes: Sequence[int], output_size: int) -> None:
        super().__init__()
        self.senet, self.bilinear = SENetPlus(sizes), BilinearPlus(sizes, compressed=output_size)
        self.output = nn.Linear(sum(sizes), output_size)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.output(self.senet(vectors).flatten(1)) + self.bilinear(vectors)


class TwoTower(nn.Module):
    """The inner product of a user's vector and an item's, so items can be indexed offline."""

    @dataclass(frozen=True)
    class Settings(FM):
        user_fields: tuple[str, ...] = ()
        outputs: int = 16

    def __init__(self, fields: Sequence[Field], config: Settings) -> None:
        super().__init__()
        self.embed = Embeddings(fields, config, linear=False)
        self.user_indices = [
            i for i, field in enumerate(fields) if field.name in config.user_fields
        ]
        self.item_indices = [i for i in range(len(fields)) if i not in self.user_indices]
        self.user_tower = Tower([config.dim] * len(self.user_indices), config.outputs)
        self.item_tower = Tower([config.dim] * len(self.item_indices), config.outputs)

    def forward(self, batch: Batch) -> Tensor:
        _, vectors = self.embed(batch)
        user, item = (
            self.user_tower(vectors[:, self.user_indices]),
            self.item_tower(vectors[:, self.item_indices]),
        )
        return torch.linalg.vecdot(user, item) / user.shape[1]
