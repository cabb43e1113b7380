"""Runs commands in simulated projects, and measures their time and memory."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from fibinet.config.loading import edit_yaml
from fibinet.project import Project
from fibinet.scaffold.creation import create_project, read_preset_schema, render_params

DATA_STAGES = ["collect", "ingest", "validate", "features", "dataset"]
_SAMPLE_INTERVAL_SECONDS = 0.1


class ResourceUsage(NamedTuple):
    """A command's wall-clock time, and its process tree's peak memory without mapped files."""

    seconds: float
    gigabytes: float


def create_simulated_project(
    directory: Path, models: list[str], memory_gb: float = 4, **simulation: Any
) -> Project:
    """Create a project that trains for one epoch, or update the one in `directory`."""
    if not directory.exists():
        schema = read_preset_schema(simulation.get("format", "demo"))
        create_project(directory, render_params(schema, None, False, models))
    with edit_yaml(directory / "params.yaml") as params:
        params["logs"]["simulate"], params["training"]["epochs"] = simulation, 1
        params["resources"] = {"memory_gb": memory_gb}
    return Project(directory.resolve())


def measure_command(project: Project, *command: object) -> ResourceUsage:
    """Run `command` in the project. If it fails, exit with its error output."""
    with tempfile.TemporaryFile("w+") as error_output:
        start_time, peak_bytes = time.perf_counter(), 0
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=project.root,
            env=project.get_environment(),
            stdout=subprocess.DEVNULL,
            stderr=error_output,
        )
        while process.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                parent = psutil.Process(process.pid)
                usages = [p.memory_info() for p in (parent, *parent.children(recursive=True))]
                peak_bytes = max(peak_bytes, sum(usage.rss - usage.shared for usage in usages))
                process.wait(_SAMPLE_INTERVAL_SECONDS)
        if process.returncode:
            error_output.seek(0)
            sys.exit(error_output.read()[-3000:])
    return ResourceUsage(time.perf_counter() - start_time, peak_bytes / 1e9)


def measure_disk_gigabytes(directory: Path) -> float:
    """Return the size of all files under `directory`, counting hard links once."""
    stats = (path.stat() for path in directory.rglob("*") if path.is_file())
    return sum({stat.st_ino: stat.st_size for stat in stats}.values()) / 1e9
