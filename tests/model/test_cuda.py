"""Behavior that only a CUDA device can show. With one, the trainer's tests run on it too."""

import numpy as np
import pytest
import torch

from fibinet.model import Batch, Field
from fibinet.model.hardware import Hardware
from fibinet.model.predictor import Predictor
from fibinet.model.rows import EncodedRows
from fibinet.model.settings import ARCHITECTURES, TrainingConfig
from fibinet.model.training.step import TrainStep

FIELDS = [
    Field("a", 9), Field("b", 9), Field("x", 2, scaled=True), Field("recent", 9, 2, recent_of="b")
]  # fmt: skip
BATCH_SIZES = [64] * 6 + [7] + [64] * 3

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device."),
    pytest.mark.parametrize("kind", ARCHITECTURES),
]


def run_steps(kind, device="cuda", bfloat16=False, use_graph=True, dropout=True):
    """Return the losses and the weights after some steps on simulated rows."""
    torch.manual_seed(0)
    rng, settings = np.random.default_rng(0), {}
    if not dropout and hasattr(ARCHITECTURES[kind].settings, "dropout"):
        settings = {"dropout": 0}
    ids = rng.integers([9, 9, 2, 9, 9], size=(sum(BATCH_SIZES), 5), dtype=np.int32)
    rows = EncodedRows(ids, rng.random(ids.shape, np.float32), (ids[:, 0] % 2).astype(np.uint8))
    hardware = Hardware(torch.device(device), bfloat16)
    model = Predictor(kind, FIELDS, ARCHITECTURES[kind].settings(**settings)).to(device)
    step = TrainStep(model, TrainingConfig(id_dropout=2 * dropout), hardware, rows)
    step.graph = step.graph if use_graph else None
    parts = (torch.from_numpy(a).split(BATCH_SIZES) for a in (ids, rows.weights, rows.labels))
    losses = [step(Batch(i, w), y.float()) for i, w, y in zip(*parts, strict=True)]
    assert not step.graph or step.graph.batch_size == 64
    step.apply_pending_decay()
    return torch.stack(losses).cpu(), model.cpu().state_dict()


def test_graph_replay_equals_eager_steps_with_the_same_dropout(kind):
    expected = run_steps(kind, use_graph=False)
    torch.testing.assert_close(run_steps(kind), expected, atol=1e-5, rtol=0)


def test_seed_determines_every_bit(kind):
    first, second = (run_steps(kind, bfloat16=True) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_training_losses_match_the_cpu(kind):
    losses, _ = run_steps(kind, dropout=False)
    expected, _ = run_steps(kind, device="cpu", dropout=False)
    torch.testing.assert_close(losses, expected, atol=1e-3, rtol=0)
