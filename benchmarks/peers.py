"""Training and scoring rates of other PyTorch CTR libraries, on the inputs of `models.py`.

    pip install --no-deps --target build/peers fuxictr deepctr-torch torch-rechub torchfm h5py
    PYTHONPATH=build/peers python benchmarks/peers.py

Each library runs with its defaults: float32 and dense Adam. Prints one JSON object per line.
"""

import argparse
import json
import sys
import warnings
from collections.abc import Callable
from importlib.util import find_spec, module_from_spec

import numpy as np
import torch
from timing import SHAPES, Shape, measure_median_seconds, simulate_long_tailed_rows
from torch import Tensor, nn
from torch.nn import functional as F

from fibinet.model.rows import EncodedRows

DROPOUT, CIN_SIZES, FFM_DIM = 0.5, [100, 100, 100], 4


class PeerModel(nn.Module):
    """Adapts a peer's network to map (B, F) ids to (B,) probabilities."""

    def __init__(self, network: nn.Module, convert_ids: Callable[[Tensor], object]) -> None:
        super().__init__()
        self.network, self.convert_ids = network, convert_ids

    def forward(self, ids: Tensor) -> Tensor:
        return self.network(self.convert_ids(ids)).flatten()


class FuxiCTRNetwork(nn.Module):
    """FiBiNET, FM, DeepFM or xDeepFM from FuxiCTR's layers, since its wheel lacks these models."""

    def __init__(self, kind: str, sharing: str, shape: Shape) -> None:
        from fuxictr.features import FeatureMap
        from fuxictr.pytorch import layers

        super().__init__()
        feature_map, field_count = FeatureMap("benchmark", "."), len(shape.sizes)
        feature_map.num_fields = field_count
        feature_map.features.update(
            (name, {"type": "categorical", "source": "", "vocab_size": size})
            for name, size in name_fields(shape).items()
        )
        self.linear = layers.LogisticRegression(feature_map)
        self.embedding = layers.FeatureEmbedding(feature_map, shape.dim)
        self.interaction = self.senet = self.mlp = None
        input_width = field_count * shape.dim
        if kind == "fibinet":
            self.senet = layers.SqueezeExcitation(field_count, reduction_ratio=3)
            self.bilinears = nn.ModuleList(
                layers.BilinearInteractionV2(field_count, shape.dim, f"field_{sharing}")
                for _ in range(2)
            )
            input_width *= field_count - 1
        elif kind == "xdeepfm":
            self.interaction = layers.CompressedInteractionNet(field_count, CIN_SIZES)
        else:
            self.interaction = layers.InnerProductInteraction(field_count, "product_sum")
        if kind != "fm":
            hidden_sizes = [shape.width] * 3
            self.mlp = layers.MLP_Block(
                input_width, hidden_sizes, output_dim=1, dropout_rates=DROPOUT
            )

    def forward(self, columns: dict[str, Tensor]) -> Tensor:
        logits, features = self.linear(columns), self.embedding(columns)
        if self.interaction is not None:
            logits = logits + self.interaction(features)
        if self.senet is not None:
            branches = zip(self.bilinears, (features, self.senet(features)), strict=True)
            features = torch.cat([bilinear(inputs) for bilinear, inputs in branches], 1)
        if self.mlp is not None:
            logits = logits + self.mlp(features.flatten(1))
        return logits.sigmoid()


def name_fields(shape: Shape) -> dict[str, int]:
    """Return each field's vocabulary size by name."""
    return {f"field_{index}": size for index, size in enumerate(shape.sizes)}


def split_columns(ids: Tensor) -> dict[str, Tensor]:
    """Return each field's ids by name."""
    return {f"field_{index}": column for index, column in enumerate(ids.unbind(1))}


def build_fuxictr(kind: str, sharing: str, shape: Shape) -> PeerModel | None:
    if kind not in ("fibinet", "fm", "deepfm", "xdeepfm"):
        return None
    return PeerModel(FuxiCTRNetwork(kind, sharing, shape), split_columns)


def build_deepctr(kind: str, sharing: str, shape: Shape) -> PeerModel | None:
    # The package's __init__ does nothing but contact the package index, so it is not executed.
    if "deepctr_torch" not in sys.modules and (spec := find_spec("deepctr_torch")):
        sys.modules[spec.name] = module_from_spec(spec)
    from deepctr_torch import models
    from deepctr_torch.inputs import SparseFeat

    features = [SparseFeat(name, size, shape.dim) for name, size in name_fields(shape).items()]
    constructors: dict[str, tuple[type[nn.Module], dict[str, object]]] = {
        "fibinet": (models.FiBiNET, {"bilinear_type": sharing}),
        "fm": (models.DeepFM, {"dnn_hidden_units": ()}),
        "deepfm": (models.DeepFM, {}),
        "xdeepfm": (models.xDeepFM, {"cin_layer_size": CIN_SIZES, "cin_split_half": False}),
    }
    if kind not in constructors:
        return None
    constructor, overrides = constructors[kind]
    options = {"dnn_hidden_units": [shape.width] * 3, "dnn_dropout": DROPOUT, **overrides}
    return PeerModel(constructor(features, features, **options), Tensor.float)


