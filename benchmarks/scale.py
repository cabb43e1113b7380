"""Each stage's time, memory and disk on simulated logs, under a memory limit.

    python benchmarks/scale.py DIR --rows 45000000
    python benchmarks/scale.py DIR --rows 10000000 --users 1000000

Without `--users`: one file in Criteo's format, from raw text to a promoted model. With it: 30 days
of the demo's logs, as far as the encoded dataset, and then one day more.
"""

import argparse
from pathlib import Path

from processes import DATA_STAGES, create_simulated_project, measure_command, measure_disk_gigabytes

from fibinet.project import Project
from fibinet.simulation.demo import write_simulated_logs

_DAY_COUNT = 30
_JOIN_PROGRAM = """
from fibinet.process import configure_process
configure_process()
from fibinet.features.retrieval import retrieve_training_set
from fibinet.ingestion.quarantine import load_validated_partitions
from fibinet.project import Project
project = Project.find()
directory = project.get_join_directory(project.dataset_directory)
retrieve_training_set(project, load_validated_partitions(project), directory)
"""
"""Runs only the join of the `dataset` stage."""
_MODEL_STAGES = ["train fibinetpp", "train lr", "compare", "promote"]


def measure_stages(project: Project, stages: list[str], suffix: str = "") -> None:
    assert project.params.logs.simulate
    write_simulated_logs(project.data_directory, project.params.logs.simulate)
    for stage in stages:
        command = (
            ["python", "-c", _JOIN_PROGRAM] if stage == "join" else ["fibinet", *stage.split()]
        )
        disk_before = measure_disk_gigabytes(project.root)
        seconds, memory = measure_command(project, *command)
        disk = measure_disk_gigabytes(project.root) - disk_before
        print(
            f"| {stage}{suffix} | {seconds:.1f} s | {memory:.2f} GB | {disk:.2f} GB |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, required=True)
    parser.add_argument("--users", type=int)
    parser.add_argument("--memory-gb", type=float, default=4)
    options = parser.parse_args()
    if (options.directory / "work").exists():
        parser.error(f"{options.directory} has been used already.")
    project_options = options.directory, ["fibinetpp", "lr"], options.memory_gb
    print("| Stage | Time | Memory | Disk |")
    if options.users:
        stages = [*DATA_STAGES[:-1], "join", "dataset"]
        logs = {"rows_per_day": options.rows // _DAY_COUNT, "users": options.users, "ads": 10_000}
        measure_stages(create_simulated_project(*project_options, days=_DAY_COUNT, **logs), stages)
        measure_stages(
            create_simulated_project(*project_options, days=_DAY_COUNT + 1, **logs),
            stages,
            ", one day more",
        )
    else:
        project = create_simulated_project(
            *project_options, format="criteo", days=1, rows_per_day=options.rows
        )
        measure_stages(project, DATA_STAGES + _MODEL_STAGES)
        print(project.metrics_path.read_text())
        print(project.decision_path.read_text())


if __name__ == "__main__":
    main()
