"""The schema of the logs, which the reader, the checks, the feature views and the encoder follow.

Bundles store the schema, so the field names of these classes are stored keys.
"""

import re
from dataclasses import field, replace
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cache
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple
from zoneinfo import available_timezones

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    model_validator,
)
from pydantic.dataclasses import dataclass

from fibinet.errors import suggest_choice
from fibinet.hashing import compute_fingerprint

STRICT = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

LABEL, TIME, DAY, FILE, LINE, ROW = "_label", "_time", "_day", "_file", "_line", "_row"
"""The columns that the pipeline adds. Field names may not start with an underscore."""
WEIGHT = "_weight"
"""The number of impressions that a row represents. It exists only if `Schema.is_weighted`."""
REQUEST, BASELINE_SCORE = "_request", "_baseline_score"
"""The values of `Schema.request` and `Schema.baseline_score`, if those are set."""

MAX_VECTOR_SIZE = 4096
_COMPONENTS_PER_CELL = 8

FieldKind = Literal["categorical", "numeric", "multi", "first", "band", "vector", "hour", "weekday"]

_OMIT_IF_NONE = Field(exclude_if=lambda value: value is None)
"""Serializes a key only when it is set, so that stored schemas keep their fingerprints."""


def is_field_name(name: str) -> bool:
    """Return whether `name` is valid as a field name."""
    # Polars reads `*` and a leading `^` as patterns, and Feast splits references at colons.
    return bool(re.fullmatch(r"[^_^*:][^:]*", name))


def _validate_field_name(name: str) -> str:
    if not is_field_name(name):
        raise ValueError(
            "a field's name may not start with _, ^ or *, or hold a colon; "
            "rename the field, and give the name in the logs as `column`"
        )
    return name


def _validate_zone(name: str) -> str:
    if name != "UTC" and name not in (zones := _list_zones()):
        raise ValueError(f'"{name}" is not a time zone. {suggest_choice(name, zones)}')
    return name


_list_zones = cache(available_timezones)


def _validate_time_format(text: str) -> str:
    if text not in ("iso", "epoch_s", "epoch_ms", "epoch_us", "epoch_ns") and "%" not in text:
        raise ValueError(
            "use iso, epoch_s, epoch_ms, epoch_us, epoch_ns or a pattern such as %d/%m/%Y %H:%M"
        )
    return text


def _validate_separator(separator: str) -> str:
    if len(separator) != 1 or separator in '"\r\n\0':
        raise ValueError(
            'use one character other than a quote or a line break, such as ";", "\\t" or "\\x01"; '
            "YAML reads an escape only between double quotes"
        )
    return separator


