"""Runs all checks in order. Each step sees only the data that earlier steps did not quarantine."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from fibinet.config.schema import Schema
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.quarantine import QuarantinedItem, exclude_items
from fibinet.project import Project
from fibinet.quality.builtin_suites import CRITICAL_SEVERITIES, BuiltinSuites
from fibinet.quality.cache import ResultCache
from fibinet.quality.custom_suites import run_custom_suite
from fibinet.quality.days import (
    Day,
    list_days,
    list_new_files,
    select_finished_days,
    select_labelled_days,
)
from fibinet.quality.events import check_events
from fibinet.quality.findings import Finding, Severity, Subject, list_quarantined_items
from fibinet.quality.leakage.log_fields import check_log_fields
from fibinet.quality.leakage.side_tables import check_side_tables
from fibinet.quality.measures.days import DayMeasures, measure_days, measure_logs
from fibinet.quality.measures.fields import FieldMeasures, measure_fields
from fibinet.quality.measures.files import FileMeasures, measure_files
from fibinet.quality.measures.reference import Comparison, list_comparisons
from fibinet.quality.measures.tables import JoinMeasures, measure_joins, measure_tables
from fibinet.quality.profiler import Profiler
from fibinet.quality.suites import SuiteResult, SuiteRunner
from fibinet.quality.usability import check_usability

_SUCCESSOR_COUNT = 3


@dataclass(frozen=True)
class Validation:
    """The outcome of all checks.

    Attributes:
        findings: Most serious first.
        quarantined: The files, days and columns to leave out.
        check_count: The number of expectations that ran.
        row_count: The number of rows that are not quarantined.
        suite_results: GX's results, by page title.
        files: The table of the suite `files`; likewise `days`, `fields` and `joins`.
    """

    findings: list[Finding]
    quarantined: list[QuarantinedItem]
    check_count: int
    row_count: int
    suite_results: dict[str, SuiteResult]
    files: list[FileMeasures]
    days: list[DayMeasures]
    fields: list[FieldMeasures]
    joins: list[JoinMeasures]


def validate_partitions(project: Project, partitions: Partitions) -> Validation:
    """Check `partitions` against the project's suites, and for leakage."""
    schema, resources = project.params.schema, project.resources
    runner = SuiteRunner(project.expectations_directory)
    suites = BuiltinSuites(runner, partitions)
    cache = ResultCache(project.profiles_directory, [schema.fields, schema.tables, schema.outcomes])

    files = measure_files(partitions)
    findings = _list_unreadable_files(partitions) + suites.check_measures("files", files)
    readable = exclude_items(partitions, list_quarantined_items(findings))
    findings += suites.check_measures("tables", measure_tables(readable, schema, cache, resources))
    readable = exclude_items(partitions, list_quarantined_items(findings))

    days = list_days(readable, schema)
    suites.days = {day.name: day for day in days}
    if schema.events:
        findings += check_events(partitions, days, schema.events, readable.excluded_files)
    profiler = Profiler(days, schema, cache, resources)
    custom_results: dict[str, SuiteResult] = {}
    custom_names = sorted(runner.documents.keys() - CRITICAL_SEVERITIES.keys())
    for name in custom_names:
        custom_findings, results = run_custom_suite(
            name, select_finished_days(days), runner, profiler
        )
        findings += custom_findings
        custom_results |= results

    day_checks = _DayChecks(days, _list_dates(partitions, schema), suites, profiler)
    day_findings = day_checks.run(_get_quarantined_names(findings))
    valid_days = _drop_quarantined_days(days, findings + day_findings)
    leak_measures, leak_findings = check_log_fields(select_labelled_days(valid_days), profiler)
    findings += suites.check_measures("leaks", leak_measures) + leak_findings
    if _get_quarantined_names(leak_findings):
        day_findings = day_checks.run(_get_quarantined_names(findings))
    findings += day_findings

    valid_days = _drop_quarantined_days(days, findings)
    findings += check_side_tables(select_labelled_days(valid_days), readable, profiler)
    joins = measure_joins(day_checks.comparisons, readable, profiler)
    findings += _check_joins(joins, suites)
    totals = measure_logs([profiler.get_profile(day) for day in valid_days])
    quarantined = list_quarantined_items(findings)
    findings += check_usability(partitions, quarantined, project.params) or suites.check_measures(
        "logs", [totals]
    )
    cache.prune()

    suite_names = [*suites.results, *(custom_names if days else [])]
    return Validation(
        findings=sorted(_drop_redundant_warnings(findings), key=lambda finding: finding.severity),
        quarantined=quarantined,
        check_count=sum(len(runner.documents[name]["expectations"]) for name in suite_names),
        row_count=totals.row_count,
        suite_results=suites.results | custom_results,
        files=files,
        days=day_checks.day_measures,
        fields=day_checks.field_measures,
        joins=joins,
    )


