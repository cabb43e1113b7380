"""Runs the built-in suites on tables of measures, and converts their failures to findings."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from fibinet.config.schema import FILE, LINE
from fibinet.errors import FibinetError
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.row_ids import get_line_number
from fibinet.quality.days import Day, list_new_files
from fibinet.quality.findings import (
    MAX_EXAMPLE_COUNT,
    Example,
    Finding,
    Severity,
    Subject,
    format_cell,
)
from fibinet.quality.measures.columns import convert_to_columns
from fibinet.quality.measures.files import read_rejected_lines
from fibinet.quality.suites import FailedExpectation, SuiteResult, SuiteRunner, list_failures

CRITICAL_SEVERITIES = {
    "files": Severity.QUARANTINE,
    "tables": Severity.QUARANTINE,
    "days": Severity.QUARANTINE,
    "fields": Severity.QUARANTINE,
    "joins": Severity.BLOCKING,
    "leaks": Severity.BLOCKING,
    "logs": Severity.BLOCKING,
}
"""The built-in suites, and the consequence of failing one of their critical expectations."""

type _Columns = dict[str, Any]


class BuiltinSuites:
    """The built-in suites of one project.

    Attributes:
        results: The last result of each suite that has run.
        days: The days that the measures refer to.
    """

    def __init__(self, runner: SuiteRunner, partitions: Partitions) -> None:
        if missing_names := sorted(CRITICAL_SEVERITIES.keys() - runner.documents.keys()):
            raise FibinetError(
                f"The suite great_expectations/expectations/{missing_names[0]}.json is missing."
            )
        self.results: dict[str, SuiteResult] = {}
        self.days: dict[str, Day] = {}
        self._runner, self._partitions = runner, partitions
        self._new_files = list_new_files(partitions)

    def check_measures(self, name: str, measures: Sequence[object]) -> list[Finding]:
        """Run the suite `name` on a table of measures, and return its findings, last row first."""
        if not measures:
            return []
        rows = [convert_to_columns(row) for row in measures]
        frame = pd.DataFrame(rows)
        frame = frame.astype({column: float for column in frame if frame[column].isna().all()})
        self.results[name] = self._runner.run_suite(name, frame, len(rows))
        return [
            finding
            for failure in list_failures(self.results[name])
            for finding in self._create_findings(name, failure, rows)
        ]

    def _create_findings(
        self, suite: str, failure: FailedExpectation, rows: list[_Columns]
    ) -> Iterator[Finding]:
        if failure.has_raised or not failure.row_indices:  # No file or day is at fault.
            is_blocking = failure.has_raised or failure.is_critical
            message = f"{suite}: {failure.title.rstrip('.')}: {failure.summary}."
            yield Finding(
                failure.title, Severity.BLOCKING if is_blocking else Severity.WARNING, message
            )
            return
        severity = CRITICAL_SEVERITIES[suite] if failure.is_critical else Severity.WARNING
        for position, index in enumerate(sorted(failure.row_indices, reverse=True)):
            row = rows[index]
            message = _format_message(failure, row)
            examples = self._read_examples(row) if position < MAX_EXAMPLE_COUNT else ()
            for subject, is_new in self._list_subjects(row):
                yield Finding(failure.title, severity, message, subject, is_new, examples)

    def _list_subjects(self, row: _Columns) -> list[tuple[Subject | None, bool]]:
        """Return what a row of measures is about, and whether that is new."""
        if "day" in row:
            day = self.days[row["day"]]
            return [(Subject(day.kind, day.name), day.is_new)]
        if files := [row["file"]] if "file" in row else row.get("files"):
            return [(Subject("file", file), file in self._new_files) for file in files]
        return [(None, True)]

    def _read_examples(self, row: _Columns) -> tuple[Example, ...]:
        if "file" in row:
            entry = self._partitions.files[row["file"]]
            lines = read_rejected_lines(self._partitions, entry, MAX_EXAMPLE_COUNT)
            return tuple(Example(row["file"], *line) for line in lines)
        if "day" in row and "field" in row:
            cells = self.days[row["day"]].scan().select(FILE, LINE, row["field"]).head(2).collect()
            return tuple(
                Example(file, get_line_number(row_id), row["field"], format_cell(value))
                for file, row_id, value in cells.rows()
            )
        return ()


def _format_message(failure: FailedExpectation, row: _Columns) -> str:
    if not failure.message_template:
        names = [str(row[key]) for key in ("file", "table", "field", "day") if key in row]
        value = row.get(failure.column or "")
        return f"{', '.join(names) or 'The logs'}: {failure.column} is {value}."
    try:
        return failure.message_template.format_map(row)
    except (KeyError, ValueError, TypeError) as error:
        raise FibinetError(
            f'meta.message of the expectation "{failure.title}" cannot be formatted: {error!r}'
        ) from error
