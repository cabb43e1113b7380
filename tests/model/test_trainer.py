import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fibinet import metrics
from fibinet.errors import FibinetError
from fibinet.model import Batch, Field, hardware
from fibinet.model.layers.table import Table
from fibinet.model.rows import EncodedRows
from fibinet.model.settings import ARCHITECTURES, TrainingConfig
from fibinet.model.training import trainer
from fibinet.model.training.checkpoints import Checkpoint
from fibinet.model.training.sparse_adagrad import INITIAL_SQUARE_SUM, SparseAdagrad
from fibinet.model.training.trainer import train_predictor

FIELDS = [Field("a", 6), Field("b", 6), Field("c", 50), Field("recent", 6, 2, recent_of="b")]


def simulate_rows(count, seed):
    rng = np.random.default_rng(seed)
    ids = np.column_stack([rng.integers(1, n, size=count) for n in (6, 6, 50, 6, 6)])
    logits = -2 + 1.5 * (ids[:, 0] % 2) + 1.5 * (ids[:, 0] == ids[:, 1])
    labels = rng.random(count) < metrics.sigmoid(logits)
    return EncodedRows(
        ids.astype(np.int32), np.ones(ids.shape, np.float16), labels.astype(np.uint8)
    )


TRAIN, VALIDATION = simulate_rows(4000, 0), simulate_rows(2000, 1)


def train_model(
    kind="fm", rows=TRAIN, validation=VALIDATION, checkpoint=None, progress=None, **training
):
    overrides = {"hidden": (32, 16)} if hasattr(ARCHITECTURES[kind].settings, "hidden") else {}
    training = TrainingConfig(**{"epochs": 3, "precision": "float32"} | training)
    progress = progress or (lambda *_: None)
    settings = ARCHITECTURES[kind].settings(**overrides)
    return train_predictor(kind, settings, training, FIELDS, rows, validation, progress, checkpoint)


def score_rows(result, rows=VALIDATION):
    return result.model.score(rows, result.hardware)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_model_learns_and_scores_a_single_row_as_in_a_batch(kind):
    result = train_model(kind)
    assert metrics.compute_auc(VALIDATION.labels, score_rows(result)) > 0.66
    assert score_rows(result, VALIDATION[:1]) == pytest.approx(score_rows(result)[:1], abs=1e-5)


@pytest.mark.parametrize("kind", ["fibinet", "fibinetpp", "xdeepfm", "ffm"])
def test_bfloat16_scores_are_close_to_float32s(kind):
    result = train_model(kind, precision="bfloat16", epochs=1)
    exact = result.model.score(VALIDATION, type(result.hardware)(result.hardware.device, False))
    assert np.abs(metrics.sigmoid(score_rows(result)) - metrics.sigmoid(exact)).max() < 0.005


def test_a_last_batch_of_one_row_trains_with_batch_norm():
    assert np.isfinite(score_rows(train_model("fibinetpp", TRAIN[:257], batch_size=256))).all()


def test_divergence_names_the_step():
    with pytest.raises(FibinetError, match=r"diverged at step \d"):
        train_model("deepfm", learning_rate=1e6)


def test_best_epochs_weights_are_restored():
    shifted = VALIDATION.ids.copy()
    shifted[:, 0] = shifted[:, 0] % 4 + 1  # What is learned about this field is now wrong.
    validation = EncodedRows(shifted, VALIDATION.weights, VALIDATION.labels)
    common = {"validation": validation, "checks_per_epoch": 1, "table_learning_rate": 0.003}
    long_run, first_result = (
        train_model("lr", epochs=4, **common),
        train_model("lr", epochs=1, **common),
    )
    assert (
        min(long_run.curve, key=lambda check: check.validation_loss)
        == long_run.curve[0]
        != long_run.curve[-1]
    )
    assert np.array_equal(score_rows(long_run), score_rows(first_result))


