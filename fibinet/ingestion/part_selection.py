"""Decides which rows of each converted file are stored, and writes the parts that hold them."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fibinet.config.schema import LABEL, LINE, WEIGHT
from fibinet.console import track_progress
from fibinet.ingestion.conversion import copy_lines
from fibinet.ingestion.deduplication import DayPart, read_lines, remove_repeats
from fibinet.ingestion.manifest import IngestedFile, ReducedPart
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.weights import split_count_rows

_MAX_REJECTED_COUNT, _MAX_REJECTED_FRACTION = 5, 0.01
"""A file with more rejected lines may be quarantined, so it takes no rows from intact files."""


@dataclass(frozen=True)
class PartSelector:
    """Fills in `days`, `copy_of` and `reduced_parts` of each entry, and `compared_keys`.

    Attributes:
        partitions: The new partitions, which are modified in place.
        previous: Those of the last run. Days whose files only gained successors continue from them.
        source_names: For each key of `partitions.files`, the file's name at the source.
        convert_again: Writes all parts of the file with the given key of `partitions.files`.
    """

    partitions: Partitions
    previous: Partitions
    source_names: Mapping[str, str]
    convert_again: Callable[[str], object]

    def select_parts(self, is_day_stored: Callable[[str], bool]) -> None:
        """Store each row once, on the days that `is_day_stored` accepts."""
        files = self.partitions.files
        names = sorted(files, key=lambda name: (_is_intact(files[name]), files[name].delivery))
        self._mark_copies(names)
        names_by_day: dict[str, list[str]] = {}
        for name in names:
            entry = files[name]
            if not entry.copy_of:
                entry.days = {
                    day: statistics.row_count
                    for day, statistics in entry.statistics.items()
                    if entry.table or is_day_stored(day)
                }
            if not all(map(Path.exists, self._list_auxiliary_paths(entry))):
                self.convert_again(name)
            for day in () if entry.table else entry.days:
                names_by_day.setdefault(day, []).append(name)
        stored_entries = {entry.key: entry for entry in self.previous.files.values()}
        for day, day_names in track_progress(sorted(names_by_day.items()), "Deduplicating", "days"):
            if len(day_names) > 1:
                self._deduplicate_day(day, day_names, stored_entries)
        for name, entry in files.items():
            entry.days |= {day: part.row_count for day, part in entry.reduced_parts.items()}
            entry.days = {day: row_count for day, row_count in entry.days.items() if row_count}
            if entry.reduced_parts and not entry.days:
                entry.copy_of = entry.reduced_parts[max(entry.reduced_parts)].replaced_by
            if not all(self.partitions.get_part_path(entry, day).exists() for day in entry.days):
                self.convert_again(name)

    def delete_unused_files(self) -> None:
        """Delete the files and directories that the new partitions do not refer to."""
        used_paths = set()
        for entry in self.partitions.files.values():
            used_paths.update(self._list_auxiliary_paths(entry))
            used_paths.update(self.partitions.get_part_path(entry, day) for day in entry.days)
        for path in sorted(self.partitions.directory.glob("*/**/*"), reverse=True):
            if path.is_file() and path not in used_paths:
                path.unlink()
            elif path.is_dir() and not any(path.iterdir()):
                path.rmdir()

    def _list_auxiliary_paths(self, entry: IngestedFile) -> list[Path]:
        paths = [self.partitions.get_rejected_path(entry)] if entry.rejected else []
        paths += [self.partitions.get_events_path(entry, stream) for stream in entry.events]
        if not entry.table and (entry.days or entry.reduced_parts):
            paths.append(self.partitions.get_hashes_path(entry))
        return paths

    def _mark_copies(self, names: list[str]) -> None:
        """Mark files that equal an earlier one, so that the rows in use do not change at all."""
        versioned_names = {source for name, source in self.source_names.items() if name != source}
        originals: dict[object, str] = {}
        for name in names:
            entry, source_name = self.partitions.files[name], self.source_names[name]
            # A table that returns to earlier values is a new snapshot.
            identity = entry.content, entry.rows, entry.table and (entry.table, entry.delivery)
            if entry.rows and identity in originals and source_name not in versioned_names:
                entry.copy_of = originals[identity]
            elif name == source_name and _is_intact(entry):
                originals.setdefault(identity, name)

    def _deduplicate_day(
        self, day: str, names: list[str], stored_entries: Mapping[str, IngestedFile]
    ) -> None:
        partitions, parts = self.partitions, []
        for name in names:
            entry = partitions.files[name]
            hashes_path = partitions.get_hashes_path(entry)
            parts.append(DayPart(name, self.source_names[name], entry, day, hashes_path))
        keys = partitions.compared_keys[day] = [part.entry.key for part in parts]
        stored_parts = {
            part: stored_part
            for part in parts
            if part.entry.key in stored_entries
            and (stored_part := stored_entries[part.entry.key].reduced_parts.get(day))
        }
        stored_paths = {
            part: partitions.get_part_path(stored_entries[part.entry.key], day)
            for part, stored_part in stored_parts.items()
            if stored_part.row_count
        }
        compared_keys = self.previous.compared_keys.get(day, [])
        is_continuation = keys[: len(compared_keys)] == compared_keys
        if is_continuation and all(map(Path.exists, stored_paths.values())):
            for part, stored_part in stored_parts.items():
                part.entry.reduced_parts[day] = stored_part
                part.stored_path, part.is_empty = stored_paths.get(part), not stored_part.row_count
            remove_repeats(parts, len(compared_keys))
        else:
            remove_repeats(parts, 0)
        for part in parts:
            if part.is_kept is not None:
                self._write_reduced_part(part, stored_paths.get(part))

    def _write_reduced_part(self, part: DayPart, stored_path: Path | None) -> None:
        entry, rows = part.entry, part.load_kept_rows()
        row_count, click_count, impression_count = len(rows), int(rows[LABEL].sum()), 0
        if part.has_counts:
            impression_count, rows = int(rows[WEIGHT].sum()), split_count_rows(rows)
        lines = rows[LINE].to_numpy()
        key = f"{entry.key}-{hashlib.sha256(lines.tobytes()).hexdigest()[:8]}"
        entry.reduced_parts[part.day] = ReducedPart(
            key, row_count, click_count, part.replaced_by, impression_count
        )
        output_path = self.partitions.get_part_path(entry, part.day)
        if part.is_empty or output_path.exists():
            return
        source_path = self.partitions.get_part_path(replace(entry, reduced_parts={}), part.day)
        if not source_path.exists():
            if (
                stored_path
                and stored_path.exists()
                and np.isin(lines, read_lines(stored_path)).all()
            ):
                source_path = stored_path
            else:
                self.convert_again(part.name)
        copy_lines(source_path, rows[LINE], output_path)


def _is_intact(entry: IngestedFile) -> bool:
    return entry.rejected <= max(
        _MAX_REJECTED_COUNT, _MAX_REJECTED_FRACTION * (entry.rows + entry.rejected)
    )
