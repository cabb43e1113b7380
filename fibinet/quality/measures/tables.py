"""The tables of the suites `tables`, with a row for each snapshot, and `joins`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from fibinet import sql
from fibinet.config.schema import TIME, Schema, SideTable
from fibinet.ingestion.partitions import UNDATED, Partitions
from fibinet.quality.cache import ResultCache
from fibinet.quality.days import Day
from fibinet.quality.distributions import MIN_ROW_COUNT
from fibinet.quality.measures.reference import Comparison
from fibinet.quality.profiler import Profiler
from fibinet.resources import Resources

type Snapshots = dict[int, dict[str, Path]]
"""For each delivery of a side table, oldest first, the part of each of its files."""


@dataclass(frozen=True)
class TableMeasures:
    """The measures of one snapshot: the files of a side table that arrived in one delivery.

    Attributes:
        table: The table's name.
        files: The snapshot's files.
        key: The key column.
        conflicting_key_count: How many keys have several different rows for the same time.
        example: One of those keys.
    """

    table: str
    files: tuple[str, ...]
    key: str
    conflicting_key_count: int
    example: str | None


@dataclass(frozen=True)
class JoinMeasures:
    """The measures of one side table on one day.

    Attributes:
        day: The date, or in logs without a time the file's name.
        table: The table's name.
        coverage: The fraction of the day's keys that the table has.
        coverage_decrease: How far `coverage` is below that of the reference days.
    """

    day: str
    table: str
    coverage: float | None
    coverage_decrease: float | None


def group_snapshots(partitions: Partitions, table: str) -> Snapshots:
    """Group the files in use of the side table `table` by delivery."""
    snapshots: Snapshots = defaultdict(dict)
    for name, entry in partitions.list_files(table).items():
        if entry.days:
            snapshots[entry.delivery][name] = partitions.get_part_path(entry, UNDATED)
    return dict(sorted(snapshots.items()))


def measure_tables(
    partitions: Partitions, schema: Schema, cache: ResultCache, resources: Resources
) -> list[TableMeasures]:
    """Measure each snapshot separately, since a value may change from one to the next."""
    return [
        cache.get_or_compute(
            ["snapshot", name, [(file, part.stem) for file, part in parts.items()]],
            TableMeasures,
            partial(_measure_snapshot, name, table, parts, resources),
        )
        for name, table in schema.tables.items()
        for parts in group_snapshots(partitions, name).values()
    ]


def measure_joins(
    comparisons: Sequence[Comparison], partitions: Partitions, profiler: Profiler
) -> list[JoinMeasures]:
    """Measure how much of each day each side table covers."""
    measures, days = [], [comparison.day for comparison in comparisons]
    for name, table in profiler.schema.tables.items():
        coverages = _compute_coverages(days, table.key, group_snapshots(partitions, name), profiler)
        for comparison in comparisons:
            coverage, decrease = coverages.get(comparison.day.name), None
            earlier = [
                coverages[day.name] for day in comparison.reference_days if day.name in coverages
            ]
            if earlier and coverage is not None:
                decrease = min(median(earlier), earlier[-1]) - coverage
            measures.append(JoinMeasures(comparison.day.name, name, coverage, decrease))
    return measures


def _measure_snapshot(
    name: str, table: SideTable, parts: dict[str, Path], resources: Resources
) -> TableMeasures:
    key = sql.quote_identifier(table.key)
    row_hash = f"hash({sql.quote_identifiers([TIME, *table.fields])})"
    with sql.connect(resources) as connection:
        conflicting_key_count, example = connection.sql(f"""
            SELECT count(DISTINCT {key}), min({key}) FROM (
                SELECT {key} FROM {sql.scan_parquet(*parts.values())}
                GROUP BY {key}, {TIME} HAVING min({row_hash}) <> max({row_hash})
            )
        """).fetchall()[0]
    return TableMeasures(name, tuple(parts), table.key, conflicting_key_count, example)


def _compute_coverages(
    days: Sequence[Day], key: str, snapshots: Snapshots, profiler: Profiler
) -> dict[str, float]:
    """Return the coverage of each finished day that is large enough, by day name."""
    days = [day for day in days if day.is_finished and day.row_count >= MIN_ROW_COUNT]
    coverages = {}
    for day in days if snapshots else ():
        # Later snapshots do not count for older days, whose results therefore stay cached. They
        # count for the newest day, so that a corrected table takes effect at once.
        last_delivery = max(snapshots) if day is days[-1] else max(day.delivery, min(snapshots))
        parts = [
            part
            for delivery, snapshot in snapshots.items()
            if delivery <= last_delivery
            for part in snapshot.values()
        ]
        if (coverage := profiler.get_coverage(day, key, parts)) is not None:
            coverages[day.name] = coverage
    return coverages