def _accept_shorthand(key: str) -> BeforeValidator:
    """Return a validator that expands `name: value` to `name: {key: value}`."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


@dataclass(frozen=True, config=STRICT)
class Column:
    """How one field is read."""

    kind: FieldKind
    column: str | None = None
    """The column's name or dotted path in the file, if it differs from the field's name."""
    separator: Annotated[str, Field(min_length=1)] = ","
    """The separator between the values of a `multi`, `first` or `vector` field."""
    edges: tuple[float, ...] = ()
    """The boundaries between the ranges of a `band` field."""
    use: bool = True
    """False keeps the field as a key only, and hides it from the models."""
    size: Annotated[Annotated[int, Field(ge=1, le=MAX_VECTOR_SIZE)] | None, _OMIT_IF_NONE] = None
    """The number of components of a `vector` field."""
    missing: Annotated[tuple[str, ...] | None, _OMIT_IF_NONE] = None
    """Further words for a missing value, such as "unknown", in a `numeric` or `band` field."""
    brackets: Annotated[bool | None, _OMIT_IF_NONE] = None
    """Whether the text of a `multi` or `first` field is written like `["a", "b"]` or `{a,b}`."""

    def __post_init__(self) -> None:
        if self.brackets and self.kind not in ("multi", "first"):
            raise ValueError("only a multi or first field accepts `brackets`")
        if self.missing and self.kind not in ("numeric", "band"):
            raise ValueError("only a numeric or band field accepts `missing`")
        if (self.kind == "vector") != bool(self.size):
            raise ValueError("a vector field requires a size, and no other kind accepts one")
        if (self.kind == "band") != bool(self.edges) or list(self.edges) != sorted({*self.edges}):
            raise ValueError(
                "a band field requires increasing edges, and no other kind accepts edges"
            )

    @property
    def from_time(self) -> bool:
        """Whether the field is derived from the timestamp."""
        return self.kind in ("hour", "weekday")

    @property
    def is_list(self) -> bool:
        """Whether the column holds a list in each row."""
        return self.kind in ("multi", "first", "vector")

    @property
    def value_type(self) -> Literal["category", "number", "list", "vector"]:
        """The type of the parsed value."""
        if self.kind == "vector":
            return "vector"
        if self.kind == "numeric":
            return "number"
        return "list" if self.kind == "multi" else "category"


Columns = dict[
    Annotated[str, AfterValidator(_validate_field_name)],
    Annotated[Column, _accept_shorthand("kind")],
]
Days = Annotated[float, Field(gt=0)]
ViewName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*$")]


@dataclass(frozen=True, config=STRICT)
class TimeConfig:
    """How a timestamp column is read."""

    column: str
    format: Annotated[str, AfterValidator(_validate_time_format)] = "iso"
    zone: Annotated[str, AfterValidator(_validate_zone)] = "UTC"
    """The time zone in which a day starts."""
    values_zone: Annotated[Annotated[str, AfterValidator(_validate_zone)] | None, _OMIT_IF_NONE] = (
        None
    )
    """The time zone of values without an offset; by default, `zone`."""


@dataclass(frozen=True, config=STRICT)
class SideTable:
    """A table of attributes of an entity, delivered with the logs."""

    files: str
    key: str
    """A categorical field of the logs."""
    fields: Annotated[Columns, Field(min_length=1)]
    time: Annotated[TimeConfig, _accept_shorthand("column")] | None = None
    """When each row took effect. Without it, each delivery of the table is a snapshot."""
    ttl_days: Days | None = None
    """A row older than this counts as missing."""
    column: Annotated[str | None, _OMIT_IF_NONE] = None
    """The key's column in the table, if it has another name than in the logs."""

    def __post_init__(self) -> None:
        if self.ttl_days and not self.time:
            raise ValueError("ttl_days requires the table's `time`")


@dataclass(frozen=True, config=STRICT)
class RecentClicks:
    """A list feature with the values of `field` on the last `length` clicks."""

    field: str
    length: Annotated[int, Field(ge=1, le=200)] = 10


@dataclass(frozen=True, config=STRICT)
class HistoryConfig:
    """Aggregates over the past impressions of each combination of `keys`, by complete day."""

    keys: Annotated[tuple[str, ...], Field(min_length=1)]
    outcomes: tuple[str, ...] = ()
    """Entries of the schema's `outcomes` to average, besides the label."""
    window_days: Annotated[int, Field(ge=1)] | None = None
    half_life_days: Annotated[float, Field(ge=1)] | None = None
    smoothing: Annotated[float, Field(gt=0)] = 10
    """Means are shrunk towards the global mean, with the weight of this many impressions."""
    recency: bool = False
    """Add the time since the last impression."""
    recent: Annotated[RecentClicks, _accept_shorthand("field")] | None = None
    """Add a field's values on the latest clicks."""


def parse_duration(text: str) -> timedelta:
    """Parse a number with the unit s, m, h or d, such as `30m` or `1.5h`."""
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd])", text)):
        raise ValueError(f'"{text}" is not a duration such as 90s, 30m, 2h or 7d')
    return timedelta(seconds=float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]])


def _validate_window(text: str) -> str:
    if not timedelta() < parse_duration(text) <= timedelta(days=90):
        raise ValueError("a window must be longer than 0s and at most 90d")
    return text


Window = Annotated[str, AfterValidator(_validate_window)]
CLICK_STREAM = "_click"
"""The name of the clicks among the event streams. The others have their outcomes' names."""


@dataclass(frozen=True, config=STRICT)
class EventStream:
    """Events of one kind that follow impressions, such as purchases."""

    files: str | None = None
    """A glob for files that hold only these events."""
    type: str | None = None
    """The value of `events.type_column` that marks these events in the log files."""
    keys: tuple[str, ...] = ()
    """By default, those of the clicks."""
    window: Window | None = None
    """By default, that of the clicks."""
    columns: dict[str, str] = field(default_factory=dict)
    """The events' names for the time column and the keys, where the impressions' differ."""
    value: str | None = None
    """A numeric column to sum. Without it, the outcome is 1 for an impression with any event."""

    def __post_init__(self) -> None:
        if (self.files is None) == (self.type is None):
            raise ValueError("set either `files` or `type`")


