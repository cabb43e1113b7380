"""The flows on a real Prefect server, with real workers."""

import contextlib
import json
import time

import polars as pl
import pytest
import support

from fibinet.config.loading import edit_yaml
from fibinet.flows.heartbeat import HEARTBEAT_TIMEOUT_SECONDS


def test_a_run_completes_and_a_run_on_broken_logs_fails_and_keeps_the_champion(tmp_path, webhook):
    project = support.create_test_project(tmp_path / "project")
    support.set_param(project, "models.deepfm", {"training": {"learning_rate": 1e6}})
    webhook_url = f"http://127.0.0.1:{support.find_free_port()}/hook"  # Only the proxy listens.
    environment = {"FIBINET_WEBHOOK": webhook_url, "http_proxy": webhook.url}
    with support.start_prefect(
        project, env=environment | {"no_proxy": "", "NO_PROXY": ""}
    ) as prefect:
        (deployment,) = prefect.find("deployments", name="nightly")
        assert deployment["schedules"][0]["schedule"]["cron"] == "0 3 * * *"

        assert "Completed" in prefect.run().output
        champion = support.get_champion_version(project)
        tasks = sorted(prefect.find("task_runs"), key=lambda task: task["start_time"])
        task_names = [task["name"] for task in tasks]
        assert set(task_names) >= {*support.ALL_STAGES, "train@lr", "train@fm"}
        assert task_names.index("materialize") < task_names.index("dataset")
        pools = {run["work_pool_name"] for run in prefect.find("flow_runs", state_type="COMPLETED")}
        assert pools == {"cpu", "gpu"}
        artifacts = {artifact["key"]: artifact for artifact in prefect.find("artifacts")}
        assert "Passed" in artifacts["data-quality"]["data"]
        assert {"lr", "fm"} <= {
            row["model"] for row in json.loads(artifacts["leaderboard"]["data"])
        }
        assert "deepfm failed" in artifacts["leaderboard"]["description"]
        assert champion in artifacts["decision"]["data"]
        log_text = "\n".join(log["message"] for log in prefect.find("logs"))
        assert champion in log_text
        assert not any(hint in log_text for hint in ("git add", "dvc push", "autostage"))

        last_day = support.list_day_files(project)[-1].read_text()
        (path := project.data_directory / "new.csv").write_text(
            last_day.replace("-03-05", "-03-06")
        )
        label = pl.when(pl.int_range(pl.len()) % 3 == 0).then(pl.lit("<!channel>"))
        support.rewrite_csv(path, label.otherwise(pl.col("click").cast(str)).alias("click"))
        assert "Failed" in prefect.run(ok=False).output
        assert support.get_champion_version(project) == champion
        assert all(task["run_count"] == 1 for task in prefect.find("task_runs"))
        support.wait_until(lambda: webhook.messages[-1]["event"] == "failed")
        assert not any("Traceback" in log["message"] for log in prefect.find("logs"))
        assert "quarantine" in {artifact["key"] for artifact in prefect.find("artifacts")}
        events = [message["event"] for message in webhook.messages]
        assert events == ["promoted", "quarantined", "failed"]
        assert not any("<!channel>" in message["text"] for message in webhook.messages)
    assert not support.is_listening(prefect.port)


@pytest.mark.drill
def test_a_gpu_worker_may_share_only_the_remote_and_its_absence_fails_the_run(tmp_path, s3):
    project, clone = (support.create_test_project(tmp_path / name, models=["lr"]) for name in "ab")
    for directory in (project, clone):
        support.run_command(directory, "dvc", "remote", "add", "-d", "store", "s3://bucket/dvc")
    support.set_param(project, "training.seed", 7)
    with support.start_prefect(project, "--pools", "cpu") as prefect:
        prefect.run("worker_minutes=0.02", "as_of=2025-03-04", ok=False)
        (failed_run,) = prefect.find("flow_runs", state_type="FAILED")
        assert "No worker of the gpu pool" in failed_run["state"]["message"]
        with support.start_process(clone, "fibinet", "up", "--pools", "gpu", env=prefect.env):
            prefect.run("as_of=2025-03-04")
            assert support.run_command(project, "fibinet", "history", "--json").stdout == "[]\n"
            prefect.run("start=2025-03-04", "end=2025-03-04", "publish=true", name="backfill")
    assert "2025-03-04" in support.read_report(project, "leaderboard.json")["split"]
    assert support.get_champion_version(project).startswith("lr-")
    assert clone.params.training.seed == 0
    assert "up to date" in support.run_command(project, "dvc", "status", "train@lr").output
    assert "in sync" in support.run_command(project, "dvc", "status", "--cloud").output


