"""Promotion, rollback and rebuilding in a project."""

import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import support

from fibinet import Ranker, metrics
from fibinet.artifacts.bundle import ModelCodeError
from fibinet.artifacts.training_run import TrainingRun
from fibinet.config.loading import edit_yaml
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.errors import FibinetError
from fibinet.evaluation.leaderboard import read_leaderboard
from fibinet.project import PUBLISH_VARIABLE, Project
from fibinet.promotion.champion_comparison import ChampionComparison
from fibinet.promotion.champion_scoring import score_champion
from fibinet.promotion.decision import read_decision
from fibinet.promotion.workflow import promote_manually, roll_back_champion
from fibinet.registry.model_registry import Registry
from fibinet.stages.rebuild import rebuild_version

CUSTOM_MODEL = """
from torch import nn

from custom_constants import SCALE
from fibinet.model import Embeddings
from fibinet.model.settings import FM


class Custom(nn.Module):
    Settings = FM

    def __init__(self, fields, settings):
        super().__init__()
        self.embeddings = Embeddings(fields, settings)

    def forward(self, batch):
        return SCALE * self.embeddings(batch)[0]
"""


def run_next_night(project):
    day_count = project.params.logs.simulate.days + 1
    return support.run_stages(support.set_param(project, "logs.simulate.days", day_count))


def test_champion_is_the_evaluated_bundle(finished):
    registry = Registry.from_project(finished)
    (event,) = registry.list_events()

    assert registry.load_champion().files == TrainingRun.open(finished, "fm").bundle.files
    assert event.data_version in finished.data_dvc_path.read_text()
    assert event.metrics["auc"] == read_leaderboard(finished).models["fm"].auc
    assert event.training_days == ["2025-03-01", "2025-03-03"]


def test_repeated_run_appends_no_event(project):
    decision = read_decision(support.run_stages(project, "promote"))

    assert (decision.action, decision.is_new) == ("kept", False)
    assert len(Registry.from_project(project).list_events()) == 1


def test_worse_model_is_refused(project):
    first_version = support.get_champion_version(project)

    support.run_stages(support.set_param(project, "models", {"lr": {}}), "compare", "promote")

    decision = read_decision(project)
    assert (decision.action, decision.champion_version) == ("kept", first_version)


def test_better_model_is_promoted(project):
    promote_manually(project, "lr", "")
    project = support.set_param(project, "models", {"fm": {}})

    decision = read_decision(support.run_stages(project, "compare", "promote"))

    assert decision.action == "promoted"
    assert "paired test" in decision.reason


def test_rollback_requires_an_earlier_champion(finished):
    with pytest.raises(FibinetError, match="no earlier champion"):
        roll_back_champion(finished, "")


def test_rolled_back_model_is_not_promoted_again_until_there_is_new_data(project):
    first_version = support.get_champion_version(project)
    project = run_next_night(project)
    assert support.read_report(project, "decision.json")["champion_metrics"]["day"] == "2025-03-06"
    assert "at promotion" in project.champions_report_path.read_text()

    roll_back_champion(project, "complaints")

    assert support.get_champion_version(support.run_stages(project, "promote")) == first_version
    assert support.get_champion_version(run_next_night(project)) != first_version


def test_second_rollback_restores_the_online_features_of_an_older_schema(project):
    first_version = support.get_champion_version(project)
    rows = pl.read_csv(support.list_day_files(project)[-1], n_rows=1)
    row = rows.drop("click", "true_probability", project.params.schema.time.column).row(
        0, named=True
    )
    with Ranker(project.root) as ranker:
        expected_features = ranker.features({}, [row])
    project = support.set_param(project, "schema.history.user.smoothing", 7)
    project = support.run_stages(project, *support.DATA_STAGES, "train", "materialize")
    for name in ("lr", "fm"):
        promote_manually(project, name, "")
    support.run_stages(project, "materialize")

    for _ in range(2):
        roll_back_champion(project, "")

    with Ranker(project.root) as ranker:
        assert ranker.version == first_version
        features = ranker.features({}, [row])
    columns = [name for name in features.columns if name not in project.params.schema.fields]
    assert columns
    assert features[columns].equals(expected_features[columns])


@pytest.mark.parametrize("kind", ["as_of", "dvc exp run"])
def test_experiment_changes_the_champion_only_when_asked(project, monkeypatch, kind):
    promote_manually(project, "lr", "")
    events = Registry.from_project(project).list_events()
    project = support.run_stages(support.set_param(project, "models", {"fm": {}}), "compare")
    if kind == "as_of":
        project.as_of_path.write_text("2025-03-05")
    else:
        monkeypatch.setenv("DVC_EXP_BASELINE_REV", "0" * 40)

    decision = read_decision(support.run_stages(project, "promote"))

    assert (decision.action, decision.is_new) == ("kept", False)
    assert "would promote fm-" in decision.reason
    assert Registry.from_project(project).list_events() == events
    monkeypatch.setenv(PUBLISH_VARIABLE, "1")
    assert read_decision(support.run_stages(project, "promote")).action == "promoted"


