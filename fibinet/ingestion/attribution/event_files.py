"""Selects the converted files that hold a stream's events, and the events that were corrected."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import polars as pl

from fibinet.config.schema import LINE
from fibinet.ingestion.deduplication import DayPart, compare_versions
from fibinet.ingestion.manifest import IngestedFile
from fibinet.ingestion.partitions import Partitions


def select_event_files(partitions: Partitions, stream: str) -> dict[str, IngestedFile]:
    """Return the files with events of `stream`, oldest first. Of equal files, the last is kept."""
    files = sorted(partitions.files.items(), key=lambda item: item[1].delivery)
    last_names = {(entry.content, entry.event_count): name for name, entry in files}
    return {
        name: entry
        for name, entry in files
        if stream in entry.events and last_names[entry.content, entry.event_count] == name
    }


def find_replaced_events(
    partitions: Partitions,
    stream: str,
    names: Sequence[str],
    source_names: Mapping[str, str],
    days: set[str],
) -> pl.DataFrame:
    """Return the events on `days` that a newer version of their file repeats or corrects.

    Args:
        partitions: Has the files.
        stream: The stream's name.
        names: Keys of `partitions.files`, oldest first.
        source_names: For each of them, the file's name at the source.
        days: The days to compare.

    Returns:
        The columns `file_index`, an index into `names`, and `LINE`.
    """
    versions = defaultdict[tuple[str, str], list[tuple[int, DayPart]]](list)
    for index, name in enumerate(names):
        entry = partitions.files[name]
        path, source_name = partitions.get_events_path(entry, stream), source_names[name]
        stream_entry = replace(entry, statistics=entry.events[stream])
        for day in days.intersection(entry.events[stream]):
            part = DayPart(name, source_name, stream_entry, day, path)
            versions[source_name, day].append((index, part))
    frames = [pl.DataFrame(schema={"file_index": pl.UInt64, LINE: pl.Int64})]
    while versions:  # Each day's parts cache their rows until they are released.
        for (index, older), (_, newer) in combinations(versions.popitem()[1], 2):
            if older.overlaps(newer):
                lines = older.load_lines().filter(compare_versions(older, newer))
                frames.append(pl.select(pl.lit(index, pl.UInt64).alias("file_index"), lines))
    return pl.concat(frames)
