"""Which features the `materialize` stage writes, and when it leaves the online store unchanged."""

from datetime import date

import polars as pl
import pytest
import support
from feature_projects import (
    ADS_TABLE,
    SCHEMA,
    create_ads,
    create_project,
    deliver_files,
    get_time,
    look_up_features,
    simulate_days,
)

from fibinet.errors import FibinetError
from fibinet.features.feature_sets import (
    FeatureBuildError,
    build_main_feature_set,
    load_serving_feature_set,
    refresh_feature_set,
)
from fibinet.features.manifest import read_manifest
from fibinet.features.materialization import ensure_features_online
from fibinet.features.online import StoreError
from fibinet.filesystem import write_text
from fibinet.ingestion.ingest import ingest_project
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.quarantine import QuarantinedItem, write_quarantine
from fibinet.registry.model_registry import Registry
from fibinet.stages.materialize import refresh_online_store

ROWS_PER_DAY = 96
OTHER_HISTORY = {"user": {"keys": ["user"], "smoothing": 1}}


@pytest.fixture
def serving_schemas(monkeypatch):
    """The list that the registry returns as its serving schemas."""
    schemas = []
    monkeypatch.setattr(Registry, "list_serving_schemas", lambda _: list(schemas))
    return schemas


@pytest.fixture
def served_project(tmp_path, serving_schemas):
    """A project with two days online, whose champion has the project's schema."""
    project = create_project(tmp_path)
    deliver_files(project, logs0=simulate_days(0, 2))
    refresh_online_store(project)
    serving_schemas.append(project.params.schema)
    return project


def count_online_days(project, schema=None):
    requests = pl.DataFrame({"user": list("01234"), "ad": "0", "at": get_time(9)})
    return look_up_features(project, requests, schema)["user_impressions"].sum() / ROWS_PER_DAY


def ingest_without_building(project, **frames):
    for name, frame in frames.items():
        frame.write_csv(project.data_directory / f"{name}.csv")
    ingest_project(project, project.params.schema, project.partitions_directory)


def start_backfill(project):
    write_text(project.as_of_path, "2025-03-01")
    deliver_files(project)


def test_a_failed_validation_refreshes_the_valid_days(served_project):
    ingest_without_building(served_project, logs2=simulate_days(2, 4))
    write_quarantine(served_project, [QuarantinedItem("day", "2025-03-04", "no clicks")])

    refresh_online_store(served_project, validation_failed=True)

    assert count_online_days(served_project) == 3


def test_a_failed_validation_without_valid_days_keeps_the_store(served_project):
    write_quarantine(served_project, [QuarantinedItem("file", "logs0.csv", "invalid labels")])

    refresh_online_store(served_project, validation_failed=True)

    assert count_online_days(served_project) == 2


def test_rows_that_are_not_validated_yet_are_not_materialized(served_project):
    champion_schema = served_project.params.schema
    project = create_project(served_project.root, history=OTHER_HISTORY)
    deliver_files(project)
    ingest_without_building(project, logs2=simulate_days(2, 3))

    refresh_online_store(project)

    assert count_online_days(project) == count_online_days(project, champion_schema) == 2


def test_a_backfill_changes_the_store_only_when_asked(served_project, monkeypatch):
    start_backfill(served_project)
    refresh_online_store(served_project)
    assert count_online_days(served_project) == 2
    assert served_project.materialization_path.exists()

    monkeypatch.setenv("FIBINET_PUBLISH", "1")
    refresh_online_store(served_project)
    assert count_online_days(served_project) == 1


def test_a_dvc_experiment_changes_the_store_only_when_asked(served_project, monkeypatch):
    monkeypatch.setenv("DVC_EXP_BASELINE_REV", "0123abc")
    deliver_files(served_project, logs2=simulate_days(2, 3))
    refresh_online_store(served_project)
    assert count_online_days(served_project) == 2

    refresh_online_store(served_project, as_of=date(2025, 3, 1))
    assert count_online_days(served_project) == 1


def test_predict_has_all_online_days_after_a_backfill(served_project):
    start_backfill(served_project)

    feature_set = load_serving_feature_set(served_project, served_project.params.schema)

    assert read_manifest(feature_set.directory).watermark == get_time(2)


def test_an_unreadable_or_empty_registry_drops_no_table(
    served_project, serving_schemas, monkeypatch
):
    champion_schema = serving_schemas.pop()
    project = create_project(served_project.root, history=OTHER_HISTORY)
    deliver_files(project)

    def deny_access(_):
        raise FibinetError("403 Forbidden")

    refresh_online_store(project)
    monkeypatch.setattr(Registry, "list_serving_schemas", deny_access)
    with pytest.raises(FibinetError, match="403"):
        refresh_online_store(project)

    assert count_online_days(project, champion_schema) == 2


def test_a_dropped_table_is_restored_with_all_days(served_project, serving_schemas):
    old_schema = served_project.params.schema
    project = create_project(served_project.root, history=OTHER_HISTORY)
    serving_schemas[:] = [project.params.schema]
    deliver_files(project, logs2=simulate_days(2, 3))
    refresh_online_store(project)
    with pytest.raises(StoreError):
        count_online_days(project, old_schema)
    start_backfill(project)

    ensure_features_online(project, old_schema)

    assert count_online_days(project, old_schema) == count_online_days(project) == 3


def test_the_champion_stays_fresh_and_follows_the_quarantine_after_a_table_is_added(served_project):
    champion_schema = served_project.params.schema
    project = create_project(served_project.root, tables={"ads": ADS_TABLE})
    write_quarantine(project, [QuarantinedItem("day", "2025-03-03", "no clicks")])
    deliver_files(project, logs2=simulate_days(2, 5), ads=create_ads("c"))

    refresh_online_store(project)

    assert count_online_days(project, champion_schema) == 4
    assert refresh_feature_set(project, champion_schema).is_built()


@pytest.mark.parametrize(
    ("schema_changes", "change_logs", "cause"),
    [
        ({"fields": {"user": "categorical"}}, lambda logs: logs.drop("ad"), "logs2.csv"),
        (
            {"time": {"column": "at", "format": "%d %m %Y %H:%M"}, "files": "logs2*"},
            lambda logs: logs.with_columns(pl.col("at").dt.strftime("%d %m %Y %H:%M")),
            "cannot be built",
        ),
    ],
    ids=["lost column", "new time format"],
)
def test_logs_that_only_the_champion_cannot_read_fail_the_gate_but_not_the_stage(
    served_project, schema_changes, change_logs, cause, capsys
):
    champion_schema = served_project.params.schema
    project = create_project(served_project.root, **schema_changes)
    deliver_files(project, logs2=change_logs(simulate_days(2, 4)))

    refresh_online_store(project)

    assert "stale" in capsys.readouterr().err
    assert count_online_days(project, champion_schema) == 2
    with pytest.raises(FeatureBuildError, match=cause):
        refresh_feature_set(project, champion_schema)


def test_online_history_keeps_the_days_that_left_the_source(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    project = support.create_test_project(tmp_path / "project", logs=source, schema=SCHEMA)

    for first_day in (0, 2):
        for path in source.iterdir():
            path.unlink()
        simulate_days(first_day, first_day + 2).write_csv(source / f"logs{first_day}.csv")
        support.run_stages(project, "collect", "ingest")
        build_main_feature_set(project, Partitions.open(project.partitions_directory))
        refresh_online_store(project)

    assert count_online_days(project) == 4
