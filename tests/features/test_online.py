import json
import shutil
import time
from datetime import UTC, date, datetime, timedelta

import polars as pl
import pytest
import redis
from feast import FeatureStore
from feature_projects import (
    ADS_TABLE,
    create_ads,
    create_project,
    deliver_files,
    get_time,
    look_up_features,
    simulate_days,
)

from fibinet.config.loading import edit_yaml
from fibinet.errors import FibinetError
from fibinet.features.definitions import load_store_config
from fibinet.features.materialization import materialize_features
from fibinet.features.online import StoreError
from fibinet.features.online.layout import KEY_SEPARATOR
from fibinet.features.online.readers import create_reader
from fibinet.features.online.readers.generic import GenericReader
from fibinet.features.online.state import get_packed_table_name, read_online_state
from fibinet.serving.lookup import Lookup

LOGS = simulate_days(0, 2)
USER_COUNT = len(LOGS.filter(user="0"))
LOGS_WITH_NEW_USER = LOGS.with_columns(pl.col("user").replace("0", "new"))


def configure_store(project, **settings):
    with edit_yaml(project.feast_repository / "feature_store.yaml") as config:
        config["online_store"] = {"type": "redis"} | settings


@pytest.fixture
def sqlite_project(tmp_path):
    project = create_project(tmp_path)
    deliver_files(project, logs=LOGS)
    return project


@pytest.fixture
def redis_address(redis_server):
    return f"127.0.0.1:{redis_server.port}"


@pytest.fixture
def redis_project(sqlite_project, redis_address):
    configure_store(sqlite_project, connection_string=redis_address)
    return sqlite_project


@pytest.fixture
def redis_client(redis_server):
    with redis.Redis("127.0.0.1", redis_server.port) as client:
        yield client


@pytest.fixture(params=["sqlite_project", "redis_project"])
def served_project(request):
    materialize_features(project := request.getfixturevalue(request.param), [])
    return project


def read_impression_count(project, user="0"):
    """Return a user's count from the packed table, after comparing it with Feast's plain view."""
    store = FeatureStore(str(project.feast_repository))
    plain = store.get_online_features(["user:user_impressions"], [{"user": user}]).to_dict()
    packed = look_up_features(project, pl.DataFrame({"user": [user], "at": get_time(9)}))
    assert packed["user_impressions"].to_list() == plain["user_impressions"]
    return packed["user_impressions"].item()


def test_a_corrected_day_replaces_values_and_clears_keys(served_project):
    assert read_impression_count(served_project) == USER_COUNT

    deliver_files(served_project, logs=LOGS_WITH_NEW_USER)
    materialize_features(served_project, [])

    assert read_impression_count(served_project) is None
    assert read_impression_count(served_project, "new") == USER_COUNT


def test_unchanged_keys_are_not_written_again(served_project, capsys):
    materialize_features(served_project, [])

    assert capsys.readouterr().err.endswith("Materialized 0 changed keys to the online store.\n")


def test_the_fast_reader_equals_the_generic_reader(served_project):
    config = load_store_config(served_project)
    table_name = get_packed_table_name(served_project.params.schema)
    keys = [f"user{KEY_SEPARATOR}3", "missing", f"user{KEY_SEPARATOR}é\0\"'"]

    values = create_reader(config, table_name).read_values(keys)

    assert values == GenericReader(config, table_name).read_values(keys)
    assert [bool(row) for row in json.loads(values)] == [True, False, False]


def test_the_store_can_be_set_to_the_end_of_an_earlier_day(sqlite_project):
    materialize_features(sqlite_project, [], date(2025, 3, 1))

    assert read_impression_count(sqlite_project) == len(LOGS.head(96).filter(user="0"))
    assert read_online_state(sqlite_project, sqlite_project.params.schema).watermark == get_time(1)


def test_a_value_older_than_its_ttl_is_missing_online(tmp_path):
    table = ADS_TABLE | {"time": "since", "ttl_days": 2}
    project, now = create_project(tmp_path, tables={"ads": table}), datetime.now(UTC)
    times = pl.Series([now - timedelta(days=3), now - timedelta(days=1)])
    deliver_files(project, logs=LOGS, ads=create_ads("c", ads="01").with_columns(since=times))

    materialize_features(project, [])

    store = FeatureStore(str(project.feast_repository))
    plain = store.get_online_features(["ads:category"], [{"ad": "0"}, {"ad": "1"}]).to_dict()
    assert plain["category"] == [None, "c"]
    requests = {"user": "0", "ad": ["0", "1", "1"], "at": [now, now, now + timedelta(days=2)]}
    packed = look_up_features(project, pl.DataFrame(requests))
    assert packed["category"].to_list() == [None, "c", None]


