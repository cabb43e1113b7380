"""Creates small projects with planted defects, and validates them."""

import json
from contextlib import ExitStack, suppress
from unittest.mock import patch

import polars as pl
import support

from fibinet.errors import FibinetError
from fibinet.quality.verdict import read_verdict

ADS_TABLE = {"files": "ads.csv", "key": "ad", "fields": {"shape": "categorical"}}
TABLE_SCHEMA = support.FLAT_SCHEMA | {"tables": {"ads": ADS_TABLE}}
ADS = pl.DataFrame({"ad": range(40), "shape": ["wide", "wide", "tall", "tall"] * 10})
INDEX = pl.int_range(pl.len())


def simulate_files(day_count=4, row_count=1500):
    """Return the frames of `day0.csv`, `day1.csv` and so on. Day 0 is 2025-03-01."""
    return {f"day{day}.csv": support.simulate_flat_day(day, row_count) for day in range(day_count)}


def change_day(day, *expressions, **named_expressions):
    rows = support.simulate_flat_day(day).with_columns(*expressions, **named_expressions)
    return {f"day{day}.csv": rows}


def replace_where(condition, name, value):
    return pl.when(condition).then(value).otherwise(name).alias(name)


def write_files(project, files):
    """Write each frame or text into data/. None stands for no file."""
    for name, content in files.items():
        if isinstance(content, str):
            (project.data_directory / name).write_text(content)
        elif content is not None:
            content.write_csv(project.data_directory / name)
    return project


def create_project(directory, files, schema=support.FLAT_SCHEMA):
    return write_files(support.create_test_project(directory / "project", schema=schema), files)


def validate(project, *first_stages, render=False):
    """Return the verdict, whether or not validation passes. Plots and Data Docs are slow."""
    support.run_stages(project, *first_stages, "ingest")
    project.quality_verdict_path.unlink(missing_ok=True)
    with ExitStack() as stack, suppress(FibinetError):
        if not render:
            stack.enter_context(patch("fibinet.quality.report._plot_measures", return_value={}))
            stack.enter_context(patch("fibinet.stages.validate.write_data_docs"))
        support.run_stages(project, "validate")
    verdict = read_verdict(project)
    assert project.validation_path.exists() == (not verdict.blocking)
    return verdict


def get_reasons(verdict):
    return {(item.kind, item.name): item.reason for item in verdict.quarantined}


def write_suite(project, *expectations, name="custom"):
    path = project.expectations_directory / "expectations" / f"{name}.json"
    path.write_text(json.dumps({"name": name, "expectations": expectations}))


def expect_at_most(column, max_value=1000, **options):
    kwargs = {"column": column, "max_value": max_value}
    return {"type": "expect_column_values_to_be_between", "kwargs": kwargs, **options}
