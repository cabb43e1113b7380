"""Reads the columns that a Hive-style path such as `dt=2025-03-01/site=a/part-0` holds."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import polars as pl

from fibinet.ingestion.blocks import Cells
from fibinet.ingestion.selection import ColumnSelection, normalize_name

PARTITION_TIME = "partition_time"
"""The column with the time that several directories, such as `year=`, `month=` and `day=`, give."""

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"


def parse_partition_values(file_name: str) -> dict[str, str | None]:
    """Return the value of each `name=value` directory in `file_name`, by name."""
    values: dict[str, str | None] = {}
    for directory in PurePosixPath(file_name).parent.parts:
        name, equals, value = directory.partition("=")
        if name and equals:
            values[unquote(name)] = None if value == _NULL_VALUE else unquote(value)
    if time := _compose_time({normalize_name(k): value for k, value in values.items() if value}):
        values.setdefault(PARTITION_TIME, time)
    return values


def get_partitioned_name(path: Path) -> str:
    """Return the name of a file outside the archive, below its `name=value` directories."""
    return "/".join([*(part for part in path.absolute().parent.parts if "=" in part), path.name])


def add_partition_columns(
    cells: Cells, values: dict[str, str | None], selection: ColumnSelection
) -> Cells:
    """Add each selected column that is among `values`, unless the file itself has it."""
    normalized_values = {normalize_name(name): value for name, value in values.items()}
    missing_names = normalized_values.keys() - map(normalize_name, cells.columns)
    constants = {
        name: pl.repeat(normalized_values[key], len(cells.lines), dtype=pl.String, eager=True)
        for name in (values if selection.survey else selection.columns)
        if (key := normalize_name(name)) in missing_names
    }
    return replace(cells, columns=cells.columns | constants, partition_columns=tuple(constants))


def _compose_time(values: dict[str, str]) -> str | None:
    hour = values.get("hour") or values.get("hr")
    dates = (re.fullmatch(r"(\d{4})-?(\d\d)-?(\d\d)", value) for value in values.values())
    if {"year", "month", "day"} <= values.keys() and len(values["day"]) <= 2:
        parts = [values["year"], values["month"], values["day"]]
    elif hour and (match := next(filter(None, dates), None)):
        parts = list(match.groups())
    else:
        return None
    date = "-".join(part.zfill(2) for part in parts)
    return f"{date} {hour.zfill(2)}:{values.get('minute', '').zfill(2)}:00" if hour else date
