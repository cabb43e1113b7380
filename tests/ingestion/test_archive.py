"""Collecting deliveries into the append-only archive."""

import gzip
import hashlib
import shutil
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
import support
from ingestion.helpers import (
    DAY_MS,
    HOUR_MS,
    SCHEMA,
    START_MS,
    assert_same_rows,
    simulate_daily_files,
    simulate_days,
    write_files,
)

from fibinet.config.loading import edit_yaml
from fibinet.errors import FibinetError
from fibinet.ingestion import fetching
from fibinet.ingestion.ingest import ingest_files
from fibinet.ingestion.partitions import Partitions, Schedule
from fibinet.ingestion.sources import list_data_files
from fibinet.ingestion.staleness import get_staleness_alert
from fibinet.project import Project
from fibinet.registry.model_registry import Registry

TS = pl.col("ts")
ROWS = support.simulate_flat_day(0, 300)
TABLE_SCHEMA = SCHEMA | {
    "tables": {"ads": {"files": "ads.*", "key": "ad", "fields": {"brand": "categorical"}}}
}


class Pipeline:
    """A project, and the directory that its files are delivered to."""

    def __init__(self, directory, path="source", schema=SCHEMA):
        project = support.create_test_project(directory / "project", logs=path, schema=schema)
        self.project = support.set_param(project, "logs.path", path)
        self.source = self.project.root / path

    def deliver(self, contents, remove_others=False):
        if remove_others:
            for path in list_data_files(self.source).values():
                path.unlink()
        write_files(self.source, contents)
        self.project = support.run_stages(self.project, "collect", "ingest")
        return Partitions.open(self.project.partitions_directory)

    def set_param(self, key, value):
        self.project = support.set_param(self.project, key, value)

    def configure_dvc(self, text):
        (self.project.root / ".dvc" / "config.local").write_text(text)


@pytest.fixture
def pipeline(tmp_path):
    return Pipeline(tmp_path)


@pytest.fixture
def fetched_paths(monkeypatch):
    """Grows by one for each download."""
    paths, compute_digest = [], fetching.compute_digest
    monkeypatch.setattr(
        fetching, "compute_digest", lambda path: paths.append(path) or compute_digest(path)
    )
    return paths


def list_cached_digests(directory):
    return {path.parent.name + path.name for path in directory.glob("files/md5/*/*")}


def compute_md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.mark.parametrize("path", ["source", "data"])
def test_files_that_leave_the_source_stay_in_use(tmp_path, path):
    pipeline = Pipeline(tmp_path, path)
    pipeline.deliver(simulate_daily_files(range(3)))
    partitions = pipeline.deliver(simulate_daily_files([2, 3]), remove_others=True)
    assert_same_rows(partitions, simulate_days(4))
    assert {name: entry.delivery for name, entry in partitions.files.items()} == {
        "day0.csv": 0, "day1.csv": 0, "day2.csv": 0, "day3.csv": 1,
    }  # fmt: skip
    assert [delivery.watermark.day for delivery in partitions.deliveries] == [4, 5]


def test_identical_files_delivered_again_change_no_version(pipeline):
    pipeline.deliver({"a.csv": ROWS})
    version = pipeline.project.data_dvc_path.read_text()
    pipeline.deliver({"a.csv": ROWS})
    pipeline.deliver({}, remove_others=True)
    assert pipeline.project.data_dvc_path.read_text() == version


CORRECTIONS = {
    "labels": ROWS.with_columns(pl.col("click").xor(1)),
    "a field": ROWS.with_columns(pl.col("price") + 1000),
    "removed rows": ROWS[1::2],
    "other rows": support.simulate_flat_day(0, 200, seed=1),
    "the original": ROWS,
}


@pytest.mark.parametrize("path", ["source", "data"])
def test_a_file_replaced_under_its_name_corrects_its_days(tmp_path, path):
    pipeline = Pipeline(tmp_path, path)
    pipeline.deliver({"a.csv": ROWS})
    for rows in CORRECTIONS.values():
        assert_same_rows(pipeline.deliver({"a.csv": rows}), rows)


