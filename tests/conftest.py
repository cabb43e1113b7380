import os

# Tests run in parallel, and must not use the developer's AWS, Prefect or fibinet settings.
os.environ["OMP_NUM_THREADS"] = "1"
for name in [n for n in os.environ if n.startswith(("AWS_", "PREFECT_", "FIBINET_"))]:
    del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

import shutil
import subprocess
import sys

import pytest
from hypothesis import settings

from fibinet.console import configure_logging
from fibinet.process import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)
configure_logging()
import support

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A small demo with a champion. Tests that change anything use `project`."""
    return support.run_stages(
        support.create_test_project(tmp_path_factory.mktemp("finished") / "demo")
    )


@pytest.fixture
def project(finished, tmp_path):
    return support.copy_project(finished, tmp_path / "Jo's demo")


@pytest.fixture
def redis_server():
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed.")
    server = support.RedisServer()
    yield server
    server.stop()


@pytest.fixture
def s3(monkeypatch):
    """A client of an S3 server on loopback, which has the bucket `bucket`."""
    import boto3

    port = support.find_free_port()
    command = [sys.executable, "-P", "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
            monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
            support.wait_until(lambda: support.is_listening(port))
            client = boto3.Session().client("s3")
            client.create_bucket(Bucket="bucket")
            client.server = server
            yield client
        finally:
            server.kill()


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium")):
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)
