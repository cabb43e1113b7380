"""Maps a batch to one vector per field, and the linear term."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

import torch
from torch import Tensor, nn

from fibinet.errors import FibinetError, suggest_choice
from fibinet.model.fields import Batch, Field
from fibinet.model.layers.norms import CategoricalNorm, NumericNorm
from fibinet.model.layers.table import INIT_STD, Table
from fibinet.model.settings import FM


class Embeddings(nn.Module):
    """Returns the linear term, (B,), and the vectors: (B, F, k), or (B, D) for unequal sizes.

    Args:
        fields: The fields of the batch.
        settings: `dim` is the embedding size, and `dims` overrides it by field.
        linear: Whether to learn a linear term. Without one, the term is 0.
        project: Whether fields of another size than `settings.dim` are projected to it.
        normalize: Whether to apply FiBiNET++'s norms.
        init_std: The initial standard deviation of the vectors.
    """

    order: Tensor

    def __init__(
        self,
        fields: Sequence[Field],
        settings: FM,
        *,
        linear: bool = True,
        project: bool = True,
        normalize: bool = False,
        init_std: float = INIT_STD,
    ) -> None:
        super().__init__()
        names = [field.name for field in fields]
        for name in settings.dims.keys() - names:
            raise FibinetError(
                f'dims names "{name}", which is not a field. {suggest_choice(name, names)}'
            )
        table_sizes = [settings.dims.get(name, settings.dim) for name in names]
        self.sizes = [settings.dim] * len(fields) if project else table_sizes
        self.normalize = normalize

        groups: dict[tuple[int, bool], list[int]] = {}
        for i, field in enumerate(fields):
            groups.setdefault((table_sizes[i], normalize and field.scaled), []).append(i)
        # `finishes` holds each table's projection and norm. The name is part of the weight keys.
        self.tables, self.finishes = nn.ModuleList(), nn.ModuleList()
        for (size, scaled), indices in groups.items():
            self.tables.append(
                Table(fields, size, linear, indices, INIT_STD if scaled else init_std)
            )
            transform, output_size = nn.Sequential(), self.sizes[indices[0]]
            if size != output_size:
                transform.append(nn.Linear(size, output_size, bias=False))
            if normalize and scaled:
                transform.append(NumericNorm(len(indices), output_size))
            elif normalize:
                transform.append(CategoricalNorm(output_size))
            self.finishes.append(transform)

        bounds = list(accumulate(self.sizes, initial=0))
        columns = [c for group in groups.values() for i in group for c in range(*bounds[i : i + 2])]
        self.register_buffer("order", torch.tensor(columns).argsort(), persistent=False)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        terms = [
            t.look_up_terms(batch, self.normalize) for t in self.tables if isinstance(t, Table)
        ]
        linear = reduce(torch.add, (linear for linear, _ in terms))
        parts = [transform(x) for transform, (_, x) in zip(self.finishes, terms, strict=True)]
        if len(parts) == 1:
            return linear, parts[0]
        vectors = torch.cat([part.flatten(1) for part in parts], 1).index_select(1, self.order)
        if len(set(self.sizes)) == 1:
            return linear, vectors.unflatten(1, (len(self.sizes), -1))
        return linear, vectors
