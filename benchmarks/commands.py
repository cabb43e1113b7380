"""The commands' rates as fractions of the training step's and the scorer's, on simulated logs.

    python benchmarks/commands.py DIR [--rows 1000000]

Each command is timed from its start to its exit, on one epoch of logs with Criteo's shape.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import polars as pl
from processes import DATA_STAGES, measure_command
from timing import CRITEO, simulate_long_tailed_rows

from fibinet.artifacts.training_run import TrainingRun
from fibinet.console import format_table, track_progress
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.project import Project
from fibinet.scaffold.creation import create_project, render_params


def create_criteo_shaped_project(directory: Path, row_count: int, models: list[str]) -> Project:
    names = [f"f{i}" for i in range(len(CRITEO))]
    schema = f"schema: {{label: click, fields: {dict.fromkeys(names, 'categorical')}}}\n"
    params = render_params(schema, None, False, models).replace("seed: 0", "epochs: 1")
    project, rows = (
        create_project(directory, params),
        simulate_long_tailed_rows(CRITEO, row_count, np.random.default_rng(0)),
    )
    project.data_directory.mkdir()
    pl.DataFrame(rows.ids, names).with_columns(click=rows.labels).write_csv(
        project.data_directory / "log.csv"
    )
    return project


def time_command(project: Project, *arguments: str) -> tuple[float, float]:
    """Return the command's duration, and the rate of the steps or the scorer within it."""
    script, rate_path = (
        Path(__file__).resolve().with_name("timed_command.py"),
        project.work_directory / "rate",
    )
    seconds = measure_command(project, sys.executable, script, rate_path, *arguments).seconds
    return seconds, float(rate_path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--models", default="fibinet,fibinetpp,deepfm,xdeepfm")
    options = parser.parse_args()
    project, rows = (
        create_criteo_shaped_project(options.directory, options.rows, options.models.split(",")),
        [],
    )
    for stage in DATA_STAGES:
        measure_command(project, "fibinet", stage)
    for name in track_progress(project.params.models, "Timing", "models"):
        train_seconds, step_rate = time_command(project, "train", name)
        predict_seconds, scorer_rate = time_command(
            project, "predict", "data/log.csv", "--model", name
        )
        fractions = (
            TrainingRun.open(project, name).stats.train_rows_per_s / step_rate,
            EncodedDataset(project.dataset_directory).metadata.rows["train"]
            / train_seconds
            / step_rate,
            options.rows / predict_seconds / scorer_rate,
        )
        times = (f"{seconds:.0f} s" for seconds in (train_seconds, predict_seconds))
        rows.append([name, *(f"{fraction:.0%}" for fraction in fractions), *times])
    print(format_table(["model", "training loop", "train", "predict", "train", "predict"], rows))


if __name__ == "__main__":
    main()
