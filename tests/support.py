"""Builds small projects, and runs their stages in this process or as a user would."""

import contextlib
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import httpx
import numpy as np
import polars as pl
import pytest
from ruamel.yaml import YAML

from fibinet.artifacts.training_run import TrainingRun
from fibinet.cli import stages
from fibinet.config.loading import edit_yaml
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.project import Project
from fibinet.registry.model_registry import Registry
from fibinet.scaffold.creation import create_project, read_preset_schema, render_params
from fibinet.serving.predict import predict_file

CHECKOUT = Path(__file__).parents[1]
PUBLIC_DATA = CHECKOUT.parent / "shared" / "data"
requires_public_data = pytest.mark.skipif(
    not PUBLIC_DATA.exists(), reason="The public data samples are not available."
)

SMALL_DEMO = {"days": 5, "rows_per_day": 3000, "users": 300, "ads": 60}
DATA_STAGES = ("collect", "ingest", "validate", "features", "dataset")
ALL_STAGES = (*DATA_STAGES[:-1], "materialize", "dataset", "train", "compare", "promote")


def create_test_project(directory, preset="demo", logs=None, models=("lr", "fm"), **sections):
    """Create a small project. `sections` replace those of params.yaml."""
    simulated = preset == "demo" and not logs and "schema" not in sections
    text = render_params(read_preset_schema(preset), logs and str(logs), simulated, list(models))
    project = create_project(directory, text)
    with edit_yaml(directory / "params.yaml") as params:
        params["training"] = {"epochs": 4, "precision": "float32"}
        if simulated:
            params["logs"]["simulate"] = dict(SMALL_DEMO)
        params.update(sections)
    project.data_directory.mkdir()
    return project


def set_param(project, key_path, value):
    """Set the dotted `key_path` in params.yaml, and return the reloaded project."""
    with edit_yaml(project.root / "params.yaml") as params:
        *parents, last = key_path.split(".")
        for parent in parents:
            params = params.setdefault(parent, {})
        params[last] = value
    return Project(project.root)


def copy_project(project, directory):
    shutil.copytree(project.root, directory, symlinks=True)
    return Project(directory)


def run_stages(project, *names):
    with contextlib.chdir(project.root):
        for name in names or ALL_STAGES:
            if name == "train":
                for model in Project(project.root).params.models:
                    stages.run_train(model, keep_going=True)
            else:
                getattr(stages, f"run_{name}")()
    return Project(project.root)


def build_dataset(project):
    return EncodedDataset(run_stages(project, *DATA_STAGES).dataset_directory)


def run_command(project, *command, ok=True, env=(), timeout=600):
    environment = project.get_environment() | dict(env)
    result = subprocess.run(
        list(map(str, command)), cwd=project.root, env=environment, timeout=timeout,
        capture_output=True, text=True, check=False,
    )  # fmt: skip
    result.output = result.stdout + result.stderr
    assert (result.returncode == 0) == ok, result.output
    assert "Traceback" not in result.output, result.output
    return result


def predict_probabilities(project, path, model=None):
    bundle = (
        TrainingRun.open(project, model).bundle
        if model
        else Registry.from_project(project).load_champion()
    )
    predict_file(project, bundle, path, output := io.BytesIO())
    return pl.read_csv(output.getvalue())["probability"].to_numpy()


def read_report(project, name):
    return json.loads((project.reports_directory / name).read_text())


def get_champion_version(project):
    return Registry.from_project(project).load_champion().version


def list_day_files(project):
    return sorted(project.data_directory.glob("clicks_*.csv"))


def rewrite_csv(path, *expressions):
    pl.read_csv(path).with_columns(*expressions).write_csv(path)


def simulate_flat_day(day, rows=1500, seed=0):
    """Return a day of simulated logs for `FLAT_SCHEMA`."""
    rng = np.random.default_rng([seed, day])
    ad = (40 * rng.random(rows) ** 2).astype(int)
    return pl.DataFrame(
        {
            "ts": 1_740_787_200_000
            + day * 86_400_000
            + np.sort(rng.integers(86_400_000, size=rows)),
            "user": [f"u{n}" for n in (200 * rng.random(rows) ** 2).astype(int)],
            "ad": ad,
            "site": rng.choice(["news", "mail", "café"], rows, p=[0.6, 0.3, 0.1]),
            "device": rng.choice(["phone", "desktop"], rows, p=[0.7, 0.3]),
            "price": rng.lognormal(2, 0.5, rows).round(2),
            "click": (rng.random(rows) < 0.1 + 0.4 * (ad % 2)).astype(int),
        }
    )


FLAT_SCHEMA = YAML(typ="safe").load("""
label: click
time: {column: ts, format: epoch_ms}
fields: {user: categorical, ad: categorical, site: categorical, device: categorical, price: numeric}
""")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=90, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition timed out."
        time.sleep(pause)
    return result


def is_listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


class RedisServer:
    def __init__(self):
        self.port = find_free_port()
        self.start()

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.port))

    def stop(self):
        self.process.kill()
        self.process.wait()

    def serve(self, project):
        with edit_yaml(project.root / "features" / "feature_store.yaml") as store:
            store["online_store"] = {"type": "redis", "connection_string": f"127.0.0.1:{self.port}"}


@contextlib.contextmanager
def start_process(project, *command, env=()):
    """Start a long-running command, whose output goes to the file `process.log`."""
    log = project.root.parent / f"{command[0]}-{find_free_port()}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), cwd=project.root, env=project.get_environment() | dict(env),
            stdout=output, stderr=output, start_new_session=True,
        )  # fmt: skip
    process.log = log
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(40)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        print(log.read_text()[-6000:])


@contextlib.contextmanager
def start_prefect(project, *options, env=()):
    """`fibinet up`, on a port of its environment."""
    prefect = PrefectServer(project)
    environment = {"PREFECT_HOME": prefect.env["PREFECT_HOME"]} | dict(env)
    with start_process(
        project, "fibinet", "up", "--port", prefect.port, *options, env=environment
    ) as process:
        wait_until(lambda: "Ready at" in process.log.read_text() or process.poll(), 180)
        assert process.poll() is None
        prefect.process = process
        yield prefect


class PrefectServer:
    def __init__(self, project):
        self.project, self.port = project, find_free_port()
        self.url, home = f"http://127.0.0.1:{self.port}/api", str(project.root.parent / "prefect")
        self.env = {"PREFECT_API_URL": self.url, "PREFECT_HOME": home}

    def run(self, *parameters, name="nightly", ok=True):
        command = ["prefect", "deployment", "run", f"train-fibinet/{name}", "--watch"]
        command += ["--watch-interval", "1", *(f"--param={p}" for p in parameters)]
        return run_command(self.project, *command, ok=ok, env=self.env, timeout=3000)

    def find(self, kind, **expected):
        items = (
            httpx.post(f"{self.url}/{kind}/filter", json={}, timeout=30).raise_for_status().json()
        )
        return [item for item in items if expected.items() <= item.items()]
