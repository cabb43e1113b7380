"""Validation sees through sampling and aggregation."""

import polars as pl
import pytest
from polars import col
from quality_support import (
    create_project,
    expect_at_most,
    get_reasons,
    validate,
    write_suite,
)
from weighted_logs import (
    COUNT_SCHEMA,
    FIELDS,
    WEIGHT_SCHEMA,
    aggregate_rows,
    name_files,
    sample_non_clicks,
    simulate_day,
)

ADS_TABLE = {"files": "ads.csv", "key": "ad", "fields": {"total": "numeric", "size": "numeric"}}


def test_sampling_rates_that_differ_by_day_and_by_site_raise_no_alarm(tmp_path):
    days = []
    for day, fraction in enumerate([0.5, 0.5, 0.05]):
        fractions = pl.when(col("site") == 0).then(0.001).otherwise(fraction)
        days.append(sample_non_clicks(simulate_day(day, 30_000), fractions, seed=day))
    verdict = validate(create_project(tmp_path, name_files(days), WEIGHT_SCHEMA))
    assert (verdict.blocking, verdict.quarantined, verdict.warnings) == ([], [], [])


def test_the_volume_and_click_rate_of_counts_are_those_of_their_impressions(tmp_path):
    days = [aggregate_rows(simulate_day(day)) for day in range(3)]
    days[2] = days[2].with_columns(col("views") * 10)
    verdict = validate(create_project(tmp_path, name_files(days), COUNT_SCHEMA))
    volume, click_rate = sorted(verdict.warnings, reverse=True)
    assert "10.00 times the usual: 40,000" in volume
    assert "click rate" in click_rate


def test_fields_computed_from_a_row_s_counts_block(tmp_path):
    """Nearly every row has clicks and non-clicks, so no value is pure."""
    rate, price = (col("click") / col("views")).round(4), col("ad") * 1.5
    days = [aggregate_rows(simulate_day(day, 100_000)) for day in range(2)]
    days = [rows.with_columns(rate=rate, price=price).filter(col("click") > 0) for rows in days]
    schema = COUNT_SCHEMA | {"fields": FIELDS | {"rate": "numeric", "price": "numeric"}}
    verdict = validate(create_project(tmp_path, name_files(days), schema))
    assert [message.partition(":")[0] for message in verdict.blocking] == ["rate leaks the label"]


@pytest.mark.parametrize("has_counts", [True, False])
def test_a_table_s_click_counter_is_quarantined(tmp_path, has_counts):
    days = [simulate_day(day, 30_000, user_count=2, ad_count=1000) for day in range(2)]
    ads = pl.concat(days).group_by("ad").agg(total=col("click").sum(), size=pl.len())
    days = [aggregate_rows(rows) if has_counts else sample_non_clicks(rows, 0.2) for rows in days]
    schema = (COUNT_SCHEMA if has_counts else WEIGHT_SCHEMA) | {"tables": {"ads": ADS_TABLE}}
    verdict = validate(create_project(tmp_path, name_files(days) | {"ads.csv": ads}, schema))
    assert list(get_reasons(verdict)) == [("column", "total")]


def test_a_custom_suite_sees_the_logged_counts(tmp_path):
    rows = aggregate_rows(simulate_day(0))
    rows[3, "click"], rows[3, "views"] = 600, 1200
    project = create_project(tmp_path, name_files([rows]), COUNT_SCHEMA)
    write_suite(
        project, *(expect_at_most(name, 1000, severity="warning") for name in ("click", "views"))
    )
    (warning,) = validate(project).warnings
    assert "views" in warning
