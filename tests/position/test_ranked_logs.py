"""The pipeline on simulated logs of a production ranker; a small `benchmarks/position.py`."""

import feature_projects
import numpy as np
import polars as pl
import pytest
import support

from fibinet import metrics
from fibinet.artifacts.training_run import TrainingRun
from fibinet.config.params import SimulationConfig
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.evaluation.leaderboard import format_leaderboard, read_leaderboard
from fibinet.evaluation.request_metrics import compute_ndcgs
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.quarantine import record_validation
from fibinet.promotion import champion_comparison
from fibinet.promotion.champion_comparison import ChampionComparison
from fibinet.promotion.smoke_test import ModelScores
from fibinet.serving.requests import RequestParser
from fibinet.simulation.ranked_logs import RELEVANCE, RankedLogSimulator

SIMULATOR = RankedLogSimulator(SimulationConfig(rows_per_day=8000, users=10, ads=40))
DAYS = {f"day_{day}": SIMULATOR.simulate_day(day) for day in range(5)}
TEST_ROWS = DAYS["day_4"]
FIELDS = {"site": "categorical", "ad_id": "categorical"}
TRAINING = {"epochs": 3, "batch_size": 512, "table_learning_rate": 0.2, "checks_per_epoch": 1}


def train_project(directory, **schema):
    schema = {"time": "time", "fields": FIELDS, "history": {}} | schema
    project = feature_projects.create_project(directory, **schema)
    project = support.set_param(project, "training", TRAINING)
    feature_projects.deliver_files(project, **DAYS)
    record_validation(project, Partitions.open(project.partitions_directory), [])
    return support.run_stages(project, "dataset", "train")


def score_requests(project, requests):
    requests.write_csv(path := project.root / "requests.csv")
    return support.predict_probabilities(project, path, "lr")


@pytest.fixture(scope="module")
def debiased(tmp_path_factory):
    keys = {"position": "position", "request": "request_id", "baseline_score": RELEVANCE}
    return support.run_stages(train_project(tmp_path_factory.mktemp("debiased"), **keys), "compare")


@pytest.fixture(scope="module")
def confounded(tmp_path_factory):
    return train_project(tmp_path_factory.mktemp("confounded"))


def test_it_ranks_by_relevance_better_than_a_model_that_ignores_the_position(debiased, confounded):
    def compute_ndcg(project):
        scores = score_requests(project, TEST_ROWS.select("time", *FIELDS))
        requests = np.arange(len(scores)) // SIMULATOR.list_length
        return compute_ndcgs(TEST_ROWS[RELEVANCE].to_numpy(), scores, requests).mean()

    assert compute_ndcg(debiased) > compute_ndcg(confounded) + 0.003


def test_the_reported_auc_is_that_of_requests_without_a_position(debiased):
    scores = score_requests(debiased, TEST_ROWS.select("time", *FIELDS))
    served_auc = metrics.compute_auc(TEST_ROWS["click"].to_numpy(), scores)
    assert read_leaderboard(debiased).models["lr"].auc == pytest.approx(served_auc, abs=1e-4)


def test_a_request_may_send_the_columns_that_ranking_ignores(debiased):
    bundle = TrainingRun.open(debiased, "lr").bundle
    parser = RequestParser(bundle.schema, bundle.encoder.fields, [])
    context = {"site": 1, "time": "2025-03-06T10:00:00Z"}
    extended = parser.parse(
        context | {"request_id": 7}, [{"ad_id": 1, "position": 3, RELEVANCE: 1}]
    )
    assert extended.equals(parser.parse(context, [{"ad_id": 1}]))


def test_a_better_baseline_is_reported_and_does_not_win(debiased):
    leaderboard = read_leaderboard(debiased)
    assert (leaderboard.winner, list(leaderboard.models)) == ("lr", ["lr"])
    assert leaderboard.baseline.metrics["request_ndcg"] > leaderboard.models["lr"].request_ndcg
    assert leaderboard.baseline.minus_winner["auc"][0] > 0
    assert "relevance (baseline)" in format_leaderboard(leaderboard)
    assert "relevance (baseline)" in debiased.model_report_path.read_text()


def test_a_champion_with_the_position_as_a_field_is_scored_at_the_first_position(
    debiased, tmp_path
):
    history = {"slot": {"keys": ["ad_id", "slot"]}}
    fields = FIELDS | {"slot": {"kind": "categorical", "column": "position"}}
    old_project = train_project(tmp_path / "old", fields=fields, history=history)
    expected = score_requests(old_project, TEST_ROWS.with_columns(position=pl.lit(1)))
    project = support.copy_project(debiased, tmp_path / "new")

    comparison = ChampionComparison.create(
        project,
        EncodedDataset(project.dataset_directory),
        TrainingRun.open(old_project, "lr").bundle,
    )

    assert metrics.sigmoid(comparison.scores.logits) == pytest.approx(expected, abs=1e-6)
    assert "schema.position" in comparison.note


@pytest.mark.parametrize("sign", [1, -1])
def test_a_champion_that_ignores_the_position_is_compared_within_positions(
    debiased, confounded, tmp_path, monkeypatch, sign
):
    project = support.copy_project(debiased, tmp_path / "project")
    champion, challenger = (TrainingRun.open(p, "lr") for p in (confounded, project))
    logits = challenger.load_logits("test")
    scores = ModelScores(logits.mean() + sign * (logits - logits.mean()))
    monkeypatch.setattr(champion_comparison, "run_smoke_test", lambda *_: scores)
    dataset = EncodedDataset(project.dataset_directory)

    comparison = ChampionComparison.create(project, dataset, champion.bundle)

    assert champion.metrics["log_loss"] < challenger.metrics["log_loss"]
    decision = comparison.evaluate_challenger(challenger.bundle)
    assert decision.promote == (sign == 1), decision.reason
