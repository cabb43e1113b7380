"""Decides whether enough of the data remains after the quarantine for the run to continue."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from fibinet.config.params import Params
from fibinet.ingestion.partitions import UNDATED, IngestedFile, Partitions, get_natural_sort_key
from fibinet.ingestion.quarantine import QuarantinedItem, exclude_items
from fibinet.quality.days import list_days
from fibinet.quality.file_names import get_file_family
from fibinet.quality.findings import Finding, Severity

_MAX_LOST_FRACTION = 0.5
"""Of the newest day, and of the training window."""
_MAX_LOST_DAY_FRACTION = 0.75
"""Of a typical day, for files whose rows can only be estimated."""
_MAX_QUOTED_REASON_COUNT = 2
_NEWEST_DATA_CHECK = "The newest data is usable."


def check_usability(
    partitions: Partitions, items: Sequence[QuarantinedItem], params: Params
) -> list[Finding]:
    """Return a blocking finding if the newest data, or too much of the window, is quarantined."""
    items = [item for item in items if item.kind != "column"]
    if not items:
        return []
    valid = exclude_items(partitions, items)
    findings = list(_check_tables(valid, items, params))
    lost_row_counts = _estimate_lost_rows(partitions, valid)
    finding = (
        _check_newest_day(partitions, valid, items, params)
        or _check_newest_files(valid, lost_row_counts, items)
        or _check_window(partitions, valid, lost_row_counts, items, params)
    )
    return [*findings, finding] if finding else findings


def _check_tables(
    valid: Partitions, items: Sequence[QuarantinedItem], params: Params
) -> Iterator[Finding]:
    for table in params.schema.tables:
        if not valid.list_parts(table):
            files = {name for name, entry in valid.files.items() if entry.table == table}
            summary = f"Every file of the table {table} is quarantined."
            causes = [item for item in items if item.name in files]
            yield _create_finding("Every side table has a usable file.", summary, causes)


def _check_newest_day(
    partitions: Partitions, valid: Partitions, items: Sequence[QuarantinedItem], params: Params
) -> Finding | None:
    days = list_days(partitions, params.schema)
    if not days:
        return None
    day = ([day for day in days if day.is_finished] or days)[-1]
    if day.kind == "file":
        causes, is_usable = {day.name}, day.name not in valid.excluded_files
    else:
        causes = {name for name, entry in partitions.files.items() if day.name in entry.days}
        lost_fraction = 1 - valid.count_rows_by_day().get(day.name, 0) / day.row_count
        is_usable = lost_fraction < _MAX_LOST_FRACTION
    if is_usable:
        return None
    summary = f"The newest {day.kind}, {day.name}, is unusable."
    return _create_finding(
        _NEWEST_DATA_CHECK, summary, [item for item in items if item.name in {day.name, *causes}]
    )


def _check_newest_files(
    valid: Partitions, lost_row_counts: dict[str, float], items: Sequence[QuarantinedItem]
) -> Finding | None:
    """Check files whose rows have no known day. They are newest if their names sort last."""
    usable_files = {name: entry for name, entry in valid.list_files().items() if entry.days}
    if not usable_files:
        return None
    last_delivery = max(entry.delivery for entry in usable_files.values())
    last_keys: dict[str, str] = defaultdict(str)
    for name in usable_files:
        family = get_file_family(name)
        last_keys[family] = max(last_keys[family], get_natural_sort_key(name))

    def is_newest(name: str, entry: IngestedFile) -> bool:
        # An empty file that arrives together with usable rows is a period without traffic.
        min_delivery = last_delivery + 1 if _is_empty(entry) else last_delivery
        last_key = last_keys.get(get_file_family(name))
        is_last = last_key is not None and get_natural_sort_key(name) > last_key
        return is_last and entry.delivery >= min_delivery

    names = {name for name in lost_row_counts if is_newest(name, valid.files[name])}
    day_row_counts = valid.count_rows_by_day()
    if UNDATED in day_row_counts:
        day_row_counts = {name: entry.rows for name, entry in usable_files.items()}
    typical_row_count = median(day_row_counts.values() or [0])
    if sum(lost_row_counts[name] for name in names) <= _MAX_LOST_DAY_FRACTION * typical_row_count:
        return None
    causes = [item for item in items if item.name in names]
    return _create_finding(_NEWEST_DATA_CHECK, "The newest log files are unusable.", causes)


def _check_window(
    partitions: Partitions,
    valid: Partitions,
    lost_row_counts: dict[str, float],
    items: Sequence[QuarantinedItem],
    params: Params,
) -> Finding | None:
    row_counts, valid_row_counts = partitions.count_rows_by_day(), valid.count_rows_by_day()
    window = list(row_counts)[-(params.dataset.window_days or len(row_counts)) :]
    total_count: float = sum(row_counts[day] for day in window)
    if len(window) == len(row_counts):  # Otherwise, unread rows may lie before the window.
        total_count += sum(
            lost_count - partitions.files[name].rows
            for name, lost_count in lost_row_counts.items()
            if not _is_empty(partitions.files[name])
        )
    lost_fraction = 1 - sum(valid_row_counts.get(day, 0) for day in window) / max(1, total_count)
    if lost_fraction < _MAX_LOST_FRACTION:
        return None
    summary = (
        f"{lost_fraction:.0%} of the training window is quarantined, and the limit is "
        f"{_MAX_LOST_FRACTION:.0%}. Correct the logs, or list them in logs.exclude."
    )
    return _create_finding("Most of the training window is usable.", summary, items)


def _estimate_lost_rows(partitions: Partitions, valid: Partitions) -> dict[str, float]:
    """Return the row count of each quarantined log file; for an unread one, its family's median."""
    family_row_counts = defaultdict[str, list[int]](list)
    for name, entry in valid.list_files().items():
        family_row_counts[get_file_family(name)].append(entry.rows)
    return {
        name: entry.rows + entry.rejected or median(family_row_counts[get_file_family(name)] or [0])
        for name, entry in partitions.list_files().items()
        if name in valid.excluded_files
    }


def _is_empty(entry: IngestedFile) -> bool:
    return bool(entry.error and entry.error.endswith((" is empty.", " has no rows.")))


def _create_finding(check: str, summary: str, causes: Sequence[QuarantinedItem]) -> Finding:
    reasons = list(dict.fromkeys(item.reason for item in causes))[:_MAX_QUOTED_REASON_COUNT]
    return Finding(check, Severity.BLOCKING, " ".join([summary, *reasons]))
