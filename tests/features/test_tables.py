from datetime import timedelta

import polars as pl
import pytest
from feature_projects import (
    ADS_TABLE,
    SCHEMA,
    create_ads,
    create_project,
    deliver_files,
    get_time,
    join_logs,
    simulate_days,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from fibinet import sql
from fibinet.config.schema import Schema
from fibinet.errors import FibinetError
from fibinet.features.availability import Snapshot
from fibinet.features.build import fingerprint_day_inputs
from fibinet.features.tables import write_table_view
from fibinet.features.views import list_table_views, list_usable_inputs, list_views, select_views
from fibinet.ingestion.quarantine import QuarantinedItem, write_quarantine
from fibinet.resources import Resources

TASTE_SCHEMA = Schema.from_dict(
    SCHEMA
    | {
        "tables": {"ads": ADS_TABLE},
        "history": {
            "user": {"keys": ["user"], "recent": "category"},
            "taste": {"keys": ["user", "category"]},
        },
    }
)


@pytest.fixture
def table_project(tmp_path):
    project = create_project(tmp_path, tables={"ads": ADS_TABLE})
    deliver_files(project, logs0=simulate_days(0, 2), ads=create_ads("first"))
    return project


def list_categories(rows):
    return sorted(set(rows["category"]), key=str)


def test_a_snapshot_holds_from_the_refresh_after_its_delivery(table_project):
    deliver_files(table_project, logs2=simulate_days(2, 3), ads=create_ads("second"))
    deliver_files(table_project, logs3=simulate_days(3, 4))

    rows, is_later = join_logs(table_project), pl.col("_time") >= get_time(3, hours=3)
    assert list_categories(rows.filter(~is_later)) == ["first"]
    assert list_categories(rows.filter(is_later)) == ["second"]


def test_a_retired_key_keeps_its_last_values(table_project):
    deliver_files(table_project, logs2=simulate_days(2, 3), ads=create_ads("second", ads="23"))
    deliver_files(table_project, logs3=simulate_days(3, 4))

    assert list_categories(join_logs(table_project).filter(ad="0")) == ["first"]


def test_a_new_snapshot_changes_no_earlier_days_fingerprint(table_project):
    expected = fingerprint_day_inputs(table_project.features_directory)

    deliver_files(table_project, logs2=simulate_days(2, 3), ads=create_ads("second"))

    actual = fingerprint_day_inputs(table_project.features_directory)
    assert len(expected) == 2
    assert expected.items() < actual.items()


def test_a_quarantined_snapshot_is_not_used(table_project):
    write_quarantine(table_project, [QuarantinedItem("file", "ads2.csv", "duplicate keys")])

    deliver_files(table_project, logs2=simulate_days(2, 3), ads2=create_ads("second"))
    deliver_files(table_project, logs3=simulate_days(3, 4))

    assert list_categories(join_logs(table_project)) == ["first"]


def test_logs_without_times_get_the_newest_snapshot(tmp_path):
    project = create_project(tmp_path, time=None, history={}, tables={"ads": ADS_TABLE})
    deliver_files(project, logs=simulate_days(0, 1), ads=create_ads("first"))

    deliver_files(project, ads=create_ads("second", ads="123"))

    assert dict(join_logs(project)["ad", "category"].rows()) == {"0": "first"} | dict.fromkeys(
        "123", "second"
    )


def test_a_dated_row_holds_from_its_time_unless_it_arrives_late(tmp_path):
    project = create_project(tmp_path, tables={"ads": ADS_TABLE | {"time": "since"}})
    first_rows = create_ads("first").with_columns(since=get_time(-1))
    deliver_files(project, logs0=simulate_days(0, 2), ads=first_rows)
    late_row = create_ads("late", ads="0").with_columns(since=get_time(0, hours=12))
    punctual_row = create_ads("punctual", ads="1").with_columns(since=get_time(2, hours=12))
    deliver_files(project, logs2=simulate_days(2, 4), ads=pl.concat([late_row, punctual_row]))
    deliver_files(project, logs4=simulate_days(4, 5))

    refresh_day = (pl.col("_time") - timedelta(hours=3)).dt.day().min()
    first_days = dict(join_logs(project).group_by("category").agg(refresh_day).rows())

    assert (first_days["punctual"], first_days["late"]) == (4, 5)


@settings(max_examples=8)
@given(
    st.lists(
        st.dictionaries(st.tuples(st.sampled_from("ab"), st.integers(0, 8)), st.sampled_from("xy")),
        min_size=1,
        max_size=3,
    )
)
def test_a_dated_view_gives_the_newest_row_that_had_been_delivered(tmp_path_factory, deliveries):
    directory, snapshots = tmp_path_factory.mktemp("snapshots"), []
    for index, rows in enumerate(deliveries):
        frame = pl.DataFrame(
            [(ad, get_time(day), category, "", 0) for (ad, day), category in rows.items()],
            {
                "ad": str,
                "_time": pl.Datetime("us", "UTC"),
                "category": str,
                "_file": str,
                "_line": int,
            },
            orient="row",
        )
        frame.write_parquet(path := directory / f"{index}.parquet")
        times = (3 * index, 3 * index - 3 if index > 1 else -1) if index else (-1, -1)
        snapshots.append(Snapshot(*map(get_time, times), (path,)))
    (view,) = list_table_views(TASTE_SCHEMA, directory)
    with sql.connect(Resources()) as connection:
        write_table_view(connection, view, snapshots, is_dated=True, previous_path=None)

    versions, delivered_rows = pl.read_parquet(view.path), {}
    for index, rows in enumerate(deliveries):
        delivered_rows |= rows
        expected = {ad: v for (ad, day), v in sorted(delivered_rows.items()) if day <= 3 * index}
        if index or len(deliveries) == 1:
            available = versions.filter(pl.col("_available_at") <= get_time(3 * index))
            assert dict(available.sort("_available_at")["ad", "category"].rows()) == expected


def test_history_that_derives_from_a_quarantined_column_is_no_model_input():
    quarantine = [QuarantinedItem("column", "category", "it holds later labels")]

    inputs = list_usable_inputs(TASTE_SCHEMA, quarantine)

    assert [item.name for item in inputs] == ["user", "ad", "user_impressions", "user_click_rate"]


def test_a_schema_whose_inputs_are_all_quarantined_is_refused():
    fields = {"ad": {"kind": "categorical", "use": False}}
    changes = {"fields": fields, "tables": {"ads": ADS_TABLE}, "history": {}}

    with pytest.raises(FibinetError, match="category"):
        list_usable_inputs(
            Schema.from_dict(SCHEMA | changes), [QuarantinedItem("column", "category", "")]
        )


@pytest.mark.parametrize(
    ("field_name", "expected"),
    [("ad", []), ("user_click_rate", ["user"]), ("taste_click_rate", ["ads", "taste"])],
)
def test_only_the_views_that_a_field_needs_are_selected(tmp_path, field_name, expected):
    views = select_views(list_views(TASTE_SCHEMA, tmp_path), [field_name])

    assert [view.name for view in views] == expected
