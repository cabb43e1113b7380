"""The stages after ingest, for a schema whose labels come from events."""

import re
from datetime import UTC, datetime, timedelta

import feature_projects
import polars as pl
import pytest
import quality_support
import support
from event_streams import (
    SEPARATE_SCHEMA,
    STREAM_SCHEMA,
    merge_streams,
    simulate_streams,
    split_by_day,
)
from feature_projects import get_time
from ingestion.helpers import DAY_MS, HOUR_MS, START_MS, write_files
from polars.testing import assert_frame_equal

from fibinet import Ranker
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.features.materialization import materialize_features
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.staleness import get_staleness_alert
from fibinet.stages.status import get_status

TS, AT = pl.col("ts"), pl.col("at")


def create_project(directory, files, schema=SEPARATE_SCHEMA):
    project = support.create_test_project(directory / "project", models=["lr"], schema=schema)
    write_files(project.data_directory, files)
    return project


@pytest.mark.parametrize("is_replay", [False, True])
@pytest.mark.parametrize(("cutoff_hours", "day_count"), [(3, 3), (0, 2)])
def test_served_history_equals_the_history_in_training(
    tmp_path, is_replay, cutoff_hours, day_count
):
    """The run at 03:00 of day 3 has the logs until `cutoff_hours` of that day."""
    events = {"click_files": "clicks*", "keys": ["request"], "window": "2h"}
    project = feature_projects.create_project(tmp_path, events=events)
    logs = feature_projects.simulate_logs(get_time(0), get_time(5), 20).with_row_index("request")
    impressions = logs.drop("click")
    clicks = logs.filter(click=1).select(AT + timedelta(minutes=90), "request")

    def deliver(start, day):
        is_delivered = AT.is_between(start, get_time(day, cutoff_hours), closed="left")
        files = {f"log{day}": impressions, f"clicks{day}": clicks}
        frames = {name: rows.filter(is_delivered) for name, rows in files.items()}
        feature_projects.deliver_files(project, None if is_replay else get_time(day, 3), **frames)

    deliver(get_time(0), 3)
    materialize_features(project, [project.params.schema])
    is_served = AT.is_between(get_time(3, 3), get_time(3, 24))
    served = feature_projects.look_up_features(project, impressions.filter(is_served))
    history = logs.filter(get_time(day_count) > AT).group_by("user").len("user_impressions")
    assert set(served.select("user", "user_impressions").rows()) == set(history.rows())

    deliver(get_time(3, cutoff_hours), 4)
    trained = feature_projects.join_logs(project).rename({"_time": "at"}).filter(is_served)
    assert_frame_equal(*(feature_projects.select_features(project, r) for r in (served, trained)))


def test_one_day_of_a_stream_trains_on_closed_windows_and_is_served(tmp_path):
    labelled, impressions, clicks = simulate_streams(1, 6000)
    stream = merge_streams(impression=impressions, click=clicks, scroll=clicks[:7])
    project = create_project(tmp_path, {"log.csv": stream}, STREAM_SCHEMA)
    project = support.run_stages(project)

    closed = labelled.filter(TS < START_MS + 22 * HOUR_MS)
    assert sum(EncodedDataset(project.dataset_directory).metadata.rows.values()) == len(closed)
    status = get_status(project, datetime.now(UTC))
    assert (status.rows, status.clicks) == (len(labelled), len(clicks))
    probabilities = support.predict_probabilities(project, project.data_directory / "log.csv")
    assert len(probabilities) == len(impressions)
    request = stream.filter(type="impression").row(0, named=True)
    with Ranker(project.root) as ranker:
        ranking = ranker.rank({}, [request])
    assert ranking.probabilities == pytest.approx(probabilities[:1], abs=1e-5)


def test_the_report_accounts_for_every_click_and_plots_the_delays(tmp_path):
    _, impressions, clicks = simulate_streams(3)
    late = clicks[:30].with_columns(TS + 3 * HOUR_MS)
    unmatched = clicks[:100].with_columns(pl.col("request") + 10**6)
    all_clicks = pl.concat([clicks, clicks[:5], late, unmatched])
    stream = merge_streams(impression=impressions, click=all_clicks, **{"<b>": clicks[:7]})
    project = create_project(tmp_path, {"log.csv": stream}, STREAM_SCHEMA)
    verdict = quality_support.validate(project)

    page = project.quality_report_path.read_text()
    summary = re.search(r'<p class="attribution">(.*)</p>', page)[1]
    counts = [int(text.replace(",", "")) for text in re.findall(r"\d[\d,]*", summary)]
    assert counts == [len(all_clicks), len(clicks), 5, 30, 100]
    assert "attribution window</text>" in page
    assert "&lt;b&gt;” (7)" in page
    assert f"{len(all_clicks) + 7:,} events other than impressions" in page
    assert [("no impression" in text, "window" in text) for text in verdict.warnings] == [
        (True, False),
        (False, True),
    ]


def test_days_whose_click_file_is_missing_or_quarantined_are_quarantined(tmp_path):
    files = split_by_day(*simulate_streams(8, 800)[1:])
    del files["clicks/2025-03-02.csv"]
    files["clicks/2025-03-04.csv"] = files["clicks/2025-03-04.csv"].write_csv() + "never,1\n" * 20
    verdict = quality_support.validate(create_project(tmp_path, files))
    assert quality_support.get_reasons(verdict).keys() == {
        ("day", "2025-03-02"),
        ("day", "2025-03-04"),
        ("file", "clicks/2025-03-04.csv"),
    }
    assert not verdict.blocking


def test_a_click_stream_that_stops_gives_an_alert_and_no_false_labels(tmp_path):
    _, impressions, clicks = simulate_streams(6, 800)
    files = split_by_day(impressions, clicks.filter(TS < START_MS + 4 * DAY_MS + 12 * HOUR_MS))
    project = create_project(tmp_path, files)
    verdict = quality_support.validate(project, "collect")
    assert not verdict.quarantined
    assert [text for text in verdict.warnings if "clicks end at 2025-03-05 11:" in text]
    assert "clicks end at" in get_staleness_alert(project, datetime.now(UTC))
    project = support.run_stages(project, "features", "dataset")
    assert list(EncodedDataset(project.dataset_directory).metadata.days["test"]) == ["2025-03-04"]


def test_retention_deletes_click_files_with_their_days_and_keeps_the_labels(tmp_path):
    labelled, impressions, clicks = simulate_streams(8, 200)
    project = create_project(tmp_path, split_by_day(impressions, clicks))
    project = support.run_stages(support.set_param(project, "logs.retention_days", 3), "collect")
    partitions = Partitions.open(support.run_stages(project, "ingest").partitions_directory)
    retained = labelled.filter(TS >= START_MS + 5 * DAY_MS)
    assert partitions.count_impressions() == (len(retained), retained["click"].sum())
    assert min(project.data_directory.glob("clicks/*")).stem == "2025-03-06"
    assert len(list(partitions.directory.glob("events/*/*"))) == len(partitions.files) - 3