@contextlib.contextmanager
def start_separate_server(prefect, **settings):
    command = ["prefect", "server", "start", "--host", "127.0.0.1", "--port", prefect.port]
    with support.start_process(prefect.project, *command, env=prefect.env | settings):
        support.wait_until(lambda: support.is_listening(prefect.port), 240)
        yield


def deploy_project(prefect):
    with support.start_process(prefect.project, "fibinet", "up", env=prefect.env) as process:
        support.wait_until(lambda: "Ready at" in process.log.read_text() or process.poll(), 240)
        assert process.poll() is None


@pytest.mark.drill
def test_a_long_run_on_plain_workers_survives_a_server_restart(tmp_path):
    project = support.create_test_project(tmp_path / "project", models=["lr"])
    with edit_yaml(project.deployments_path) as config:
        config["deployments"][0]["concurrency_limit"] = 1  # As earlier releases wrote it.
    with edit_yaml(project.root / "dvc.yaml") as pipeline:
        stage = pipeline["stages"]["train"]["do"]
        stage["cmd"] = f"touch started; until [ -f resume ]; do sleep 1; done; {stage['cmd']}"
    prefect = support.PrefectServer(project)

    def start_worker(pool):
        command = ["prefect", "worker", "start", "--pool", pool]
        return support.start_process(project, *command, env=prefect.env)

    def list_run_states():
        return [run["state_type"] for run in prefect.find("flow_runs") if run["start_time"]]

    with contextlib.ExitStack() as workers:
        with start_separate_server(prefect):
            deploy_project(prefect)
            for pool in ("cpu", "gpu"):
                workers.enter_context(start_worker(pool))
            command = ["prefect", "deployment", "run", "train-fibinet/nightly"]
            support.run_command(project, *command, env=prefect.env)
            support.wait_until((project.root / "started").exists, 600)
        with start_separate_server(prefect):
            # Longer than the heartbeat timeout, and than the 225 s between renewals of a lease.
            deadline = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS + 50
            while time.monotonic() < deadline:
                assert list_run_states() == ["RUNNING", "RUNNING"]
                time.sleep(5)
            (project.root / "resume").touch()
            support.wait_until(lambda: "RUNNING" not in list_run_states(), 600, 2)
            assert list_run_states() == ["COMPLETED", "COMPLETED"]
    assert support.get_champion_version(project).startswith("lr-")


@pytest.mark.drill
def test_a_server_refuses_a_second_project_and_wrong_credentials_in_one_line(tmp_path):
    owner, second = (support.create_test_project(tmp_path / name, models=["lr"]) for name in "ab")
    prefect = support.PrefectServer(owner)

    def get_error(project, *options, **settings):
        command = ["fibinet", "up", *options]
        result = support.run_command(project, *command, ok=False, env=prefect.env | settings)
        (line,) = result.output.splitlines()
        return line

    assert "PREFECT_API_URL" in get_error(owner)  # No server is listening yet.
    prefect.env["PREFECT_API_AUTH_STRING"] = "test:password"
    with start_separate_server(prefect, PREFECT_SERVER_API_AUTH_STRING="test:password"):
        assert "401" in get_error(owner, PREFECT_API_AUTH_STRING="test:misspelled")
        deploy_project(prefect)
        assert str(owner.root) in get_error(second)
        assert "DVC remote" in get_error(second, "--pools", "gpu")
        deploy_project(prefect)


@pytest.mark.drill
def test_training_proceeds_while_the_online_store_is_down(tmp_path, redis_server):
    project = support.create_test_project(tmp_path / "project", models=["lr"])
    redis_server.serve(project)
    redis_server.stop()
    with support.start_prefect(project) as prefect:
        command = ["prefect", "deployment", "run", "train-fibinet/nightly"]
        support.run_command(project, *command, env=prefect.env)
        support.wait_until(project.get_run_directory("lr").exists, 900, 1)
        redis_server.start()
        support.wait_until(
            lambda: len(prefect.find("flow_runs", state_type="COMPLETED")) == 2, 600, 2
        )
    assert support.get_champion_version(project).startswith("lr-")
