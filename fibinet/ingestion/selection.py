"""Which columns to read from a file, and how their names are matched."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fibinet.errors import FibinetError

RECORD_PREFIX = "$."
"""Marks a key of the record itself, where its items have the same key."""
_MAX_LISTED_NAMES = 45


@dataclass(frozen=True)
class ColumnSelection:
    """The columns to read from a file. Names match in any order and letter case.

    Attributes:
        columns: The names, or dotted paths, to read.
        label: Which of `columns` is the label, for error messages.
        order: The columns of a file that has no header.
        unlabelled_order: The same, for a file that also has no label.
        requirements: A sentence about the expected columns, for the error about missing ones.
        survey: Read every column, and require only that one of `columns`, if any, is among them.
        separator: The separator of a delimited file, besides those that are detected.
        items: The column with a record's list of items. A survey detects it if this is None,
            but not if it is empty.
        list_columns: Which of `columns` are read as lists. Any other list parallels the items.
        has_events: Whether a record without a list of items is an event, such as a click.
        optional: Those `columns` that a file may lack.
    """

    columns: Sequence[str]
    label: str | None = None
    order: Sequence[str] = ()
    unlabelled_order: Sequence[str] = ()
    requirements: str = ""
    survey: bool = False
    separator: str | None = None
    items: str | None = None
    list_columns: Collection[str] = ()
    has_events: bool = False
    optional: Collection[str] = ()

    def locate_columns(self, names: Sequence[str], file_name: str) -> dict[str, int]:
        """Return the index of each selected column among a file's column `names`."""
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            indices.setdefault(normalize_name(name), []).append(index)
        columns = [name.strip() for name in names if name.strip()] if self.survey else self.columns
        columns = [
            column
            for column in columns
            if (key := normalize_name(column)) in indices or key not in self.optional
        ]
        if missing := [column for column in columns if normalize_name(column) not in indices]:
            raise FibinetError(
                f"{file_name}: {self._describe_missing(missing)}. "
                f"It has: {format_names(names)}. {self.requirements}".rstrip()
            )
        for column in columns:
            if len(indices[normalize_name(column)]) > 1:
                raise FibinetError(f'{file_name}: the column "{column}" appears twice. Rename one.')
        return {column: indices[normalize_name(column)][0] for column in columns}

    def _describe_missing(self, missing: list[str]) -> str:
        problems = [f'no label column "{self.label}"'] if self.label in missing else []
        if others := [column for column in missing if column != self.label]:
            problems.append(f"missing columns {format_names(others)}")
        return " and ".join(problems)


def resolve_column(name: str, items: str | None) -> tuple[str, str | None]:
    """Return the normalized path of the column `name` in a record, and in an element of `items`.

    The latter is None if only the record is read, and empty for the element itself.
    """
    path = normalize_name(name)
    if not items:
        return path, None
    if path.startswith(RECORD_PREFIX):
        return path.removeprefix(RECORD_PREFIX), None
    if path == normalize_name(items):
        return path, ""
    path = path.removeprefix(f"{normalize_name(items)}.")
    return path, path


def normalize_name(name: str) -> str:
    """Return the form in which column names are compared."""
    return name.strip().casefold()


def list_path_prefixes(path: str) -> list[str]:
    """Return the paths of the objects that contain `path`, such as "a" and "a.b" for "a.b.c"."""
    return [path[:index] for index, character in enumerate(path) if character == "."]


def format_names(names: Sequence[str]) -> str:
    """Return column names for an error message, abbreviated if they are many or long."""
    listed = ", ".join(name[:40] for name in names[:_MAX_LISTED_NAMES])
    return f"{listed}, …" if len(names) > _MAX_LISTED_NAMES else listed
