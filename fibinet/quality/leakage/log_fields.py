"""Tests the fields of the logs for leakage, on each day and on the newest days together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from fibinet import sql
from fibinet.config.schema import FILE, LINE, Schema
from fibinet.console import track_progress
from fibinet.ingestion.weights import count_clicks_sql, count_rows_sql
from fibinet.quality.day_profile import list_log_fields
from fibinet.quality.days import Day
from fibinet.quality.findings import Finding, Severity, Subject
from fibinet.quality.leakage.table_columns import detect_underdispersion
from fibinet.quality.leakage.values import (
    RECENT_DAY_COUNTS,
    Evidence,
    add_recent_evidence,
    detect_leakage,
    name_evidence,
)
from fibinet.quality.profiler import Profiler
from fibinet.quality.value_counts import sum_counts_sql

_WINDOW_DAY_COUNT = 7


@dataclass(frozen=True)
class LeakMeasures:
    """A row of the table of the suite `leaks`.

    Attributes:
        field: The name of a model input, or of a key of a history or a side table.
        leak_count: 1 if the field leaks the label on the newest days, and else 0.
        evidence: Describes the leak.
    """

    field: str
    leak_count: int
    evidence: str | None


def check_log_fields(
    days: Sequence[Day], profiler: Profiler
) -> tuple[list[LeakMeasures], list[Finding]]:
    """Test the fields on `days`, which are valid and have final labels.

    Returns:
        The table of the suite `leaks`; and findings that quarantine the days of a leak that has
        ended, or that warn about inconclusive evidence.
    """
    if not days:
        return [], []
    past_leaks: list[tuple[Day, str, Evidence]] = []
    for index in track_progress(range(len(days) - 1), "Testing for leakage", "days"):
        for name, evidence in _test_window(days[: index + 1], 1, profiler).items():
            # An honest value with a low click rate has no clicks on some days.
            if evidence.is_conclusive and evidence.is_on_clicks:
                past_leaks.append((days[index], name, evidence))

    leaking_days = {day.name for day, _, _ in past_leaks}
    other_days = [day for day in days if day.name not in leaking_days]
    current = _test_newest_days(other_days, profiler)
    leaks = {name: item.description for name, item in current.items() if item.is_conclusive}
    findings = [
        Finding(
            "No field leaks the label on a day.",
            Severity.QUARANTINE,
            f"{day.name}: {name} leaks the label: {evidence.description}.",
            Subject(day.kind, day.name),
            day.is_new,
        )
        for day, name, evidence in past_leaks
        if name not in leaks
    ]
    if leaks:  # Describe a lasting leak by all of its days.
        window = _test_window(days, _WINDOW_DAY_COUNT, profiler)
        leaks |= {
            name: item.description
            for name, item in window.items()
            if name in leaks and item.is_conclusive
        }

    suspects = {name: item for name, item in current.items() if not item.is_conclusive}
    older_days = [day for day in other_days if not day.is_new]
    known_suspects = _test_newest_days(older_days, profiler) if suspects and older_days else {}
    findings += [
        Finding(
            "No field predicts the label implausibly well.",
            Severity.WARNING,
            f"Check that {name} is known before the impression: {evidence.description}.",
            is_new=name not in known_suspects,
        )
        for name, evidence in suspects.items()
    ]
    names = _list_tested_fields(profiler.schema)
    return [LeakMeasures(name, int(name in leaks), leaks.get(name)) for name in names], findings


def _list_tested_fields(schema: Schema) -> list[str]:
    """Return the fields that a model sees, directly or through the features that they look up."""
    keys = {key for history in schema.history.values() for key in history.keys}
    keys |= {table.key for table in schema.tables.values()}
    return [
        name
        for name, column in schema.fields.items()
        if (column.use or name in keys or name == schema.position) and not column.from_time
    ]


def _test_newest_days(days: Sequence[Day], profiler: Profiler) -> dict[str, Evidence]:
    """Test the last week, and shorter windows in which a leak that began recently is undiluted."""
    evidence = _test_window(days, _WINDOW_DAY_COUNT, profiler)
    for day_count in (count for count in RECENT_DAY_COUNTS if count < len(days)):
        recent_evidence = _test_window(days, day_count, profiler)
        evidence = add_recent_evidence(evidence, recent_evidence, days[-day_count].name)
    return evidence


def _test_window(days: Sequence[Day], day_count: int, profiler: Profiler) -> dict[str, Evidence]:
    """Test the last `day_count` of `days`, and cache the result."""
    window = days[-day_count:]
    earlier = days[-_WINDOW_DAY_COUNT:-day_count] if day_count < _WINDOW_DAY_COUNT else []
    names = _list_tested_fields(profiler.schema)
    return profiler.cache.get_or_compute(
        ["leakage", names, [day.key for day in window], [day.key for day in earlier]],
        dict[str, Evidence],
        partial(_detect_leaking_fields, names, window, earlier, profiler),
    )


def _detect_leaking_fields(
    names: Sequence[str], window: Sequence[Day], earlier: Sequence[Day], profiler: Profiler
) -> dict[str, Evidence]:
    fields = list_log_fields(profiler.schema)
    value_types = {index: kind for index, (name, kind) in enumerate(fields) if name in names}
    counts = sum_counts_sql(profiler.list_counts_paths(window))
    with sql.connect(profiler.resources) as connection:
        evidence = detect_leakage(connection, counts, value_types)
        if evidence and earlier:  # Earlier days can only refute evidence, so they are read lazily.
            evidence = detect_leakage(
                connection,
                counts,
                {index: value_types[index] for index in evidence},
                sum_counts_sql(profiler.list_counts_paths(earlier)),
                field_count=len(value_types),
            )
        named_evidence = name_evidence(evidence, fields)
        if profiler.schema.impressions:
            numbers = {name: kind for name, kind in fields if name in names and kind == "number"}
            named_evidence |= _detect_derived_fields(connection, window, numbers)
    return named_evidence


def _detect_derived_fields(
    connection: sql.Connection, window: Sequence[Day], value_types: dict[str, str]
) -> dict[str, Evidence]:
    """Test rows of counts for a field such as their own click rate, which has no pure values."""
    if not value_types:
        return {}
    rows = sql.scan_parquet(*(part for day in window for part in day.parts))
    totals = f"""(
        SELECT hash({FILE}, {LINE} // 2) AS _key, {sql.quote_identifiers(value_types)},
            {count_rows_sql(True)} AS _row_count_0, {count_clicks_sql(True)} AS _click_count_0
        FROM {rows} GROUP BY ALL
    )"""
    descriptions = detect_underdispersion(connection, totals, "_key", value_types)
    return {name: Evidence(text, is_conclusive=True) for name, text in descriptions.items()}
