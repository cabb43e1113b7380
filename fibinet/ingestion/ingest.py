"""Turns the archive into partitions. A file is read again only when it or the schema changes."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import polars as pl

from fibinet.config.params import LogsConfig
from fibinet.config.schema import CLICK_STREAM, Schema, matches_glob
from fibinet.console import format_count, track_progress
from fibinet.errors import FibinetError
from fibinet.filesystem import acquire_lock
from fibinet.hashing import compute_fingerprint, hash_code
from fibinet.ingestion.archive import Archive, FileVersion
from fibinet.ingestion.attribution.accounting import check_events_exist, log_attribution
from fibinet.ingestion.attribution.labelling import Labeller
from fibinet.ingestion.attribution.watermark import add_event_watermarks
from fibinet.ingestion.conversion import ConversionJob, convert_file
from fibinet.ingestion.days import get_day_end, get_local_day
from fibinet.ingestion.digests import DigestCache
from fibinet.ingestion.manifest import Delivery, IngestedFile, LabelledPart, Schedule
from fibinet.ingestion.part_selection import PartSelector
from fibinet.ingestion.partitions import UNDATED, Partitions
from fibinet.ingestion.schedule import get_default_schedule, read_schedule
from fibinet.ingestion.watermark import compute_watermarks
from fibinet.parallel import map_jobs
from fibinet.project import Project
from fibinet.resources import Resources

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class IngestOptions:
    """The settings besides the schema that ingest follows.

    Attributes:
        logs: Gives the exclusions and the retention period.
        schedule: When the nightly run starts; by default, 03:00 in the schema's zone.
        current_schema: The project's schema, when ingesting for an older one. Its side tables are
            not read as logs.
        resources: Decides whether files are converted on a Ray cluster.
        digests_path: Stores the digests of the raw files between runs.
    """

    logs: LogsConfig = field(default_factory=LogsConfig)
    schedule: tuple[Schedule, ...] = ()
    current_schema: Schema | None = None
    resources: Resources = field(default_factory=Resources)
    digests_path: Path | None = None

    @classmethod
    def from_project(cls, project: Project) -> IngestOptions:
        """Return the options that the project's files give."""
        params, schedule = project.params, read_schedule(project.deployments_path)
        return cls(params.logs, schedule, params.schema, project.resources, project.digests_path)


def ingest_project(
    project: Project, schema: Schema, directory: Path, use_as_of: bool = True
) -> Partitions:
    """Ingest the project's archive with the project's settings.

    Args:
        project: The project.
        schema: The project's own, or a champion's.
        directory: Receives the parts and the manifest.
        use_as_of: False disregards the current run's as-of day.
    """
    options, as_of = IngestOptions.from_project(project), project.as_of if use_as_of else None
    with acquire_lock(project.get_lock_path("partitions")):
        return ingest_files(project.data_directory, schema, directory, as_of, options)


