"""Nested logs with vectors get the same scores in training, `predict`, `Ranker` and HTTP."""

import io
import json

import numpy as np
import onnxruntime
import polars as pl
import pytest
import support
from fastapi.testclient import TestClient

from fibinet import Ranker, metrics
from fibinet.artifacts.training_run import TrainingRun
from fibinet.promotion import workflow
from fibinet.serving.app import create_app
from fibinet.serving.export import export_onnx
from fibinet.serving.predict import predict_file
from fibinet.serving.requests import RequestError

AD_COUNT, SIZE = 2000, 4
SCHEMA = {
    "label": "click",
    "items": "ads",
    "time": {"column": "meta.ts", "format": "epoch_s"},
    "files": "region=*",
    "fields": {
        "region": "categorical",
        "page.site": "categorical",
        "ad": {"kind": "categorical", "column": "id", "use": False},
        "user": {"kind": "categorical", "column": "$.id"},
        "seen": {"kind": "multi", "column": "seen.id"},
        "query": {"kind": "vector", "size": 2},
    },
    "tables": {
        "ads": {
            "files": "ads.parquet",
            "key": "ad",
            "column": "ad_id",
            "fields": {"image": {"kind": "vector", "size": SIZE}},
        }
    },
}


def simulate_requests(day, images):
    """Return requests whose clicks depend only on the request's and the ads' vectors."""
    rng, requests = np.random.default_rng(day), []
    for index in range(300):
        ads, query = rng.choice(AD_COUNT, 3, replace=False), rng.normal(size=2).round(3)
        clicks = rng.random(3) < metrics.sigmoid(images[ads, 2] - 5 + query[1] - 1)
        requests.append(
            {
                "id": index % 20,
                "meta": {"ts": 1_740_787_200 + day * 86_400 + index * 288},
                "page": {"site": f"s{index % 3}"} if index % 7 else None,
                "seen": [{"id": n} for n in range(index % 3)],
                "query": query.tolist() if index % 10 else None,
                "ads": [
                    {"id": int(ad), "click": int(click)}
                    for ad, click in zip(ads, clicks, strict=True)
                ],
            }
        )
    return requests


@pytest.fixture(scope="module")
def nested_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nested") / "project"
    project = support.create_test_project(directory, models=["fm"], schema=SCHEMA)
    images = np.random.default_rng(0).normal(5, 1, (AD_COUNT, SIZE))
    ads = pl.DataFrame({"ad_id": range(AD_COUNT), "image": images})
    ads[10:].write_parquet(project.data_directory / "ads.parquet")
    (log_directory := project.data_directory / "region=eu").mkdir()
    for day in range(6):
        (log_directory / f"{day}.json").write_text(json.dumps(simulate_requests(day, images)))
    project = support.run_stages(project, *support.DATA_STAGES, "train")
    workflow.promote_manually(project, "fm", "")
    return project


def read_test_requests(project):
    return json.loads((project.data_directory / "region=eu/5.json").read_text())


def load_test_probabilities(project):
    return metrics.sigmoid(TrainingRun.open(project, "fm").load_logits("test"))


def test_a_model_learns_from_vectors_alone(nested_project):
    labels = [
        ad["click"] for request in read_test_requests(nested_project) for ad in request["ads"]
    ]
    assert metrics.compute_auc(np.array(labels), load_test_probabilities(nested_project)) > 0.72


def test_predict_numbers_the_items(nested_project):
    bundle, output = TrainingRun.open(nested_project, "fm").bundle, io.BytesIO()
    predict_file(nested_project, bundle, nested_project.data_directory / "region=eu/5.json", output)
    results = pl.read_csv(output.getvalue())
    assert results.select("line", "item").rows()[2:4] == [(1, 2), (2, 0)]
    expected = load_test_probabilities(nested_project)
    assert results["probability"].to_numpy() == pytest.approx(expected, abs=1e-5)


def test_a_log_record_is_a_request(nested_project):
    ranker = Ranker(nested_project.root, follow_seconds=None)
    client, expected = TestClient(create_app(ranker)), load_test_probabilities(nested_project)
    for index, record in enumerate(read_test_requests(nested_project)[:12]):
        request = {"context": record | {"region": "eu"}, "candidates": record["ads"]}
        probabilities = pytest.approx(expected[3 * index : 3 * index + 3], abs=1e-5)
        assert ranker.rank(**request).probabilities == probabilities
        assert client.post("/rank", json=request).json()["probabilities"] == probabilities


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"query": [1]}, "query"),
        ({"query": [[1], [2]]}, "query"),
        ({"query": {"a": 1}}, "query"),
        ({"query": 1}, "query"),
        ({"page": {"url": "a"}}, "page.site"),
        ({"page": {"site": {"a": 1}}}, "page.site"),
    ],
)
def test_an_invalid_nested_value_is_named(nested_project, change, key):
    record = read_test_requests(nested_project)[1] | {"region": "eu"} | change
    with pytest.raises(RequestError, match=key):
        Ranker(nested_project.root, follow_seconds=None).rank(record, record["ads"])


@pytest.mark.drill
def test_onnx_scores_vectors(nested_project, tmp_path):
    ranker = Ranker(nested_project.root, follow_seconds=None)
    record = read_test_requests(nested_project)[1] | {"region": "eu"}
    export_onnx(nested_project, ranker.model.bundle, tmp_path / "onnx")
    rows = ranker.model.bundle.encoder.encode(ranker.features(record, record["ads"]))
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    [actual] = session.run(None, {"ids": rows.ids, "weights": rows.weights.astype(np.float32)})
    assert actual == pytest.approx(ranker.rank(record, record["ads"]).probabilities, abs=1e-5)
