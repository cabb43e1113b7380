from datetime import timedelta
from itertools import pairwise

import polars as pl
import pytest
from feature_projects import (
    ADS_TABLE,
    create_ads,
    create_project,
    deliver_files,
    get_time,
    join_logs,
    look_up_features,
    select_features,
    simulate_days,
    simulate_logs,
)
from polars.testing import assert_frame_equal

from fibinet import sql
from fibinet.errors import FibinetError
from fibinet.features.availability import Refresh, list_delivery_times, list_refreshes
from fibinet.features.join import join_features
from fibinet.features.materialization import materialize_features
from fibinet.features.retrieval import retrieve_training_set
from fibinet.ingestion.partitions import Delivery, Partitions, Schedule

SCHEMA_CHANGES = {
    "tables": {"ads": ADS_TABLE},
    "history": {
        "user": {"keys": ["user"], "recency": True, "recent": "ad"},
        "taste": {"keys": ["user", "category"], "window_days": 2},
    },
}
NIGHTLY = Schedule("0 3 * * *", "UTC")


def create_partitions(deliveries, schedule=NIGHTLY):
    return Partitions(None, {}, deliveries=tuple(deliveries), schedule=(schedule,))


@pytest.mark.parametrize(
    ("zone", "refresh_hours", "is_live"),
    [("America/Los_Angeles", [11, 11, 11, 11], False), ("UTC", [3, 7, 1, 4], True)],
    ids=["replay on the schedule", "live at irregular hours"],
)
def test_served_features_equal_the_training_sets(tmp_path, zone, refresh_hours, is_live):
    project = create_project(tmp_path, time={"column": "at", "zone": zone}, **SCHEMA_CHANGES)
    cuts = [get_time(0), *(get_time(3 + day, hours) for day, hours in enumerate(refresh_hours))]
    served_rows = []
    for night, (start, end) in enumerate(pairwise(cuts)):
        logs = simulate_logs(start, end)
        if night:
            materialize_features(project, [])
            served_rows.append(look_up_features(project, logs))
        files = {f"logs{night}": logs, "ads": create_ads(f"c{night % 2}", ads="0123"[night:])}
        deliver_files(project, received_at=end if is_live else None, **files)

    partitions = Partitions.open(project.partitions_directory)
    training_rows = pl.read_parquet(retrieve_training_set(project, partitions, tmp_path / "joined"))

    served = select_features(project, pl.concat(served_rows))
    assert_frame_equal(served, select_features(project, training_rows.tail(len(served))))
    assert served["taste_impressions"].is_not_null().any()


def test_rows_after_the_watermark_get_the_online_features_in_predict(tmp_path):
    project = create_project(tmp_path, **SCHEMA_CHANGES)
    deliver_files(project, logs0=simulate_days(0, 2), ads=create_ads("first"))
    deliver_files(project, logs2=simulate_days(2, 3), ads=create_ads("second"))
    materialize_features(project, [])
    logs = simulate_days(3, 4)

    schema, directory = project.params.schema, project.features_directory
    with sql.connect(project.resources) as connection:
        connection.register("logs", logs.rename({"at": "_time"}))
        joined_rows = join_features("logs", schema, directory, is_serving=True)
        offline_rows = connection.sql(f"FROM {joined_rows} ORDER BY _time").pl()

    online_rows = look_up_features(project, logs)
    assert_frame_equal(
        select_features(project, offline_rows), select_features(project, online_rows)
    )


def test_impressions_with_dates_only_get_the_previous_days_history(tmp_path):
    project = create_project(tmp_path)
    logs = simulate_days(0, 3).with_columns(pl.col("at").dt.truncate("1d"), user=pl.lit("u"))

    deliver_files(project, logs=logs)

    counts = join_logs(project)["user_impressions"].unique(maintain_order=True)
    assert counts.to_list() == [None, 96, 192]


def test_a_backlog_is_refreshed_on_the_schedule():
    deliveries = [Delivery(get_time(day, 5), get_time(day)) for day in (1, 6)]

    refreshes = list_refreshes(create_partitions(deliveries), get_time(0, 4), get_time(7))

    ticks = [Refresh(get_time(day, 3), get_time(day, 3)) for day in (0, 1, 5, 6)]
    recorded = [Refresh(item.received_at, item.watermark) for item in deliveries]
    assert refreshes == sorted(ticks + recorded)


def test_logs_that_always_arrive_days_late_are_not_a_replay():
    deliveries = [Delivery(get_time(day), get_time(day - 5)) for day in range(10)]

    times = list_delivery_times(create_partitions(deliveries))

    assert times == [delivery.received_at for delivery in deliveries]


def test_no_refresh_precedes_its_watermark_when_the_logs_clock_is_ahead():
    deliveries = [Delivery(get_time(1) - timedelta(hours=5), get_time(1, hours=3))]

    refreshes = list_refreshes(create_partitions(deliveries), get_time(0), get_time(2))

    assert refreshes[-1] == Refresh(get_time(1, hours=3), get_time(1, hours=3))


def test_a_cron_alias_is_expanded():
    partitions = create_partitions([Delivery(None, None)], Schedule("@daily", "Asia/Tokyo"))

    refreshes = list_refreshes(partitions, get_time(0), get_time(1))

    assert [refresh.time for refresh in refreshes] == [get_time(0, -9), get_time(1, -9)]


def test_an_invalid_cron_expression_is_refused():
    partitions = create_partitions([Delivery(None, None)], Schedule("0 25 * * *", "UTC"))

    with pytest.raises(FibinetError, match="0 25"):
        list_refreshes(partitions, get_time(0), get_time(1))
