"""Feast's own API and commands on fibinet's views, and on views that a user adds."""

from datetime import UTC, datetime

import httpx
import pandas as pd
import polars as pl
import pytest
import support
from feast import Entity, FeatureService, FeatureView, Field, FileSource, ValueType
from feast.on_demand_feature_view import on_demand_feature_view
from feast.types import Float64, Int64
from feature_projects import (
    create_project,
    deliver_files,
    get_time,
    look_up_features,
    simulate_days,
)

from fibinet.features.definitions import apply_definitions
from fibinet.features.materialization import materialize_features
from fibinet.features.retrieval import retrieve_training_set
from fibinet.ingestion.partitions import Partitions

LOGS = simulate_days(0, 2)
TABLES = {
    "users": {"files": "users.csv", "key": "user", "fields": {"age": "numeric"}},
    "levels": {
        "files": "levels.csv",
        "key": "user",
        "time": "since",
        "ttl_days": 1,
        "fields": {"level": "numeric"},
    },
}


def create_table_project(directory):
    project = create_project(directory, tables=TABLES)
    users = pl.DataFrame({"user": [0, 1], "age": [20, 21]})
    levels = pl.DataFrame({"user": 0, "since": [get_time(0, 2), get_time(0, 3)], "level": [5, 7]})
    deliver_files(project, logs=LOGS, users=users, levels=levels)
    deliver_files(project, levels=levels.with_columns(pl.col("level").replace(7, 6)))
    return project


@pytest.fixture(scope="module")
def table_project(tmp_path_factory):
    return create_table_project(tmp_path_factory.mktemp("feast"))


@pytest.fixture(scope="module")
def store(table_project):
    return apply_definitions(table_project)


def retrieve_features(store, features, full_feature_names=False, **columns):
    entities = pd.DataFrame({"event_timestamp": get_time(1)} | columns)
    job = store.get_historical_features(entities, features, full_feature_names)
    return job.to_arrow().to_pydict()


def add_shop_view(store):
    """Register a view with a relative path, integer keys and timestamp columns of its own."""
    rows = {"shop": 1, "at": [datetime(2025, 3, day) for day in (1, 1, 5)], "stars": [1, 2, 3]}
    created_times = pl.Series([get_time(day) for day in (0, 1, 2)])
    pl.DataFrame(rows).with_columns(created=created_times).write_parquet(
        store.repo_path / "shops.parquet"
    )
    shop = Entity(name="shop", value_type=ValueType.INT64)
    source = FileSource(
        path="shops.parquet", timestamp_field="at", created_timestamp_column="created"
    )
    fields = [Field(name="shop", dtype=Int64), Field(name="stars", dtype=Int64)]
    store.apply([shop, FeatureView(name="shops", entities=[shop], schema=fields, source=source)])


def test_every_row_gets_the_value_of_its_event_time(store):
    times = [get_time(0, hours) for hours in (1, 2.5, 2.5, 3, 27.1)]

    rows = retrieve_features(
        store, ["levels:level"], user="0", event_timestamp=times, click=[0, 0, 1, 0, 0]
    )

    assert list(rows) == ["event_timestamp", "user", "click", "level"]
    assert (rows["level"], rows["click"]) == ([None, 5, 5, 6, None], [0, 0, 1, 0, 0])


def test_float_ids_match_integer_ids(store):
    rows = retrieve_features(store, ["users:age"], user=[1.0, None, 0.5])

    assert (rows["user"], rows["age"]) == ([1.0, None, 0.5], [21, None, None])


def test_a_join_key_map_joins_a_view_on_another_column(store):
    users = store.get_feature_view("users")
    friends = users.with_name("friends").with_join_key_map({"user": "friend"})
    store.apply([FeatureService(name="social", features=[users.with_name("self"), friends])])
    service = store.get_feature_service("social")

    rows = retrieve_features(store, service, full_feature_names=True, user=["0"], friend=["1"])

    assert (rows["self__age"], rows["friends__age"]) == ([20], [21])


@pytest.mark.filterwarnings("ignore:On demand feature view is an experimental feature")
def test_an_on_demand_view_is_computed(store):
    @on_demand_feature_view(
        sources=[store.get_feature_view("users")], schema=[Field(name="months", dtype=Float64)]
    )
    def ages(rows: pd.DataFrame) -> pd.DataFrame:
        return (rows["age"] * 12).to_frame("months")

    store.apply([ages])

    assert retrieve_features(store, ["ages:months"], user=["0"])["months"] == [240]


def test_a_users_own_view_is_retrieved_and_materialized_by_event_time(store):
    add_shop_view(store)

    store.materialize(get_time(-1), get_time(2), ["shops"])

    assert retrieve_features(store, ["shops:stars"], shop=[1, 2])["stars"] == [2, None]
    assert store.get_online_features(["shops:stars"], [{"shop": 1}]).to_dict()["stars"] == [2]


def test_a_schema_change_deletes_only_fibinets_obsolete_views(tmp_path):
    add_shop_view(apply_definitions(create_table_project(tmp_path)))

    store = apply_definitions(create_project(tmp_path))

    assert {view.name for view in store.list_feature_views()} == {"user", "shops"}


def test_materialization_writes_current_values_whatever_the_window(store):
    expected = {"user": ["0"], "age": [20], "user_impressions": [len(LOGS.filter(user="0"))]}
    features = ["users:age", "user:user_impressions"]

    store.materialize_incremental(datetime.now(UTC), ["users", "user"])
    assert store.get_online_features(features, [{"user": "0"}]).to_dict() == expected

    store.materialize(get_time(0), get_time(1), ["user"])
    assert store.get_online_features(features, [{"user": "0"}]).to_dict() == expected


@pytest.mark.parametrize("is_table_field", [False, True])
def test_a_field_may_be_named_event_timestamp(tmp_path, is_table_field):
    field, keys = {"event_timestamp": "numeric"}, {"user": "categorical"}
    logs = LOGS.with_columns(event_timestamp=pl.lit(7))
    if is_table_field:
        table = {"files": "users.csv", "key": "user", "fields": field}
        project = create_project(tmp_path, tables={"users": table})
        deliver_files(project, logs=LOGS, users=logs["user", "event_timestamp"].unique())
    else:
        project = create_project(tmp_path, fields=keys | field)
        deliver_files(project, logs=logs)

    partitions = Partitions.open(project.partitions_directory)
    offline_rows = pl.read_parquet(retrieve_training_set(project, partitions, tmp_path / "joined"))
    materialize_features(project, [])
    online_rows = look_up_features(project, LOGS if is_table_field else logs)

    assert set(offline_rows["event_timestamp"]) == set(online_rows["event_timestamp"]) == {7}


@pytest.mark.drill
def test_feasts_commands_apply_materialize_and_serve(tmp_path):
    project, feast = create_table_project(tmp_path / "project"), ("feast", "-c", "features")
    project.feast_directory.mkdir()
    support.run_command(project, *feast, "apply")
    assert "users" in support.run_command(project, *feast, "feature-views", "list").stdout
    support.run_command(project, *feast, "materialize-incremental", "2030-01-01T00:00:00")

    port = support.find_free_port()
    with support.start_process(project, *feast, "serve", "--host", "127.0.0.1", "--port", port):
        support.wait_until(lambda: support.is_listening(port))
        body = {"features": ["users:age"], "entities": {"user": ["0"]}}
        response = httpx.post(f"http://127.0.0.1:{port}/get-online-features", json=body, timeout=60)

    assert response.json()["results"][1]["values"] == [20]
