"""Writes the YAML of an inferred schema, with a comment for each decision."""

import re
from collections import Counter

from fibinet.config.schema import Column, is_field_name
from fibinet.scaffold.column_inference import InferredColumns
from fibinet.scaffold.yaml_syntax import YamlValue, escape_unprintable, format_value, quote_scalar

_GENERIC_KEYS = {"id", "name", "type", "value", "key", "code"}
"""The last key of a path, which says too little to name a field."""


class SchemaWriter:
    """Collects lines of YAML, and keeps the names of fields and feature views unique."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._reserved_names = set[str]()

    def get_text(self) -> str:
        """Return the lines so far."""
        return "\n".join(self._lines) + "\n"

    def add_comment(self, depth: int, comment: str) -> None:
        """Append a line with only `comment`, indented by `depth` levels."""
        self._lines.append(f"{'  ' * depth}# {escape_unprintable(comment)}")

    def add_setting(
        self, depth: int, key: str, value: YamlValue | None = None, comment: str = ""
    ) -> None:
        """Append `key: value`, or without a value the start of a mapping."""
        line = f"{'  ' * depth}{quote_scalar(key)}:"
        line += "" if value is None else f" {format_value(value)}"
        self._lines.append(f"{line}  # {escape_unprintable(comment)}" if comment else line)

    def reserve_name(self, name: str, is_prefix: bool = False) -> str:
        """Return `name`, with a suffix if it is in use or, with `is_prefix`, starts a used name."""
        while name.casefold() in self._reserved_names or (
            is_prefix and any(n.startswith(f"{name.casefold()}_") for n in self._reserved_names)
        ):
            name += "2"
        self._reserved_names.add(name.casefold())
        return name

    def add_fields(self, depth: int, columns: InferredColumns, prefix: str = "") -> dict[str, str]:
        """Append the fields, then a comment for each column that is left out.

        Args:
            depth: The level of indentation.
            columns: By column name.
            prefix: Starts a field's name if the name alone is in use.

        Returns:
            The field name of each column that is not left out.
        """
        field_names = {}
        leaf_counts = Counter(source.rpartition(".")[2].casefold() for source in columns)
        for source, inferred in columns.items():
            if not inferred.column:
                continue
            name = source.rpartition(".")[2]
            is_clear = leaf_counts[name.casefold()] == 1 and name.casefold() not in _GENERIC_KEYS
            if not (is_clear and is_field_name(name) and not name[0].isdigit()):
                name = re.sub(r"\W+", "_", source).strip("_") or "field"
            if name.casefold() in self._reserved_names:
                name = prefix + name
            field_names[source] = name = self.reserve_name(name)
            config = _format_column(inferred.column, source if name != source else None)
            self.add_setting(depth, name, config, inferred.reason)
        for source, inferred in columns.items():
            if not inferred.column:
                self.add_comment(depth, f"Left out {source}: {inferred.reason}.")
        return field_names


def _format_column(column: Column, source: str | None) -> YamlValue:
    options: dict[str, YamlValue | None] = {
        "column": source,
        "separator": column.separator if column.separator != "," else None,
        "size": column.size,
        "missing": column.missing,
        "brackets": column.brackets,
    }
    stated_options = {key: value for key, value in options.items() if value}
    return {"kind": column.kind, **stated_options} if stated_options else column.kind
