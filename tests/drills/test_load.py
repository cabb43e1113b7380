"""The server answers every request while the champion and the online store change."""

import threading
import time
from collections import Counter

import httpx
import polars as pl
import psutil
import pytest
import support

pytestmark = pytest.mark.drill
DURATION_SECONDS = 600
CLIENT_COUNT = 2


def test_sustained_load_across_promotions_a_rollback_and_a_materialization(project):
    port, stop_event = support.find_free_port(), threading.Event()
    response_counts, memory_samples_mb = Counter(), []
    candidates = pl.read_csv(support.list_day_files(project)[-1]).drop("true_probability")

    def send_requests():
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30) as client:
            while not stop_event.is_set():
                body = {"candidates": candidates.sample(100).to_dicts()}
                try:
                    response = client.post("/rank", json=body).raise_for_status()
                    response_counts[response.json()["version"]] += 1
                except httpx.HTTPError as error:
                    response_counts[f"failed: {error!r}"] += 1

    def train_on_new_day():
        support.set_param(project, "logs.simulate.days", 6)
        support.run_command(project, "dvc", "repro", "materialize", "compare")

    operations = [
        lambda: support.run_command(project, "fibinet", "promote", "lr"),
        train_on_new_day,
        lambda: support.run_command(project, "fibinet", "promote", "fm"),
        lambda: support.run_command(project, "fibinet", "rollback"),
        stop_event.set,
    ]
    with support.start_process(project, "fibinet", "serve", "--port", port) as server:
        support.wait_until(lambda: support.is_listening(port))
        clients = [threading.Thread(target=send_requests, daemon=True) for _ in range(CLIENT_COUNT)]
        start_time = time.monotonic()
        for client in clients:
            client.start()
        for number, operation in enumerate(operations, 1):
            scheduled_time = start_time + DURATION_SECONDS * number / len(operations)
            time.sleep(max(0, scheduled_time - time.monotonic()))
            memory_samples_mb.append(psutil.Process(server.pid).memory_info().rss >> 20)
            operation()
        for client in clients:
            client.join()

    print(f"Responses by version: {dict(response_counts)}. Memory in MB: {memory_samples_mb}.")
    assert [version.split("-")[0] for version in response_counts] == ["fm", "lr", "fm"]
    assert memory_samples_mb[-1] < 1.1 * memory_samples_mb[0]
