"""Quarantines the columns of side tables that leak the label after the join."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fibinet import sql
from fibinet.config.schema import DAY, LABEL, TIME, WEIGHT, Schema
from fibinet.ingestion.days import get_local_day
from fibinet.ingestion.partitions import Partitions
from fibinet.quality.days import Day
from fibinet.quality.findings import Finding, Severity, Subject
from fibinet.quality.leakage.table_columns import (
    detect_leaking_columns,
    join_snapshot_sql,
    select_totals_sql,
)
from fibinet.quality.measures.tables import group_snapshots
from fibinet.quality.profiler import Profiler
from fibinet.resources import Resources

_MAX_DATED_DAY_COUNT = 14


def check_side_tables(
    days: Sequence[Day], partitions: Partitions, profiler: Profiler
) -> list[Finding]:
    """Test each table's columns on those of `days` whose labels existed when it was delivered.

    A later snapshot of an undated table is joined only to impressions after its delivery, so only
    the first one can carry their labels. The rows of a dated table can be backdated in any.
    """
    schema, findings = profiler.schema, []
    for name, table in schema.tables.items():
        if not (snapshots := group_snapshots(partitions, name)):
            continue
        delivery = max(snapshots) if table.time else min(snapshots)
        watermark, exposed_days = partitions.deliveries[delivery].watermark, days
        if schema.time and watermark:
            last_day = str(get_local_day(watermark, schema.time.zone))
            exposed_days = [day for day in days if day.name <= last_day]
        if table.time:
            exposed_days = exposed_days[-_MAX_DATED_DAY_COUNT:]
        if not exposed_days:
            continue
        parts = list(snapshots[delivery].values())
        evidence = profiler.cache.get_or_compute(
            ["table", name, [part.stem for part in parts], [day.key for day in exposed_days]],
            dict[str, str],
            partial(_test_table, name, parts, exposed_days, partitions, schema, profiler.resources),
        )
        findings += [
            Finding(
                "No column of a side table carries the labels that it is joined to.",
                Severity.QUARANTINE,
                f"{column} of the table {name} carries later labels: {description}.",
                Subject("column", column),
            )
            for column, description in evidence.items()
        ]
    return findings


def _test_table(
    name: str,
    snapshot_parts: Sequence[Path],
    days: Sequence[Day],
    partitions: Partitions,
    schema: Schema,
    resources: Resources,
) -> dict[str, str]:
    table = schema.tables[name]
    columns = {column: str(config.value_type) for column, config in table.fields.items()}
    weight = [WEIGHT] if schema.is_weighted else []
    identifiers = sql.quote_identifiers([table.key, DAY, TIME, LABEL, *weight])
    day_parts = [part for day in days for part in day.parts]
    rows = f"(SELECT {identifiers} FROM {sql.scan_parquet(*day_parts)})"
    with tempfile.TemporaryDirectory(prefix="fibinet-") as temp_directory:
        if table.time:
            from fibinet.features.build import build_features
            from fibinet.features.join import join_features

            table_schema = replace(schema, history={}, tables={name: table})
            directory = Path(temp_directory, "features")
            build_features(partitions, table_schema, directory, resources)
            joined_counts = f"""(
                SELECT {sql.quote_identifiers([table.key, DAY, *columns])},
                    {select_totals_sql(schema)}
                FROM {join_features(rows, table_schema, directory)} GROUP BY ALL
            )"""
        else:
            snapshot = sql.scan_parquet(*snapshot_parts)
            joined_counts = join_snapshot_sql(rows, snapshot, table.key, columns, schema)
        with sql.connect(resources) as connection:
            return detect_leaking_columns(connection, joined_counts, table.key, columns)
