"""Each layer against a loop written from its formula, in values and in gradients."""

from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fibinet.model import MLP, Batch, Bilinear, BilinearPlus, Embeddings, Field, SENet, SENetPlus
from fibinet.model import settings as config
from fibinet.model.layers.cin import CIN
from fibinet.model.ops.backend import Backend
from fibinet.model.ops.bilinear import project_products
from fibinet.model.ops.interactions import compute_fm_interaction
from fibinet.model.ops.torch_kernels import tiled_pair_linear
from fibinet.model.ops.torch_kernels.field_aware import sum_field_aware_pairs
from fibinet.model.ops.torch_kernels.one_hot_pair_linear import apply_one_hot_pair_linear

EQUAL, UNEQUAL = [4] * 5, [2, 5, 3, 4]
ACTIVATIONS = {"relu": torch.relu, "sigmoid": torch.sigmoid, "tanh": torch.tanh}


@pytest.fixture(autouse=True)
def float64_default():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def assert_values_and_gradients_match(actual, expected, *leaves):
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(expected)
    for actual_grad, expected_grad in zip(
        torch.autograd.grad(actual, leaves, direction, materialize_grads=True),
        torch.autograd.grad(expected, leaves, direction, materialize_grads=True),
        strict=True,
    ):
        torch.testing.assert_close(actual_grad, expected_grad)


def create_input(sizes, row_count=30):
    return torch.randn(row_count, sum(sizes), requires_grad=True)


def compute_products_in_loop(layer, x):
    fields, offset, products = x.split(layer.sizes, 1), 0, []
    for i, j in combinations(range(len(fields)), 2):
        if layer.sharing == "interaction":
            count = layer.sizes[i] * layer.sizes[j]
            w, offset = (
                layer.weight[offset : offset + count].view(layer.sizes[j], -1).t(),
                offset + count,
            )
        elif layer.sharing is None:
            w = torch.eye(layer.sizes[i])
        else:
            w = layer.weight if layer.sharing == "all" else layer.weight[i]
        products.append((fields[i] @ w) * fields[j])
    return products


@pytest.mark.parametrize("sizes", [EQUAL, UNEQUAL])
@pytest.mark.parametrize("squeeze", ["mean", "max", "sum"])
@pytest.mark.parametrize("excitation", [("relu", "relu"), ("tanh", "sigmoid"), ("sigmoid", "tanh")])
def test_senet(sizes, squeeze, excitation):
    layer, x = SENet(sizes, 2, squeeze, excitation), create_input(sizes)
    pool = {"mean": torch.mean, "max": torch.amax, "sum": torch.sum}[squeeze]
    z = torch.stack([pool(e, 1) for e in x.split(sizes, 1)], 1)
    w1, w2 = layer.parameters()
    a = ACTIVATIONS[excitation[1]](ACTIVATIONS[excitation[0]](z @ w1.t()) @ w2.t())
    expected = torch.cat([a[:, [i]] * e for i, e in enumerate(x.split(sizes, 1))], 1)
    assert_values_and_gradients_match(layer(x), expected, x, w1, w2)


