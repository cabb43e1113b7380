"""The ingested logs on disk: a Parquet file, or part, for each day of each raw file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import polars as pl

from fibinet import sql
from fibinet.config.schema import LABEL, TIME, Schema
from fibinet.filesystem import check_format_version, read_json, write_json
from fibinet.hashing import compute_fingerprint
from fibinet.ingestion.attribution.counts import Attribution
from fibinet.ingestion.days import get_day_start, get_local_day
from fibinet.ingestion.manifest import (
    Delivery,
    IngestedFile,
    Schedule,
    format_instant,
    parse_instant,
)

__all__ = ["UNDATED", "Delivery", "IngestedFile", "Partitions", "Schedule", "get_natural_sort_key"]

FORMAT = 2
UNDATED = "undated"
_MANIFEST_NAME = "manifest.json"
_REJECTED_DIRECTORY = "set-aside"
"""The documented name since format 1."""


@dataclass(frozen=True)
class Partitions:
    """A view of the ingested rows. Selecting and excluding return new views.

    Attributes:
        directory: Holds the manifest and the parts.
        files: By path under `data/`, in natural order. The newest version has the file's own name.
        first: The first day in use. Earlier days are on disk only.
        last: The last day in use: that of the watermark, or `as_of`.
        watermark: The instant, in UTC, before which the logs are complete. None without times.
        deliveries: Oldest first.
        schedule: When the nightly run starts.
        as_of: The day that the run was limited to.
        retained_from: The first day that `logs.retention_days` keeps.
        excluded_files: Keys of `files` that are not in use.
        excluded_days: Days that are not in use.
        compared_keys: For each day with several log files, their keys in the order of comparison.
        attribution: None unless the labels come from `schema.events`.
    """

    directory: Path
    files: dict[str, IngestedFile]
    first: str | None = None
    last: str | None = None
    watermark: datetime | None = None
    deliveries: tuple[Delivery, ...] = (Delivery(None, None),)
    schedule: tuple[Schedule, ...] = ()
    as_of: str | None = None
    retained_from: str | None = None
    excluded_files: frozenset[str] = frozenset()
    excluded_days: frozenset[str] = frozenset()
    compared_keys: dict[str, list[str]] = field(default_factory=dict)
    attribution: Attribution | None = None

    @staticmethod
    def exists(directory: Path) -> bool:
        """Return whether an ingest has finished in `directory`."""
        return (directory / _MANIFEST_NAME).exists()

    @classmethod
    def open(cls, directory: Path) -> Partitions:
        """Read the manifest in `directory`."""
        path = directory / _MANIFEST_NAME
        manifest = check_format_version(read_json(path, made_by="ingest"), FORMAT, path)
        files = {name: IngestedFile.from_json(entry) for name, entry in manifest["files"].items()}
        if "last" not in manifest:
            return _migrate_format_1(directory, files, manifest["as_of"])
        attribution = manifest.get("attribution")
        return cls(
            directory,
            files,
            first=manifest["first"],
            last=manifest["last"],
            watermark=parse_instant(manifest["watermark"]),
            deliveries=tuple(map(Delivery.from_json, manifest["deliveries"])),
            schedule=tuple(Schedule(*entry) for entry in manifest["schedule"]),
            as_of=manifest["as_of"],
            retained_from=manifest["retained_from"],
            compared_keys=manifest["compared_keys"],
            attribution=Attribution.from_json(attribution) if attribution else None,
        )

    def save(self) -> None:
        """Write the manifest."""
        manifest = {
            "format": FORMAT,
            "first": self.first,
            "last": self.last,
            "watermark": format_instant(self.watermark),
            "deliveries": [delivery.to_json() for delivery in self.deliveries],
            "schedule": self.schedule,
            "as_of": self.as_of,
            "retained_from": self.retained_from,
            "files": {name: entry.to_json() for name, entry in self.files.items()},
            "compared_keys": self.compared_keys,
            "attribution": self.attribution and self.attribution.to_json(),
        }
        write_json(self.directory / _MANIFEST_NAME, manifest)

    def select_days(self, first: str, last: str) -> Partitions:
        """Return a view of those days in use that lie from `first` to `last`, inclusive."""
        return replace(
            self, first=max(first, self.first or first), last=min(last, self.last or last)
        )

    def exclude(self, files: Iterable[str] = (), days: Iterable[str] = ()) -> Partitions:
        """Return a view without these files (keys of `self.files`) and days (YYYY-MM-DD)."""
        return replace(
            self,
            excluded_files=self.excluded_files.union(files),
            excluded_days=self.excluded_days.union(days),
        )

    def get_label_watermark(self, delivery: Delivery | None = None) -> datetime | None:
        """Return the watermark less the attribution window, now or after an earlier delivery."""
        watermark = (delivery.event_watermark or delivery.watermark) if delivery else self.watermark
        return watermark - self.attribution.window if watermark and self.attribution else watermark

    def predict_label_watermark(self, run_time: datetime) -> datetime:
        """Return the label watermark of a run at `run_time` to which the logs come as usual."""
        if not self.attribution:
            return run_time
        if zone := self.attribution.cutoff_zone:
            run_time = get_day_start(get_local_day(run_time, zone), zone)
        return run_time - self.attribution.window

    def get_last_complete_day(self, schema: Schema) -> date | None:
        """Return the newest day that ended by the label watermark, less `label_lag_days`."""
        if not ((watermark := self.get_label_watermark()) and schema.time):
            return None
        watermark_day = get_local_day(watermark, schema.time.zone)
        return watermark_day - timedelta(days=1 + schema.label_lag_days)

    def fingerprint(self) -> str:
        """Return a hash that changes whenever the rows in use do."""
        keys = [entry.key for entry in self.files.values()]
        state: list[object] = [self.first, self.last, keys]
        if self.excluded_files or self.excluded_days:
            state += [sorted(self.excluded_files), sorted(self.excluded_days)]
        # Format 1 has no statistics, and must keep the fingerprint that its validation recorded.
        if any(entry.statistics for entry in self.files.values()):
            state += [self.watermark, self.deliveries, self.schedule]
            state += [
                (entry.days, entry.reduced_parts, entry.delivery) for entry in self.files.values()
            ]
        if self.attribution:
            state += [self.attribution.window, self.attribution.cutoff_zone]
            state += [entry.labelled_parts for entry in self.files.values()]
        return compute_fingerprint(state)

    def get_part_path(self, entry: IngestedFile, day: str) -> Path:
        """Return the Parquet file that holds the rows of `entry` on `day`."""
        directory = f"tables/{entry.table}" if entry.table else f"days/{day}"
        key = part.key if (part := entry.find_labelled_part(day)) else entry.get_unlabelled_key(day)
        return self.directory / directory / f"{key}.parquet"

    def get_hashes_path(self, entry: IngestedFile) -> Path:
        """Return the Parquet file that holds a hash of each row that was read from a log file."""
        return self.directory / "hashes" / f"{entry.key}.parquet"

    def get_events_path(self, entry: IngestedFile, stream: str) -> Path:
        """Return the Parquet file that holds the events of `stream` that were read from a file."""
        return self.directory / "events" / stream / f"{entry.key}.parquet"

    def get_rejected_path(self, entry: IngestedFile) -> Path:
        """Return the Parquet file that holds the rejected lines of `entry`."""
        return self.directory / _REJECTED_DIRECTORY / f"{entry.key}.parquet"

    def list_files(self, table: str | None = None) -> dict[str, IngestedFile]:
        """Return the log files, or the files of `table`, without copies and excluded files."""
        return {
            name: entry
            for name, entry in self.files.items()
            if entry.table == table and not entry.copy_of and name not in self.excluded_files
        }

    def count_rows_by_day(self) -> dict[str, int]:
        """Return the number of logged rows on each day in use, oldest first."""
        row_counts: dict[str, int] = {}
        for entry in self.list_files().values():
            for day, row_count in entry.days.items():
                row_counts[day] = row_counts.get(day, 0) + row_count
        return {day: row_counts[day] for day in sorted(row_counts) if self._is_in_use(day)}

    def count_impressions(self) -> tuple[int, int]:
        """Return the numbers of ingested impressions and of their clicks, on all days on disk."""
        row_count = click_count = 0
        for entry in self.list_files().values():
            row_count += sum(map(entry.count_impressions, entry.days))
            if entry.statistics:
                parts = [
                    entry.labelled_parts.get(day)
                    or entry.reduced_parts.get(day)
                    or entry.statistics[day]
                    for day in entry.days
                ]
                click_count += sum(part.click_count for part in parts)
            elif entry.days:  # Format 1.
                labels = _scan_parts([self.get_part_path(entry, day) for day in entry.days])
                click_count += labels.select(pl.col(LABEL).sum()).collect().item()
        return row_count, click_count

    def list_parts(self, table: str | None = None, day: str | None = None) -> list[Path]:
        """Return the Parquet files in use, ordered by day and then by raw file."""
        parts = [
            (part_day, entry)
            for entry in self.list_files(table).values()
            for part_day in entry.days
            if day in (None, part_day) and self._is_in_use(part_day)
        ]
        parts.sort(key=lambda part: part[0])
        return [self.get_part_path(entry, part_day) for part_day, entry in parts]

    def scan_sql(self, table: str | None = None, day: str | None = None) -> str:
        """Return a SQL table expression that reads `list_parts(table, day)`."""
        return sql.scan_parquet(*self.list_parts(table, day))

    def _is_in_use(self, day: str) -> bool:
        if day in self.excluded_days:
            return False
        return day == UNDATED or (self.first or day) <= day <= (self.last or day)


def get_natural_sort_key(name: str) -> str:
    """Return a sort key that puts part2 before part10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _migrate_format_1(
    directory: Path, files: dict[str, IngestedFile], as_of: str | None
) -> Partitions:
    """Format 1 took every day as complete, and stored neither a watermark nor the time zone."""
    partitions = Partitions(directory, files, last=as_of, as_of=as_of)
    last_day = max(partitions.count_rows_by_day(), default=UNDATED)
    if last_day == UNDATED:
        return partitions
    times = _scan_parts(partitions.list_parts(day=last_day)).select(pl.col(TIME).min()).collect()
    # In any zone, 24 hours after a day's first row lies in the following day.
    watermark = times.item().astimezone(UTC) + timedelta(days=1)
    return replace(partitions, watermark=watermark, deliveries=(Delivery(None, watermark),))


def _scan_parts(paths: list[Path]) -> pl.LazyFrame:
    return pl.scan_parquet(paths, glob=False, hive_partitioning=False)