@pytest.mark.parametrize(("step_hours", "window_hours"), [(24, 24), (9, 9), (21, 45)])
def test_a_rolling_file_loses_no_rows(pipeline, step_hours, window_hours):
    rows = simulate_days(4, 1000).with_row_index()
    # 1% of the rows arrive five hours late.
    arrival = TS - START_MS + (pl.col("index") % 100 == 0) * 5 * HOUR_MS
    for end in range(window_hours, window_hours + 3 * step_hours, step_hours):
        is_in_window = arrival.is_between((end - window_hours) * HOUR_MS, end * HOUR_MS, "left")
        partitions = pipeline.deliver({"today.csv": rows.filter(is_in_window)})
    assert_same_rows(partitions, rows.filter(arrival < end * HOUR_MS))


def test_a_truncated_redelivery_changes_no_part(pipeline):
    contents = {
        "a.csv": ROWS.write_csv().encode(),
        "b.csv.gz": gzip.compress(simulate_days(1, first_day=1).write_csv().encode()),
    }
    parts = pipeline.deliver(contents).list_parts()
    truncated = {name: content[: len(content) // 2] for name, content in contents.items()}
    assert pipeline.deliver(truncated).list_parts() == parts


def test_a_redelivery_that_ends_early_or_is_unreadable_loses_no_rows(pipeline):
    pipeline.deliver({"a.csv": ROWS})
    assert_same_rows(pipeline.deliver({"a.csv": ROWS[:200].write_csv(separator=";")}), ROWS)
    assert_same_rows(pipeline.deliver({"a.csv": "<html>502 Bad Gateway</html>"}), ROWS)


def test_a_growing_file_is_stored_once_and_keeps_its_watermarks(pipeline):
    for day_count in (1, 2, 3):
        partitions = pipeline.deliver({"all.csv": simulate_days(day_count)})
    assert_same_rows(partitions, simulate_days(3))
    assert not list(pipeline.project.data_directory.glob("_archive/*/*"))
    assert [delivery.watermark.day for delivery in partitions.deliveries] == [2, 3, 4]


@pytest.mark.parametrize("path", ["source", "data"])
def test_each_version_of_a_side_table_is_a_snapshot(tmp_path, path):
    pipeline = Pipeline(tmp_path, path, TABLE_SCHEMA)
    tables = ["ad,brand\n1,x\n2,x\n", "ad,brand\n2,y\n", "ad,brand\n1,x\n2,x\n"]
    for day, table in enumerate(tables):
        partitions = pipeline.deliver(simulate_daily_files([day]) | {"ads.csv": table})
    brands = [pl.read_parquet(part)["brand"].to_list() for part in partitions.list_parts("ads")]
    assert brands == [["x", "x"], ["y"], ["x", "x"]]
    assert [entry.delivery for entry in partitions.list_files("ads").values()] == [0, 1, 2]
    schema = pipeline.project.params.schema
    earlier = ingest_files(pipeline.project.data_directory, schema, tmp_path / "out", "2025-03-02")
    assert [entry.delivery for entry in earlier.list_files("ads").values()] == [0, 1]


def test_excluded_files_and_days_stay_in_the_archive_and_can_return(pipeline):
    pipeline.set_param("logs.exclude", ["day0.*", "2025-03-03"])
    partitions = pipeline.deliver(simulate_daily_files(range(4)))
    assert list(partitions.count_rows_by_day()) == ["2025-03-02", "2025-03-04"]
    pipeline.set_param("logs.exclude", [])
    assert_same_rows(pipeline.deliver({}, remove_others=True), simulate_days(4))


def test_an_unquoted_day_is_refused_because_dvc_cannot_read_it(pipeline):
    pipeline.set_param("logs.exclude", [datetime(2025, 3, 3, tzinfo=UTC).date()])
    with pytest.raises(FibinetError, match=r"logs\.exclude.*quotes"):
        _ = pipeline.project.params


def test_settings_that_dvc_cannot_see_change_the_code_version(pipeline):
    def collect_version():
        return support.run_stages(pipeline.project, "collect").code_version_path.read_text()

    pipeline.deliver({"a.csv": ROWS})
    versions = [collect_version()]
    reordered_fields = dict(reversed(SCHEMA["fields"].items()))
    for key, value in ("schema.fields", reordered_fields), ("logs.exclude", ["2025-01-01"]):
        pipeline.set_param(key, value)
        versions.append(collect_version())
    with edit_yaml(pipeline.project.deployments_path) as document:
        document["deployments"][0]["schedules"] = [{"cron": "0 5 * * *", "timezone": "Asia/Tokyo"}]
    assert pipeline.deliver({}).schedule == (Schedule("0 5 * * *", "Asia/Tokyo"),)
    assert len({*versions, collect_version()}) == 4


def test_retention_deletes_old_rows_everywhere_and_they_are_not_fetched_again(
    pipeline, fetched_paths
):
    pipeline.deliver(simulate_daily_files([0]) | {"manifest.json": "{}"})
    old_part = pipeline.deliver(simulate_daily_files(range(4))).list_parts()[0]
    project = pipeline.project
    old_digests = {
        compute_md5(path.read_bytes()) for path in (old_part, project.data_directory / "day0.csv")
    }
    cache_partitions(project)
    assert old_digests <= list_cached_digests(project.root / ".dvc" / "cache")

    pipeline.set_param("logs.retention_days", 3)
    partitions = pipeline.deliver(simulate_daily_files([4]))

    assert_same_rows(partitions, simulate_days(3, first_day=2))
    assert list(list_data_files(project.data_directory)) == ["day2.csv", "day3.csv", "day4.csv"]
    assert sorted(partitions.directory.glob("days/*/*")) == partitions.list_parts()
    assert not old_digests & list_cached_digests(project.root / ".dvc" / "cache")
    # A cached file of another directory has the name of an expired file.
    unrelated_digest = compute_md5((project.root / "cached" / "manifest.json").read_bytes())
    assert unrelated_digest in list_cached_digests(project.root / ".dvc" / "cache")
    version, fetch_count = project.data_dvc_path.read_text(), len(fetched_paths)
    pipeline.deliver({})
    assert len(fetched_paths) == fetch_count
    pipeline.deliver(simulate_daily_files([0]))
    assert project.data_dvc_path.read_text() == version


def cache_partitions(project):
    """Put the partitions into DVC's cache, as `dvc repro` would."""
    from dvc.repo import Repo

    copy = shutil.copytree(project.partitions_directory, project.root / "cached")
    with Repo(str(project.root)) as repo:
        repo.add(str(copy))


def test_retention_leaves_a_shared_cache_alone(pipeline, tmp_path):
    pipeline.configure_dvc(f"[cache]\ndir = {tmp_path / 'shared'}\n")
    pipeline.deliver(simulate_daily_files(range(5)))
    digests = list_cached_digests(tmp_path / "shared")
    pipeline.set_param("logs.retention_days", 3)
    assert len(pipeline.deliver({}).files) == 3
    assert digests < list_cached_digests(tmp_path / "shared")


def test_retention_keeps_the_snapshot_that_the_first_retained_day_needs(tmp_path):
    pipeline = Pipeline(tmp_path, schema=TABLE_SCHEMA)
    pipeline.set_param("logs.retention_days", 3)
    for days, brand in ([0], "x"), ([1], "y"), (range(2, 6), "z"):
        partitions = pipeline.deliver(
            simulate_daily_files(days) | {"ads.csv": f"ad,brand\n1,{brand}\n"}
        )
    assert pl.read_parquet(partitions.list_parts("ads"))["brand"].to_list() == ["y", "z"]


def test_a_file_with_wrong_dates_does_not_expire_the_archive(pipeline):
    pipeline.set_param("logs.retention_days", 5)
    pipeline.deliver(simulate_daily_files(range(4)))
    assert len(pipeline.deliver(simulate_daily_files([300])).files) == 5


def test_retention_deletes_nothing_in_an_experiment(pipeline, monkeypatch):
    pipeline.set_param("logs.retention_days", 3)
    monkeypatch.setenv("DVC_EXP_BASELINE_REV", "0" * 40)
    assert len(pipeline.deliver(simulate_daily_files(range(5))).count_rows_by_day()) == 3
    assert len(list_data_files(pipeline.project.data_directory)) == 5


def test_hard_links_to_the_cache_cause_no_second_fetch(pipeline, fetched_paths):
    pipeline.configure_dvc("[cache]\ntype = hardlink\n")
    pipeline.deliver(simulate_daily_files(range(2)))
    corrected = CORRECTIONS["labels"]
    pipeline.deliver({"day0.csv": corrected})
    assert_same_rows(pipeline.deliver({}), pl.concat([corrected, simulate_days(1, first_day=1)]))
    assert len(fetched_paths) == 3


def test_a_failed_registry_read_changes_nothing(pipeline, monkeypatch):
    def deny_access(_):
        raise FibinetError("403")

    pipeline.deliver({"a.csv": ROWS})
    monkeypatch.setattr(Registry, "list_serving_schemas", deny_access)
    with pytest.raises(FibinetError, match="403"):
        pipeline.deliver({"b.csv": ROWS}, remove_others=True)
    assert list(list_data_files(pipeline.project.data_directory)) == ["a.csv"]


def test_an_interrupted_fetch_loses_no_version(pipeline, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    pipeline.deliver({"today.csv": simulate_days(1)})
    with monkeypatch.context() as patch:
        patch.setattr(fetching, "write_json", interrupt)
        with pytest.raises(KeyboardInterrupt):
            pipeline.deliver({"today.csv": simulate_days(1, first_day=1)})
    partitions = pipeline.deliver({"today.csv": simulate_days(1, first_day=2)})
    assert_same_rows(partitions, simulate_days(3))


def test_a_deleted_archive_is_restored_from_the_cache(pipeline):
    pipeline.deliver(simulate_daily_files(range(2)))
    shutil.rmtree(pipeline.project.data_directory)
    assert_same_rows(
        pipeline.deliver(simulate_daily_files([2]), remove_others=True), simulate_days(3)
    )


def test_a_clone_without_the_archive_does_not_overwrite_its_version(pipeline):
    pipeline.deliver(simulate_daily_files(range(3)))
    project, version = pipeline.project, pipeline.project.data_dvc_path.read_text()
    for directory in (
        project.data_directory,
        project.work_directory,
        project.root / ".dvc" / "cache",
    ):
        shutil.rmtree(directory)
    for _ in range(2):
        with pytest.raises(FibinetError, match="dvc pull"):
            pipeline.deliver(simulate_daily_files([3]), remove_others=True)
    assert project.data_dvc_path.read_text() == version


def test_the_same_simulation_settings_give_the_same_version(tmp_path):
    def collect_version(seed):
        simulation = {"days": 2, "rows_per_day": 20, "users": 10, "ads": 10, "seed": seed}
        support.run_stages(support.set_param(project, "logs.simulate", simulation), "collect")
        return project.data_version_path.read_text()

    project = support.create_test_project(tmp_path / "project")
    first_version = collect_version(0)
    assert collect_version(1) != first_version
    assert collect_version(0) == first_version


@pytest.mark.parametrize("path", ["source", "data"])
def test_simulated_logs_give_way_to_real_ones(tmp_path, path):
    pipeline = Pipeline(tmp_path, "data")
    pipeline.set_param("logs.simulate", {"days": 2, "rows_per_day": 20, "users": 10, "ads": 10})
    support.run_stages(pipeline.project, "collect")
    pipeline.set_param("logs", {"path": path})
    pipeline.source = pipeline.project.root / path
    assert list(pipeline.deliver({"a.csv": ROWS}, remove_others=True).files) == ["a.csv"]


def test_an_edited_demo_keeps_its_version_without_the_simulator(tmp_path):
    """`fibinet rebuild` collects a stored archive with `logs.simulate` unset."""
    pipeline = Pipeline(tmp_path, "data")
    pipeline.set_param("logs.simulate", {"days": 2, "rows_per_day": 20, "users": 10, "ads": 10})
    support.run_stages(pipeline.project, "collect")
    write_files(pipeline.source, {"ads.csv": "ad_id,category\n1,2\n"})
    version = support.run_stages(pipeline.project, "collect").data_version_path.read_text()
    pipeline.set_param("logs", {"path": "data"})
    assert support.run_stages(pipeline.project, "collect").data_version_path.read_text() == version


def test_the_watermark_is_not_later_than_its_delivery(pipeline):
    today = (datetime.now(UTC) - datetime.fromtimestamp(START_MS / 1000, UTC)).days
    rows = simulate_days(3, first_day=today - 2).with_columns(TS // DAY_MS * DAY_MS)
    partitions = pipeline.deliver({"a.csv": rows})
    assert partitions.watermark <= partitions.deliveries[0].received_at


def test_logs_that_stop_arriving_raise_an_alert(pipeline):
    def get_alert(hours):
        return get_staleness_alert(
            Project(pipeline.project.root), watermark + timedelta(hours=hours)
        )

    watermark = pipeline.deliver({"a.csv": ROWS}).watermark
    assert get_alert(100) is None
    pipeline.deliver({"copy.csv": ROWS, "empty.csv": ""})
    assert get_alert(23) is None
    assert "logs.stale_after_hours" in get_alert(25)
    pipeline.deliver({})
    assert "logs.stale_after_hours" in get_alert(25)
    pipeline.deliver(simulate_daily_files([1]))
    assert get_alert(100) is None
