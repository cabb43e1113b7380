"""Groups the files of a source by their columns, and finds the logs among them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from fibinet.console import track_progress
from fibinet.errors import FibinetError, suggest_choice
from fibinet.ingestion import values
from fibinet.ingestion.blocks import Cells
from fibinet.ingestion.partitions import get_natural_sort_key
from fibinet.ingestion.selection import ColumnSelection, format_names, normalize_name
from fibinet.ingestion.sources import RawFile
from fibinet.quality.file_names import get_file_family
from fibinet.scaffold.file_patterns import find_pattern
from fibinet.scaffold.sampling import (
    EmptyFileError,
    Sample,
    combine_blocks,
    read_blocks,
    sort_by_hash,
)

ANY_COLUMNS = ColumnSelection((), survey=True, items="")
"""Surveys a file whose header, if it is delimited text, has unknown names."""
_MAX_PROBED_FILE_COUNT = 8
_MAX_FAMILY_COUNT = 100
"""With more families than this, the files' names are random, and only their directories count."""
_MIN_SHARED_COLUMN_FRACTION = 0.6
_PREVIEW_ROW_COUNT = 5000
_MAX_EVENT_TYPE_COUNT = 30


@dataclass(frozen=True)
class FileGroup:
    """Files that have the same columns.

    Attributes:
        names: The files.
        preview: The first rows of one of them.
        row_count: An estimate of the rows in all of them, to compare groups by.
    """

    names: list[str]
    preview: Sample
    row_count: int

    def get_column_keys(self) -> set[str]:
        """Return the normalized names of the columns."""
        return set(map(normalize_name, self.preview.columns))


@dataclass
class SourceFiles:
    """The files of a source.

    Attributes:
        groups: The readable files, with the largest group first.
        errors: Why each other file cannot be read, by name.
    """

    groups: list[FileGroup] = field(default_factory=list)
    errors: dict[str, FibinetError] = field(default_factory=dict)


def group_files(files: Mapping[str, RawFile], selection: ColumnSelection) -> SourceFiles:
    """Read one file of each family of names, with `selection` or else with any header."""
    source, groups = SourceFiles(), dict[frozenset[str], FileGroup]()
    for family in track_progress(_list_families(list(files)), "Probing", "file names"):
        try:
            group = _probe_family(files, family, selection)
        except FibinetError as error:
            for name in family:
                source.errors[name] = error
            continue
        key = frozenset(group.get_column_keys())
        if other := groups.get(key):
            group = FileGroup(
                list_group_files([other, group]), other.preview, other.row_count + group.row_count
            )
        groups[key] = group
    source.groups = sorted(groups.values(), key=lambda group: -group.row_count)
    return source


def select_similar_groups(groups: Sequence[FileGroup]) -> list[FileGroup]:
    """Return the first of `groups`, and the others that have most of its columns."""
    keys = groups[0].get_column_keys()
    return [
        group
        for group in groups
        if len(keys & group.get_column_keys()) >= _MIN_SHARED_COLUMN_FRACTION * len(keys)
    ]


def list_group_files(groups: Sequence[FileGroup]) -> list[str]:
    """Return the files of all `groups`, in the source's order."""
    return sorted((name for group in groups for name in group.names), key=get_natural_sort_key)


def explain_missing_label(source: SourceFiles, label: str | None) -> FibinetError:
    """Return the error for a source without the column `label`, with the options that apply."""
    errors = [e for e in source.errors.values() if not isinstance(e, EmptyFileError)]
    if not source.groups or len(errors) > sum(len(group.names) for group in source.groups):
        return max(errors or source.errors.values(), key=list(source.errors.values()).count)
    group = source.groups[0]
    problem = f'The logs have no label column "{label}".' if label else "--label is not given."
    message = f"{problem} {group.names[0]} has: {format_names(list(group.preview.columns))}."
    if advice := _suggest_event_options(source):
        return FibinetError(f"{message} {advice}")
    if label and (suggestion := suggest_choice(label, group.preview.columns)).startswith("Did"):
        return FibinetError(f"{message} {suggestion}")
    return FibinetError(
        f"{message} Name the click column with --label. If clicks are events of their own, use "
        "--click-files, or --impression-event and --click-event. If the first line is not a "
        "header, name the columns with --columns."
    )


def _suggest_event_options(source: SourceFiles) -> str | None:
    for name, cells in source.groups[0].preview.columns.items():
        counts = values.parse_categories(cells).values.drop_nulls().value_counts(sort=True)
        types = counts.to_series().to_list() if len(counts) <= _MAX_EVENT_TYPE_COUNT else []
        clicks = [value for value in types if re.search(r"(?i)click|^(clk|tap)$", value)]
        if clicks and (others := [value for value in types if value not in clicks]):
            return (
                "This looks like one stream of several event types. Use "
                f"--impression-event {name}={others[0]} --click-event {name}={clicks[0]}."
            )
    for group in source.groups[1:]:
        if all(re.search(r"(?i)click|clk", name) for name in group.names):
            other_names = [n for other in source.groups if other is not group for n in other.names]
            pattern = find_pattern(group.names, other_names) or "GLOB"
            return f"The clicks look like a separate stream. Use --click-files '{pattern}'."
    return None


def _list_families(names: Sequence[str]) -> list[list[str]]:
    families = defaultdict[str, list[str]](list)
    for name in names:
        families[get_file_family(re.sub(r"=[^/]*/", "=/", name))].append(name)
    if len(families) <= _MAX_FAMILY_COUNT:
        return list(families.values())
    merged = defaultdict[str, list[str]](list)
    for family, members in families.items():
        merged[re.sub(r"[^/.]*(?=\.[^/]*$)|[^/]*$", "", family)] += members
    return [sorted(members, key=get_natural_sort_key) for members in merged.values()]


def _probe_family(
    files: Mapping[str, RawFile], family: list[str], selection: ColumnSelection
) -> FileGroup:
    errors = []
    for name in sort_by_hash(family)[:_MAX_PROBED_FILE_COUNT]:
        try:
            cells = _probe_file(files[name], name, selection)
        except FibinetError as error:
            errors.append(error)
            continue
        head = {key: series.head(_PREVIEW_ROW_COUNT) for key, series in cells.columns.items()}
        preview = replace(cells, columns=head, lines=cells.lines.head(_PREVIEW_ROW_COUNT))
        return FileGroup(family, combine_blocks({name: [preview]}), len(cells.lines) * len(family))
    raise next((e for e in errors if not isinstance(e, EmptyFileError)), errors[0])


def _probe_file(file: RawFile, name: str, selection: ColumnSelection) -> Cells:
    """Return the first block of a log, or else of a file with any header."""
    if selection.order:  # A table's header may have as many fields as the logs' rows.
        with suppress(FibinetError):
            cells = read_blocks(file, name, ANY_COLUMNS, 1)[0]
            if not {"true", "false"} & set(map(normalize_name, cells.columns)):
                return cells
    try:
        return read_blocks(file, name, selection, 1)[0]
    except FibinetError:
        with suppress(FibinetError):
            return read_blocks(file, name, ANY_COLUMNS, 1)[0]
        raise
