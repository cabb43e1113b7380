"""KuaiRand, delivered hourly and cut at the schedule's hour, through the Prefect deployment."""

import json
import re
import shutil
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest
import support
from acceptance.training_features import load_training_features
from polars.testing import assert_frame_equal

from fibinet import Ranker
from fibinet.config.schema import TIME
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.project import Project
from fibinet.quality.verdict import read_verdict

pytestmark = [pytest.mark.drill, support.requires_public_data]
KUAIRAND_DIRECTORY = support.PUBLIC_DATA / "kuairand"
ONE_DAY = timedelta(days=1)
FIRST_RUN_TIME = datetime(2022, 4, 30, 3, tzinfo=ZoneInfo("Asia/Shanghai"))
RUN_TIMES = [FIRST_RUN_TIME + index * ONE_DAY for index in range(7)]
REQUEST_COLUMNS = ["time_ms", "user_id", "video_id", "tab", "duration_ms"]
REQUEST_BATCH_SIZE = 5000


def deliver_hourly_files(logs, source_directory, until):
    """Write a file for each hour that ended by `until`.

    KuaiRand's own `date` and `hourmin` name a row's file, so about 1% of rows arrive a day late.
    """
    for (day, hourmin), rows in logs.group_by("date", "hourmin"):
        hour = datetime.strptime(f"{day}{hourmin:04}", "%Y%m%d%H%M").replace(tzinfo=until.tzinfo)
        path = source_directory / f"log_standard_{hour:%Y%m%d_%H}.csv"
        if hour + timedelta(hours=1) <= until and not path.exists():
            rows.write_csv(path)


def remove_repeated_rows(logs):
    """Count each impression as often as any one hourly file has it. Some are in two files."""
    occurrence = pl.int_range(pl.len()).over("date", "hourmin", *REQUEST_COLUMNS)
    return logs.with_columns(occurrence=occurrence).unique([*REQUEST_COLUMNS, "occurrence"])


def select_requests(impressions, start_time):
    """Return the impressions from `start_time` to the next run, as a caller would send them."""
    start_ms, end_ms = (1000 * time.timestamp() for time in (start_time, start_time + ONE_DAY))
    is_in_period = pl.col("time_ms").is_between(start_ms, end_ms, closed="left")
    return impressions.filter(is_in_period)[REQUEST_COLUMNS]


def fetch_served_features(project, requests):
    with Ranker(project.root, follow_seconds=None) as ranker:
        batches = requests.iter_slices(REQUEST_BATCH_SIZE)
        features = pl.concat(ranker.features({}, batch.to_dicts()) for batch in batches)
    return features.with_columns(requests["time_ms"])


def test_seven_nights_raise_no_warning_and_serve_the_features_of_training(tmp_path):
    logs, source_directory = pl.read_csv(KUAIRAND_DIRECTORY / "log_*"), tmp_path / "source"
    source_directory.mkdir()
    for table_path in KUAIRAND_DIRECTORY.glob("*_features_*"):
        shutil.copyfile(table_path, source_directory / table_path.name)
    deliver_hourly_files(logs, source_directory, FIRST_RUN_TIME)
    init_options = ["--logs", source_directory, "--preset", "kuairand", "--models", "lr"]
    support.run_command(Project(tmp_path), "fibinet", "init", "project", *init_options)
    project, impressions = Project(tmp_path / "project"), remove_repeated_rows(logs)
    served_batches = []

    with support.start_prefect(project) as prefect:
        for run_time in RUN_TIMES:
            deliver_hourly_files(logs, source_directory, run_time)
            prefect.run()
            verdict = read_verdict(project)
            assert (verdict.warnings, verdict.quarantined) == ([], [])
            test_days = EncodedDataset(project.dataset_directory).metadata.days["test"]
            assert list(test_days) == [str(run_time.date() - ONE_DAY)]
            requests = select_requests(impressions, run_time)
            served_batches.append(fetch_served_features(project, requests))
        server_log = prefect.process.log.read_text()
    assert [line for line in server_log.splitlines() if re.search("Warning: |WARNING", line)] == []

    events = json.loads(
        support.run_command(project, "fibinet", "history", "--json", "--all").stdout
    )
    print(*(f"{event['action']}: {event['reason']}" for event in events), sep="\n")
    evaluated_days = [event["champion_metrics"]["day"] for event in events[1:]]
    assert evaluated_days == [str(run_time.date() - ONE_DAY) for run_time in RUN_TIMES[1:]]
    assert sum(event["action"] == "promoted" for event in events) >= 4

    # The eighth night's dataset holds every request that the seven champions served.
    deliver_hourly_files(logs, source_directory, RUN_TIMES[-1] + ONE_DAY)
    support.run_stages(project, *support.DATA_STAGES)
    training_features = load_training_features(project)
    assert len(training_features) == len(impressions)
    served_features = pl.concat(served_batches)
    print(f"Comparing {served_features.width - 1} features of {len(served_features):,} requests.")
    training_features = training_features.with_columns(time_ms=pl.col(TIME).dt.epoch("ms"))
    training_features = training_features.filter(
        pl.col("time_ms") >= 1000 * FIRST_RUN_TIME.timestamp()
    )
    assert_frame_equal(
        served_features.sort(REQUEST_COLUMNS),
        training_features[served_features.columns].sort(REQUEST_COLUMNS),
        check_dtypes=False,
        check_exact=True,
    )
