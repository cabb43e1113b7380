"""Kills, a full disk and an S3 outage. The champion must always load, and the next run succeed."""

import contextlib
import itertools
import multiprocessing
import os
import random
import select
import signal
import socket
import socketserver
import subprocess
import threading
import time
from functools import partial

import psutil
import pytest
import support

from fibinet.artifacts.scorer import Scorer
from fibinet.artifacts.training_run import TrainingRun
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.errors import TransientError
from fibinet.registry.model_registry import Registry

pytestmark = pytest.mark.drill
KILL_COUNT = 50
START_NIGHTLY_RUN = ("prefect", "deployment", "run", "train-fibinet/nightly")


def add_simulated_day(project):
    return support.set_param(project, "logs.simulate.days", support.SMALL_DEMO["days"] + 1)


def score_with_champion(project, rows):
    champion = Registry.from_project(project).load_champion()
    return Scorer(champion, project.root, project.params.training)(rows)


def kill_process_tree(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def is_open_in_descendant(pid, path):
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(pid).children(recursive=True)
        return any(file.path == str(path) for child in children for file in child.open_files())
    return False


def run_night(project, kill_after_seconds=None):
    """Run all stages in a child process, and return its exit code.

    The child starts with its libraries imported, so that a kill interrupts a stage's own work.
    """
    context = multiprocessing.get_context("forkserver")
    stage_modules = [f"fibinet.stages.{stage}" for stage in support.ALL_STAGES]
    context.set_forkserver_preload([*stage_modules, "feast", "great_expectations", "torch"])
    process = context.Process(target=support.run_stages, args=[project])
    process.start()
    process.join(kill_after_seconds)
    if process.is_alive():
        kill_process_tree(process.pid)
    process.join()
    return process.exitcode


def test_kills_at_random_times(finished, tmp_path):
    rng, test_rows = random.Random(0), EncodedDataset(finished.dataset_directory).load_rows("test")
    directories = (tmp_path / str(index) for index in itertools.count())

    def prepare_night():
        return add_simulated_day(support.copy_project(finished, next(directories)))

    assert run_night(prepare_night()) == 0  # The first run also starts the fork server.
    uninterrupted_project, start_time = prepare_night(), time.monotonic()
    assert run_night(uninterrupted_project) == 0
    night_seconds = time.monotonic() - start_time
    old_version = support.get_champion_version(finished)
    new_version = support.get_champion_version(uninterrupted_project)

    kill_count = 0
    while kill_count < KILL_COUNT:
        project = prepare_night()
        if run_night(project, rng.uniform(0, night_seconds)) == -signal.SIGKILL:
            kill_count += 1
        assert support.get_champion_version(project) in (old_version, new_version)
        if support.get_champion_version(project) == old_version:
            assert score_with_champion(project, test_rows).std() > 0
        assert run_night(project) == 0
        assert support.get_champion_version(project) == new_version


def test_dvc_killed_in_each_stage_and_two_concurrent_runs(tmp_path):
    project = support.create_test_project(tmp_path / "project", models=["fm"])
    support.run_command(project, "dvc", "repro")
    old_version = support.get_champion_version(project)
    project = add_simulated_day(project)

    for stage in support.ALL_STAGES:
        lock_path = project.get_lock_path("train-fm" if stage == "train" else stage)
        with support.start_process(project, "dvc", "repro") as process:
            support.wait_until(partial(is_open_in_descendant, process.pid, lock_path), pause=0.005)
            kill_process_tree(process.pid)
        assert support.get_champion_version(project) == old_version

    with (
        support.start_process(project, "dvc", "repro") as first_process,
        support.start_process(project, "dvc", "repro") as second_process,
    ):
        for process in (first_process, second_process):
            if process.wait():
                assert "busy" in process.log.read_text() or "lock" in process.log.read_text()
    support.run_command(project, "dvc", "repro")
    assert len(Registry.from_project(project).list_events()) == 2
    assert support.get_champion_version(project) == TrainingRun.open(project, "fm").bundle.version


@pytest.fixture
def small_disk(tmp_path):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", mount_point]).returncode:
        pytest.skip("Mounting a tmpfs needs root.")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def test_full_disk(finished, small_disk):
    project, filler_path = (
        support.copy_project(finished, small_disk / "project"),
        small_disk / "fill",
    )
    support.run_command(project, "dvc", "repro")
    old_version = support.get_champion_version(project)
    project = add_simulated_day(project)

    for free_bytes in (50_000, 500_000, 1_000_000, 1_500_000):
        filler_path.write_bytes(b"")
        filler_path.write_bytes(bytes(psutil.disk_usage(small_disk).free - free_bytes))
        assert "No space" in support.run_command(project, "dvc", "repro", ok=False).output
        assert support.get_champion_version(project) == old_version

    filler_path.unlink()
    support.run_command(project, "dvc", "repro")
    assert support.get_champion_version(project) != old_version


class LimitedProxyHandler(socketserver.BaseRequestHandler):
    """Forwards to `server.upstream_address` until clients have sent `server.remaining_bytes`."""

    def handle(self):
        upstream = socket.create_connection(self.server.upstream_address)
        with upstream, contextlib.suppress(OSError):
            while self.server.remaining_bytes > 0:
                for sender in select.select([self.request, upstream], [], [], 0.1)[0]:
                    if not (data := sender.recv(8192)):
                        return
                    if sender is upstream:
                        self.request.sendall(data)
                    else:
                        self.server.remaining_bytes -= len(data)
                        upstream.sendall(data)


def test_s3_outage_during_a_push_and_during_a_promotion(tmp_path, s3):
    project = support.create_test_project(
        tmp_path / "project", promotion={"registry": "s3://bucket/models"}
    )
    support.run_command(project, "dvc", "remote", "add", "-d", "store", "s3://bucket/dvc")
    support.run_command(project, "dvc", "repro")
    old_version = support.get_champion_version(project)
    support.run_command(add_simulated_day(project), "dvc", "repro", "compare")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), LimitedProxyHandler) as proxy:
        proxy.upstream_address = "127.0.0.1", int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_address[1]}"}
        proxy.remaining_bytes = 900_000
        support.run_command(project, "dvc", "push", ok=False, env=env)
        proxy.remaining_bytes = 30_000
        result = support.run_command(project, "fibinet", "promote", ok=False, env=env)
        proxy.shutdown()
    assert result.returncode == TransientError.exit_code
    assert support.get_champion_version(project) == old_version

    support.run_command(project, "dvc", "repro")
    support.run_command(project, "dvc", "push")
    assert support.get_champion_version(project) != old_version
    assert "in sync" in support.run_command(project, "dvc", "status", "--cloud").output


