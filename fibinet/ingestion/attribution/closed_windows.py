"""Keeps impressions that may still get a click out of a training set that has unfinished days."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from fibinet.config.schema import TIME
from fibinet.errors import FibinetError
from fibinet.ingestion.partitions import Partitions


def select_closed_impressions(
    files: Sequence[Path], partitions: Partitions, temp_directory: Path
) -> list[Path]:
    """Return Parquet files with those rows of `files` whose attribution window has closed.

    Args:
        files: The training set.
        partitions: The partitions that it was retrieved from.
        temp_directory: Receives a copy of the closed rows of each file that also has open ones.

    Raises:
        FibinetError: If no window has closed.
    """
    if not (partitions.attribution and (label_watermark := partitions.get_label_watermark())):
        return list(files)
    is_closed, closed_files = pl.col(TIME) < label_watermark, []
    for index, path in enumerate(files):
        rows = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        counts = rows.select(closed=is_closed.sum(), total=pl.len()).collect(engine="streaming")
        if counts["closed"].item() == counts["total"].item():
            closed_files.append(path)
        elif counts["closed"].item():
            closed_files.append(temp_directory / f"{index:08}.parquet")
            rows.filter(is_closed).sink_parquet(closed_files[-1], compression="lz4", mkdir=True)
    if not closed_files:
        raise FibinetError(
            "No impression's attribution window has closed yet: impressions and events are "
            f"complete up to {partitions.watermark:%Y-%m-%d %H:%M} UTC, and the longest window in "
            f"schema.events is {partitions.attribution.window.total_seconds() / 3600:g} hours."
        )
    return closed_files