def ingest_files(
    data_directory: Path,
    schema: Schema,
    directory: Path,
    as_of: str | None = None,
    options: IngestOptions | None = None,
) -> Partitions:
    """Bring the partitions in `directory` up to date with the archive in `data_directory`.

    Args:
        data_directory: The archive, or any directory of raw files.
        schema: Says which files to read, and how.
        directory: Receives the parts and the manifest.
        as_of: The last day in use. Later days are written too, but later stages do not see them.
        options: By default, nothing is excluded and all rows are retained.

    Raises:
        FibinetError: If the logs, or a side table, have no file that can be read.
    """
    options = options or IngestOptions()
    archive = Archive.open(data_directory)
    archive.index_unregistered_files(DigestCache(options.digests_path))
    versions = _select_versions(archive, schema, options)
    jobs = _create_jobs(archive, versions, schema)
    previous = (
        Partitions.open(directory) if Partitions.exists(directory) else Partitions(directory, {})
    )
    convert = partial(convert_file, schema, directory)

    entries = {entry.key: entry for entry in previous.files.values()}
    new_jobs = [job for job in jobs.values() if job.key not in entries]
    new_entries = map_jobs(convert, new_jobs, options.resources, thread_count=1)
    for entry in track_progress(new_entries, "Ingesting", "files", total=len(new_jobs)):
        entries[entry.key] = entry
    files = {
        name: replace(
            entries[job.key],
            delivery=versions[name].delivery,
            days={},
            copy_of=None,
            reduced_parts={},
            labelled_parts=_find_stored_labels(entries[job.key], previous),
        )
        for name, job in jobs.items()
    }
    _check_files_are_readable(files, jobs, schema, data_directory)
    if schema.events:
        check_events_exist(files.values(), schema.events)

    partitions = Partitions(directory, files, deliveries=tuple(archive.deliveries))
    if schema.time:
        partitions = _add_time_bounds(partitions, schema.time.zone, options.logs)
        partitions = replace(partitions, schedule=options.schedule or get_default_schedule(schema))
        if schema.events:
            partitions = add_event_watermarks(partitions, schema.events, schema.time.zone)
        if as_of:
            partitions = _limit_to_day(partitions, as_of, schema.time.zone)
    source_names = {name: version.name for name, version in versions.items()}
    selector = PartSelector(partitions, previous, source_names, lambda name: convert(jobs[name]))
    first_day, excluded_days = partitions.retained_from or "", options.logs.excluded_days
    selector.select_parts(lambda day: day >= first_day and day not in excluded_days)
    if partitions.attribution and schema.events and schema.time:
        Labeller(
            partitions,
            partitions.attribution,
            schema.events,
            schema.time.zone,
            source_names,
            options.resources,
        ).label_parts(previous.attribution)
    partitions.save()
    selector.delete_unused_files()
    _log_summary(partitions, {job.name for job in new_jobs})
    log_attribution(partitions)
    return partitions


def _select_versions(
    archive: Archive, schema: Schema, options: IngestOptions
) -> dict[str, FileVersion]:
    versions, current_schema = {}, options.current_schema or schema
    patterns = set(options.logs.exclude) - options.logs.excluded_days
    unused_patterns = set(patterns)
    for name, version in archive.list_usable_versions().items():
        matching_patterns = {
            pattern
            for pattern in patterns
            if matches_glob(name, pattern) or matches_glob(version.name, pattern)
        }
        unused_patterns -= matching_patterns
        is_log = schema.matches_file(version.name) and current_schema.can_be_log(version.name)
        if not matching_patterns and (is_log or not schema.can_be_log(version.name)):
            versions[name] = version
    for pattern in sorted(unused_patterns):
        logger.warning('logs.exclude has "%s", which is no day and matches no file.', pattern)
    return versions


def _create_jobs(
    archive: Archive, versions: Mapping[str, FileVersion], schema: Schema
) -> dict[str, ConversionJob]:
    # Row hashes come from Polars, which keeps them stable only within a release.
    settings = replace(schema, history={}, label_lag_days=0).to_dict()
    if events := settings.get("events"):
        for stream in [events, *events["outcomes"].values()]:
            del stream["window"]
    reader_fingerprint = compute_fingerprint([settings, hash_code("ingestion"), pl.__version__])
    return {
        name: ConversionJob(
            name,
            archive.get_path(version),
            compute_fingerprint([name, version.md5, reader_fingerprint]),
            table := schema.find_table(version.name),
            None if table else schema.find_event_stream(version.name),
        )
        for name, version in versions.items()
    }


def _find_stored_labels(entry: IngestedFile, previous: Partitions) -> dict[str, LabelledPart]:
    parts = entry.labelled_parts.items()
    return {day: part for day, part in parts if previous.get_part_path(entry, day).exists()}


def _check_files_are_readable(
    files: Mapping[str, IngestedFile],
    jobs: Mapping[str, ConversionJob],
    schema: Schema,
    data_directory: Path,
) -> None:
    settings: dict[tuple[str | None, str | None], str] = {
        (None, None): f"schema.files ({schema.files})"
    }
    for name, table in schema.tables.items():
        settings[name, None] = f"schema.tables.{name}.files ({table.files})"
    for name, stream in schema.events.list_streams().items() if schema.events else ():
        if stream.files:
            key = "click_files" if name == CLICK_STREAM else f"outcomes.{name}.files"
            settings[None, name] = f"schema.events.{key} ({stream.files})"
    for kind, setting in settings.items():
        errors = [files[job.name].error for job in jobs.values() if (job.table, job.stream) == kind]
        if not errors:
            raise FibinetError(f"{data_directory} has no file in use that matches {setting}.")
        if all(errors):
            raise FibinetError(f"No file that matches {setting} can be used. {errors[0]}")


