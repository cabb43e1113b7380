"""Retrieves the training set through Feast: each impression with the features available to it.

The join runs in batches that fit the memory limit. The batches are cached, so a nightly run joins
only the days whose inputs changed.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow.parquet as pq

from fibinet import sql
from fibinet.config.schema import LINE
from fibinet.console import track_progress
from fibinet.errors import FibinetError
from fibinet.features.join import add_lookup_times
from fibinet.features.manifest import read_manifest
from fibinet.features.online import translate_store_errors
from fibinet.filesystem import remove_path, replace_atomically
from fibinet.hashing import compute_fingerprint, hash_code
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.quarantine import apply_quarantine
from fibinet.project import Project

_BYTES_PER_CELL = 300
"""The approximate memory that one field of one row takes in the join."""

type Parts = list[Path]


def retrieve_training_set(
    project: Project, partitions: Partitions, cache_directory: Path
) -> list[Path]:
    """Return the Parquet files of the training set, in the order of `partitions`.

    Args:
        project: A project whose `features` stage is up to date.
        partitions: The impressions to join.
        cache_directory: Where the joined batches are kept between runs.
    """
    schema = project.params.schema
    manifest = read_manifest(project.features_directory, schema)
    all_partitions = apply_quarantine(project, Partitions.open(project.partitions_directory))
    if (
        manifest is None
        or manifest.partitions_fingerprint != all_partitions.fingerprint()
        or manifest.code_fingerprint != hash_code("features")
    ):
        raise FibinetError(
            "work/features was not built from the current logs, schema and code. "
            "Run `dvc repro features`."
        )
    if not schema.has_views:
        return partitions.list_parts()

    def get_batch_path(parts: Parts) -> Path:
        names = [(part.parent.name, part.stem) for part in parts]
        last_day = parts[-1].parent.name
        fingerprint = compute_fingerprint([names, manifest.join_days[last_day]])
        return cache_directory / f"{len(parts)}-{fingerprint}"

    row_bytes = _BYTES_PER_CELL * schema.count_cells()
    max_rows = max(1, project.resources.memory_bytes // row_bytes)
    cached_lengths = {int(path.name.split("-")[0]) for path in cache_directory.glob("[0-9]*-*")}
    batches = {
        get_batch_path(parts): parts
        for parts in _plan_batches(
            partitions.list_parts(), max_rows, cached_lengths, get_batch_path
        )
    }
    for path in set(cache_directory.glob("*")) - batches.keys():
        remove_path(path)
    if missing_batches := {path: parts for path, parts in batches.items() if not path.exists()}:
        _join_batches(project, missing_batches, max_rows)
    files = [file for path in batches for file in sorted(path.iterdir())]
    row_count = sum(map(_count_rows, files))
    expected_count = sum(partitions.count_rows_by_day().values())
    if schema.impressions:  # A row of counts may be stored as two.
        expected_count = sum(map(_count_rows, partitions.list_parts()))
    if row_count != expected_count:
        remove_path(cache_directory)
        raise FibinetError(
            f"The feature join returned {row_count:,} rows for {expected_count:,} impressions."
        )
    return files


def _plan_batches(
    parts: Parts, max_rows: int, cached_lengths: set[int], get_batch_path: Callable[[Parts], Path]
) -> Iterator[Parts]:
    """Split `parts` into the cached batches, and new batches of up to `max_rows` between them."""
    start = index = row_count = 0
    while index < len(parts):
        candidates = (parts[index : index + length] for length in cached_lengths)
        cached_batch = next((batch for batch in candidates if get_batch_path(batch).exists()), None)
        if start < index and (cached_batch or row_count + _count_rows(parts[index]) > max_rows):
            yield parts[start:index]
            start, row_count = index, 0
        if cached_batch:
            yield cached_batch
            start = index = index + len(cached_batch)
        else:
            row_count += _count_rows(parts[index])
            index += 1
    if start < index:
        yield parts[start:]


def _join_batches(project: Project, batches: dict[Path, Parts], max_rows: int) -> None:
    from fibinet.features.definitions import SERVICE_NAME, apply_definitions
    from fibinet.features.offline_store import POSITION, AsOfRetrievalJob

    with translate_store_errors():
        store = apply_definitions(project)
    service = store.get_feature_service(SERVICE_NAME)
    for path, parts in track_progress(batches.items(), "Joining", "batches"):
        with replace_atomically(path) as temp_directory:
            temp_directory.mkdir()
            for index, rows in enumerate(_split_batch(parts, max_rows)):
                numbered_rows = f"(SELECT *, row_number() OVER () AS {POSITION} FROM {rows})"
                entities = f"FROM {add_lookup_times(numbered_rows, project.features_directory)}"
                job = store.get_historical_features(entities, service)
                if not isinstance(job, AsOfRetrievalJob):
                    raise FibinetError(
                        "features/feature_store.yaml: offline_store.type must be "
                        "fibinet.features.offline_store.AsOfOfflineStore."
                    )
                job.to_parquet(temp_directory / f"{index:06}.parquet", project.resources)


def _split_batch(parts: Parts, max_rows: int) -> Iterator[str]:
    """Yield SQL for a batch's rows. Only a batch of a single part can exceed `max_rows`."""
    source = sql.scan_parquet(*parts)
    if len(parts) > 1 or _count_rows(parts[0]) <= max_rows:
        yield source
        return
    with pq.ParquetFile(parts[0]) as file:
        for lines in (batch[0] for batch in file.iter_batches(max_rows, columns=[LINE])):
            yield f"{source} WHERE {LINE} BETWEEN {lines[0]} AND {lines[-1]}"


def _count_rows(path: Path) -> int:
    return pq.read_metadata(path).num_rows
