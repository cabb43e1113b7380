"""Runs a project's own suites on the rows of each day."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from fibinet.config.schema import FILE, LABEL, LINE, TIME, WEIGHT, Schema, get_outcome_column
from fibinet.console import track_progress
from fibinet.errors import FibinetError
from fibinet.ingestion.row_ids import get_line_number
from fibinet.ingestion.weights import merge_count_rows
from fibinet.quality.days import Day
from fibinet.quality.findings import (
    MAX_EXAMPLE_COUNT,
    Example,
    Finding,
    Severity,
    Subject,
    format_cell,
)
from fibinet.quality.profiler import Profiler
from fibinet.quality.suites import SuiteResult, SuiteRunner, list_failures
from fibinet.resources import Resources

_BYTES_PER_CELL = 100
"""Approximately what GX needs for one value in pandas."""
_MAX_DOCUMENTED_DAY_COUNT = 10


@dataclass(frozen=True)
class _DayResult:
    """GX's result for one day, and the example lines of each of its failures."""

    result: SuiteResult
    examples: list[tuple[Example, ...]]


def run_custom_suite(
    name: str, days: Sequence[Day], runner: SuiteRunner, profiler: Profiler
) -> tuple[list[Finding], dict[str, SuiteResult]]:
    """Run the suite `name` on each day. A critical failure quarantines that day.

    Returns:
        The findings, newest day first, and the results to show in the Data Docs, by page title.
    """
    findings, results = [], {}
    for day in track_progress(days[::-1], f"Running {name}", "days"):
        day_result = profiler.cache.get_or_compute(
            ["suite", day.key, name, json.dumps(runner.documents[name])],
            _DayResult,
            partial(_run_on_day, name, day, runner, profiler.schema, profiler.resources),
        )
        results[f"{name}, {day.name}"] = day_result.result
        failures = list_failures(day_result.result)
        for failure, examples in zip(failures, day_result.examples, strict=True):
            if failure.has_raised:  # The suite is at fault, and not the day.
                severity = Severity.BLOCKING
            else:
                severity = Severity.QUARANTINE if failure.is_critical else Severity.WARNING
            message = f"{day.name}: {failure.title.rstrip('.')}: {failure.summary}."
            check, subject = f"{name}: {failure.title}", Subject(day.kind, day.name)
            findings.append(Finding(check, severity, message, subject, day.is_new, examples))
    failed_first = sorted(results.items(), key=lambda item: bool(item[1]["success"]))
    return findings, dict(failed_first[:_MAX_DOCUMENTED_DAY_COUNT])


def _run_on_day(
    name: str, day: Day, runner: SuiteRunner, schema: Schema, resources: Resources
) -> _DayResult:
    required_bytes = day.row_count * len(schema.fields) * _BYTES_PER_CELL
    if required_bytes > resources.memory_bytes:
        raise FibinetError(
            f"The suite {name} needs all {day.row_count:,} rows of {day.name} in memory, about "
            f"{required_bytes / 1e9:.0f} GB, but the limit is {resources.memory_bytes / 1e9:.0f} "
            "GB. Raise resources.memory_gb, or move its checks to the built-in suites."
        )
    rows = day.scan().collect()
    if schema.impressions:
        rows = merge_count_rows(rows, schema)
    source_names = {LABEL: schema.label} | {get_outcome_column(n): n for n in schema.outcomes}
    if weight := schema.weight or schema.impressions:
        source_names[WEIGHT] = weight
    if schema.time:
        source_names[TIME] = schema.time.column
    renamed_columns = (
        pl.col(column).alias(source_name)
        for column, source_name in source_names.items()
        if source_name not in schema.fields
    )
    frame = rows.select(*schema.fields, *renamed_columns)
    result = runner.run_suite(name, frame.to_pandas(), MAX_EXAMPLE_COUNT)
    examples = [
        tuple(
            Example(
                rows[index, FILE],
                get_line_number(rows[index, LINE]),
                failure.column or "",
                format_cell(frame[index, failure.column]) if failure.column else "",
            )
            for index in failure.row_indices
        )
        for failure in list_failures(result)
    ]
    return _DayResult(result, examples)
