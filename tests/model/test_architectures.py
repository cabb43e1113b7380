from itertools import combinations

import pytest
import torch

from fibinet.errors import FibinetError
from fibinet.model import Batch, Field
from fibinet.model import settings as config
from fibinet.model.predictor import Predictor
from fibinet.model.settings import ARCHITECTURES

FIELDS = [Field(name, 7) for name in "abcd"]
IDS = torch.randint(7, (40, 4), generator=torch.Generator().manual_seed(0))


def create_model(kind, fields=FIELDS, **settings):
    torch.manual_seed(0)
    model = Predictor(kind, fields, ARCHITECTURES[kind].settings(**settings)).eval()
    for table in model.list_tables():
        torch.nn.init.normal_(table.weight)
    return model


def count_dense_parameters(model):
    return sum(p.numel() for p in model.list_dense_parameters())


def test_parameter_counts_at_criteos_shape():
    numbers = [Field(f"I{i}", 2, scaled=True) for i in range(13)]
    fields = numbers + [Field(f"C{i}", 3) for i in range(26)]
    assert count_dense_parameters(create_model("fibinetpp", fields)) == 563_493
    assert count_dense_parameters(create_model("fibinet", fields)) == 6_250_815
    # The linear term has one weight for each value, of which the paper's Criteo has 998,956.
    fields = [Field("ids", 998_956 - 38), *(Field(f"f{i}", 1) for i in range(38))]
    model = create_model("fibinet", fields)
    assert count_dense_parameters(model) + model.list_tables()[0].weight[:, -1].numel() == 7_249_771


@pytest.mark.parametrize("combination", ["00", "01", "10", "11"])
def test_fibinet_is_the_papers_sum_of_terms(combination):
    net = create_model(
        "fibinet", combination=combination, hidden=(8,), excitation=("tanh", "tanh")
    ).net
    linear, e = net.embed(Batch(IDS))
    c = []
    for bit, x, branch in zip(
        combination, (e, net.branches.senet(e)), net.pairs.branches, strict=True
    ):
        w = branch.weight if bit == "1" else torch.eye(10)
        c += [(x[:, i] @ w) * x[:, j] for i, j in combinations(range(4), 2)]
    torch.testing.assert_close(net(Batch(IDS)), linear + net.mlp(torch.cat(c, 1)))


def test_the_shallow_model_without_senet_and_bilinear_is_fm():
    fm, shallow = create_model("fm"), create_model("se-fm", branches="raw", combination="00")
    shallow.load_state_dict(fm.state_dict())
    torch.testing.assert_close(shallow(Batch(IDS)), fm(Batch(IDS)), atol=1e-4, rtol=1e-4)


def test_the_deep_model_without_senet_and_bilinear_is_fnn():
    fnn, deep = create_model("fnn"), create_model("fibinet", branches="raw", pairs=False)
    deep.load_state_dict(fnn.state_dict())
    torch.testing.assert_close(deep(Batch(IDS)), fnn(Batch(IDS)))


@pytest.mark.parametrize("kind", sorted(ARCHITECTURES.keys() - {"lr", "ffm", "din"}))
@pytest.mark.parametrize("sharing", ["all", "interaction"])
def test_fields_may_differ_in_size(kind, sharing):
    settings = {"sharing": sharing} if hasattr(ARCHITECTURES[kind].settings, "sharing") else {}
    model = create_model(kind, dims={"a": 4, "c": 6}, **settings)
    model(Batch(IDS)).sum().backward()
    assert sorted(table.size for table in model.list_tables()) == [4, 6, 10]
    assert all(table.weight.grad.abs().sum() > 0 for table in model.list_tables())


def test_fibinetpp_depends_on_the_value_of_a_scaled_field():
    torch.manual_seed(0)
    model = Predictor("fibinetpp", [*FIELDS, Field("x", 2, scaled=True)], config.FiBiNETPlusPlus())
    weights = torch.ones(3, 5)
    weights[:, 4] = torch.tensor([0.01, 0.1, 0.9])
    scores = model.eval()(Batch(torch.ones(3, 5, dtype=torch.int32), weights))
    assert scores.diff().abs().min() > 1e-5


def test_din_ignores_empty_slots_and_attends_to_clicks():
    model = create_model("din", [*FIELDS, Field("recent", 7, slots=2, recent_of="b")])
    ids = torch.tensor([[1, 2, 3, 4, 5, 0], [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 6, 0]])
    first, same, other = model(Batch(ids, torch.tensor([[1.0, 1, 1, 1, 1, 0]] * 3))).tolist()
    assert first == pytest.approx(same) != other


def test_oversized_table_is_refused_by_name_before_allocation():
    with pytest.raises(FibinetError, match="request_id, with 40,000,000 values"):
        create_model("ffm", [*FIELDS, Field("request_id", 40_000_000)])
