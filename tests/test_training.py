"""The train stage: bundles, failures and warm starts."""

import shutil

import numpy as np
import polars as pl
import pytest
import support
from dvc.repo import Repo

from fibinet import metrics
from fibinet.artifacts.training_run import TrainingRun, list_retryable_failures
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.evaluation import ensemble
from fibinet.evaluation.leaderboard import read_leaderboard
from fibinet.model.settings import ARCHITECTURES
from fibinet.project import MEMORY_VARIABLE
from fibinet.promotion import workflow
from fibinet.training import runner
from fibinet.training.warm_start import find_warm_start

SMALL_MLP = {"hidden": [32, 16]}


def test_every_built_in_model_and_a_custom_one_score_the_same_from_their_bundles(
    project, monkeypatch
):
    monkeypatch.setattr(ensemble, "select_blend_weights", lambda *_: {"fm": 0.5, "din": 0.5})
    shutil.copy(support.CHECKOUT / "examples" / "two_tower.py", project.root)
    models = {
        name: dict(SMALL_MLP) if hasattr(spec.settings, "hidden") else {}
        for name, spec in ARCHITECTURES.items()
    }
    models["towers"] = {"kind": "two_tower:TwoTower", "user_fields": ["user_id", "segment", "age"]}
    models["wide-deep"]["crosses"] = [["segment", "category"]]
    support.set_param(project, "models", models)
    support.set_param(project, "training.epochs", 1)
    support.set_param(project, "comparison.blend", True)
    support.set_param(project, "schema.history.user.recent", "ad_id")

    project = support.run_stages(project, *support.DATA_STAGES, "train", "compare")

    entries = read_leaderboard(project).models
    assert entries.keys() == {*models, "blend"}
    labels = EncodedDataset(project.dataset_directory).load_rows("test").labels
    for name, entry in entries.items():
        scores = support.predict_probabilities(project, support.list_day_files(project)[-1], name)
        expected = metrics.sigmoid(TrainingRun.open(project, name).load_logits("test"))
        assert scores == pytest.approx(expected, abs=1e-5)
        assert metrics.compute_auc(labels, scores) == pytest.approx(entry.auc, abs=1e-5)
        assert entry.auc > 0.55


def test_diverged_model_is_a_cacheable_failure_and_the_others_are_ranked(project):
    settings = SMALL_MLP | {"training": {"learning_rate": 1e6}}
    project = support.set_param(project, "models.deepfm", settings)

    runner.train_model(project, "deepfm", keep_going=True)

    leaderboard = read_leaderboard(support.run_stages(project, "compare"))
    assert list(leaderboard.models) == ["fm", "lr"]
    assert "diverged at step" in leaderboard.failed["deepfm"]
    assert list_retryable_failures(project) == []


