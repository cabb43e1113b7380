import re
import shutil

import numpy as np
import pytest
import support

from fibinet.artifacts.training_run import TrainingRun
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.errors import FibinetError
from fibinet.project import Project

ALWAYS_CHANGED_STAGES = {"collect", "materialize", "promote"}


def run_pipeline(project):
    """Run `dvc repro`, and return the stages that ran, except those that always do."""
    output = support.run_command(project, "dvc", "repro").output
    return set(re.findall(r"Running stage '(.*)'", output)) - ALWAYS_CHANGED_STAGES


def commit_and_clone(project, clone_directory):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    support.run_command(project, "git", "add", "--all")
    support.run_command(project, "git", *identity, "commit", "-m", "Run the pipeline")
    support.run_command(project, "git", "clone", ".", clone_directory)
    return Project(clone_directory)


def test_dvc_runs_only_changed_stages_and_a_clone_needs_only_the_remote(tmp_path, s3):
    project = support.create_test_project(tmp_path / "a project")
    assert {"ingest", "validate", "train@lr", "train@fm", "compare"} <= run_pipeline(project)
    assert run_pipeline(project) == set()
    assert "fm.auc" in support.run_command(project, "dvc", "metrics", "show").stdout
    support.run_command(project, "dvc", "plots", "show")
    assert "validation_loss" in (project.root / "dvc_plots" / "index.html").read_text()

    original_version = TrainingRun.open(project, "fm").bundle.version
    project = support.set_param(project, "models.fm", {"dim": 4})
    assert run_pipeline(project) == {"train@fm", "compare"}
    assert TrainingRun.open(project, "fm").bundle.manifest.members[0].settings["dim"] == 4
    project = support.set_param(project, "models.fm", {})
    assert run_pipeline(project) <= {"train@fm", "compare"}
    assert TrainingRun.open(project, "fm").bundle.version == original_version

    last_day_path = support.list_day_files(project)[-1]
    next_day_text = last_day_path.read_text().replace("2025-03-05", "2025-03-06")
    (project.data_directory / "new.csv").write_text(next_day_text)
    assert "train@lr" in run_pipeline(project)
    assert list(EncodedDataset(project.dataset_directory).metadata.days["test"]) == ["2025-03-06"]

    support.run_command(project, "dvc", "remote", "add", "-d", "store", "s3://bucket/dvc")
    support.run_command(project, "dvc", "push")
    clone = commit_and_clone(project, tmp_path / "clone")
    support.run_command(clone, "dvc", "pull")
    assert run_pipeline(clone) == set()
    assert np.array_equal(
        support.predict_probabilities(clone, last_day_path),
        support.predict_probabilities(project, last_day_path, "fm"),
    )


def test_replacement_with_the_same_name_size_and_mtime_changes_the_data_version(tmp_path):
    source_path, replacement_path = tmp_path / "logs" / "day.csv", tmp_path / "replacement"
    source_path.parent.mkdir()
    support.simulate_flat_day(0).write_csv(source_path)
    project = support.create_test_project(
        tmp_path / "project", logs=source_path.parent, schema=support.FLAT_SCHEMA
    )
    original_version = support.run_stages(project, "collect").data_version_path.read_text()

    replacement_path.write_text(source_path.read_text().replace("news", "maps"))
    shutil.copystat(source_path, replacement_path)
    shutil.copy2(replacement_path, source_path)

    assert support.run_stages(project, "collect").data_version_path.read_text() != original_version


def test_clone_without_a_pull_never_overwrites_data_dvc(tmp_path):
    project = support.create_test_project(tmp_path / "project", schema=support.FLAT_SCHEMA)
    for day_index in (0, 1):
        support.simulate_flat_day(day_index).write_csv(project.data_directory / f"{day_index}.csv")
    clone = commit_and_clone(support.run_stages(project, "collect"), tmp_path / "clone")
    clone.data_directory.mkdir()
    support.simulate_flat_day(2).write_csv(clone.data_directory / "2.csv")

    with pytest.raises(FibinetError, match="dvc pull"):
        support.run_stages(clone, "collect")

    assert clone.data_dvc_path.read_text() == project.data_dvc_path.read_text()


def test_committed_data_dvc_matches_the_simulated_demo(tmp_path):
    checkout, project = Project(support.CHECKOUT), support.create_test_project(tmp_path / "project")
    shutil.copy(checkout.params_path, project.params_path)

    support.run_stages(project, "collect")

    assert project.data_dvc_path.read_text() == checkout.data_dvc_path.read_text()