def _add_time_bounds(partitions: Partitions, zone: str, logs: LogsConfig) -> Partitions:
    """Set the watermarks, the first and last day in use, and the first retained day."""
    entries = partitions.list_files().values()
    deliveries, first_day = compute_watermarks(
        entries, partitions.deliveries, zone, logs.excluded_days
    )
    partitions = replace(partitions, deliveries=deliveries, watermark=deliveries[-1].watermark)
    if not partitions.watermark:
        return partitions
    last_day = get_local_day(partitions.watermark, zone)
    partitions = replace(partitions, first=str(first_day), last=str(last_day))
    days = {date.fromisoformat(day) for entry in entries for day in entry.statistics}
    complete_days = sorted(day for day in days if day < last_day)
    if logs.retention_days and len(complete_days) >= 3:
        # A file with wrong dates must not expire everything else, so a jump ahead counts only
        # once three days confirm it.
        horizon = min(last_day, complete_days[-3] + timedelta(days=3))
        return replace(partitions, retained_from=str(horizon - timedelta(logs.retention_days)))
    return partitions


def _limit_to_day(partitions: Partitions, as_of: str, zone: str) -> Partitions:
    """Return the partitions as they were in the night after `as_of`."""
    day = date.fromisoformat(as_of)
    day_end, next_day_end = get_day_end(day, zone), get_day_end(day + timedelta(days=1), zone)
    first_deliveries: dict[str | None, int] = {}
    for entry in partitions.files.values():
        if not entry.error:
            first_delivery = first_deliveries.get(entry.table, entry.delivery)
            first_deliveries[entry.table] = min(first_delivery, entry.delivery)

    def is_later_snapshot(entry: IngestedFile) -> bool:
        watermark = partitions.deliveries[entry.delivery].watermark
        is_later = watermark is not None and watermark >= next_day_end
        return bool(entry.table) and is_later and entry.delivery > first_deliveries[entry.table]

    # That night's run waits for a window of less than a day to close.
    window = partitions.attribution.window if partitions.attribution else timedelta()
    events_end = day_end + window % timedelta(days=1)
    deliveries = tuple(
        Delivery(
            delivery.received_at,
            delivery.watermark and min(delivery.watermark, day_end),
            delivery.event_watermark and min(delivery.event_watermark, events_end),
        )
        for delivery in partitions.deliveries
    )
    return replace(
        partitions,
        files={
            name: entry for name, entry in partitions.files.items() if not is_later_snapshot(entry)
        },
        deliveries=deliveries,
        watermark=deliveries[-1].event_watermark or deliveries[-1].watermark,
        last=min(as_of, partitions.last or as_of),
        as_of=as_of,
    )


def _log_summary(partitions: Partitions, new_names: set[str]) -> None:
    files, row_counts = partitions.files, partitions.count_rows_by_day()
    rows = format_count(sum(row_counts.values()), "row")
    logger.info(
        "Ingested %s from %s (%s new or changed); %s rejected.",
        rows if UNDATED in row_counts else f"{rows} over {format_count(len(row_counts), 'day')}",
        format_count(len(files), "file"),
        f"{len(new_names):,}",
        format_count(sum(entry.rejected for entry in files.values()), "line"),
    )
    if repeated_count := sum(entry.repeated_row_count for entry in files.values()):
        logger.info(
            "Left out %s that other files repeat or replace.", format_count(repeated_count, "row")
        )
    for name, entry in files.items():
        if entry.error and name in new_names:
            logger.info("%s The file is not used.", entry.error)  # Validation warns about it.
    if partitions.watermark:
        logger.info("The logs are complete up to %s UTC.", f"{partitions.watermark:%Y-%m-%d %H:%M}")
    stored_count = sum(sum(entry.days.values()) for entry in partitions.list_files().values())
    if not partitions.as_of and (stray_count := stored_count - sum(row_counts.values())):
        logger.warning(
            "Not using %s with times before %s or after %s, far from all others.",
            format_count(stray_count, "row"),
            partitions.first,
            partitions.last,
        )
