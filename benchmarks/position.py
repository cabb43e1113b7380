"""Ranking quality on simulated logs with position bias, for three ways to treat the position.

    python benchmarks/position.py DIR [--seeds 3] [--models fibinet]

DIR receives one project for each scenario, seed and treatment; an interrupted run resumes in it.
"""

import argparse
import contextlib
import io
import json
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from fibinet import metrics
from fibinet.artifacts.training_run import TrainingRun
from fibinet.cli import stages
from fibinet.config.loading import edit_yaml
from fibinet.config.params import SimulationConfig
from fibinet.console import format_table
from fibinet.evaluation.leaderboard import read_leaderboard
from fibinet.evaluation.request_metrics import compute_ndcgs
from fibinet.project import Project
from fibinet.scaffold.creation import create_project, read_preset_schema, render_params
from fibinet.serving.predict import predict_file
from fibinet.simulation.ranked_logs import RELEVANCE, RankedLogSimulator

_SIMULATION = SimulationConfig(days=8, rows_per_day=16_000, users=1000, ads=200)
_FIELDS = dict.fromkeys(["user_id", "segment", "site", "ad_id", "category"], "categorical")
_SCHEMA = {
    "label": "click",
    "time": "time",
    "user": "user_id",
    "item": "ad_id",
    "request": "request_id",
    "baseline_score": "production_score",
    "fields": _FIELDS,
}
_TREATMENTS: dict[str, dict[str, Any]] = {
    "separate": {"position": "position"},
    "ignored": {},
    "constant": {"fields": _FIELDS | {"position": "categorical"}},
}
_SCENARIOS: dict[str, dict[str, Any]] = {
    "multiplicative": {},
    "additive": {"bias": "additive"},
    "unbiased-ranker": {"ranker_error": 0},
}
_METRICS = ["relevance_ndcg", "reported_auc", "served_auc", "calibration"]


def evaluate_treatment(
    directory: Path, simulator: RankedLogSimulator, schema: dict[str, Any], models: list[str]
) -> dict[str, float]:
    """Train on the simulated days, and score the test day as requests with the winner."""
    result_path = directory / "result.json"
    if result_path.exists():
        return dict(json.loads(result_path.read_text()))
    days = [simulator.simulate_day(day) for day in range(simulator.simulation.days)]
    if not directory.exists():
        create_project(directory, render_params(read_preset_schema("demo"), None, False, models))
    project = Project(directory)
    with edit_yaml(project.params_path) as params:
        params.update(schema=schema, training={"seed": simulator.simulation.seed})
    project.data_directory.mkdir(exist_ok=True)
    for day, rows in enumerate(days):
        rows.write_csv(project.data_directory / f"day_{day}.csv")
    with contextlib.chdir(directory):
        for stage in ("collect", "ingest", "validate", "features", "dataset"):
            getattr(stages, f"run_{stage}")()
        for name in models:
            stages.run_train(name)
        stages.run_compare()

    leaderboard, test_rows = read_leaderboard(project), days[-1]
    assert leaderboard.models[leaderboard.winner].test_rows == len(test_rows)
    requests_path, output = directory / "requests.csv", io.BytesIO()
    requests = test_rows.select("time", *_FIELDS)
    if "position" in schema["fields"]:
        requests = requests.with_columns(position=1)
    requests.write_csv(requests_path)
    bundle = TrainingRun.open(project, leaderboard.winner).bundle
    predict_file(project, bundle, requests_path, output)
    logits = metrics.convert_to_logits(pl.read_csv(output.getvalue())["probability"].to_numpy())
    served = metrics.compute_metrics(test_rows["click"].to_numpy(), logits)
    request_ids = test_rows["request_id"].rank("dense").cast(pl.Int64).to_numpy() - 1
    ndcgs = compute_ndcgs(test_rows[RELEVANCE].to_numpy(), logits, request_ids)
    result = {
        "relevance_ndcg": float(ndcgs.mean()),
        "reported_auc": leaderboard.models[leaderboard.winner].auc,
        "served_auc": served["auc"],
        "calibration": served["calibration"],
    }
    result_path.write_text(json.dumps(result))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", type=lambda text: text.split(","), default=["fibinet"])
    options = parser.parse_args()
    rows = []
    for scenario, settings in _SCENARIOS.items():
        for treatment, keys in _TREATMENTS.items():
            results = [
                evaluate_treatment(
                    options.directory.resolve() / f"{scenario}-{treatment}-{seed}",
                    RankedLogSimulator(replace(_SIMULATION, seed=seed), **settings),
                    _SCHEMA | keys,
                    options.models,
                )
                for seed in range(options.seeds)
            ]
            means = [f"{statistics.mean(r[key] for r in results):.4f}" for key in _METRICS]
            by_seed = " ".join(f"{result['relevance_ndcg']:.4f}" for result in results)
            rows.append([scenario, treatment, *means, by_seed])
    print(format_table(["scenario", "position", *_METRICS, "relevance_ndcg by seed"], rows))


if __name__ == "__main__":
    main()