def test_a_record_in_the_released_layout_is_used_to_clear_keys(sqlite_project):
    materialize_features(sqlite_project, [])
    (directory,) = sqlite_project.online_records_directory.iterdir()
    shutil.move(directory, temp_directory := directory.with_name("token"))
    directory.mkdir()
    shutil.move(temp_directory, directory / "0123abcd")

    deliver_files(sqlite_project, logs=LOGS_WITH_NEW_USER)
    materialize_features(sqlite_project, [])

    assert read_impression_count(sqlite_project) is None


def test_a_flushed_store_is_detected_and_refilled(redis_project, redis_client):
    materialize_features(redis_project, [])
    redis_client.flushall()
    with pytest.raises(StoreError, match="lacks"):
        Lookup(redis_project, redis_project.params.schema).check_store()

    materialize_features(redis_project, [])

    assert read_impression_count(redis_project) == USER_COUNT


def test_an_older_snapshot_is_detected_and_rewritten(redis_project, redis_client):
    materialize_features(redis_project, [])
    lookup = Lookup(redis_project, redis_project.params.schema)
    snapshot = {key: redis_client.dump(key) for key in redis_client.scan_iter()}
    deliver_files(redis_project, logs=LOGS_WITH_NEW_USER)
    materialize_features(redis_project, [])
    redis_client.flushall()
    for key, value in snapshot.items():
        redis_client.restore(key, 0, value)
    with pytest.raises(StoreError, match="older snapshot"):
        lookup.check_store()

    materialize_features(redis_project, [])

    lookup.check_store()
    assert read_impression_count(redis_project) is None
    assert read_impression_count(redis_project, "new") == USER_COUNT


def test_a_flush_during_the_write_fails_the_refresh(redis_project, redis_client, monkeypatch):
    def flush_store(*_):
        return int(redis_client.flushall())

    monkeypatch.setattr("fibinet.features.online.writer.OnlineWriter._write_view", flush_store)

    with pytest.raises(StoreError, match="lost rows"):
        materialize_features(redis_project, [])


def test_expired_keys_are_detected(redis_project, redis_address, monkeypatch):
    configure_store(redis_project, connection_string=redis_address, key_ttl_seconds=600)
    materialize_features(redis_project, [])
    lookup = Lookup(redis_project, redis_project.params.schema)
    lookup.check_store()

    expiry_seconds = time.time() + 600
    monkeypatch.setattr("fibinet.features.online.table.time.time", lambda: expiry_seconds)

    with pytest.raises(StoreError, match="key_ttl_seconds"):
        lookup.check_store()


@pytest.mark.parametrize("later_settings", [{"key_ttl_seconds": 6000}, {}])
def test_each_refresh_renews_every_key(redis_project, redis_address, redis_client, later_settings):
    configure_store(redis_project, connection_string=redis_address, key_ttl_seconds=600)
    materialize_features(redis_project, [])

    configure_store(redis_project, connection_string=redis_address, **later_settings)
    materialize_features(redis_project, [])

    assert min(map(redis_client.ttl, redis_client.scan_iter())) > 600


def test_a_user_with_read_permission_only_can_serve(redis_project, redis_address, redis_client):
    materialize_features(redis_project, [])
    redis_client.execute_command("ACL", "SETUSER", "reader", "on", ">secret", "~*", "+@read")
    connection_string = f"{redis_address},username=reader,password=secret"

    configure_store(redis_project, connection_string=connection_string)

    assert read_impression_count(redis_project) == USER_COUNT


def test_a_redis_url_is_refused_without_echoing_its_password(sqlite_project, redis_address):
    configure_store(sqlite_project, connection_string=f"redis://user:hunter2@{redis_address}/0")

    with pytest.raises(FibinetError, match="connection_string") as error:
        materialize_features(sqlite_project, [])

    assert "hunter2" not in str(error.value)


def test_a_cluster_that_is_down_is_a_store_error(sqlite_project, redis_server, redis_address):
    configure_store(sqlite_project, connection_string=redis_address, redis_type="redis_cluster")
    redis_server.stop()

    with pytest.raises(StoreError):
        materialize_features(sqlite_project, [])
    with pytest.raises(StoreError):
        Lookup(sqlite_project, sqlite_project.params.schema).check_store()
