"""A custom model with tied weights trains, resumes, saves and loads."""

import numpy as np
import pytest
import torch
from torch import nn

from fibinet import metrics
from fibinet.model import Embeddings, Field
from fibinet.model.predictor import Predictor
from fibinet.model.rows import EncodedRows
from fibinet.model.settings import FM, TrainingConfig
from fibinet.model.training.checkpoints import Checkpoint
from fibinet.model.training.trainer import train_predictor

FIELDS = [Field("a", 6), Field("b", 6)]
IDS = np.random.default_rng(0).integers(6, size=(600, 2), dtype=np.int32)
ROWS = EncodedRows(IDS, None, (IDS[:, 0] == IDS[:, 1]).astype(np.uint8))


class ReusedModules(nn.Module):
    """Calls each module twice, with one name for each weight."""

    def __init__(self, fields, config):
        super().__init__()
        self.embed, self.linear = Embeddings(fields, config), nn.Linear(config.dim, config.dim)

    def get_second_modules(self):
        return self.embed, self.linear

    def forward(self, batch):
        embed, linear = self.get_second_modules()
        first, second = self.embed(batch)[1][:, 0], embed(batch)[1][:, 1]
        return (self.linear(first) * linear(second)).sum(1)


class TiedModules(ReusedModules):
    """The same function, with two modules for each weight."""

    def __init__(self, fields, config):
        super().__init__(fields, config)
        self.second_embed = Embeddings(fields, config)
        self.second_linear = nn.Linear(config.dim, config.dim)
        self.second_embed.tables[0].weight = self.embed.tables[0].weight
        self.second_linear.weight, self.second_linear.bias = self.linear.weight, self.linear.bias

    def get_second_modules(self):
        return self.second_embed, self.second_linear


class TableTiedToLinear(nn.Module):
    """Reads its table only through a dense layer."""

    def __init__(self, fields, config):
        super().__init__()
        self.embed = Embeddings(fields, config, linear=False, init_std=0.3)
        self.project = nn.Linear(config.dim, 12, bias=False)
        self.project.weight = self.embed.tables[0].weight

    def forward(self, batch):
        vectors = self.project.weight[batch.ids[:, 0].long()]
        return self.project(vectors).gather(1, batch.ids[:, 1:].long() + 6).squeeze(1)


def train_model(class_name, checkpoint=None, epochs=2):
    training = TrainingConfig(epochs=epochs, precision="float32", id_dropout=0, vector_l2=1)
    kind = f"{__name__}:{class_name}"
    return train_predictor(kind, FM(), training, FIELDS, ROWS, ROWS, checkpoint=checkpoint)


def test_tied_modules_train_like_reused_modules():
    actual, expected = train_model("TiedModules"), train_model("ReusedModules")
    assert actual.validation == pytest.approx(expected.validation, abs=1e-5)


def test_table_receives_the_gradient_of_a_tied_dense_layer():
    assert (
        metrics.compute_auc(ROWS.labels, train_model("TableTiedToLinear", epochs=4).validation)
        > 0.95
    )


@pytest.mark.parametrize("class_name", ["TiedModules", "TableTiedToLinear"])
def test_saved_model_loads_with_the_same_scores(class_name):
    result = train_model(class_name)
    loaded = Predictor(result.model.kind, FIELDS, FM()).to(result.hardware.device)
    loaded.load_safetensors(result.model.to_safetensors())
    assert loaded.score(ROWS, result.hardware) == pytest.approx(result.validation, abs=1e-4)


def test_checkpoint_resumes_to_the_same_weights(tmp_path):
    checkpoint = Checkpoint(tmp_path / "checkpoint", interval_seconds=0)
    train_model("TiedModules", checkpoint, epochs=1)
    assert checkpoint.path.exists()
    actual, expected = train_model("TiedModules", checkpoint), train_model("TiedModules")
    torch.testing.assert_close(
        actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0
    )
