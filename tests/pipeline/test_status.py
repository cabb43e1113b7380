import json
import shutil
import sys
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
import support

from fibinet.errors import FibinetError
from fibinet.ingestion.quarantine import QuarantinedItem, write_quarantine
from fibinet.project import Project
from fibinet.stages.status import get_status
from fibinet.stages.status_format import format_status_text

NOW = datetime(2025, 3, 6, 12, tzinfo=UTC)
COMMAND = """
import sys
from fibinet.cli import app

app(["status", "--json"], standalone_mode=False)
assert not {"torch", "feast", "great_expectations", "prefect", "dvc"} & sys.modules.keys()
"""


def test_json_describes_a_finished_run_without_importing_heavy_libraries(finished):
    status = json.loads(support.run_command(finished, sys.executable, "-c", COMMAND).stdout)
    labels = pl.concat([pl.read_csv(path)["click"] for path in support.list_day_files(finished)])
    expected = {
        "champion": support.get_champion_version(finished),
        "trained_through": "2025-03-03",
        "training_days": ["2025-03-01", "2025-03-02", "2025-03-03"],
        "watermark": "2025-03-06T00:00:00+00:00",
        "rows": len(labels),
        "clicks": labels.sum(),
        "quarantined": [],
        "alerts": [],
    }
    assert {key: status[key] for key in expected} == expected
    assert status["last_decision"]["action"] == "promoted"


def test_feature_age_counts_from_the_watermark(finished):
    assert get_status(finished, NOW).feature_age_seconds == 12 * 3600


def test_a_new_project_is_told_to_run_the_pipeline(tmp_path):
    status = get_status(support.create_test_project(tmp_path / "project"), NOW)
    assert (status.champion, status.rows, status.alerts) == (None, 0, [])
    assert "dvc repro" in format_status_text(status)


def test_a_serving_clone_shows_the_champion_without_alerts(finished, tmp_path):
    shutil.copy(finished.params_path, tmp_path)
    clone = support.set_param(Project(tmp_path), "promotion.registry", f"{finished.root}/registry")
    status = get_status(clone, NOW)
    assert status.champion == support.get_champion_version(finished)
    assert (status.trained_through, status.alerts, status.next_steps) == ("2025-03-03", [], [])


def test_an_unreadable_registry_is_an_alert_beside_the_last_known_champion(project):
    champion = support.get_champion_version(project)
    next((project.root / "registry" / "history").iterdir()).write_text("{")
    status = get_status(project, NOW)
    assert status.champion == champion
    assert "registry" in status.alerts[0]


def test_a_failed_stage_is_an_alert_that_names_it(project):
    project.materialization_path.unlink()  # As DVC leaves it when the online store is down.
    (alert,) = get_status(project, NOW).alerts
    assert "materialize" in alert


def test_a_failed_validation_is_an_alert_with_its_cause(project):
    for path in support.list_day_files(project):
        support.rewrite_csv(path, pl.lit(0).alias("click"))
    with pytest.raises(FibinetError):
        support.run_stages(project, "collect", "ingest", "validate")
    status = get_status(project, NOW)
    assert "click" in status.alerts[0]
    assert "data-quality" in status.next_steps[0]


@pytest.fixture
def ingested(tmp_path):
    project = support.create_test_project(tmp_path / "project", schema=support.FLAT_SCHEMA)
    support.simulate_flat_day(0).write_csv(project.data_directory / "day.csv")
    return support.run_stages(project, "collect", "ingest")


def test_logs_that_have_stopped_arriving_are_an_alert(ingested):
    support.run_stages(ingested, "collect")
    assert "stale_after_hours" in get_status(ingested, NOW).alerts[0]


def test_runs_that_have_stopped_are_an_alert(ingested):
    status = get_status(ingested, datetime.now(UTC) + timedelta(days=30))
    assert "fibinet up" in status.next_steps[-1]


def test_a_quarantine_reason_is_printed_without_control_characters(tmp_path):
    project = support.create_test_project(tmp_path / "project")
    write_quarantine(project, [QuarantinedItem("file", "a.csv", 'click is "\x1b[2J"')])
    assert r'file a.csv: click is "\x1b[2J"' in format_status_text(get_status(project, NOW))
