"""The Numba backend and frozen models, against the torch backend."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fibinet.model import Batch, Bilinear, BilinearPlus, Field, SENetPlus
from fibinet.model.hardware import Hardware, supports_bfloat16
from fibinet.model.layers.base import set_backend
from fibinet.model.ops.backend import Backend
from fibinet.model.ops.bilinear import project_products
from fibinet.model.ops.inference import context_folding
from fibinet.model.ops.inference.frozen_pairs import FrozenPairs
from fibinet.model.ops.torch_kernels import onednn, tiled_pair_linear
from fibinet.model.predictor import Predictor
from fibinet.model.rows import EncodedRows
from fibinet.model.settings import ARCHITECTURES

CPU = torch.device("cpu")
TORCH, NUMBA = Hardware(CPU, False), Hardware(CPU, False, Backend.NUMBA)
FIELDS = [
    Field("user", 9), Field("item", 9), Field("age", 5, slots=2), Field("tags", 9, slots=3),
    Field("page", 9), Field("price", 2, scaled=True), Field("recent", 9, 2, recent_of="item"),
]  # fmt: skip
CONTEXT_SLOTS = [0, 2, 3, 7, 9, 10]


@pytest.fixture
def forced_folding(monkeypatch):
    monkeypatch.setattr(context_folding, "_COST_IN_ROWS", 0)
    monkeypatch.setattr(context_folding, "_COST_IN_PRODUCTS_PER_ROW", 0)


def assert_backends_agree(layer, x):
    direction, results = torch.randn_like(layer(x)), []
    for backend in (Backend.NUMBA, Backend.TORCH):
        set_backend(layer, backend)
        y = layer(x)
        results.append((y, *torch.autograd.grad(y, [x, *layer.parameters()], direction)))
    torch.testing.assert_close(*results, atol=2e-3, rtol=2e-3)


@given(st.lists(st.integers(3, 7), min_size=1, max_size=6), st.integers(1, 70), st.booleans())
def test_senet_plus_matches_torch(sizes, row_count, has_ties):
    torch.manual_seed(row_count)
    layer, x = SENetPlus(sizes), torch.randn(row_count, sum(sizes))
    torch.nn.init.normal_(layer.scale), torch.nn.init.normal_(layer.shift)
    if has_ties:
        x[:, 1] = x[:, 2]
    assert_backends_agree(layer, x.requires_grad_())


@given(st.integers(2, 7), st.integers(1, 5), st.integers(1, 70), st.sampled_from(["all", "each"]))
def test_bilinear_plus_matches_torch(field_count, k, row_count, sharing):
    torch.manual_seed(row_count)
    x = torch.randn(row_count, field_count, k, requires_grad=True)
    assert_backends_agree(BilinearPlus([k] * field_count, 6, sharing), x)


@given(
    st.integers(2, 7),
    st.integers(1, 5),
    st.sampled_from([24, 70, 1100]),
    st.sampled_from([1, 10**6]),
    st.sampled_from([(False, 1e-5), (True, 0.02)]),
)
def test_projected_products_match_torch(field_count, k, row_count, tile_elements, precision):
    torch.manual_seed(row_count)
    layer, (bfloat16, tolerance) = Bilinear([k] * field_count, "each"), precision
    x = torch.randn(row_count, field_count, k, requires_grad=True)
    weight = torch.randn(3, layer.width, requires_grad=True)
    inputs, direction = [x, weight, layer.weight], torch.randn(row_count, 3)
    reference = layer(x).flatten(1) @ weight.t()
    with Hardware(CPU, bfloat16).autocast(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled_pair_linear, "TILE_ELEMENTS", tile_elements)
        output = project_products(x, layer.get_form(), weight, Backend.NUMBA).float()
    results = ((y, *torch.autograd.grad(y, inputs, direction)) for y in (output, reference))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= tolerance * max(expected.norm(), row_count**0.5)


@given(
    st.integers(2, 7),
    st.integers(1, 25),
    st.integers(1, 90),
    st.sampled_from(["all", "each", "interaction", None]),
    st.sampled_from([(torch.float32, 1e-5)] + [(torch.bfloat16, 0.01)] * supports_bfloat16(CPU)),
)
def test_frozen_pairs_match_torch(field_count, k, row_count, sharing, precision):
    torch.manual_seed(row_count)
    layer, (dtype, tolerance) = Bilinear([k] * field_count, sharing), precision
    x, weight = torch.randn(row_count, field_count, k), torch.randn(layer.width, 40).to(dtype).t()
    with torch.no_grad():
        expected = layer(x).flatten(1) @ weight.float().t()
        with Hardware(CPU, dtype == torch.bfloat16).autocast():
            frozen = FrozenPairs(layer.get_form(), weight)
            frozen.tile_rows = 37
            assert (frozen(x) - expected).norm() <= tolerance * expected.norm()


@given(st.tuples(*[st.integers(1, 40)] * 3), st.booleans(), st.booleans(), st.booleans())
def test_matrix_product_accepts_any_layout(shape, a_transposed, b_transposed, use_out):
    torch.manual_seed(sum(shape))
    a, b = (
        torch.randn(size[::-1]).t() if transposed else torch.randn(size)
        for size, transposed in ((shape[:2], a_transposed), (shape[1:], b_transposed))
    )
    out = torch.empty(shape[::2]) if use_out else None
    product = onednn.multiply_matrices(a, b, out)
    torch.testing.assert_close(out if use_out else product, a @ b, atol=1e-4, rtol=1e-4)


def simulate_request(row_count, context_slots):
    rng = np.random.default_rng(0)
    ids = np.column_stack(
        [rng.integers(f.rows, size=row_count) for f in FIELDS for _ in range(f.slots)]
    )
    weights = rng.random(ids.shape)
    for array in (ids, weights):
        array[:, context_slots] = array[:1, context_slots]
    return EncodedRows(ids.astype(np.int32), weights.astype(np.float16), np.zeros(row_count, "u1"))


def create_random_model(kind, **settings):
    torch.manual_seed(0)
    model = Predictor(kind, FIELDS, ARCHITECTURES[kind].settings(**settings))
    for weights in (*(table.weight for table in model.list_tables()), model.slope, model.shift):
        torch.nn.init.normal_(weights, std=0.7)
    for norm in (m for m in model.modules() if isinstance(m, torch.nn.BatchNorm1d)):
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            torch.nn.init.uniform_(values, 0.5, 2)
    for name, bias in model.net.named_parameters(recurse=False):
        bias.data += name == "bias"
    return model


VARIANTS = [(kind, {}) for kind in ARCHITECTURES] + [
    ("fibinet", {"sharing": "each"}),
    ("fibinet", {"branches": "senet"}),
    ("fibinet", {"pairs": False}),
    ("fibinet", {"sharing": "interaction", "linear_on_pairs": True}),
    ("fibinet", {"combination": "01", "dims": {"item": 4}}),
    ("fibinet", {"sharing": "interaction", "dims": {"item": 4}}),
    ("fibinetpp", {"sharing": "interaction"}),
]


@pytest.mark.parametrize(("kind", "settings"), VARIANTS)
def test_frozen_model_matches_the_unfrozen_model(kind, settings, forced_folding):
    model = create_random_model(kind, **settings)
    frozen = create_random_model(kind, **settings).freeze(NUMBA)
    requests = [simulate_request(row_count, []) for row_count in (2100, 9, 1, 0)]
    for rows in (simulate_request(300, CONTEXT_SLOTS), *requests):
        expected = model.score(rows, TORCH)
        assert frozen.score(rows, NUMBA) == pytest.approx(expected, abs=1e-4, rel=1e-4)


@pytest.mark.parametrize(
    ("field_count", "context_count", "row_count", "is_folded"),
    [(39, 30, 500, True), (39, 30, 100, False), (39, 2, 1000, False), (8, 4, 1000, False)],
)
def test_context_is_folded_only_if_that_saves_time(
    field_count, context_count, row_count, is_folded
):
    layer, x = Bilinear([10] * field_count), torch.randn(field_count, 10, row_count)
    x[:context_count] = torch.randn(context_count, 10, 1)
    with torch.no_grad():
        output = context_folding.fold_context(x, layer.get_form(), torch.randn(3, layer.width))
    assert (output is not None) == is_folded


def test_id_outside_the_table_gives_nan():
    model = create_random_model("fm")
    model.set_backend(Backend.NUMBA)
    with torch.no_grad():
        assert model(Batch(torch.full((1, 11), 10**6, dtype=torch.int32))).isnan().all()


def test_scoring_restores_the_backend_for_export():
    model = create_random_model("fm")
    model.score(simulate_request(3, []), NUMBA)
    assert {getattr(module, "backend", Backend.TORCH) for module in model.modules()} == {
        Backend.TORCH
    }


CONCURRENT_CLIENTS = """
from concurrent.futures import ThreadPoolExecutor
import numba, torch
from fibinet.model.ops.backend import Backend
from fibinet.model.ops.interactions import compute_fm_interaction

x = torch.randn(4000, 8, 4)
expected = compute_fm_interaction(x, Backend.TORCH)
with ThreadPoolExecutor(4) as pool:
    score = torch.no_grad(lambda _: compute_fm_interaction(x, Backend.NUMBA))
    assert all(y.allclose(expected, atol=1e-3) for y in pool.map(score, range(400)))
assert numba.threading_layer() == "workqueue"
"""


def test_concurrent_clients_do_not_abort_the_workqueue_threading_layer():
    """Numba falls back to that layer on a system without libgomp."""
    environment = os.environ | {"NUMBA_THREADING_LAYER": "workqueue"}
    command = [sys.executable, "-c", CONCURRENT_CLIENTS]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
