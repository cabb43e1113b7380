import sys
from datetime import date

import httpx
import numpy as np
import onnxruntime
import polars as pl
import pytest
import support
from fastapi.testclient import TestClient
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fibinet import Ranker, metrics
from fibinet.artifacts.training_run import TrainingRun
from fibinet.dataset.encoder import Encoder
from fibinet.features.materialization import materialize_features
from fibinet.features.retrieval import retrieve_training_set
from fibinet.filesystem import read_files
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.quarantine import QuarantinedItem, record_validation
from fibinet.promotion import workflow
from fibinet.serving.app import MAX_BODY_BYTES, create_app
from fibinet.serving.export import export_onnx

CONTEXT = {"user_id": 3, "site": 1, "device": "phone", "experiment": 0, "request_ms": 30.5}
CANDIDATES = [{"ad_id": 5, "position": 1}, {"ad_id": "never seen", "position": 2}]
REQUEST = {"context": CONTEXT | {"time": "2025-03-06T10:00:00Z"}, "candidates": CANDIDATES}


@pytest.fixture
def client(finished):
    return TestClient(create_app(Ranker(finished.root, follow_seconds=None)))


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_training_predict_ranker_and_http_agree(project, request, store, tmp_path):
    if store == "redis":
        request.getfixturevalue("redis_server").serve(project)
    path = support.list_day_files(project)[-1]
    support.rewrite_csv(path, pl.col("user_id").replace({5: 9999, 6: None}))
    history = {"keys": ["user_id", "category"], "recency": True, "recent": "ad_id"}
    project = support.set_param(project, "schema.history.taste", history)
    workflow.promote_manually(support.run_stages(project, *support.DATA_STAGES, "train"), "fm", "")
    materialize_features(project, [], date(2025, 3, 4))

    ranker = Ranker(project.root, follow_seconds=None)
    # Impressions before the refresh at 03:00 were served the previous night's features.
    logged_rows = pl.read_csv(path).drop("true_probability")
    impressions = logged_rows.filter(pl.col("time").str.slice(11, 2) >= "03").to_dicts()
    last_rows = slice(-len(impressions), None)
    online = ranker.features({}, impressions)
    offline = pl.read_parquet(
        retrieve_training_set(
            project, Partitions.open(project.partitions_directory), tmp_path / "joined"
        )
    )
    assert online.equals(offline[last_rows][online.columns].cast(online.schema))

    expected = pytest.approx(
        metrics.sigmoid(TrainingRun.open(project, "fm").load_logits("test"))[last_rows], abs=1e-5
    )
    assert support.predict_probabilities(project, path)[last_rows] == expected
    assert ranker.rank({}, impressions).probabilities == expected
    response = TestClient(create_app(ranker)).post("/rank", json={"candidates": impressions}).json()
    assert response["probabilities"] == expected
    single_row_probabilities = [ranker.rank(row, [{}]).probabilities[0] for row in impressions[:30]]
    assert single_row_probabilities == pytest.approx(response["probabilities"][:30], abs=1e-5)


def test_the_time_defaults_to_now_and_id_spellings_are_equivalent(finished):
    ranker = Ranker(finished.root, follow_seconds=None)
    candidates = [
        {"ad_id": 7},
        {"AD_ID": "7"},
        {"ad_id": 7.0},
        {"ad_id": np.int64(7)},
        {"ad_id": 8},
    ]
    *equivalent, different = ranker.rank(CONTEXT | {"position": 1}, candidates).probabilities
    assert equivalent == pytest.approx([equivalent[0]] * 4)
    assert different != equivalent[0]


