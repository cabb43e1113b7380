"""A project that release eafc965 stored keeps working, with its own old project files.

These tests use documented interfaces only. See build_released_project.py for the archive's content.
"""

import csv
import io
import json
import shutil
import tarfile
from pathlib import Path

import pytest
from acceptance.command_runner import run_commands, run_process

from fibinet import Ranker

ARCHIVE_PATH = Path(__file__).with_name("released_project.tar.gz")
TOLERANCE = 1e-5
PREDICT = ["predict", "../probe.csv"]
MODEL_NAMES = {
    *("lr", "fm", "ffm", "afm", "se-fm", "fnn", "wide-deep", "dcn", "deepfm", "xdeepfm", "din"),
    *("fibinet", "fibinetpp", "blend", "towers"),
}


@pytest.fixture
def project_directory(tmp_path):
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(tmp_path / "linked", filter="data")
    # Copying replaces the archive's hard links with independent files.
    directory = shutil.copytree(tmp_path / "linked", tmp_path / "restored") / "project"
    run_process(directory, "git", "init", "--quiet")
    return directory


@pytest.fixture
def expected(project_directory):
    return json.loads((project_directory.parent / "expected.json").read_text())


def parse_probabilities(output):
    return [float(row["probability"]) for row in csv.DictReader(io.StringIO(output))]


def approximate_probabilities(expected, version):
    return pytest.approx(expected["probabilities"][version], abs=TOLERANCE)


def rank_online_rows(project_directory, expected):
    with Ranker(project_directory) as ranker:
        return ranker.rank({}, expected["online_rows"])


def test_ranker_scores_the_same_from_the_stored_online_features(project_directory, expected):
    ranking = rank_online_rows(project_directory, expected)

    assert ranking.version == expected["history"][-1]["version"]
    assert list(ranking.probabilities) == pytest.approx(
        expected["online_probabilities"], abs=TOLERANCE
    )


def test_history_keeps_every_event_and_key(project_directory, expected):
    history = json.loads(run_process(project_directory, "fibinet", "history", "--json", "--all"))

    for event, released_event in zip(history, expected["history"], strict=True):
        assert {key: event[key] for key in released_event} == released_event


def test_every_version_scores_the_same(project_directory, expected):
    versions = list(expected["probabilities"])
    commands = [command for version in versions for command in (["promote", version], PREDICT)]

    outputs = run_commands(project_directory, commands)[1::2]

    assert {version.rpartition("-")[0] for version in versions} == MODEL_NAMES
    for version, output in zip(versions, outputs, strict=True):
        assert parse_probabilities(output) == approximate_probabilities(expected, version), version


def test_rollback_restores_the_version_with_an_older_schema(project_directory, expected):
    previous_version = expected["history"][-2]["version"]

    _, output = run_commands(project_directory, [["rollback"], PREDICT])
    ranking = rank_online_rows(project_directory, expected)

    assert ranking.version == previous_version
    assert parse_probabilities(output) == approximate_probabilities(expected, previous_version)
    assert list(ranking.probabilities) == pytest.approx(
        expected["probabilities"][previous_version][-len(expected["online_rows"]) :], abs=TOLERANCE
    )


def test_next_night_runs_with_the_old_project_files(project_directory, expected):
    root, released_champion = project_directory.parent, expected["history"][-1]["version"]
    shutil.copytree(root / "next-night", root / "logs", dirs_exist_ok=True)

    run_process(project_directory, "dvc", "repro")

    leaderboard = json.loads((project_directory / "reports" / "leaderboard.json").read_text())
    assert leaderboard["models"]["lr"]["test_rows"] == 700
    history_output, prediction_output = run_commands(
        project_directory, [["history", "--json", "--all"], PREDICT]
    )
    *earlier_events, decision = json.loads(history_output)
    assert len(earlier_events) == len(expected["history"])
    assert decision["champion_metrics"]["version"] == released_champion
    assert decision["champion_metrics"]["day"] == "2025-03-06"

    # The probe's times precede the new night's refresh, so the new day must not affect its scores.
    if decision["version"] != released_champion:
        _, prediction_output = run_commands(project_directory, [["rollback"], PREDICT])
    assert parse_probabilities(prediction_output) == approximate_probabilities(
        expected, released_champion
    )
    assert rank_online_rows(project_directory, expected).version == released_champion