def test_failed_allocation_is_retryable(project, monkeypatch):
    def fail_to_allocate(*_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(runner, "train_predictor", fail_to_allocate)

    runner.train_model(project, "lr", keep_going=True)

    assert list_retryable_failures(project) == [project.get_run_directory("lr") / "run.json"]


def test_dvc_trains_a_model_again_after_its_memory_limit_is_raised(project, monkeypatch):
    def reproduce_training():
        with Repo(str(project.root)) as repo:
            repo.reproduce("train@lr", single_item=True)

    monkeypatch.chdir(project.root)
    monkeypatch.setenv("PATH", project.get_environment()["PATH"])
    monkeypatch.setenv(MEMORY_VARIABLE, "1")
    reproduce_training()
    monkeypatch.delenv(MEMORY_VARIABLE)
    reproduce_training()
    assert list_retryable_failures(project)  # Only the collect stage evicts the failure.

    support.run_stages(project, "collect")
    reproduce_training()

    assert TrainingRun.open(project, "lr").metrics["auc"] > 0.55


def test_test_labels_do_not_affect_predictions(project, finished):
    support.rewrite_csv(support.list_day_files(project)[-1], (1 - pl.col("click")).alias("click"))

    support.run_stages(project, *support.DATA_STAGES, "train")

    assert TrainingRun.open(project, "fm").metrics["auc"] < 0.4
    for name in ("lr", "fm"):
        expected = TrainingRun.open(finished, name).load_logits("test")
        assert np.array_equal(TrainingRun.open(project, name).load_logits("test"), expected)


def test_bundle_does_not_depend_on_the_hash_seed(project, finished):
    for command in (["dataset"], ["train", "fm"]):
        support.run_command(project, "fibinet", *command, env={"PYTHONHASHSEED": "4711"})

    expected_version = TrainingRun.open(finished, "fm").bundle.version
    assert TrainingRun.open(project, "fm").bundle.version == expected_version


@pytest.fixture(scope="module")
def warm_project(finished, tmp_path_factory):
    """A project with saved warm-start state, and a dataset that has one more day."""
    project = support.copy_project(finished, tmp_path_factory.mktemp("warm") / "project")
    support.set_param(project, "models", {"lr": {}})
    support.run_stages(support.set_param(project, "training.warm_start", True), "train")
    project = support.set_param(project, "logs.simulate.days", 6)
    return support.run_stages(project, *support.DATA_STAGES)


@pytest.mark.parametrize("numbers", ["knots", "bins", "scaled"])
def test_warm_start_begins_with_a_lower_loss(finished, warm_project, tmp_path, numbers, capsys):
    projects = []
    for source in (finished, warm_project):
        project = support.copy_project(source, tmp_path / str(len(projects)))
        support.set_param(project, "models", {"fm": {}})
        support.set_param(project, "training.warm_start", True)
        projects.append(
            support.run_stages(support.set_param(project, "dataset.numbers", numbers), "dataset")
        )
    old_project, project = projects
    support.run_stages(old_project, "train")
    shutil.copytree(old_project.warm_start_directory / "fm", project.warm_start_directory / "fm")

    warm_run = TrainingRun.open(support.run_stages(project, "train"), "fm")

    assert "fm has a warm start" in capsys.readouterr().err
    project = support.set_param(project, "training.warm_start", False)
    cold_run = TrainingRun.open(support.run_stages(project, "train"), "fm")
    assert warm_run.stats.curve[0][2] < cold_run.stats.curve[0][2]
    assert warm_run.metrics["auc"] > cold_run.metrics["auc"] - 0.03


def find_first_warm_day(project):
    warm_start = find_warm_start(project, "lr", EncodedDataset(project.dataset_directory), None)
    return warm_start and warm_start.first_day


def test_warm_start_trains_on_the_new_day(warm_project):
    assert find_first_warm_day(warm_project) == "2025-03-04"


def test_warm_start_trains_on_a_day_that_gained_late_rows(warm_project, tmp_path):
    project = support.copy_project(warm_project, tmp_path / "project")
    rows = pl.read_csv(support.list_day_files(project)[1])[::20]
    late_rows = rows.with_columns(pl.col("user_id").shuffle(0), pl.col("ad_id").shuffle(1))
    late_rows.write_csv(project.data_directory / "clicks_late.csv")

    assert find_first_warm_day(support.run_stages(project, *support.DATA_STAGES)) == "2025-03-02"


def test_corrected_day_prevents_a_warm_start(warm_project, tmp_path, capsys):
    project = support.copy_project(warm_project, tmp_path / "project")
    support.rewrite_csv(support.list_day_files(project)[1], pl.col("click").shuffle(0))

    assert find_first_warm_day(support.run_stages(project, *support.DATA_STAGES)) is None
    assert "2025-03-02 were corrected" in capsys.readouterr().err


def test_rollback_prevents_a_warm_start(warm_project, tmp_path, monkeypatch, capsys):
    project = support.copy_project(warm_project, tmp_path / "project")
    monkeypatch.setattr(workflow, "run_smoke_test", lambda *_: None)
    state_copy = shutil.copytree(project.warm_start_directory, tmp_path / "state")
    workflow.promote_manually(support.run_stages(project, "train"), "lr", "")
    shutil.copytree(state_copy, project.warm_start_directory, dirs_exist_ok=True)
    assert "lr has a warm start" in capsys.readouterr().err

    workflow.roll_back_champion(project, "")
    support.run_stages(project, "train")

    assert "because the champion was rolled back" in capsys.readouterr().err
