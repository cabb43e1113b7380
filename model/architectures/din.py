"""Deep interest network (Zhou et al., 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fibinet.errors import FibinetError
from fibinet.model import settings
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.embeddings import Embeddings
from fibinet.model.layers.mlp import MLP


class DIN(nn.Module):
    """An MLP on the fields and on the user's recent clicks, weighted by the candidate."""

    def __init__(self, fields: Sequence[Field], config: settings.DIN) -> None:
        super().__init__()
        *other_fields, recent = fields
        if recent.recent_of is None:
            raise FibinetError(
                "din needs the user's recent clicks. Add `recent: {field: ITEM}` to the user's "
                "entry under schema.history."
            )
        self.candidate_index = [field.name for field in other_fields].index(recent.recent_of)
        self.click_count = recent.slots
        # Each click is looked up as a field of its own, in the candidate's rows.
        self.embed = Embeddings(
            [*other_fields, *[other_fields[self.candidate_index]] * self.click_count], config
        )
        self.attend = nn.Sequential(
            nn.Linear(3 * config.dim, config.attention), nn.PReLU(), nn.Linear(config.attention, 1)
        )
        self.mlp = MLP(len(fields) * config.dim, config)

    def forward(self, batch: Batch) -> Tensor:
        linear, vectors = self.embed(batch)
        vectors, clicks = vectors[:, : -self.click_count], vectors[:, -self.click_count :]
        candidate = vectors[:, self.candidate_index, None].expand_as(clicks)
        attention = self.attend(torch.cat([candidate, clicks, candidate * clicks], 2))
        interest = (attention * clicks).sum(1)  # Empty slots have weight 0, so they add nothing.
        return linear + self.mlp(torch.cat([vectors.flatten(1), interest], 1))
