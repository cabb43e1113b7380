"""Test AUC and log loss with a preset's defaults, as the mean and standard deviation over seeds.

    python benchmarks/accuracy.py DIR --preset kuairand --logs PATH [--seeds 3]

Other options are passed to `fibinet init`. DIR is the project; an interrupted run resumes in it.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from fibinet.config.loading import edit_yaml
from fibinet.console import format_table
from fibinet.project import Project

_METRICS = ["validation_log_loss", "auc", "log_loss"]


def evaluate_seed(project: Project, seed: int, training: dict[str, Any]) -> dict[str, Any]:
    """Return each model's metrics, and the winner's, from a cached or a new leaderboard."""
    path = project.root / f"leaderboard-{'-'.join(map(str, [seed, *training.values()]))}.json"
    if not path.exists():
        with edit_yaml(project.params_path) as params:
            params["training"] = {"seed": seed} | training
        command, environment = ["dvc", "repro", "compare"], project.get_environment()
        subprocess.run(command, cwd=project.root, env=environment, stdout=sys.stderr, check=True)
        project.leaderboard_path.copy(path)
    leaderboard = json.loads(path.read_text())
    return leaderboard["models"] | {"the winner": leaderboard["models"][leaderboard["winner"]]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--training", type=json.loads, default={}, help="Settings, as JSON.")
    options, init_options = parser.parse_known_args()
    project = Project(options.directory.resolve())
    if not project.root.exists():
        command = ["fibinet", "init", str(project.root), *init_options]
        subprocess.run(command, env=project.get_environment(), check=True)
    results = [evaluate_seed(project, seed, options.training) for seed in range(options.seeds)]

    def format_cell(name: str, metric: str) -> str:
        values = [result[name][metric] for result in results if name in result]
        return f"{statistics.mean(values):.4f} ± {statistics.pstdev(values):.4f}"

    rows = [[name, *(format_cell(name, metric) for metric in _METRICS)] for name in results[0]]
    print(format_table(["model", *_METRICS], rows))


if __name__ == "__main__":
    main()