@dataclass(frozen=True, config=STRICT)
class EventsConfig:
    """Derives labels and outcomes by joining events to the impressions that they follow."""

    keys: Annotated[tuple[str, ...], Field(min_length=1)]
    """The fields or columns in which a click equals its impression."""
    window: Window = "2h"
    """How long after an impression a click still counts."""
    click_files: str | None = None
    type_column: str | None = None
    """The column that gives the type of each row of the log files."""
    impression: str | None = None
    """The value of `type_column` that marks an impression."""
    click: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    """The clicks' names for the time column and the keys, where the impressions' differ."""
    outcomes: dict[ViewName, EventStream] = field(default_factory=dict)
    """The entries of the schema's `outcomes` that are events, rather than columns."""

    def __post_init__(self) -> None:
        if (self.click_files is None) == (self.click is None):
            raise ValueError("set either click_files, or type_column, impression and click")
        types = [s.type for s in self.list_streams().values() if s.type is not None]
        if (types or self.type_column or self.impression) and not (
            self.type_column and self.impression
        ):
            raise ValueError("event types require both type_column and impression")
        if len({str(name).casefold() for name in [self.impression, *types]}) <= len(types):
            raise ValueError("impression, click and each outcome's type must differ")

    def list_streams(self) -> dict[str, EventStream]:
        """Return the clicks and then the outcomes, each with its `keys` and `window` set."""
        clicks = EventStream(self.click_files, self.click, self.keys, self.window, self.columns)
        return {CLICK_STREAM: clicks} | {
            name: replace(
                stream, keys=stream.keys or self.keys, window=stream.window or self.window
            )
            for name, stream in self.outcomes.items()
        }

    def get_window(self, stream: str) -> timedelta:
        """Return the attribution window of the clicks or of an outcome."""
        return parse_duration(self.list_streams()[stream].window or self.window)


class ModelInput(NamedTuple):
    """A column of the training set that the models see."""

    name: str
    value_type: Literal["category", "number", "list", "vector", "moment"]
    recent: RecentClicks | None = None
    is_history: bool = False
    size: int | None = None
    """The number of components of a vector."""


def get_outcome_column(name: str) -> str:
    """Return the partitions' column for the outcome `name`."""
    return f"_outcome_{name}"


def list_history_inputs(name: str, history: HistoryConfig) -> list[ModelInput]:
    """Return the features that the history entry `name` produces."""
    means = ["impressions", "click_rate", *history.outcomes]
    return [
        *(ModelInput(f"{name}_{mean}", "number", is_history=True) for mean in means),
        *([ModelInput(f"{name}_last_seen", "moment", is_history=True)] if history.recency else []),
        *([ModelInput(f"{name}_recent", "list", history.recent)] if history.recent else []),
    ]


