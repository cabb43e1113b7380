"""Applies `logs.retention_days` to the raw files and to DVC's cache."""

import logging
import re
from itertools import pairwise
from pathlib import PurePosixPath

from fibinet.config.schema import Schema
from fibinet.console import format_count
from fibinet.ingestion.archive import INDEX_NAME, Archive, FileVersion
from fibinet.ingestion.days import get_local_day
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.versioning import DataRepository

logger = logging.getLogger(__name__)


def delete_expired_files(
    archive: Archive, partitions: Partitions, schema: Schema, repository: DataRepository
) -> None:
    """Delete each raw file whose rows all precede `partitions.retained_from`, and its copies.

    A file without rows expires with its delivery. A snapshot of a side table expires once a later
    version of the same file was delivered before the first retained day.
    """
    if not (first_day := partitions.retained_from) or not schema.time:
        return
    zone, versions = schema.time.zone, archive.list_usable_versions()

    def is_old(version: FileVersion) -> bool:
        watermark = partitions.deliveries[version.delivery].watermark
        return watermark is not None and str(get_local_day(watermark, zone)) < first_day

    expired = {}
    for name, version in versions.items():
        if schema.matches_file(version.name) and not schema.find_table(version.name):
            entry = partitions.files.get(name)
            days = set(entry.statistics).union(*entry.events.values()) if entry else set()
            if max(days) < first_day if days else is_old(version):
                expired[name] = version
    for (name, version), (_, successor) in pairwise(versions.items()):
        table = schema.find_table(version.name)
        is_snapshot = table is not None and not schema.tables[table].time
        if is_snapshot and successor.name == version.name and is_old(successor):
            expired[name] = version
    truncated = [
        version for version in archive.versions if version.is_truncated and version.name in expired
    ]
    if expired:
        archive.store_watermarks(partitions.deliveries[:-1])
        archive.expire_versions([*expired.values(), *truncated])
        logger.info(
            "Deleted %s with no rows from %s on (logs.retention_days).",
            format_count(len(expired) + len(truncated), "raw file"),
            first_day,
        )
    keys = {partitions.files[name].key for name in expired if name in partitions.files}

    def is_expired_raw_file(path: str) -> bool:
        return re.sub(r"^_archive/\d+/", "", path) in archive.expired

    def is_expired_part(path: str) -> bool:
        match = re.fullmatch(r"days/(\d{4}-\d\d-\d\d)/[0-9a-f-]+\.parquet", path)
        return match[1] < first_day if match else PurePosixPath(path).stem in keys

    def select_expired(listing: dict[str, str]) -> list[str]:
        is_expired = is_expired_raw_file if INDEX_NAME in listing else is_expired_part
        return [md5 for path, md5 in listing.items() if is_expired(path)]

    repository.prune_cache(select_expired, archive)