def test_seed_determines_the_result():
    assert np.array_equal(score_rows(train_model("deepfm")), score_rows(train_model("deepfm")))
    assert not np.array_equal(
        score_rows(train_model("deepfm")), score_rows(train_model("deepfm", seed=1))
    )


def test_the_rare_row_is_trained_although_no_training_row_holds_it():
    weight = train_model("lr").model.list_tables()[0].weight
    assert all(weight[index] != 0 for index in (0, 6, 12))


def test_downsampled_negatives_are_corrected_for():
    result = train_model("lr", keep_negatives=0.25, calibrate=False, epochs=6)
    mean_probability = metrics.sigmoid(score_rows(result)).mean()
    assert mean_probability == pytest.approx(VALIDATION.labels.mean(), rel=0.1)


@pytest.mark.parametrize(
    ("kind", "kernel_rows"), [("fibinetpp", 0), ("fibinetpp", 10**9), ("deepfm", 10**9)]
)
def test_a_killed_run_resumes_and_ends_with_the_same_weights(
    kind, kernel_rows, tmp_path, monkeypatch
):
    monkeypatch.setattr(hardware, "NUMBA_ROWS", kernel_rows)
    checks = []

    def interrupt_training(row_count, check):
        if check:
            checks.append(check)
        if row_count and len(checks) == 3:
            raise KeyboardInterrupt

    checkpoint = Checkpoint(tmp_path / "checkpoint", interval_seconds=0)
    with pytest.raises(KeyboardInterrupt):
        train_model(kind, checkpoint=checkpoint, progress=interrupt_training)
    row_counts = []
    resumed = train_model(
        kind, checkpoint=checkpoint, progress=lambda count, _: row_counts.append(count)
    )
    assert resumed.model.to_safetensors() == train_model(kind).model.to_safetensors()
    assert sum(row_counts) < 2.5 * len(TRAIN)


@pytest.mark.parametrize("deduplicate", [False, True])
def test_row_updates_equal_dense_adagrad_with_a_penalty_on_every_row(deduplicate):
    torch.manual_seed(0)
    table = Table([Field("a", 30), Field("list", 30, 2)], size=3, linear=True).double()
    dense = table.weight.detach().clone().requires_grad_()
    sums, learning_rate = torch.full_like(dense, INITIAL_SQUARE_SUM), 0.05
    optimizer = SparseAdagrad(table, learning_rate, (50, 5), 100)
    table.updater = optimizer.updater
    table.updater.deduplicate = deduplicate
    for _ in range(12):
        ids, weights = torch.randint(30, (8, 3)), torch.rand(8, 3).double()
        table(Batch(ids, weights)).sin().sum((1, 2)).mean().backward()
        optimizer.step(8)
        rows = F.embedding(ids + torch.tensor([0, 30, 30]), dense) * weights[:, :, None]
        (grad,) = torch.autograd.grad(
            rows[:, 0].sin().sum() + rows[:, 1:].sum(1).sin().sum(), dense
        )
        with torch.no_grad():
            sums += grad**2
            dense -= learning_rate * grad / sums.sqrt()
            dense *= torch.exp(
                -learning_rate * torch.tensor([50, 50, 50, 5]) * 8 / 100 / sums.sqrt()
            )
    optimizer.apply_pending_decay()
    torch.testing.assert_close(table.weight, dense, atol=1e-6, rtol=1e-5)


def test_validation_sample_does_not_alias_with_periodic_rows(monkeypatch):
    monkeypatch.setattr(trainer, "_VALIDATION_SAMPLE_ROWS", 201)
    labels = (np.arange(len(VALIDATION)) % 10 == 0).astype(np.uint8)  # Every tenth row is a click.
    validation = EncodedRows(VALIDATION.ids, VALIDATION.weights, labels)
    result = train_model("lr", validation=validation, epochs=1, calibrate=False)
    best_loss = min(point.validation_loss for point in result.curve)
    assert best_loss == pytest.approx(metrics.compute_log_loss(labels, result.validation), abs=0.1)