def test_champion_is_not_evaluated_on_rows_that_it_has_seen(project):
    first_version = support.get_champion_version(project)

    support.run_stages(support.set_param(project, "logs.simulate.days", 4))

    assert "0 test rows that the champion has not seen" in read_decision(project).reason
    assert support.get_champion_version(project) == first_version


def test_champion_is_scored_with_its_own_features_after_a_schema_change(project):
    path, champion = (
        support.list_day_files(project)[-1],
        Registry.from_project(project).load_champion(),
    )
    expected = support.predict_probabilities(project, path)
    support.set_param(project, "schema.history", {"user": {"keys": ["site"], "smoothing": 1}})
    support.set_param(project, "promotion.max_latency_ms", 1000)
    project = support.set_param(project, "schema.fields.position", "numeric")
    project = support.run_stages(project, *support.DATA_STAGES)

    scores = score_champion(project, champion, EncodedDataset(project.dataset_directory))

    assert metrics.sigmoid(scores.logits) == pytest.approx(expected, abs=1e-6)
    assert scores.latency_ms > 0
    assert np.array_equal(support.predict_probabilities(project, path), expected)


def test_champion_that_uses_a_quarantined_input_is_not_compared(finished):
    dataset, champion = (
        EncodedDataset(finished.dataset_directory),
        Registry.from_project(finished).load_champion(),
    )
    vars(dataset)["metadata"] = replace(dataset.metadata, excluded_inputs=["segment"])

    decision = ChampionComparison.create(finished, dataset, champion).evaluate_challenger(
        TrainingRun.open(finished, "lr").bundle
    )

    assert decision.promote
    assert "quarantined inputs (segment)" in decision.reason


def test_run_fails_if_the_champion_cannot_read_the_new_logs(project):
    first_version = support.get_champion_version(project)
    rows = pl.read_csv(support.list_day_files(project)[-1]).drop("experiment")
    time_column = project.params.schema.time.column
    rows = rows.with_columns(pl.col(time_column).str.replace("2025-03-05", "2025-03-06"))
    rows.write_csv(project.data_directory / "clicks_2025-03-06.csv")
    with edit_yaml(project.params_path) as params:
        del params["schema"]["fields"]["experiment"]

    with pytest.raises(FibinetError, match=r"experiment.*`fibinet promote fm`"):
        support.run_stages(project)

    assert support.get_champion_version(project) == first_version


def test_edited_custom_model_is_a_new_model_and_does_not_run_old_weights(project, monkeypatch):
    def write_code(constants, comment=""):
        """Edit the files, and forget their modules as a new process would."""
        (project.root / "custom_model.py").write_text(CUSTOM_MODEL + comment)
        (project.root / "custom_constants.py").write_text(constants)
        for name in ("custom_model", "custom_constants"):
            sys.modules.pop(name, None)
        return Project(project.root)

    monkeypatch.setattr(sys, "path", list(sys.path))
    write_code("SCALE = 1")
    project = support.set_param(project, "models", {"custom": {"kind": "custom_model:Custom"}})
    promote_manually(support.run_stages(project, "train"), "custom", "")
    champion = Registry.from_project(project).load_champion()
    write_code("SCALE = 1", comment="# A comment changes no result.")
    champion.verify_code(project.root)

    project = write_code("SCALE = 1.25")

    assert project.params.fingerprint_config("custom") != champion.manifest.config_fingerprint
    with pytest.raises(ModelCodeError, match="custom_model:Custom"):
        support.predict_probabilities(project, support.list_day_files(project)[-1])
    decision = read_decision(support.run_stages(project, "train", "compare", "promote"))
    assert decision.action == "promoted"
    assert "code was edited" in decision.reason
    with pytest.raises(ModelCodeError):
        roll_back_champion(project, "")


def test_version_is_rebuilt_after_the_logs_and_settings_changed(project, tmp_path):
    support.set_param(project, "logs.exclude", ["2025-03-01"])
    project = support.set_param(project, "models", {"lr": {}})
    deployments = project.deployments_path.read_text()
    project.deployments_path.write_text(deployments.replace("0 3 * * *", "0 15 * * *"))
    assert project.deployments_path.read_text() != deployments
    promote_manually(support.run_stages(project, *support.DATA_STAGES, "train"), "lr", "")
    version = support.get_champion_version(project)
    project.deployments_path.write_text(deployments)
    support.set_param(project, "logs.exclude", [])
    project = support.run_stages(support.set_param(project, "logs.simulate.seed", 1), "collect")

    rebuild_version(project, version, tmp_path / "rebuilt")

    assert TrainingRun.open(Project(tmp_path / "rebuilt"), "lr").bundle.version == version
