"""Changed data warns, once. Ordinary data does not."""

import numpy as np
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
    replace_where,
    simulate_files,
    validate,
    write_files,
)

CHANGES = {
    "values": (
        change_day(
            3,
            replace_where(INDEX % 3 == 0, "ad", 99),
            replace_where(INDEX % 2 == 0, "click", 0),
            col("user").hash(),
            col("price") * 100,
            site=None,
        ),
        [
            "table ads fell to 67%",
            "click rate of 2025-03-04",
            "100% of the values of user are unseen",
            "price is outside its earlier range",
            "site is empty in all 1,500 rows of 2025-03-04",
        ],
    ),
    "distributions": (
        change_day(
            3,
            replace_where(INDEX % 2 == 0, "price", None),
            replace_where(INDEX % 10 > 0, "site", pl.lit("mail")),
            user=pl.lit("u0"),
        ),
        ["price is missing in 50%", "site has a drift", "user has 1 distinct values"],
    ),
    "rows": (
        {
            "day1.csv": pl.concat([support.simulate_flat_day(1)[::2]] * 2),
            "day2.csv": support.simulate_flat_day(2)[750:],
            "day3.csv": None,
            "day4.csv": support.simulate_flat_day(4, 4500),
        },
        [
            "50% of the rows are duplicates",
            "2025-03-03 is missing 1",
            "Days missing before 2025-03-05: 1",
            "volume of 2025-03-05 is 3.00",
        ],
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_data_warns(tmp_path, change):
    files, expected_texts = CHANGES[change]
    project = create_project(tmp_path, simulate_files() | {"ads.csv": ADS} | files, TABLE_SCHEMA)
    verdict = validate(project)
    assert [text for text in expected_texts if text not in "\n".join(verdict.warnings)] == []
    assert (verdict.blocking, verdict.quarantined) == ([], [])


def test_a_partial_first_day_and_an_unfinished_last_day_do_not_warn(tmp_path):
    night = support.simulate_flat_day(4, 3000)[:375].with_columns(site=pl.lit("mail"), price=None)
    files = simulate_files(row_count=3000) | {"day4.csv": night, "ads.csv": ADS}
    files["day0.csv"] = files["day0.csv"][-600:]
    verdict = validate(create_project(tmp_path, files, TABLE_SCHEMA))
    assert (verdict.blocking, verdict.quarantined, verdict.warnings) == ([], [], [])


def test_a_lasting_change_in_volume_warns_once(tmp_path):
    verdict = validate(create_project(tmp_path, simulate_files(6, 250) | simulate_files(3, 3000)))
    assert [warning[:24] for warning in verdict.warnings] == ["The volume of 2025-03-04"]


def test_an_experiment_that_ends_as_another_starts_is_no_swap(tmp_path):
    files = {
        name: rows.with_columns(old=INDEX % 4 * (day < 3), new=INDEX % 4 * (day >= 3))
        for day, (name, rows) in enumerate(simulate_files(5).items())
    }
    fields = support.FLAT_SCHEMA["fields"] | {"old": "categorical", "new": "categorical"}
    verdict = validate(create_project(tmp_path, files, support.FLAT_SCHEMA | {"fields": fields}))
    assert (verdict.blocking, verdict.quarantined) == ([], [])


def test_rows_that_collide_by_chance_are_no_duplicates(tmp_path):
    rng = np.random.default_rng(0)
    files = {
        f"day{day}-{hour}.csv": pl.DataFrame(
            {
                "impression_id": np.arange(60) + 60 * (24 * day + hour),
                "date": f"2025-03-0{day}",
                "site": rng.integers(4, size=60),
                "ad": rng.integers(5, size=60),
                "click": rng.binomial(1, 0.2, 60),
            }
        )
        for day in (1, 2)
        for hour in range(24)
    }
    fields = {"site": "categorical", "ad": "categorical"}
    schema = {"label": "click", "time": "date", "fields": fields}
    verdict = validate(create_project(tmp_path, files, schema))
    assert (verdict.blocking, verdict.warnings) == ([], [])
    assert "2,880 rows" in verdict.verdict


@pytest.fixture(scope="module")
def two_nights(tmp_path_factory):
    files = simulate_files(3) | change_day(1, site=None)
    project = create_project(tmp_path_factory.mktemp("two-nights"), files)
    first_verdict = validate(project, "collect")
    counts = {
        path: path.stat().st_mtime_ns for path in project.profiles_directory.glob("*.parquet")
    }
    second_verdict = validate(write_files(project, change_day(3)), "collect")
    return project, counts, (first_verdict, second_verdict)


def test_an_old_warning_stays_in_the_report_but_is_not_repeated(two_nights):
    project, _, (first_verdict, second_verdict) = two_nights
    assert not second_verdict.warnings
    assert first_verdict.warnings[0] in project.quality_report_path.read_text()


def test_only_a_new_day_is_counted(two_nights):
    project, previous_counts, _ = two_nights
    counts = {
        path: path.stat().st_mtime_ns for path in project.profiles_directory.glob("*.parquet")
    }
    assert previous_counts.items() < counts.items()
    assert len(counts) == len(previous_counts) + 1


def test_control_characters_from_the_logs_are_shown_as_text(tmp_path):
    files = change_day(0, replace_where(INDEX == 7, "price", pl.lit("\x1b[2J")))
    project = create_project(tmp_path, files)
    for text in validate(project).warnings[0], project.quality_report_path.read_text():
        assert "\x1b" not in text
        assert "\\x1b[2J" in text