def test_run_of_a_killed_worker_is_marked_crashed_and_the_next_run_starts(tmp_path):
    project = support.create_test_project(tmp_path / "project", models=["lr"])
    with support.start_prefect(project, "--pools", "cpu") as prefect:
        support.run_command(project, *START_NIGHTLY_RUN, env=prefect.env)
        support.wait_until(lambda: prefect.find("task_runs", name="ingest"))
        # Suspend `fibinet up`, which would otherwise stop the server when the worker exits.
        prefect.process.send_signal(signal.SIGSTOP)
        for child in psutil.Process(prefect.process.pid).children():
            if "worker" in child.cmdline():
                kill_process_tree(child.pid)
        with support.start_process(project, "fibinet", "up", env=prefect.env):
            support.wait_until(lambda: prefect.find("flow_runs", state_type="CRASHED"), 330)
            prefect.run()
        prefect.process.send_signal(signal.SIGCONT)
    assert support.get_champion_version(project).startswith("lr-")


def test_run_killed_with_its_server_is_marked_crashed_at_the_next_start(tmp_path):
    project = support.create_test_project(tmp_path / "project", models=["lr"])
    with support.start_prefect(project, "--pools", "cpu") as prefect:
        support.run_command(project, *START_NIGHTLY_RUN, env=prefect.env)
        support.wait_until(lambda: prefect.find("flow_runs", state_type="RUNNING"))
        kill_process_tree(prefect.process.pid)
    with support.start_prefect(project, "--pools", "cpu") as prefect:
        assert prefect.find("flow_runs", state_type="CRASHED")
