"""Finds the side tables among a source's other files: their keys, their times and their fields."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import polars as pl

from fibinet.config.schema import DAY, TIME, TimeConfig
from fibinet.errors import FibinetError
from fibinet.ingestion.sources import RawFile
from fibinet.resources import Resources
from fibinet.scaffold.column_inference import ColumnInferrer, InferredColumn, InferredColumns
from fibinet.scaffold.file_groups import ANY_COLUMNS, FileGroup
from fibinet.scaffold.labels import CLICK_COUNT, ROW_COUNT, LabelledSample
from fibinet.scaffold.leakage import exclude_leaking_table_columns
from fibinet.scaffold.names import get_entity_role, get_stem, split_words
from fibinet.scaffold.sampling import SAMPLE_ROW_COUNT, Sample, read_sample
from fibinet.scaffold.time_inference import infer_time_format, is_time_column, parse_sampled_times

_MIN_COVERAGE = 0.02
"""Of the last two days' impressions. Validation requires 1% of the newest day's."""
_MIN_JACCARD_INDEX = 0.5
_MIN_UNNAMED_KEY_COUNT = 10
_END_WORDS = {"end", "to", "until", "expires", "expiry", "deleted"}
_START_WORDS = {"updated", "modified", "valid", "effective", "from", "snapshot", "dt", "ts", "as"}


class NotATableError(FibinetError):
    """Some files cannot be joined to the logs. The message completes "Not read: FILE, which"."""


@dataclass(frozen=True)
class TableJoin:
    """How a table is joined to the logs.

    Attributes:
        names: The table's files.
        sample: Its rows.
        log_column: The key's name in the logs.
        key_column: The key's name in the table.
        time: When each row took effect, if a key has several versions.
        older_names: Earlier undated copies of the table, which contradict the newest one.
    """

    names: list[str]
    sample: Sample
    log_column: str
    key_column: str
    time: TimeConfig | None
    older_names: tuple[str, ...] = ()


def find_join(
    files: Mapping[str, RawFile], group: FileGroup, logs: LabelledSample, columns: Collection[str]
) -> TableJoin:
    """Return how `group` joins to one of the logs' `columns`.

    Raises:
        NotATableError: If it has no key that selects one row at each time.
    """
    sample = read_sample(files, group.names, ANY_COLUMNS)
    candidates = _rank_keys(sample, group.names[-1], logs, columns)
    if not candidates:
        raise NotATableError("has no column with the recent values of a field of the logs")
    for log_column, key_column in candidates:
        if not _has_conflicts(sample, [sample.parse_categories(key_column)]):
            return TableJoin(group.names, sample, log_column, key_column, None)
    log_column, key_column = candidates[0]
    if logs.time and (time := _find_version_time(sample, key_column, logs.time.zone)):
        return TableJoin(group.names, sample, log_column, key_column, time)
    if not _has_conflicts(sample, [sample.parse_categories(key_column), sample.file_indices]):
        newest = read_sample(files, group.names[-1:], ANY_COLUMNS)
        return TableJoin(group.names, newest, log_column, key_column, None, (*group.names[:-1],))
    raise NotATableError(f"has different rows for one {key_column}, and no time that orders them")


def infer_table_columns(
    join: TableJoin, logs: LabelledSample, resources: Resources
) -> InferredColumns:
    """Infer the fields of a table, from the impressions that each of its rows is joined to."""
    row_indices = _join_rows(join, logs)
    counts = logs.labels.group_by(row_indices.alias("index")).agg(pl.sum(ROW_COUNT, CLICK_COUNT))
    counts = pl.DataFrame(
        {"index": pl.int_range(len(join.sample), dtype=pl.UInt32, eager=True)}
    ).join(counts, "index", "left", maintain_order="left")
    inferrer = ColumnInferrer(join.sample, (counts[CLICK_COUNT] / counts[ROW_COUNT]).to_numpy())
    used_columns = (join.key_column, join.time and join.time.column)
    columns = inferrer.infer_columns(n for n in join.sample.columns if n not in used_columns)
    for name, inferred in columns.items():
        if (log_name := logs.sample.find_column(name)) and _is_copy(
            join.sample.parse_categories(name).gather(row_indices),
            logs.sample.parse_categories(log_name),
        ):
            columns[name] = InferredColumn(None, "the logs have it too", inferred.values)
    return exclude_leaking_table_columns(columns, row_indices, logs.labels, resources)


def _is_copy(table_values: pl.Series, log_values: pl.Series) -> bool:
    is_equal = (table_values == log_values).drop_nulls()
    return is_equal.sum() > len(is_equal) / 2


def _rank_keys(
    table: Sample, file_name: str, logs: LabelledSample, log_columns: Collection[str]
) -> list[tuple[str, str]]:
    """Return the pairs of a log column and a table column that share values, the best first."""
    path = PurePosixPath(file_name)
    file_stems = set(map(get_stem, split_words(str(path.parent / path.name.split(".")[0]))))
    is_recent = logs.labels[DAY].rank("dense", descending=True) <= 2
    log_values = {
        name: pl.DataFrame({"value": logs.sample.parse_categories(name), "count": is_recent})
        .drop_nulls()
        .group_by("value")
        .sum()
        for name in log_columns
        if logs.sample.columns[name].dtype != pl.List
    }
    # A sample of a large table lacks most keys.
    is_partial = table.is_truncated or len(table) > 0.9 * SAMPLE_ROW_COUNT
    ranks = {}
    for key_column, cells in table.columns.items():
        if cells.dtype == pl.List or cells.count() < len(cells) / 2:
            continue
        keys = table.parse_categories(key_column).drop_nulls().unique()
        is_text = keys.cast(pl.Float64, strict=False).count() < len(keys) / 2
        for log_column, counts in log_values.items():
            shared = counts.filter(pl.col("value").is_in(keys.implode()))
            coverage = int(shared["count"].sum()) / int(is_recent.sum())
            if len(shared) < 2 or (coverage < _MIN_COVERAGE and not is_partial):
                continue
            jaccard_index = len(shared) / (len(keys) + len(counts) - len(shared))
            # A bare `id` is that of the file's entity, unless another column is named after that.
            is_bare = not get_stem(key_column)
            if is_bare and any(_names_entity(name, log_column) for name in table.columns):
                continue
            entity_names = file_stems if is_bare else [key_column]
            has_same_name = any(_names_entity(name, log_column) for name in entity_names)
            # Integer ids of different entities overlap by chance.
            has_same_values = len(shared) >= _MIN_UNNAMED_KEY_COUNT and (
                is_text or (jaccard_index >= _MIN_JACCARD_INDEX and is_bare)
            )
            if has_same_name or has_same_values:
                ranks[log_column, key_column] = (len(keys), has_same_name, jaccard_index)
    return sorted(ranks, key=ranks.__getitem__, reverse=True)


def _names_entity(name: str, log_column: str) -> bool:
    """Return whether a table's file or column `name` refers to the entity in `log_column`."""
    stems = {get_stem(log_column), get_stem(log_column.rpartition(".")[2])} - {""}
    role = get_entity_role(log_column)
    return get_stem(name) in stems or (role is not None and get_entity_role(name) == role)


