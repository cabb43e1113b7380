"""The position's term in training, on encoded rows."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fibinet import metrics
from fibinet.model import Field
from fibinet.model.rows import EncodedRows
from fibinet.model.settings import ARCHITECTURES, TrainingConfig
from fibinet.model.training.checkpoints import Checkpoint
from fibinet.model.training.trainer import train_predictor

FIELDS = [Field("quality", 3), Field("bid", 3)]
BIASES = np.array([0, -1, -2])


def simulate_rows(row_count, seed):
    """A high bid gives a better position, but only the quality gives relevance."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(1, 3, size=(row_count, 2), dtype=np.int32)
    positions = rng.binomial(2, np.where(ids[:, 1] == 2, 0.25, 0.75)).astype(np.uint8)
    labels = rng.random(row_count) < metrics.sigmoid(ids[:, 0] - 1.5 + BIASES[positions])
    return EncodedRows(ids, None, labels.astype(np.uint8), positions=positions)


TRAIN, VALIDATION = simulate_rows(12_000, 0), simulate_rows(4000, 1)


def train_model(rows=TRAIN, validation=VALIDATION, training=None, **options):
    config = TrainingConfig(
        epochs=2, batch_size=256, table_learning_rate=0.1, precision="float32", **(training or {})
    )
    settings = ARCHITECTURES["lr"].settings()
    return train_predictor("lr", settings, config, FIELDS, rows, validation, **options)


def get_biases(result):
    biases = result.step.position_bias.biases.numpy(force=True)[:-1]
    return biases - biases[0]


def get_bid_effect(result):
    rows = EncodedRows(np.array([[1, 1], [1, 2]], np.int32), None, np.zeros(2, np.uint8))
    return np.diff(result.model.score(rows, result.hardware)).item()


def test_a_feature_does_not_absorb_the_effect_of_the_position():
    result = train_model()
    confounded = train_model(replace(TRAIN, positions=None), replace(VALIDATION, positions=None))
    assert get_biases(result) == pytest.approx(BIASES, abs=0.3)
    assert abs(get_bid_effect(result)) < 0.3
    assert get_bid_effect(confounded) > 0.7


@pytest.mark.parametrize("training", [{"calibrate": False}, {"keep_negatives": 0.3}])
def test_scores_without_the_position_predict_the_logged_click_rate(training):
    result = train_model(training=training)
    logits = result.model.score(replace(VALIDATION, positions=None), result.hardware)
    assert logits == pytest.approx(result.validation, abs=1e-5)
    assert metrics.sigmoid(logits).mean() == pytest.approx(VALIDATION.labels.mean(), rel=0.03)


def test_sample_weights_and_positions_combine():
    is_sampled = (TRAIN.labels == 0) & (TRAIN.positions == 2)
    rows = replace(TRAIN, sample_weights=np.where(is_sampled, 4, 1).astype(np.float32))
    rows = rows[np.flatnonzero(~is_sampled | (np.arange(len(rows)) % 4 == 0))]
    assert get_biases(train_model(rows)) == pytest.approx(BIASES, abs=0.4)


def test_a_checkpoint_restores_the_biases(tmp_path):
    def interrupt_training(row_count, point):
        if point and point.epoch > 1:
            raise KeyboardInterrupt

    checkpoint = Checkpoint(tmp_path / "state.safetensors", interval_seconds=0)
    with pytest.raises(KeyboardInterrupt):
        train_model(checkpoint=checkpoint, progress=interrupt_training)
    assert np.array_equal(get_biases(train_model(checkpoint=checkpoint)), get_biases(train_model()))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")
def test_a_cuda_graph_learns_the_biases():
    result = train_model(training={"device": "cuda"})
    assert get_biases(result) == pytest.approx(BIASES, abs=0.3)
    assert abs(get_bid_effect(result)) < 0.3
