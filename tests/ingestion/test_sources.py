"""Listing and fetching files, locally and on S3."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.stub import Stubber
from ingestion.helpers import write_files

from fibinet.errors import FibinetError, TransientError
from fibinet.ingestion.sources import EmptySourceError, list_source
from fibinet.s3 import Bucket

NAMES = ["a.csv", "b.txt", "x/c.csv", "x/y/d.csv", "x/_SUCCESS", "x/.hidden/e.csv", "README.md"]
EXPECTED_NAMES = {
    "logs": ["a.csv", "b.txt", "x/c.csv", "x/y/d.csv"],
    "logs/": ["a.csv", "b.txt", "x/c.csv", "x/y/d.csv"],
    "logs/a.csv": ["a.csv"],
    "logs/*.csv": ["a.csv"],
    "logs/*/*.csv": ["x/c.csv"],
    "logs/**/*.csv": ["a.csv", "x/c.csv", "x/y/d.csv"],
}


def test_local_directories_files_and_globs(tmp_path):
    write_files(tmp_path / "logs", {name: name for name in NAMES})
    assert {path: list(list_source(path, tmp_path)) for path in EXPECTED_NAMES} == EXPECTED_NAMES


def test_an_empty_source_differs_from_a_missing_one(tmp_path):
    with pytest.raises(EmptySourceError):
        list_source(".", tmp_path)
    with pytest.raises(FibinetError, match="does not exist"):
        list_source("unmounted/*.csv", tmp_path)


def test_s3_lists_and_fetches_what_a_directory_would(s3, tmp_path):
    keys = {name: "logs/" + name.replace("x/y", "x//y") for name in NAMES} | {
        "old": "logs-old/z.csv"
    }
    for name, key in keys.items():
        s3.put_object(Bucket="bucket", Key=key, Body=name)
    for marker in ("logs", "logs/", "logs/x/", "logs/x", "logs/x_$folder$"):
        s3.put_object(Bucket="bucket", Key=marker)

    listings = {path: list_source(f"s3://bucket/{path}", tmp_path) for path in EXPECTED_NAMES}

    assert {path: list(files) for path, files in listings.items()} == EXPECTED_NAMES
    for name, file in listings["logs"].items():
        file.fetch(tmp_path / "fetched")
        assert (tmp_path / "fetched").read_text() == name
    with pytest.raises(FibinetError, match="s3://absent/logs"):
        list_source("s3://absent/logs", tmp_path)


def test_s3_requests_stay_inside_the_prefix(s3, tmp_path, monkeypatch):
    """A policy with the condition `s3:prefix: logs/*` would deny any other request."""
    from aiobotocore.client import AioBaseClient

    requests, make_api_call = [], AioBaseClient._make_api_call

    def record_request(client, operation, parameters):
        requests.append(parameters.get("Prefix") or parameters.get("Key", ""))
        return make_api_call(client, operation, parameters)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", record_request)
    s3.put_object(Bucket="bucket", Key="logs/a.csv", Body="a")
    for path in ("logs", "logs/*.csv", "logs/a.csv"):
        list_source(f"s3://bucket/{path}", tmp_path)["a.csv"].fetch(tmp_path / "fetched")
    assert requests
    assert all(prefix.startswith("logs/") for prefix in requests)


@pytest.mark.drill
def test_s3_lists_more_than_one_page(s3, tmp_path):
    names = [f"part{index}.csv" for index in range(1010)]
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda name: s3.put_object(Bucket="bucket", Key=f"logs/{name}"), names))
    assert list(list_source("s3://bucket/logs", tmp_path)) == names


@pytest.fixture
def stubbed_bucket(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setattr("fibinet.s3._CONFLICT_RETRY_DELAYS_SECONDS", (0,))
    bucket = Bucket("bucket")
    with Stubber(bucket.client) as stubber:
        yield bucket, stubber


def test_a_conditional_write_is_retried_after_a_409(stubbed_bucket):
    bucket, stubber = stubbed_bucket
    stubber.add_client_error("put_object", "ConditionalRequestConflict", http_status_code=409)
    stubber.add_response("put_object", {})
    assert bucket.create("key", b"data")
    stubber.assert_no_pending_responses()


@pytest.mark.parametrize(
    ("status_code", "error_type"), [(403, FibinetError), (503, TransientError)]
)
def test_a_failed_listing_raises(stubbed_bucket, status_code, error_type):
    bucket, stubber = stubbed_bucket
    stubber.add_client_error("list_objects_v2", http_status_code=status_code)
    with pytest.raises(FibinetError) as raised:
        list(bucket.list("logs/"))
    assert raised.type is error_type
