"""Infers a schema from a sample of the source: fields, roles, side tables and history."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from fibinet.config.schema import DAY, TIME, Column, TimeConfig, matches_glob
from fibinet.console import format_count
from fibinet.errors import FibinetError
from fibinet.ingestion import values
from fibinet.ingestion.csv_dialect import SEPARATORS
from fibinet.ingestion.sources import RawFile
from fibinet.resources import Resources
from fibinet.scaffold import entities
from fibinet.scaffold.column_inference import ColumnInferrer, InferredColumn, InferredColumns
from fibinet.scaffold.column_roles import RoleFinder, is_sampling_rate, suggest_role
from fibinet.scaffold.event_labels import sample_event_logs
from fibinet.scaffold.file_patterns import find_pattern
from fibinet.scaffold.labels import LabelledSample, sample_labelled_logs
from fibinet.scaffold.leakage import exclude_leaking_fields
from fibinet.scaffold.names import split_words
from fibinet.scaffold.options import SchemaOptions
from fibinet.scaffold.sampling import EmptyFileError, Sample
from fibinet.scaffold.schema_writer import SchemaWriter
from fibinet.scaffold.tables import TableJoin, find_join, infer_table_columns
from fibinet.scaffold.time_inference import find_date_offset
from fibinet.scaffold.yaml_syntax import YamlValue

logger = logging.getLogger(__name__)

_MAX_POSITION_CATEGORY_COUNT = 200
_CALENDAR_PARTITIONS = {"year", "month", "day", "hour", "hr", "minute"}


@dataclass(frozen=True)
class InferredSchema:
    """The result of inference.

    Attributes:
        text: The `schema` section of `params.yaml`, with comments.
        excluded_files: Files that the schema's patterns match, but that must not be read.
        sampled_files: The readable files of the logs, of the clicks and of each table.
    """

    text: str
    excluded_files: list[str]
    sampled_files: list[list[str]]


@dataclass(frozen=True)
class _Table:
    """A side table that has at least one field."""

    join: TableJoin
    pattern: str
    columns: InferredColumns


def infer_schema(
    files: Mapping[str, RawFile], options: SchemaOptions, resources: Resources
) -> InferredSchema:
    """Infer the schema of the source that has `files`.

    Args:
        files: By their names under `data/`.
        options: What the user has stated.
        resources: Limits the leakage tests.

    Raises:
        FibinetError: If the files cannot train a model. The message names the options that help.
    """
    if options.events:
        logs = sample_event_logs(files, options, options.events)
    else:
        logs = sample_labelled_logs(files, options)
    return _SchemaBuilder(files, logs, options, resources).build_schema()


class _SchemaBuilder:
    """Decides what each column and file of one source is, and writes that down."""

    def __init__(
        self,
        files: Mapping[str, RawFile],
        logs: LabelledSample,
        options: SchemaOptions,
        resources: Resources,
    ) -> None:
        self._files, self._logs, self._options, self._resources = files, logs, options, resources
        self._writer = SchemaWriter()
        self._inferrer = ColumnInferrer(logs.sample, logs.get_click_rates())
        self._role_finder = RoleFinder(logs, self._inferrer.decimal_mark)
        self._unread_reasons = {
            name: _describe_unreadable_file(error)
            for name, error in logs.source.errors.items()
            if not isinstance(error, EmptyFileError)
        }

    def build_schema(self) -> InferredSchema:
        self._role_finder.assign_roles(self._options.roles)
        if weight := self._role_finder.get_column("weight"):
            cells, decimal_mark = self._logs.sample.columns[weight], self._inferrer.decimal_mark
            self._logs = self._logs.add_weights(values.parse_numbers(cells, decimal_mark).values)
        logs, writer = self._logs, self._writer
        role_columns = {str(setting.value) for setting in self._role_finder.roles.values()}
        names = [n for n in logs.sample.columns if n not in logs.used_columns | role_columns]
        joins = self._find_joins(names)
        candidates = self._inferrer.infer_columns(names, {join.log_column for join in joins})
        candidates = {name: self._review_column(name, item) for name, item in candidates.items()}
        columns = exclude_leaking_fields(candidates, logs.labels, self._resources)
        tables = [table for join in joins if (table := self._infer_table(join, columns))]

        pattern = "*"
        if self._unread_reasons:
            pattern = find_pattern(logs.log_names, self._unread_reasons) or pattern
        self._write_source(
            pattern, [(logs.sample, columns), *((t.join.sample, t.columns) for t in tables)]
        )
        field_names = self._write_fields(columns)
        categories = {
            field_names[name]: item.values for name, item in columns.items() if item.is_category
        }
        request = self._role_finder.get_column("request")
        entity_roles = entities.infer_entity_roles(
            categories,
            {field_name: name for name, field_name in field_names.items()},
            logs.sample.columns[request] if request else None,
        )
        for role, setting in (entity_roles | self._role_finder.roles).items():
            value = field_names[str(setting.value)] if role == "position" else setting.value
            writer.add_setting(1, role, value, setting.reason)
        self._write_tables(tables, field_names)
        if entities.supports_history(logs):
            outcomes = entities.select_outcomes(candidates, columns)
            histories = entities.plan_histories(categories, entity_roles, logs, [*outcomes])
            self._write_histories(histories, outcomes)
        self._write_unread_files()

        patterns = [pattern, *(table.pattern for table in tables)]
        excluded_files = [
            name for name in self._unread_reasons if any(matches_glob(name, p) for p in patterns)
        ]
        samples = [logs.sample, *(table.join.sample for table in tables)]
        sampled_files = [[*sample.count_rows_by_file()] for sample in samples]
        return InferredSchema(writer.get_text(), excluded_files, [*sampled_files, logs.click_names])

    def _find_joins(self, columns: Sequence[str]) -> list[TableJoin]:
        joins, log_names = [], set(self._logs.log_names)
        for group in self._logs.source.groups:
            if group.names[0] not in log_names:
                try:
                    joins.append(find_join(self._files, group, self._logs, columns))
                except FibinetError as error:
                    self._unread_reasons |= dict.fromkeys(group.names, str(error))
        return sorted(joins, key=lambda join: join.names)

    def _review_column(self, name: str, inferred: InferredColumn) -> InferredColumn:
        """Leave out a column that describes the logging, and point out a possible role."""
        is_partition = name in self._logs.sample.partition_columns
        if not inferred.column:
            return inferred
        if is_partition and self._logs.time and name.casefold() in _CALENDAR_PARTITIONS:
            return InferredColumn(None, "it is a part of the time", inferred.values)
        if is_sampling_rate(name):
            if not self._role_finder.get_column("weight"):
                logger.warning(
                    "%s looks like a sampling rate. Predictions are calibrated only if the logs "
                    "have a column with its inverse, and --weight names that column.",
                    name,
                )
            return InferredColumn(None, "by its name, it is a sampling rate", inferred.values)
        advice = (
            suggest_role(name) if not self._logs.sample.columns[name].dtype.is_nested() else None
        )
        return replace(inferred, reason=f"{inferred.reason}; {advice}") if advice else inferred

    def _infer_table(self, join: TableJoin, log_columns: InferredColumns) -> _Table | None:
        pattern = find_pattern(join.names, self._files.keys() - {*join.names})
        if not log_columns[join.log_column].is_category:
            reason = f"joins by {join.log_column}, but that is left out"
        elif not pattern:
            reason = "is a table whose files no pattern tells from the others"
        else:
            columns = infer_table_columns(join, self._logs, self._resources)
            if any(inferred.column for inferred in columns.values()):
                reason = f"is an older copy of the table {join.names[-1]}"
                self._unread_reasons |= dict.fromkeys(join.older_names, reason)
                return _Table(join, pattern, columns)
            details = [f"Left out {name}: {item.reason}" for name, item in columns.items()]
            reason = ". ".join(["has no usable column", *details])
        self._unread_reasons |= dict.fromkeys(join.names, reason)
        return None

    def _write_source(self, pattern: str, parts: Sequence[tuple[Sample, InferredColumns]]) -> None:
        """Write the keys that say how the files are read. `parts` has the logs and each table."""
        logs, sample, writer = self._logs, self._logs.sample, self._writer
        writer.add_comment(
            0,
            f"Inferred from {len(sample):,} rows. "
            "Check that each field is known before the impression.",
        )
        writer.add_setting(0, "schema")
        for key, setting in logs.settings.items():
            writer.add_setting(1, key, *setting)
        writer.add_setting(1, "files", pattern)
        if self._options.columns:
            writer.add_setting(1, "columns", self._options.columns)
        if sample.separator and sample.separator not in SEPARATORS:
            writer.add_setting(1, "separator", sample.separator)
        if sample.items:
            writer.add_setting(1, "items", sample.items, "Each element is an impression.")
        if any(_has_ambiguous_numbers(*part) for part in parts):
            reason = "Assumed: numbers such as 1,234 do not show it."
            writer.add_setting(1, "decimal", self._inferrer.decimal_mark, reason)
        if (
            logs.time
            and not self._options.zone
            and (offset := find_date_offset(sample, logs.time, logs.labels[TIME]))
        ):
            logger.warning(
                "The days of the column %s start at midnight in UTC%+d, but the project's start in "
                "UTC. Give that time zone with --zone, or as schema.time.zone.",
                *offset,
            )
        if logs.time:
            writer.add_setting(
                1, "time", _format_time(logs.time), "The zone is where a day starts."
            )
        else:
            writer.add_comment(1, "No time column was found, so rows are split by position.")

    def _write_fields(self, columns: InferredColumns) -> dict[str, str]:
        logs, writer = self._logs, self._writer
        if not any(inferred.column for inferred in columns.values()):
            reasons = (f" Left out {name}: {item.reason}." for name, item in columns.items())
            raise FibinetError(f"No column can serve as a field.{''.join(reasons)}")
        if position := self._role_finder.get_column("position"):
            columns = columns | {position: _infer_position(logs.sample.columns[position])}
        role_columns = (self._role_finder.get_column(role) for role in self._role_finder.roles)
        for name in {*logs.used_columns, *filter(None, role_columns), "click"} - columns.keys():
            writer.reserve_name(name)
        writer.add_setting(1, "fields")
        field_names = writer.add_fields(2, columns)
        if count := logs.sample.unnamed_count:
            writer.add_comment(2, f"Left out {format_count(count, 'column')} without a name.")
        for name, kind, parts in (
            ("hour_of_day", "hour", logs.labels[TIME].dt.hour()),
            ("weekday", "weekday", logs.labels[DAY]),
        ):
            if parts.n_unique() > 1:
                writer.add_setting(2, writer.reserve_name(name), kind, "from the time")
        return field_names

    def _write_tables(self, tables: Sequence[_Table], field_names: Mapping[str, str]) -> None:
        writer = self._writer
        if tables:
            writer.add_setting(1, "tables")
        for table in tables:
            join, name = table.join, _get_view_name([table.pattern], "table")
            writer.add_setting(2, writer.reserve_name(name))
            writer.add_setting(3, "files", table.pattern)
            writer.add_setting(3, "key", field_names[join.log_column])
            if join.key_column.casefold() != join.log_column.casefold():
                writer.add_setting(3, "column", join.key_column, "The key's name in this table.")
            if join.time:
                writer.add_setting(
                    3, "time", _format_time(join.time), "A key has several versions."
                )
            writer.add_setting(3, "fields")
            writer.add_fields(4, table.columns, name.removesuffix("table"))

    def _write_histories(
        self, histories: Sequence[entities.History], outcomes: Mapping[str, str]
    ) -> None:
        writer = self._writer
        if any(history.outcomes for history in histories):
            writer.add_setting(1, "outcomes", outcomes, "Known afterwards, so only for history.")
        if histories:
            comment = "Impressions and click rate, up to the last complete day."
            writer.add_setting(1, "history", comment=comment)
        for history in histories:
            name = writer.reserve_name(_get_view_name(history.keys, "history"), is_prefix=True)
            settings = {key: value for key, value in history._asdict().items() if value}
            writer.add_setting(2, name, settings)

    def _write_unread_files(self) -> None:
        for note in self._logs.notes:
            self._writer.add_comment(1, note)
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in self._unread_reasons.items():
            names_by_reason.setdefault(reason, []).append(name)
        for reason, (name, *others) in names_by_reason.items():
            more = f" (and {format_count(len(others), 'other file')})" if others else ""
            self._writer.add_comment(1, f"Not read: {name}{more}, which {reason}.")
        for name, error in self._logs.source.errors.items():
            if isinstance(error, EmptyFileError):
                self._writer.add_comment(1, f"Not sampled: {name}, which has no rows.")


def _describe_unreadable_file(error: FibinetError) -> str:
    """Return the cause, without the advice, which assumes that the file is a log."""
    return "cannot be read: " + str(error).split(". ")[0].rstrip(".")


def _infer_position(cells: pl.Series) -> InferredColumn:
    numbers = values.parse_numbers(cells)
    is_numeric = numbers.bad is None or not numbers.bad.any()
    is_long = is_numeric and cells.n_unique() > _MAX_POSITION_CATEGORY_COUNT
    column = Column("numeric" if is_long else "categorical")
    return InferredColumn(column, "the position, which only training uses", cells)


def _has_ambiguous_numbers(sample: Sample, columns: InferredColumns) -> bool:
    names = [n for n, item in columns.items() if item.column and item.column.kind == "numeric"]
    cells = [sample.columns[name] for name in names]
    return values.detect_decimal_mark(cells, sample.separator) is None


def _format_time(time: TimeConfig) -> YamlValue:
    return {"column": time.column, "format": time.format, "zone": time.zone}


def _get_view_name(names: Sequence[str], suffix: str) -> str:
    words = [word for name in names for word in split_words(name) if word != "id"]
    return "_".join([*(words or ["entity"]), suffix])
