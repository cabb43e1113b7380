"""Validation tests everything that a model sees."""

import polars as pl
import support
from polars import col
from quality_support import (
    ADS,
    ADS_TABLE,
    INDEX,
    change_day,
    create_project,
    get_reasons,
    simulate_files,
    validate,
)

from fibinet.ingestion.quarantine import list_names

IS_BOUGHT = col("click") * (INDEX % 10 == 0)
LEAKING_PRICE = col("price") + 500 * col("click")


def test_a_post_click_history_key_blocks_although_no_model_reads_it(tmp_path):
    files = {
        name: rows.with_columns(basket=IS_BOUGHT, unused=IS_BOUGHT)
        for name, rows in simulate_files().items()
    }
    key = {"kind": "categorical", "use": False}
    schema = support.FLAT_SCHEMA | {
        "fields": support.FLAT_SCHEMA["fields"] | {"basket": key, "unused": key},
        "history": {"baskets": {"keys": ["basket"]}},
    }
    verdict = validate(create_project(tmp_path, files, schema))
    assert [message.partition(":")[0] for message in verdict.blocking] == ["basket leaks the label"]
    assert not verdict.quarantined


def test_a_leak_that_began_on_the_newest_day_blocks(tmp_path):
    device = pl.when(IS_BOUGHT == 1).then(pl.lit("desktop")).otherwise(pl.lit("phone"))
    verdict = validate(create_project(tmp_path, simulate_files() | change_day(3, device=device)))
    assert verdict.blocking[0].startswith("device leaks the label: from 2025-03-04 on")


def test_a_leak_that_has_ended_quarantines_its_day(tmp_path):
    verdict = validate(create_project(tmp_path, simulate_files() | change_day(1, LEAKING_PRICE)))
    assert not verdict.blocking
    assert "price leaks the label" in get_reasons(verdict)["day", "2025-03-02"]


def test_a_counter_in_the_first_snapshot_is_quarantined(tmp_path):
    files = simulate_files()
    rates = pl.concat(files.values()).group_by("ad").agg(score=col("click").mean())
    files["ads.csv"] = ADS.join(rates, "ad").with_columns(quality=col("ad") % 2 + col("ad") / 100)
    fields = {"shape": "categorical", "score": "numeric", "quality": "numeric"}
    schema = support.FLAT_SCHEMA | {"tables": {"ads": ADS_TABLE | {"fields": fields}}}
    verdict = validate(create_project(tmp_path, files, schema))
    assert (verdict.blocking, list(get_reasons(verdict))) == ([], [("column", "score")])


def test_a_dated_table_is_tested_after_its_point_in_time_join(tmp_path):
    files = simulate_files()
    day_start = col("ts") // 86_400_000 * 86_400_000
    daily = pl.concat(files.values()).group_by("user", day_start).agg(same_day=col("click").mean())
    previous_day = col("same_day").shift().over("user")
    files["users.csv"] = daily.sort("ts").with_columns(previous_day=previous_day)
    table = {
        "files": "users.csv",
        "key": "user",
        "time": support.FLAT_SCHEMA["time"],
        "fields": {"same_day": "numeric", "previous_day": "numeric"},
    }
    project = create_project(tmp_path, files, support.FLAT_SCHEMA | {"tables": {"users": table}})
    assert list_names(validate(project).quarantined, "column") == ["same_day"]