@pytest.mark.parametrize("sizes", [EQUAL, UNEQUAL, [5] * 3])
def test_senet_plus(sizes):
    layer, x = SENetPlus(sizes), create_input(sizes)
    torch.nn.init.normal_(layer.scale), torch.nn.init.normal_(layer.shift)
    groups = [g for e in x.split(sizes, 1) for g in e.tensor_split([e.shape[1] // 2], 1)]
    z = torch.stack([g.amax(1) for g in groups] + [g.mean(1) for g in groups], 1)
    weights = torch.relu(z @ layer.reduce.weight.t()) @ layer.restore.weight.t()
    expected = [
        F.layer_norm(y, y.shape[1:], layer.scale[: y.shape[1]], layer.shift[: y.shape[1]])
        for y in (x + weights * x).split(sizes, 1)
    ]
    assert_values_and_gradients_match(layer(x), torch.cat(expected, 1), x, *layer.parameters())


PAIRINGS = [(EQUAL, s) for s in ("all", "each", "interaction")] + [(UNEQUAL, "interaction")]


@pytest.mark.parametrize(("sizes", "sharing"), [*PAIRINGS, (EQUAL, None)])
@pytest.mark.parametrize("row_count", [3, 30])
def test_bilinear(sizes, sharing, row_count):
    layer, x = Bilinear(sizes, sharing), create_input(sizes, row_count)
    assert_values_and_gradients_match(
        layer(x), torch.cat(compute_products_in_loop(layer, x), 1), x, *layer.parameters()
    )


@given(
    st.lists(st.integers(1, 5), min_size=2, max_size=7),
    st.sampled_from(["all", "each", "interaction", None]),
    st.sampled_from([1, 23, 24, 70, 300]),
    st.sampled_from([1, 2000, 10**6]),
)
def test_projected_products_at_any_tile_size(sizes, sharing, row_count, tile_elements):
    sizes = sizes if sharing == "interaction" else sizes[:1] * len(sizes)
    layer, x = Bilinear(sizes, sharing).double(), create_input(sizes, row_count).double()
    weight = torch.randn(3, layer.width, requires_grad=True).double()
    expected = torch.cat(compute_products_in_loop(layer, x), 1) @ weight.t()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled_pair_linear, "TILE_ELEMENTS", tile_elements)
        actual = project_products(x, layer.get_form(), weight, Backend.TORCH)
        assert_values_and_gradients_match(actual, expected, x, weight, *layer.parameters())


@given(st.integers(2, 17), st.integers(1, 4), st.sampled_from(["all", "each", "interaction", None]))
def test_projected_products_with_one_hot_selection(field_count, k, sharing):
    layer, x = (
        Bilinear([k] * field_count, sharing).double(),
        create_input([k] * field_count).double(),
    )
    weight = torch.randn(3, layer.width, requires_grad=True).double()
    columns, per_pair = x.t().contiguous(), sharing == "interaction"
    transformed = layer.get_form().transform_left(columns.view(field_count, k, -1)).flatten(0, 1)
    left = layer.weight if per_pair else transformed
    actual = apply_one_hot_pair_linear(columns, left, weight, field_count, per_pair).t()
    expected = torch.cat(compute_products_in_loop(layer, x), 1) @ weight.t()
    assert_values_and_gradients_match(actual, expected, x, weight, *layer.parameters())


@pytest.mark.parametrize(("sizes", "sharing"), PAIRINGS)
def test_bilinear_plus(sizes, sharing):
    layer, x = BilinearPlus(sizes, 6, sharing), create_input(sizes)
    numbers = torch.stack([p.sum(1) for p in compute_products_in_loop(layer.products, x)], 1)
    assert_values_and_gradients_match(layer(x), layer.compress(numbers), x, *layer.parameters())


def test_bilinear_has_a_second_derivative():
    layer, x = Bilinear([2] * 3), torch.randn(24, 3, 2, requires_grad=True)
    assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)


def test_modules_accept_a_field_axis():
    x = torch.randn(7, 5, 4)
    assert SENet(EQUAL)(x).shape == SENetPlus(EQUAL)(x).shape == x.shape
    assert Bilinear(EQUAL)(x).shape == (7, 10, 4)
    assert BilinearPlus(EQUAL)(x).shape == (7, 50)


def test_fm_term():
    x = torch.randn(9, 5, 4, requires_grad=True)
    expected = sum((x[:, i] * x[:, j]).sum(1) for i, j in combinations(range(5), 2))
    assert_values_and_gradients_match(compute_fm_interaction(x, Backend.TORCH), expected, x)


@pytest.mark.parametrize("k", [3, 4])
def test_ffm_term(k):
    v = torch.randn(9, 5, 5, k, requires_grad=True)
    expected = sum((v[:, i, j] * v[:, j, i]).sum(1) for i, j in combinations(range(5), 2))
    assert_values_and_gradients_match(sum_field_aware_pairs(v), expected, v)


@pytest.mark.parametrize("layers", [[3], [3, 2], [4, 3, 2], [2, 4, 3, 2]])
@pytest.mark.parametrize("row_count", [9, 70])
def test_cin(layers, row_count):
    cin, x0 = CIN(5, layers), torch.randn(row_count, 5, 4, requires_grad=True)
    x, expected = x0, 0
    for weight, output in zip(cin.weights, cin.outputs, strict=True):
        pairs = [(i, j) for i in range(x.shape[1]) for j in range(5)]
        x = torch.stack([sum(w[i, j] * x[:, i] * x0[:, j] for i, j in pairs) for w in weight], 1)
        expected = expected + x.sum(2) @ output
    assert_values_and_gradients_match(cin(x0), expected, x0, *cin.parameters())


def test_mlp():
    mlp, x = MLP(6, config.Deep(hidden=(5, 4))).eval(), create_input([6])
    a, b, c = mlp.layers
    assert_values_and_gradients_match(mlp(x), c(b(a(x).relu()).relu())[:, 0], x, *mlp.parameters())


@pytest.mark.parametrize("dropout_by", ["batch", "row"])
def test_dropout_preserves_the_mean(dropout_by):
    mlp, x = MLP(6, config.Deep(hidden=(8,), dropout_by=dropout_by)), create_input([6], 3)
    noisy = torch.stack([mlp(x) for _ in range(3000)])
    assert noisy.std(0).min() > 0.01
    torch.testing.assert_close(noisy.mean(0), mlp.eval()(x), atol=0.03, rtol=0)


def test_embeddings_are_weighted_sums_of_each_fields_rows():
    fields = [Field("a", 3), Field("list", 4, slots=3), Field("b", 2)]
    embed = Embeddings(fields, config.FM(dim=2))
    table = torch.nn.init.normal_(embed.tables[0].weight)
    ids, weights = torch.tensor([[2, 1, 3, 0, 1]]), torch.tensor([[1, 0.5, 0.5, 0, 1]])
    expected = torch.stack([table[2], (table[3 + 1] + table[3 + 3]) / 2, table[7 + 1]])
    linear, vectors = embed(Batch(ids, weights))
    assert_values_and_gradients_match(
        torch.cat([vectors.flatten(), linear]),
        torch.cat([expected[:, :2].flatten(), expected[:, 2].sum()[None]]),
        table,
    )


def test_fibinetpp_norms():
    fields = [Field("a", 5), Field("x", 2, scaled=True), Field("b", 5)]
    embed = Embeddings(fields, config.FM(dim=4), linear=False, normalize=True)
    categories, numbers = (table.weight for table in embed.tables)
    ids, weights = torch.randint(5, (20, 3)), torch.ones(20, 3)
    ids[:, 1], weights[:, 1] = 1, torch.rand(20)
    e = torch.stack([categories[ids[:, 0]], categories[5 + ids[:, 2]]], 1)
    e = (e - e.mean((0, 1))) / (e.var((0, 1), correction=0) + 1e-5).sqrt()
    x = weights[:, 1, None] * numbers[1]
    x = (x - x.mean(1, True)) / (x.var(1, correction=0, keepdim=True) + 1e-6).sqrt()
    assert_values_and_gradients_match(
        embed(Batch(ids, weights))[1], torch.stack([e[:, 0], x, e[:, 1]], 1), categories, numbers
    )
