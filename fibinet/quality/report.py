"""Writes `reports/data-quality/index.html`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from markupsafe import Markup

from fibinet.ingestion.attribution.accounting import count_ignored_types
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.quarantine import exclude_items
from fibinet.quality.event_report import create_stream_sections
from fibinet.quality.findings import Finding, Severity
from fibinet.quality.validation import Validation
from fibinet.reporting import write_page

_MAX_LINES_PER_PLOT = 6

type _Point = tuple[str, str, float | None]
"""The name of a line, a day, and the value on that day."""


def write_report(path: Path, summary: str, validation: Validation, partitions: Partitions) -> None:
    """Write the page to `path`, with the verdict `summary` at its top."""
    groups = defaultdict[tuple[Severity, str], list[Finding]](list)
    for finding in validation.findings:
        groups[finding.severity, finding.check].append(finding)
    last_day = next(
        (field.day for field in reversed(validation.fields) if field.drift is not None),
        validation.days[-1].day if validation.days else None,
    )
    write_page(
        path,
        "quality.html",
        summary=summary,
        groups=groups,
        quarantined=validation.quarantined,
        quarantined_files={item.name for item in validation.quarantined if item.kind == "file"},
        totals=_count_lines(validation, partitions),
        plots=_plot_measures(validation),
        stream_sections=create_stream_sections(partitions),
        ignored_types=count_ignored_types(partitions.files.values()),
        files=validation.files,
        fields=[field for field in validation.fields if field.day == last_day],
    )


def _count_lines(validation: Validation, partitions: Partitions) -> dict[str, int]:
    """Return how many lines of the log files each outcome has. The outcomes add up to `lines`."""
    files = [file for file in validation.files if not partitions.files[file.file].table]
    row_count = sum(partitions.count_rows_by_day().values())
    valid_count = sum(
        exclude_items(partitions, validation.quarantined).count_rows_by_day().values()
    )
    repeated_count = sum(file.repeated_count for file in files)
    event_count = sum(partitions.files[file.file].event_count for file in files)
    return {
        "lines": sum(file.line_count for file in files),
        "valid": valid_count,
        "quarantined": row_count - valid_count,
        "rejected": sum(file.rejected_count for file in files),
        "repeated": repeated_count,
        "unused": sum(file.row_count for file in files) - repeated_count - row_count - event_count,
        "events": event_count,
        "skipped": sum(file.skipped_count for file in files),
    }


def _plot_measures(validation: Validation) -> dict[str, Markup]:
    days, fields = validation.days, validation.fields
    if len(days) < 2:
        return {}
    points: dict[str, Iterable[_Point]] = {
        "Rows": (("", day.day, day.row_count) for day in days),
        "Click rate": (("", day.day, day.click_rate) for day in days),
        "Fraction of missing values": ((f.field, f.day, f.missing_fraction) for f in fields),
        "Fraction of unseen values": ((f.field, f.day, f.unseen_fraction) for f in fields),
        "Drift": ((f.field, f.day, f.drift) for f in fields),
        "Join coverage": ((join.table, join.day, join.coverage) for join in validation.joins),
    }
    day_names = [day.day for day in days]
    plots = {title: _plot_highest_lines(day_names, values) for title, values in points.items()}
    return {title: plot for title, plot in plots.items() if plot}


def _plot_highest_lines(days: Sequence[str], points: Iterable[_Point]) -> Markup | None:
    from fibinet.reporting import plots  # Matplotlib is slow to import, and one day needs no plot.

    series = defaultdict[str, dict[str, float]](dict)
    for name, day, value in points:
        if value is not None:
            series[name][day] = value
    peaks = {name: peak for name, values in series.items() if (peak := max(values.values()))}
    names = sorted(peaks, key=lambda name: -peaks[name])[:_MAX_LINES_PER_PLOT]
    lines = {name: (days, [series[name].get(day, float("nan")) for day in days]) for name in names}
    return plots.plot_lines(lines, "", "", from_zero=True) if lines else None