def _has_conflicts(sample: Sample, keys: list[pl.Series]) -> bool:
    """Return whether two different rows have the same `keys`."""
    key_frame = pl.DataFrame({f"key_{index}": key for index, key in enumerate(keys)})
    cells = pl.DataFrame({f"cell_{i}": series for i, series in enumerate(sample.columns.values())})
    rows = key_frame.with_columns(row=cells.hash_rows()).drop_nulls()
    return rows.n_unique() > rows.drop("row").n_unique()


def _find_version_time(sample: Sample, key_column: str, zone: str) -> TimeConfig | None:
    """Return the time column that tells the versions of each key apart."""
    names = [
        name
        for name, cells in sample.columns.items()
        if not _END_WORDS & {*split_words(name)} and is_time_column(name, cells)
    ]
    for name in sorted(names, key=lambda name: not _START_WORDS & {*split_words(name)}):
        with suppress(FibinetError):
            time = TimeConfig(name, zone=zone)
            time = replace(time, format=infer_time_format(name, sample.columns[name]) or "iso")
            times = _parse_version_times(sample, time)
            keys = [sample.parse_categories(key_column), times]
            if times.null_count() <= 0.005 * len(times) and not _has_conflicts(sample, keys):
                return time
    return None


def _parse_version_times(sample: Sample, time: TimeConfig) -> pl.Series:
    return parse_sampled_times(sample.columns[time.column], time, allow_future=True)


def _join_rows(join: TableJoin, logs: LabelledSample) -> pl.Series:
    """Return the index of the table's row that is in effect for each sampled impression."""
    impressions = pl.DataFrame({"key": logs.sample.parse_categories(join.log_column)})
    rows = pl.DataFrame({"key": join.sample.parse_categories(join.key_column)}).with_row_index()
    if not join.time:
        rows = rows.unique("key", keep="first")
        return impressions.join(rows, "key", "left", maintain_order="left")["index"]
    rows = rows.with_columns(time=_parse_version_times(join.sample, join.time)).drop_nulls()
    impressions = impressions.with_columns(time=logs.labels[TIME]).with_row_index("order")
    joined = impressions.sort("time").join_asof(
        rows.sort("time"), on="time", by="key", check_sortedness=False
    )
    return joined.sort("order")["index"]
