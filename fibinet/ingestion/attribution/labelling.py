"""Joins the days whose impressions or events changed, and rewrites the parts whose labels did."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fibinet import sql
from fibinet.config.schema import CLICK_STREAM, LABEL, EventsConfig, get_outcome_column
from fibinet.console import track_progress
from fibinet.filesystem import replace_atomically
from fibinet.hashing import compute_fingerprint
from fibinet.ingestion.attribution.counts import Attribution, StreamCounts
from fibinet.ingestion.attribution.event_files import find_replaced_events, select_event_files
from fibinet.ingestion.attribution.join import MAX_LATENESS, StreamJoin, join_stream, read_labels
from fibinet.ingestion.attribution.reading import get_key_column
from fibinet.ingestion.conversion import get_part_options
from fibinet.ingestion.days import get_day_end, get_local_day
from fibinet.ingestion.manifest import IngestedFile, LabelledPart
from fibinet.ingestion.partitions import Partitions
from fibinet.parallel import map_in_threads
from fibinet.resources import Resources

_MAX_BATCH_ROW_COUNT = 20_000_000
"""Consecutive days are joined in one query until they have this many impressions."""
_BYTES_PER_REWRITE = 400e6


@dataclass(frozen=True)
class _Rewrite:
    source_path: Path
    output_path: Path
    columns: dict[str, NDArray[np.generic]]


@dataclass(frozen=True)
class Labeller:
    """Fills in `labelled_parts` of each entry, and the days of `attribution`.

    Attributes:
        partitions: The new partitions, whose parts are selected. They are modified in place.
        attribution: That of `partitions`.
        events: The schema's `events`.
        zone: The time zone of the days.
        source_names: For each key of `partitions.files`, the file's name at the source.
        resources: The limits for the queries.
    """

    partitions: Partitions
    attribution: Attribution
    events: EventsConfig
    zone: str
    source_names: Mapping[str, str]
    resources: Resources

    def label_parts(self, previous: Attribution | None) -> None:
        """Label every part. Days whose inputs are those of `previous` are not joined again."""
        for entry in self.partitions.files.values():
            entry.labelled_parts = {
                day: part for day in entry.days if (part := entry.find_labelled_part(day))
            }
        changed_days = []
        for day in sorted(self._inputs):
            inputs = [self._inputs.get(other) for other in self._list_days_to_horizon(day, day)]
            fingerprint = self.attribution.fingerprints[day] = compute_fingerprint(
                [self.events, inputs]
            )
            is_labelled = all(day in entry.labelled_parts for entry in self._entries.get(day, []))
            if is_labelled and previous and previous.fingerprints.get(day) == fingerprint:
                self.attribution.counts[day] = previous.counts[day]
            else:
                changed_days.append(day)
        if changed_days:
            with sql.connect(self.resources) as connection:
                thread_count = self.resources.choose_thread_count(_BYTES_PER_REWRITE)
                rewrites = (
                    rewrite
                    for days in self._batch_days(changed_days)
                    for rewrite in self._join_days(connection, days)
                )
                results = map_in_threads(_rewrite_part, rewrites, thread_count)
                for _ in track_progress(results, "Labelling", "parts"):
                    pass
        self.attribution.counts = dict(sorted(self.attribution.counts.items()))
        for entry in self.partitions.files.values():
            entry.labelled_parts = dict(sorted(entry.labelled_parts.items()))

    @cached_property
    def _entries(self) -> dict[str, list[IngestedFile]]:
        """The log files that have a part on each day."""
        entries = defaultdict[str, list[IngestedFile]](list)
        for entry in self.partitions.list_files().values():
            for day in entry.days:
                entries[day].append(entry)
        return dict(entries)

    @cached_property
    def _event_files(self) -> dict[str, dict[str, IngestedFile]]:
        streams = self.events.list_streams()
        return {stream: select_event_files(self.partitions, stream) for stream in streams}

    @cached_property
    def _inputs(self) -> dict[str, list[object]]:
        """Identifies the impressions and the events of each day that has either."""
        inputs = defaultdict[str, list[object]](list)
        for day, entries in self._entries.items():
            inputs[day] += [entry.get_unlabelled_key(day) for entry in entries]
        for stream, files in self._event_files.items():
            for entry in files.values():
                for day in entry.events[stream]:
                    inputs[day].append((stream, entry.key, entry.delivery))
        return dict(inputs)

    def _list_days_to_horizon(self, first_day: str, last_day: str) -> list[str]:
        """Return these days, and the later ones whose events can match their impressions."""
        end = get_day_end(date.fromisoformat(last_day), self.zone)
        horizon = get_local_day(end + self.attribution.window + MAX_LATENESS, self.zone)
        start = date.fromisoformat(first_day)
        return [str(start + timedelta(offset)) for offset in range((horizon - start).days + 1)]

    def _batch_days(self, changed_days: Sequence[str]) -> Iterator[list[str]]:
        """Group days that have no unchanged day between them."""
        indices = {day: index for index, day in enumerate(sorted(self._inputs))}
        batch: list[str] = []
        row_count = 0
        for day in changed_days:
            if batch and (
                indices[day] > indices[batch[-1]] + 1 or row_count >= _MAX_BATCH_ROW_COUNT
            ):
                yield batch
                batch, row_count = [], 0
            batch.append(day)
            row_count += sum(entry.days[day] for entry in self._entries.get(day, []))
        yield batch

    def _join_days(self, connection: sql.Connection, days: list[str]) -> Iterator[_Rewrite]:
        """Record the labels of `days`, and yield the parts that must be written for them."""
        input_days = self._list_days_to_horizon(days[0], days[-1])
        parts = [(day, entry) for day in input_days for entry in self._entries.get(day, [])]
        part_paths = [self.partitions.get_part_path(entry, day) for day, entry in parts]
        tables = {stream: f"labels_{index}" for index, stream in enumerate(self._event_files)}
        for stream, table in tables.items():
            join = self._create_join(stream, days[-1], input_days, part_paths)
            counts = join_stream(connection, join, table)
            for day in days:
                self.attribution.counts.setdefault(day, {})[stream] = counts.get(
                    day, StreamCounts()
                )
        for index, (day, entry) in enumerate(parts):
            if day > days[-1]:
                break
            columns, digest = {}, hashlib.sha256()
            for stream, table in tables.items():
                labels, is_click = read_labels(connection, table, index), stream == CLICK_STREAM
                values = np.zeros(entry.days[day], np.int8 if is_click else np.float64)
                values[labels["row_index"].to_numpy()] = labels["value"].to_numpy()
                columns[LABEL if is_click else get_outcome_column(stream)] = values
                digest.update(values.data)
            key = f"{entry.get_unlabelled_key(day)}-{digest.hexdigest()[:12]}"
            entry.labelled_parts[day] = LabelledPart(key, int(np.count_nonzero(columns[LABEL])))
            if not (output_path := self.partitions.get_part_path(entry, day)).exists():
                yield _Rewrite(part_paths[index], output_path, dict(columns))

    def _create_join(
        self, stream: str, last_day: str, input_days: list[str], part_paths: list[Path]
    ) -> StreamJoin:
        days = set(input_days)
        files = {
            name: entry
            for name, entry in self._event_files[stream].items()
            if not days.isdisjoint(entry.events[stream])
        }
        return StreamJoin(
            first_day=input_days[0],
            last_day=last_day,
            horizon_day=input_days[-1],
            part_paths=part_paths,
            key_column=get_key_column(self.events, stream),
            event_paths=[
                self.partitions.get_events_path(entry, stream) for entry in files.values()
            ],
            replaced_events=find_replaced_events(
                self.partitions, stream, list(files), self.source_names, days
            ),
            window=self.events.get_window(stream),
            has_value=self.events.list_streams()[stream].value is not None,
        )


def _rewrite_part(rewrite: _Rewrite) -> None:
    """Copy a part with other labels. Text stays dictionary-encoded, so it is not hashed again."""
    metadata = pq.read_metadata(rewrite.source_path)
    text_columns = [item.path for item in metadata.schema if item.physical_type == "BYTE_ARRAY"]
    with (
        pq.ParquetFile(
            rewrite.source_path, metadata=metadata, read_dictionary=text_columns
        ) as source,
        replace_atomically(rewrite.output_path) as temp_path,
        pq.ParquetWriter(
            temp_path, source.schema_arrow, **get_part_options(source.schema_arrow)
        ) as writer,
    ):
        offset = 0
        for group_index in range(source.num_row_groups):
            table = source.read_row_group(group_index, use_threads=False)
            for name, values in rewrite.columns.items():
                column = pl.Series(values[offset : offset + len(table)]).to_arrow()
                table = table.set_column(table.schema.get_field_index(name), name, column)
            writer.write_table(table)
            offset += len(table)
