"""Two real Ray nodes on loopback."""

import re
import tempfile
from contextlib import suppress

import psutil
import pytest
import support

from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.filesystem import read_json

LOGS = support.SMALL_DEMO | {"days": 24}
NODES = """
import signal
from ray.cluster_utils import Cluster

size = {"num_cpus": 1, "object_store_memory": 100_000_000}
cluster = Cluster(True, head_node_args=size | {"include_dashboard": False})
raylet = cluster.add_node(**size).all_processes["raylet"][0].process
print("Ready:", cluster.address, raylet.pid, flush=True)
signal.pause()
"""


@pytest.fixture
def cluster(tmp_path):
    """The head's address, the other node's process, and the environment that they share."""
    project = support.create_test_project(tmp_path / "nodes")
    # Without this file, the head asks metadata servers which cloud it is in.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env = {"HOME": str(tmp_path), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Loopback only.
    support.run_command(project, "ray", "get-auth-token", "--generate", env=env)
    with tempfile.TemporaryDirectory() as short_directory:  # Unix socket paths have a length limit.
        env["RAY_TMPDIR"] = short_directory
        with support.start_process(project, "python", "-c", NODES, env=env) as nodes:
            ready = support.wait_until(
                lambda: re.search(r"Ready: (\S+) (\d+)", nodes.log.read_text()), 40
            )
            yield ready[1], psutil.Process(int(ready[2])), env


def read_partition_files(project):
    files = (p for p in project.partitions_directory.rglob("*") if p.is_file())
    return {path.relative_to(project.root): path.read_bytes() for path in files}


def is_running_job(node):
    with suppress(psutil.NoSuchProcess):
        return any("ray::_run" in "".join(child.cmdline()) for child in node.children())


def test_two_nodes_give_the_same_results_as_one_process_even_if_one_is_killed(cluster, tmp_path):
    address, node, env = cluster
    local = support.create_test_project(tmp_path / "local")
    local = support.run_stages(support.set_param(local, "logs.simulate", LOGS), "collect")
    distributed, interrupted = (
        support.set_param(support.copy_project(local, tmp_path / name), "resources.ray", address)
        for name in ("distributed", "interrupted")
    )
    support.run_stages(local, *support.DATA_STAGES[1:])

    for stage in support.DATA_STAGES[1:]:
        support.run_command(distributed, "fibinet", stage, env=env)
    assert read_partition_files(distributed) == read_partition_files(local)
    assert (
        EncodedDataset(distributed.dataset_directory).metadata
        == EncodedDataset(local.dataset_directory).metadata
    )
    profiles = [sorted(p.profiles_directory.glob("*.json")) for p in (distributed, local)]
    assert list(map(read_json, profiles[0])) == list(map(read_json, profiles[1]))

    with support.start_process(interrupted, "fibinet", "ingest", env=env) as ingest:
        support.wait_until(lambda: is_running_job(node), pause=0.01)
        for process in [node, *node.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert ingest.poll() is None
        assert ingest.wait(180) == 0
    assert read_partition_files(interrupted) == read_partition_files(local)

    (interrupted.data_directory / "clicks_bad.csv").write_text("a,b\n1,2\n")
    assert "clicks_bad.csv" in support.run_command(interrupted, "fibinet", "ingest", env=env).output


def test_an_unreachable_cluster_is_reported(project):
    support.simulate_flat_day(0).write_csv(project.data_directory / "clicks_new.csv")
    project = support.set_param(project, "resources.ray", f"127.0.0.1:{support.find_free_port()}")
    assert (
        "is unreachable"
        in support.run_command(project, "fibinet", "ingest", ok=False, timeout=60).output
    )
