"""Leaves out the sampled columns that leak the label, by the tests that `validate` uses."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import polars as pl

from fibinet import sql
from fibinet.config.schema import DAY, TIME
from fibinet.quality.leakage.table_columns import detect_leaking_columns, detect_underdispersion
from fibinet.quality.leakage.values import (
    RECENT_DAY_COUNTS,
    Evidence,
    add_recent_evidence,
    detect_leakage,
    name_evidence,
)
from fibinet.quality.value_counts import (
    WEIGHT_COLUMNS,
    count_values_sql,
    list_counted_fields,
    stack_counts_sql,
)
from fibinet.resources import Resources
from fibinet.scaffold.column_inference import InferredColumn, InferredColumns
from fibinet.scaffold.labels import CLICK_COUNT, ROW_COUNT
from fibinet.scaffold.names import split_words

_OUTCOME_NAMES = re.compile(
    r"(is_|has_|was_)?(clicked|click|liked?|follow(ed)?|comment(ed)?|forward(ed)?|hated?|shared"
    r"|purchased?|converted|conversion|attributed|long_view|profile_enter|revenue"
    r"|\w*(dwell|play|watch|stay)_?time\w*|dwell\w*)"
)


def exclude_leaking_fields(
    columns: InferredColumns, labels: pl.DataFrame, resources: Resources
) -> InferredColumns:
    """Return the logs' `columns`, with the leaking ones left out.

    Args:
        columns: By column name.
        labels: `LabelledSample.labels`.
        resources: Limits the queries.
    """
    evidence = _detect_leaking_fields(columns, labels, resources)
    result = dict(columns)
    for name, inferred in columns.items():
        item = evidence.get(name)
        if item and item.is_conclusive:
            result[name] = _exclude_column(inferred, f"it leaks the label: {item.description}")
        elif inferred.column and has_outcome_name(name):
            result[name] = _exclude_column(
                inferred, "by its name, it is known only after the impression"
            )
        elif item:
            advice = f"check that it is known before the impression: {item.description}"
            result[name] = replace(inferred, reason=f"{inferred.reason}; {advice}")
    return result


def exclude_leaking_table_columns(
    columns: InferredColumns, row_indices: pl.Series, labels: pl.DataFrame, resources: Resources
) -> InferredColumns:
    """Return a side table's `columns`, with those that carry the logs' labels left out.

    Args:
        columns: By column name.
        row_indices: The table's row that each sampled row of the logs is joined to, or null.
        labels: `LabelledSample.labels`.
        resources: Limits the queries.
    """
    if not (value_types := _get_value_types(columns)):
        return columns
    aliases = _create_aliases(value_types)
    counts = labels.with_columns(_key=row_indices).group_by(DAY, "_key").agg(pl.exclude(TIME).sum())
    counts = counts.with_columns(
        **{alias: columns[name].values.gather(counts["_key"]) for name, alias in aliases.items()}
    )
    with sql.connect(resources) as connection:
        connection.register("sample", counts)
        aliased_types = {aliases[name]: value_type for name, value_type in value_types.items()}
        evidence = detect_leaking_columns(connection, "sample", "_key", aliased_types)
    return columns | {
        name: _exclude_column(columns[name], f"it carries later labels: {description}")
        for name, description in _restore_names(evidence, aliases).items()
    }


def has_outcome_name(name: str) -> bool:
    """Return whether `name` is that of a reaction to the impression, such as `is_like`."""
    return bool(_OUTCOME_NAMES.fullmatch("_".join(split_words(name.rpartition(".")[2]))))


def _create_aliases(names: Iterable[str]) -> dict[str, str]:
    """The files' own names may collide with `DAY` and the like."""
    return {name: f"column_{index}" for index, name in enumerate(names)}


def _restore_names(descriptions: Mapping[str, str], aliases: Mapping[str, str]) -> dict[str, str]:
    """Replace the aliases in the keys and in the texts of `descriptions`."""
    names = {alias: name for name, alias in aliases.items()}
    return {
        names[alias]: re.sub(r"column_\d+", lambda match: names[match[0]], description)
        for alias, description in descriptions.items()
    }


def _exclude_column(inferred: InferredColumn, reason: str) -> InferredColumn:
    return replace(inferred, column=None, reason=reason)


def _get_value_types(columns: Mapping[str, InferredColumn]) -> dict[str, str]:
    return {name: item.column.value_type for name, item in columns.items() if item.column}


def _detect_leaking_fields(
    columns: InferredColumns, labels: pl.DataFrame, resources: Resources
) -> dict[str, Evidence]:
    """Test the whole sample, and its last days, in which a recent leak is undiluted."""
    if not (value_types := _get_value_types(columns)):
        return {}
    aliases = _create_aliases(value_types)
    rows = labels.with_columns(**{alias: columns[name].values for name, alias in aliases.items()})
    fields = list_counted_fields(value_types)
    types_by_index = {index: value_type for index, (_, value_type) in enumerate(fields)}
    aggregates = {"row_count": ROW_COUNT, "click_count": CLICK_COUNT, "unit_count": ROW_COUNT}
    aggregates = {name: f"sum({column})::BIGINT" for name, column in aggregates.items()}
    aggregates |= {name: f"sum(_{name})" for name in WEIGHT_COLUMNS if f"_{name}" in labels}

    def count_values(condition: str) -> str:
        source = f"(FROM sample WHERE {condition})"
        return stack_counts_sql(
            [count_values_sql(source, aliases[n], kind, aggregates) for n, kind in fields]
        )

    days = rows[DAY].unique().sort()
    with sql.connect(resources) as connection:
        connection.register("sample_frame", rows)
        connection.execute("CREATE TEMP TABLE sample AS FROM sample_frame")
        evidence = detect_leakage(connection, count_values("true"), types_by_index)
        for first_day in (days[-count] for count in RECENT_DAY_COUNTS if count < len(days)):
            is_recent = f"{DAY} >= {sql.quote_literal(first_day)}"
            recent = detect_leakage(
                connection,
                count_values(is_recent),
                types_by_index,
                count_values(f"NOT {is_recent}"),
            )
            evidence = add_recent_evidence(evidence, recent, str(first_day))
        named_evidence = name_evidence(evidence, fields)
        numbers = {aliases[name]: kind for name, kind in fields if kind == "number"}
        if numbers and (labels[ROW_COUNT] > 1).any():  # Rows of counts may hold their click rate.
            totals = f"""(
                SELECT *, rowid AS _key,
                    {ROW_COUNT} AS _row_count_0, {CLICK_COUNT} AS _click_count_0
                FROM sample
            )"""
            descriptions = detect_underdispersion(connection, totals, "_key", numbers)
            named_evidence |= {
                name: Evidence(description, is_conclusive=True)
                for name, description in _restore_names(descriptions, aliases).items()
            }
    return named_evidence