@dataclass(frozen=True, config=STRICT)
class Schema:
    """The `schema` section of `params.yaml`."""

    label: str
    fields: Annotated[Columns, Field(min_length=1, max_length=1000)]
    time: Annotated[TimeConfig, _accept_shorthand("column")] | None = None
    user: str | None = None
    """The field that identifies a user, for per-user AUC and clustered standard errors."""
    item: str | None = None
    files: str = "*"
    """A glob for the log files. A file that matches a side table is never a log."""
    columns: tuple[str, ...] = ()
    """The columns in order, for files without a header."""
    decimal: Literal["auto", ".", ","] = "auto"
    tables: dict[ViewName, SideTable] = field(default_factory=dict)
    outcomes: dict[str, Literal["mean", "log_mean"]] = field(default_factory=dict)
    """Columns known only after the impression. They feed history and are never fields."""
    history: dict[ViewName, HistoryConfig] = field(default_factory=dict)
    label_lag_days: Annotated[int, Field(ge=0, le=365)] = 0
    """Clicks may arrive this late. Until then a day feeds neither training nor history."""
    items: Annotated[str | None, _OMIT_IF_NONE] = None
    """The column with a request's list of items, each of which is an impression."""
    separator: Annotated[
        Annotated[str, AfterValidator(_validate_separator)] | None, _OMIT_IF_NONE
    ] = None
    """The character between the columns of a delimited file; by default, it is detected."""
    events: Annotated[EventsConfig | None, _OMIT_IF_NONE] = None
    """Set if the logs have no label column, and clicks are events of their own."""
    weight: Annotated[str | None, _OMIT_IF_NONE] = None
    """The column with each row's sample weight, such as the inverse of its sampling rate."""
    impressions: Annotated[str | None, _OMIT_IF_NONE] = None
    """The column with each row's number of impressions. `label` then counts their clicks."""
    position: Annotated[str | None, _OMIT_IF_NONE] = None
    """The field with the slot in which the item was shown. Only training uses it."""
    request: Annotated[str | None, _OMIT_IF_NONE] = None
    """The column that identifies a request, for the metrics within each request."""
    baseline_score: Annotated[str | None, _OMIT_IF_NONE] = None
    """The column with the production model's scores, which the models are compared with."""

    @model_validator(mode="before")
    @classmethod
    def _name_derived_label(cls, document: Any) -> Any:
        has_events = isinstance(document, dict) and document.get("events")
        return {"label": "click"} | document if has_events else document

    def __post_init__(self) -> None:
        self._resolve_position()
        self._check_names()
        self._check_references()
        self._check_events()
        self._check_column_roles()
        if not self.time and (
            self.history
            or self.label_lag_days
            or any(column.from_time for column in self.fields.values())
            or any(table.time for table in self.tables.values())
        ):
            raise ValueError(
                "history, label_lag_days, dated tables, hour and weekday require `time`"
            )
        if any(c.from_time for table in self.tables.values() for c in table.fields.values()):
            raise ValueError("hour and weekday are fields of the logs, not of a table")
        if not self.list_inputs():
            raise ValueError("every field has `use: false`, or is the position")

    def get_all_fields(self) -> dict[str, Column]:
        """Return the fields of the logs and of the side tables."""
        return self.fields | {n: c for t in self.tables.values() for n, c in t.fields.items()}

    def list_inputs(self) -> list[ModelInput]:
        """Return the model inputs. Recent-click lists come last, where DIN expects them."""
        fields = [
            ModelInput(n, column.value_type, size=column.size)
            for n, column in self.get_all_fields().items()
            if column.use and n != self.position
        ]
        history = [
            i for name, entry in self.history.items() for i in list_history_inputs(name, entry)
        ]
        return sorted(fields + history, key=lambda i: i.recent is not None)

    def count_cells(self) -> int:
        """Return the size of a row's inputs in cells, for estimates of memory."""
        return sum(1 + (item.size or 0) // _COMPONENTS_PER_CELL for item in self.list_inputs())

    @property
    def has_views(self) -> bool:
        """Whether any feature comes from the feature store."""
        return bool(self.tables or self.history)

    @property
    def is_weighted(self) -> bool:
        """Whether the ingested rows have the column `WEIGHT`."""
        return bool(self.weight or self.impressions)

    def find_table(self, file: str) -> str | None:
        """Return the name of the side table that `file` belongs to, if any."""
        return next((name for name, t in self.tables.items() if matches_glob(file, t.files)), None)

    def find_event_stream(self, file: str) -> str | None:
        """Return the name of the stream whose `files` match `file`, if any."""
        streams = self.events.list_streams() if self.events else {}
        return next(
            (n for n, s in streams.items() if s.files and matches_glob(file, s.files)), None
        )

    def can_be_log(self, file: str) -> bool:
        """Return whether `file` belongs to no side table, and to no event stream's `files`."""
        return not (self.find_table(file) or self.find_event_stream(file))

    def matches_file(self, file: str) -> bool:
        """Return whether `file` is a log, or part of a side table or of an event stream."""
        return not self.can_be_log(file) or matches_glob(file, self.files)

    def to_dict(self) -> dict[str, Any]:
        """Serialize the schema to JSON-compatible values."""
        return TypeAdapter(Schema).dump_python(self, mode="json")

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> Schema:
        """Restore a schema from the result of `to_dict`."""
        return TypeAdapter(cls).validate_python(document)

    def fingerprint(self) -> str:
        """Return a hash of the schema, which names its online table."""
        return compute_fingerprint(self.to_dict())

    def _resolve_position(self) -> None:
        """Make `position` the name of a field. A column without a field becomes a category."""
        if self.position is None:
            return
        field_names = {(c.column or name).casefold(): name for name, c in self.fields.items()}
        field_names |= {name.casefold(): name for name in self.fields}
        name = field_names.get(self.position.casefold()) or _validate_field_name(self.position)
        column = self.fields.get(name, Column("categorical"))
        if column.kind not in ("categorical", "numeric", "band"):
            raise ValueError(
                f'position must be a categorical, numeric or band field; "{name}" is {column.kind}'
            )
        object.__setattr__(self, "position", name)
        object.__setattr__(self, "fields", self.fields | {name: column})

    def get_position_column(self) -> str | None:
        """Return the name that the position has in the logs."""
        return self.position and (self.fields[self.position].column or self.position)

    def list_fields_of_column(self, column: str | None) -> list[str]:
        """Return the fields of the logs that read `column`."""
        return [
            name
            for name, c in self.fields.items()
            if column and not c.from_time and (c.column or name).casefold() == column.casefold()
        ]

    def _check_names(self) -> None:
        names = [*self.fields, *(name for table in self.tables.values() for name in table.fields)]
        names += [
            i.name for name, entry in self.history.items() for i in list_history_inputs(name, entry)
        ]
        for group in (names, [*self.tables, *self.history]):
            seen: set[str] = set()
            for name in group:
                if name.casefold() in seen:
                    raise ValueError(f'the name "{name}" is used twice')
                seen.add(name.casefold())
        post_click_columns = {name.casefold() for name in (self.label, *self.outcomes)}
        for name, column in self.fields.items():
            if column.use and (column.column or name).casefold() in post_click_columns:
                raise ValueError(f'"{name}" is the label or an outcome, so it cannot be a field')

    def _check_events(self) -> None:
        if not self.events:
            return
        if not self.time:
            raise ValueError("events require `time`")
        for name in self.fields:
            # The join reads DuckDB's virtual columns of these names, which a field would hide.
            if name.casefold() in ("file_index", "file_row_number"):
                raise ValueError(f'with events, rename the field "{name}" and set its `column`')
        if names := sorted(self.events.outcomes.keys() - self.outcomes.keys()):
            raise ValueError(
                f'events.outcomes has "{names[0]}"; add `{names[0]}: mean` to outcomes'
            )
        for stream in self.events.list_streams().values():
            for key in stream.keys:
                if key in self.fields and self.fields[key].kind not in ("categorical", "numeric"):
                    raise ValueError(f'the {self.fields[key].kind} field "{key}" cannot be a key')
            choices = {self.time.column, *stream.keys}
            if names := sorted(stream.columns.keys() - choices):
                raise ValueError(
                    f'events: `columns` has "{names[0]}", which is neither the time column nor a '
                    f"key. {suggest_choice(names[0], choices)}"
                )

    def _check_column_roles(self) -> None:
        if self.impressions and self.events:
            raise ValueError("events label single impressions, so `impressions` cannot be set")
        if self.weight and self.impressions:
            raise ValueError("set either `weight` or `impressions`")
        roles = {self.label.casefold(): "the label"}
        lookup_keys = {key for entry in self.history.values() for key in entry.keys}
        lookup_keys |= {table.key for table in self.tables.values()}
        for name, column in self.fields.items():
            is_input = (column.use or name in lookup_keys) and name != self.position
            if is_input and not column.from_time:
                roles[(column.column or name).casefold()] = f'the field "{name}"'
        sources = {
            "weight": self.weight,
            "impressions": self.impressions,
            "position": self.get_position_column(),
            "baseline_score": self.baseline_score,
            "request": self.request,
        }
        for key, source in sources.items():
            if source is None:
                continue
            if role := roles.get(source.casefold()):
                raise ValueError(f'the column "{source}" cannot be both `{key}` and {role}')
            roles[source.casefold()] = f"`{key}`"

    def _check_references(self) -> None:
        categories = {
            name
            for name, column in self.get_all_fields().items()
            if column.value_type == "category" and name != self.position
        }
        log_categories = categories & self.fields.keys()
        input_categories = {name for name in categories if self.get_all_fields()[name].use}
        references = [("user", self.user, log_categories), ("item", self.item, log_categories)]
        references += [
            (f"tables.{name}.key", t.key, log_categories) for name, t in self.tables.items()
        ]
        for name, entry in self.history.items():
            references += [(f"history.{name}.keys", key, categories) for key in entry.keys]
            references += [
                (f"history.{name}.outcomes", o, set(self.outcomes)) for o in entry.outcomes
            ]
            if entry.recent:
                references.append((f"history.{name}.recent", entry.recent.field, input_categories))
        for setting, value, choices in references:
            if value is not None and value == self.position:
                raise ValueError(f'{setting} cannot be "{value}": ranking has no position')
            if value is not None and value not in choices:
                raise ValueError(f'{setting} cannot be "{value}". {suggest_choice(value, choices)}')


def matches_glob(file: str, pattern: str) -> bool:
    """Return whether the relative path `file`, or its base name, matches a glob, ignoring case."""
    candidates = (file, PurePosixPath(file).name)
    return any(fnmatchcase(name.casefold(), pattern.casefold()) for name in candidates)
