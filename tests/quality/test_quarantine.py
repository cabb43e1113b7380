"""Unusable data is quarantined. The run fails only for the newest data, or for half of it."""

import polars as pl
import pytest
import support
from polars import col
from quality_support import (
    ADS,
    INDEX,
    TABLE_SCHEMA,
    change_day,
    create_project,
    expect_at_most,
    get_reasons,
    replace_where,
    simulate_files,
    validate,
    write_files,
    write_suite,
)

from fibinet.errors import FibinetError
from fibinet.features.online.state import read_online_state
from fibinet.ingestion.quarantine import load_validated_partitions, read_quarantine

SWAP = {"site": "device", "device": "site"}
CONFLICTING_ADS = pl.concat([ADS, ADS[:1].with_columns(shape=pl.lit("round"))])


@pytest.fixture(scope="module")
def old_defects(tmp_path_factory):
    small_file = support.simulate_flat_day(8, 40, seed=1).write_csv()
    files = simulate_files(10) | {
        **change_day(0, **SWAP),
        **change_day(3, click=0),
        **change_day(4, replace_where(INDEX % 10 == 0, "price", pl.lit("n.a."))),
        **change_day(6, replace_where(INDEX == 7, "click", None)),
        **change_day(7, **SWAP),
        "small.csv": small_file + "1741478400000,u1",
        "empty.csv": "",
        "header.csv": support.simulate_flat_day(0).clear(),
        "manifest.json": '{"exported": 10}',
    }
    project = create_project(tmp_path_factory.mktemp("old-defects"), files)
    return project, validate(project)


def test_old_defects_are_quarantined_and_the_run_continues(old_defects):
    _, verdict = old_defects
    assert not verdict.blocking
    assert get_reasons(verdict).keys() == {
        *(("day", f"2025-03-0{day}") for day in (1, 4, 8)),
        *(("file", name) for name in ("day4.csv", "empty.csv", "header.csv", "manifest.json")),
    }


def test_a_few_bad_lines_only_warn_and_a_quarantined_day_is_no_reference(old_defects):
    files = [warning.partition(":")[0] for warning in old_defects[1].warnings]
    assert sorted(files) == ["day6.csv", "small.csv"]


def test_later_stages_do_not_see_quarantined_rows(old_defects):
    row_counts = load_validated_partitions(old_defects[0]).count_rows_by_day()
    expected = {2: 1500, 3: 1500, 6: 1500, 7: 1499, 9: 1540, 10: 1500}
    assert row_counts == {f"2025-03-{day:02}": count for day, count in expected.items()}


def test_the_stages_dvc_output_restores_the_quarantine(old_defects):
    project, verdict = old_defects
    project.quarantine_path.write_text("[]")
    assert read_quarantine(project) == verdict.quarantined


BLOCKING_DEFECTS = {
    "no clicks": (change_day(3, click=0), "2025-03-04 has no clicks"),
    "only clicks": (change_day(3, click=1), "nothing but clicks"),
    "three labels": (change_day(3, replace_where(INDEX % 4 == 0, "click", -1)), "-1, 0 and 1"),
    "seconds for milliseconds": (change_day(3, col("ts") // 1000), "day3.csv"),
    "swapped columns": (change_day(3, **SWAP), "site and device look swapped"),
    "unreadable file": ({"day3.csv": "<html>\nBad gateway\n</html>"}, "newest log files"),
    "half of the window": (change_day(0, click=0) | change_day(1, click=0), "50% of the training"),
    "duplicate keys": ({"ads.csv": CONFLICTING_ADS}, "duplicate keys"),
    "table of other ids": ({"ads.csv": ADS.with_columns(col("ad") + 100)}, "join finds nothing"),
}


@pytest.mark.parametrize("defect", BLOCKING_DEFECTS)
def test_unusable_data_blocks_the_later_stages(tmp_path, defect):
    files, expected = BLOCKING_DEFECTS[defect]
    project = create_project(tmp_path, simulate_files() | {"ads.csv": ADS} | files, TABLE_SCHEMA)
    assert expected in "\n".join(validate(project).blocking)
    with pytest.raises(FibinetError, match="not passed"):
        load_validated_partitions(project)


def test_an_empty_newest_file_blocks_only_if_nothing_else_arrived(tmp_path):
    project = create_project(tmp_path, simulate_files(3) | {"day3.csv": ""})
    assert not validate(project, "collect").blocking
    assert validate(write_files(project, {"day4.csv": ""}), "collect").blocking


def test_bad_labels_that_could_be_many_of_the_clicks_quarantine_their_file(tmp_path):
    labels = pl.when(INDEX < 12).then(2).when(INDEX < 24).then(1).otherwise(0)
    verdict = validate(create_project(tmp_path, simulate_files() | change_day(1, click=labels)))
    assert "12 of 1,500 rows have a bad label" in get_reasons(verdict)["file", "day1.csv"]


def test_without_a_time_a_file_takes_the_role_of_a_day(tmp_path):
    schema = {key: value for key, value in support.FLAT_SCHEMA.items() if key != "time"}
    verdict = validate(create_project(tmp_path, simulate_files() | change_day(1, click=0), schema))
    assert (verdict.blocking, list(get_reasons(verdict))) == ([], [("file", "day1.csv")])


def test_a_day_whose_clicks_may_still_arrive_is_not_quarantined(tmp_path):
    schema = support.FLAT_SCHEMA | {"label_lag_days": 1}
    verdict = validate(create_project(tmp_path, simulate_files() | change_day(3, click=0), schema))
    assert (verdict.blocking, verdict.quarantined, verdict.warnings) == ([], [], [])


def test_a_value_may_change_between_snapshots_but_not_within_one(tmp_path):
    project = create_project(tmp_path, simulate_files(3) | {"ads.csv": ADS}, TABLE_SCHEMA)
    support.run_stages(project, "collect")
    write_files(project, {"ads.csv": ADS.with_columns(shape=pl.lit("round"))})
    support.run_stages(project, "collect")
    verdict = validate(write_files(project, {"ads.csv": CONFLICTING_ADS}), "collect")
    assert (verdict.blocking, list(get_reasons(verdict))) == ([], [("file", "ads.csv")])


def test_the_released_suites_tolerate_a_bad_label_too(tmp_path):
    files = simulate_files(1, 60) | change_day(1, replace_where(INDEX == 7, "click", 2))
    project = create_project(tmp_path, files | {"day0.csv": files["day0.csv"].write_csv() + "1,u"})
    checks = expect_at_most("bad_labels", 0), expect_at_most("set_aside_share", 0.01)
    write_suite(project, *checks, name="files")
    verdict = validate(project)
    assert (verdict.blocking, verdict.quarantined) == ([], [])


def test_a_failed_validation_refreshes_the_online_store_from_the_valid_days(project):
    previous_watermark = read_online_state(project, project.params.schema).watermark
    day_count = support.SMALL_DEMO["days"] + 2
    project = support.run_stages(
        support.set_param(project, "logs.simulate.days", day_count), "collect"
    )
    support.rewrite_csv(support.list_day_files(project)[-1], pl.lit(0).alias("click"))
    assert validate(project).blocking
    assert read_online_state(project, project.params.schema).watermark > previous_watermark
