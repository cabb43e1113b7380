"""FiBiNET and FiBiNET++ in plain PyTorch, with the usual optimizations for a GPU.

Both have one embedding table, and train in bfloat16 with `torch.compile`, fused Adam and one CUDA
graph for the whole step.
"""

from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fibinet.model.fields import Batch
from fibinet.model.training.cuda_graph import GraphedStep

_SIZE, _WIDTH = 10, 400


class _Baseline(nn.Module):
    offsets: Tensor
    pairs: Tensor

    def __init__(self, sizes: list[int], table_width: int, mlp_inputs: int, dropout: float) -> None:
        super().__init__()
        self.table = nn.Embedding(sum(sizes), table_width)
        nn.init.normal_(self.table.weight, std=0.01)
        self.register_buffer("offsets", torch.tensor([0, *accumulate(sizes[:-1])]))
        self.register_buffer("pairs", torch.triu_indices(len(sizes), len(sizes), 1))
        self.mlp = nn.Sequential()
        for inputs in (mlp_inputs, _WIDTH, _WIDTH):
            self.mlp.extend([nn.Linear(inputs, _WIDTH), nn.ReLU(), nn.Dropout(dropout)])
        self.mlp.append(nn.Linear(_WIDTH, 1))


class BaselineFiBiNET(_Baseline):
    """Combination 11, with one W for all pairs."""

    def __init__(self, sizes: list[int]) -> None:
        f = len(sizes)
        super().__init__(sizes, _SIZE + 1, f * (f - 1) * _SIZE, dropout=0.5)
        self.excite = nn.Sequential(
            nn.Linear(f, f // 3, bias=False), nn.ReLU(), nn.Linear(f // 3, f, bias=False), nn.ReLU()
        )
        self.matrices = nn.ModuleList(nn.Linear(_SIZE, _SIZE, bias=False) for _ in range(2))

    def forward(self, ids: Tensor) -> Tensor:
        e, linear = self.table(ids + self.offsets).split([_SIZE, 1], 2)
        branches, (i, j) = (e, e * self.excite(e.mean(2))[:, :, None]), self.pairs
        c = [w(x)[:, i] * x[:, j] for w, x in zip(self.matrices, branches, strict=True)]
        return linear.sum((1, 2)) + self.mlp(torch.cat(c, 1).flatten(1)).squeeze(1)


class BaselineFiBiNETPlusPlus(_Baseline):
    """With one W for all pairs, m = 50 and two groups."""

    def __init__(self, sizes: list[int]) -> None:
        f = len(sizes)
        super().__init__(sizes, _SIZE, f * _SIZE + 50, dropout=0.0)
        self.input_norm, self.output_norm = nn.BatchNorm1d(_SIZE), nn.LayerNorm(_SIZE)
        self.matrix = nn.Linear(_SIZE, _SIZE, bias=False)
        self.compress = nn.Linear(f * (f - 1) // 2, 50)
        self.reduce = nn.Linear(4 * f, 4 * f // 3, bias=False)
        self.restore = nn.Linear(4 * f // 3, f * _SIZE, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.table(ids + self.offsets)
        x = self.input_norm(x.flatten(0, 1)).view_as(x)
        scores = (self.matrix(x) @ x.mT)[:, self.pairs[0], self.pairs[1]]
        groups = x.view(len(x), -1, _SIZE // 2)
        gates = self.restore(self.reduce(torch.cat([groups.amax(2), groups.mean(2)], 1)).relu())
        weighted = self.output_norm(x + x * gates.view_as(x)).flatten(1)
        return self.mlp(torch.cat([self.compress(scores), weighted], 1)).squeeze(1)


class BaselineStep:
    """One training step of the baseline for `kind`, on fields with `sizes` ids."""

    def __init__(self, kind: str, sizes: list[int]) -> None:
        self.model = {"fibinet": BaselineFiBiNET, "fibinetpp": BaselineFiBiNETPlusPlus}[kind](sizes)
        self.adam = torch.optim.Adam(self.model.cuda().parameters(), fused=True, capturable=True)
        self.compute_loss = torch.compile(self._compute_loss, dynamic=False, fullgraph=True)
        self.graph = GraphedStep()

    def __call__(self, batch: Batch, labels: Tensor) -> Tensor:
        return self.graph(self._train_batch, batch, labels)

    def _compute_loss(self, ids: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            logits = self.model(ids)
        return F.binary_cross_entropy_with_logits(logits.float(), labels)

    def _train_batch(self, batch: Batch, labels: Tensor) -> Tensor:
        self.adam.zero_grad()
        loss = self.compute_loss(batch.ids, labels)
        loss.backward()
        self.adam.step()
        return loss.detach()