def build_rechub(kind: str, sharing: str, shape: Shape) -> PeerModel | None:
    from torch_rechub.basic.features import SparseFeature
    from torch_rechub.models.ranking import DeepFM, FiBiNet

    features = [SparseFeature(name, size, shape.dim) for name, size in name_fields(shape).items()]
    mlp_options = {"dims": [shape.width] * 3, "dropout": DROPOUT}
    if kind == "fibinet":
        network = FiBiNet(features, mlp_options, bilinear_type=f"field_{sharing}")
        return PeerModel(network, split_columns)
    if kind == "deepfm":
        return PeerModel(DeepFM(features, features, mlp_options), split_columns)
    return None


def build_torchfm(kind: str, sharing: str, shape: Shape) -> PeerModel | None:
    from torchfm.model import afm, dcn, dfm, ffm, fm, fnn, lr, wd, xdfm

    sizes, hidden_sizes = np.array(shape.sizes), [shape.width] * 3
    deep = sizes, shape.dim, hidden_sizes, DROPOUT
    constructors = {
        "lr": (lr.LogisticRegressionModel, (sizes,)),
        "fm": (fm.FactorizationMachineModel, (sizes, shape.dim)),
        "ffm": (ffm.FieldAwareFactorizationMachineModel, (sizes, FFM_DIM)),
        "afm": (afm.AttentionalFactorizationMachineModel, (sizes, shape.dim, 8, (0, 0))),
        "fnn": (fnn.FactorizationSupportedNeuralNetworkModel, deep),
        "wide-deep": (wd.WideAndDeepModel, deep),
        "dcn": (dcn.DeepCrossNetworkModel, (sizes, shape.dim, 3, hidden_sizes, DROPOUT)),
        "deepfm": (dfm.DeepFactorizationMachineModel, deep),
        "xdeepfm": (xdfm.ExtremeDeepFactorizationMachineModel, (*deep, CIN_SIZES, False)),
    }
    if kind not in constructors:
        return None
    constructor, arguments = constructors[kind]
    return PeerModel(constructor(*arguments), nn.Identity())


PEERS = {
    "fuxictr": build_fuxictr,
    "deepctr-torch": build_deepctr,
    "torch-rechub": build_rechub,
    "torchfm": build_torchfm,
}


def measure_rates(model: PeerModel, batches: list[EncodedRows], seconds: float) -> dict[str, int]:
    """Return rows per second in training and in scoring. A model that cannot train gets 0."""
    tensors = [(torch.tensor(b.ids).long(), torch.tensor(b.labels).float()) for b in batches]
    optimizer, batch_size = torch.optim.Adam(model.parameters(), lr=1e-4), len(batches[0])

    def train_step(batch: tuple[Tensor, Tensor]) -> None:
        optimizer.zero_grad()
        F.binary_cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    has_batch_norm = any(isinstance(module, nn.BatchNorm1d) for module in model.modules())
    train_rate = 0.0
    if batch_size > 1 or not has_batch_norm:
        train_rate = batch_size / measure_median_seconds(train_step, tensors, seconds)
    with torch.inference_mode():
        score_seconds = measure_median_seconds(
            model.eval(), [ids for ids, _ in tensors], seconds / 3
        )
    return {
        "train_rows_per_s": round(train_rate),
        "score_rows_per_s": round(batch_size / score_seconds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="fibinet-all,fm,ffm,deepfm,xdeepfm")
    parser.add_argument("--peers", default=",".join(PEERS))
    parser.add_argument("--shape", choices=SHAPES, default="criteo")
    parser.add_argument("--batch", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3.0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    shape, rng = SHAPES[options.shape], np.random.default_rng(0)
    batches = [simulate_long_tailed_rows(shape.sizes, options.batch, rng) for _ in range(8)]
    for name in options.models.split(","):
        kind, sharing = name.split("-") if name.startswith("fibinet-") else (name, "all")
        for peer in options.peers.split(","):
            if (model := PEERS[peer](kind, sharing, shape)) is not None:
                rates = measure_rates(model, batches, options.seconds)
                print(json.dumps({"model": name, "peer": peer, **rates}), flush=True)


if __name__ == "__main__":
    main()