class _DayChecks:
    """Runs the suites `days` and `fields`, and keeps the measures of their last run."""

    def __init__(
        self, days: list[Day], dates: Collection[str], suites: BuiltinSuites, profiler: Profiler
    ) -> None:
        self._days, self._dates, self._suites, self._profiler = days, dates, suites, profiler
        self._field_measures: dict[tuple[str, ...], list[FieldMeasures]] = {}
        self.comparisons: list[Comparison] = []
        self.day_measures: list[DayMeasures] = []
        self.field_measures: list[FieldMeasures] = []

    def run(self, quarantined_names: set[str]) -> list[Finding]:
        """Return the findings once no quarantined day is a reference day.

        A day's result depends on which earlier days are quarantined, so each iteration settles at
        least one more day.
        """
        findings: list[Finding] = []
        failed_names = set[str]()
        for _ in range(len(self._days)):
            self._measure(quarantined_names | failed_names)
            findings = self._suites.check_measures("days", self.day_measures)
            findings += self._suites.check_measures("fields", self.field_measures)
            previous_names, failed_names = failed_names, _get_quarantined_names(findings)
            if (failed_names ^ previous_names) <= {self._days[-1].name}:
                break
        return findings

    def _measure(self, quarantined_names: set[str]) -> None:
        profiler = self._profiler
        self.comparisons = list_comparisons(self._days, quarantined_names, profiler)
        self.day_measures = measure_days(self.comparisons, self._dates)
        novelties = profiler.get_novelties(
            [(item.day, item.reference_days) for item in self.comparisons if item.reference_days]
        )
        self.field_measures = []
        for index, comparison in enumerate(self.comparisons):
            key = tuple(day.name for day in (comparison.day, *comparison.reference_days))
            if key not in self._field_measures:
                later_days = self._days[index + 1 : index + 1 + _SUCCESSOR_COUNT]
                successors = [profiler.get_profile(day) for day in later_days if day.is_finished]
                self._field_measures[key] = measure_fields(
                    comparison, novelties.get(comparison.day.name, {}), successors, profiler.schema
                )
            self.field_measures += self._field_measures[key]


def _list_unreadable_files(partitions: Partitions) -> list[Finding]:
    new_files = list_new_files(partitions)
    check = "Every file can be read, and has rows."
    return [
        Finding(check, Severity.QUARANTINE, entry.error, Subject("file", name), name in new_files)
        for name, entry in partitions.files.items()
        if entry.error
    ]


def _list_dates(partitions: Partitions, schema: Schema) -> set[str]:
    """Return the days for which logs were delivered, including those that are not in use."""
    if not schema.time:
        return set()
    entries = [entry for entry in partitions.files.values() if not entry.table]
    dates = {day for entry in entries for day in entry.statistics or entry.days}
    return {day for day in dates if day >= (partitions.first or day)}


def _check_joins(joins: Sequence[JoinMeasures], suites: BuiltinSuites) -> list[Finding]:
    """Only the newest day blocks, because a table of live items may lack those of older days."""
    newest_day = next((join.day for join in reversed(joins) if join.coverage is not None), None)
    return [
        replace(finding, severity=Severity.WARNING)
        if finding.subject and finding.subject.name != newest_day
        else finding
        for finding in suites.check_measures("joins", joins)
    ]


def _get_quarantined_names(findings: Sequence[Finding]) -> set[str]:
    return {item.name for item in list_quarantined_items(findings) if item.kind != "column"}


def _drop_quarantined_days(days: Sequence[Day], findings: Sequence[Finding]) -> list[Day]:
    quarantined_names = _get_quarantined_names(findings)
    return [day for day in days if day.name not in quarantined_names]


def _drop_redundant_warnings(findings: Sequence[Finding]) -> list[Finding]:
    """Drop the warnings about data that is quarantined anyway."""
    subjects = {item.subject for item in findings if item.severity == Severity.QUARANTINE}
    return [
        finding
        for finding in findings
        if finding.severity != Severity.WARNING or finding.subject not in subjects
    ]