@pytest.mark.parametrize(
    ("overrides", "expected_detail"),
    [
        ({"context": {"user_id": 3}}, '"site" is missing'),
        ({"context": CONTEXT | {"devise": "tv"}}, 'Did you mean "device"'),
        ({"context": CONTEXT | {"request_ms": "slow"}}, 'request_ms is "slow"'),
        ({"context": CONTEXT | {"site": [1, 2]}}, '"site" must be'),
        ({"context": CONTEXT | {"time": "noon"}}, 'time is "noon"'),
        ({"candidates": [CANDIDATES[0], {"position": 1}]}, 'Candidate 1: "ad_id" is missing'),
        ({"candidates": [7]}, "candidates.0"),
        ({"candidates": [{}] * 10_001}, "10000"),
        ({"candidate": []}, "candidate"),
    ],
)
def test_a_bad_request_gets_a_422_that_names_the_key(client, overrides, expected_detail):
    response = client.post("/rank", json=REQUEST | overrides)
    assert response.status_code == 422
    assert expected_detail in response.json()["detail"]


def test_size_limits_and_status_endpoints(client, finished):
    assert client.post("/rank", content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413
    assert client.post("/rank", content=iter([b" " * 10**6] * 9)).status_code == 413
    assert client.post("/rank", content=b"{").status_code == 422
    assert client.post("/rank", json=REQUEST | {"candidates": []}).json()["probabilities"] == []
    assert client.post("/rank", json=REQUEST).json()["version"] == support.get_champion_version(
        finished
    )
    assert [client.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
    assert client.get("/version").json()["version"] == support.get_champion_version(finished)
    assert "candidates" in client.get("/openapi.json").text
    text = client.get("/metrics").text
    for line in (
        'fibinet_request_seconds_count{status="200"} ',
        "fibinet_feature_age_seconds ",
        'fibinet_unseen_total{field="ad_id"} ',
        'fibinet_missing_total{field="price"} ',
    ):
        assert line in text


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)
ROWS = st.dictionaries(st.sampled_from([*REQUEST["context"], *CANDIDATES[0]]), VALUES, max_size=2)


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(ROWS, st.lists(ROWS, max_size=3))
def test_any_values_get_probabilities_or_a_422(client, context, candidates):
    body = {"context": REQUEST["context"] | CANDIDATES[0] | context, "candidates": candidates}
    response = client.post("/rank", json=body)
    assert response.status_code in (200, 422)
    assert all(0 <= p <= 1 for p in response.json().get("probabilities", []))


def test_a_store_that_is_down_or_empty_gives_503_until_it_recovers(project, redis_server):
    redis_server.serve(project)
    client = TestClient(
        create_app(Ranker(support.run_stages(project, "materialize").root, follow_seconds=None))
    )
    expected = client.post("/rank", json=REQUEST).json()
    for step, cause in (
        (redis_server.stop, "request to the online store failed"),
        (redis_server.start, "materialize"),
    ):
        step()
        response = client.post("/rank", json=REQUEST)
        assert (response.status_code, client.get("/ready").status_code) == (503, 503)
        assert cause in response.text
    support.run_stages(project, "materialize")
    assert client.post("/rank", json=REQUEST).json() == expected


def test_a_damaged_champion_is_not_loaded_and_the_old_one_keeps_serving(project):
    ranker = Ranker(project.root, follow_seconds=None)
    expected = ranker.rank(**REQUEST)
    workflow.promote_manually(project, "lr", "")
    version = support.get_champion_version(project)
    (project.root / "registry" / "versions" / version / "encoder.json").write_text("[]")
    ranker.refresh()
    assert ranker.rank(**REQUEST) == expected
    assert "damaged" in ranker.load_error


def test_serving_and_export_omit_a_quarantined_column(project, tmp_path):
    partitions = Partitions.open(project.partitions_directory)
    record_validation(project, partitions, [QuarantinedItem("column", "price", "It leaks.")])
    workflow.promote_manually(support.run_stages(project, "dataset", "train"), "lr", "")
    ranker = Ranker(project.root, follow_seconds=None)
    features = ranker.features(**REQUEST)
    assert "price" not in features.columns
    response = TestClient(create_app(ranker)).post("/rank", json=REQUEST)

    export_onnx(project, ranker.model.bundle, tmp_path / "export")
    encoder = Encoder.from_files(read_files(tmp_path / "export"))
    rows = encoder.encode(ranker.model.get_features(**REQUEST))
    session = onnxruntime.InferenceSession(tmp_path / "export" / "model.onnx")
    (probabilities,) = session.run(None, {"ids": rows.ids, "weights": rows.weights.astype("f4")})
    assert probabilities == pytest.approx(response.json()["probabilities"], abs=1e-5)


def test_a_champion_keeps_its_online_features_when_the_schema_changes(project):
    ranker = Ranker(project.root, follow_seconds=None)
    expected = ranker.rank(**REQUEST)
    project = support.set_param(project, "schema.history", {"user": {"keys": ["site"]}})
    support.run_stages(project, *support.DATA_STAGES, "train", "materialize")
    assert ranker.rank(**REQUEST) == expected
    workflow.promote_manually(project, "fm", "")
    ranker.refresh()
    assert (
        ranker.rank(**REQUEST).version == support.get_champion_version(project) != expected.version
    )
    workflow.roll_back_champion(support.run_stages(project, "materialize"), "")
    ranker.refresh()
    assert ranker.rank(**REQUEST) == expected


def test_the_server_follows_the_registry_with_several_workers_and_a_token(project):
    assert (
        "FIBINET_TOKEN"
        in support.run_command(project, "fibinet", "serve", "--host", "0.0.0.0", ok=False).stderr
    )
    port, environment = support.find_free_port(), {"FIBINET_TOKEN": "secret"}
    url, first_version = f"http://127.0.0.1:{port}", support.get_champion_version(project)

    def get_served_version():
        response = httpx.post(
            f"{url}/rank", json=REQUEST, headers={"Authorization": "Bearer secret"}, timeout=60
        )
        return response.raise_for_status().json()["version"]

    with support.start_process(
        project, "fibinet", "serve", "--port", port, "--workers", 2, env=environment
    ):
        support.wait_until(lambda: support.is_listening(port))
        assert get_served_version() == first_version
        assert httpx.post(f"{url}/rank", json=REQUEST).status_code == 401
        workflow.promote_manually(project, "lr", "")
        support.wait_until(lambda: get_served_version().startswith("lr-"))
        workflow.roll_back_champion(project, "")
        support.wait_until(lambda: get_served_version() == first_version)
        metrics_response = httpx.get(f"{url}/metrics", headers={"Authorization": "Bearer secret"})
        assert "fibinet_candidates_total" in metrics_response.text


@pytest.mark.drill
def test_several_workers_exit_with_the_cause_if_the_store_config_is_invalid(project):
    (project.feast_repository / "feature_store.yaml").write_text("online_store: [")
    command = ["fibinet", "serve", "--port", support.find_free_port(), "--workers", 2]
    result = support.run_command(project, *command, ok=False, timeout=180)
    assert "feature_store.yaml" in result.stderr.partition("/rank")[2]


HOST_PROGRAM = """
import logging, os, warnings
from fibinet import Ranker

Ranker(follow_seconds=None)
assert not [name for name in os.environ if name.startswith("PROMETHEUS")]
assert not logging.getLogger().handlers
assert ("once", None, DeprecationWarning, None, 0) not in warnings.filters

from prometheus_client import Counter, values

Counter("host_requests", "").inc()
assert values.ValueClass is values.MutexValue
"""


def test_a_ranker_leaves_the_host_programs_settings_unchanged(finished, monkeypatch):
    for name in ("PROMETHEUS_MULTIPROC_DIR", "PROMETHEUS_MULTIPROCESS_DIR"):
        monkeypatch.delenv(name, raising=False)  # Feast has set them in this process.
    assert support.run_command(finished, sys.executable, "-c", HOST_PROGRAM).output == ""
