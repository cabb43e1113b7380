"""Chooses the user and item fields, and the keys for which a history is kept."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from fibinet.config.schema import DAY
from fibinet.scaffold.column_inference import InferredColumns
from fibinet.scaffold.labels import LabelledSample, Setting
from fibinet.scaffold.leakage import has_outcome_name
from fibinet.scaffold.names import ENTITY_ROLES, ID_WORDS, get_entity_role, split_words

_MAX_HISTORY_COUNT = 4
_MAX_CROSS_COUNT = 3
_MAX_OUTCOME_COUNT = 2
_MIN_ENTITY_COUNT = 20
_MIN_UNNAMED_ENTITY_COUNT = 100
_MAX_CONTEXT_COUNT = 50
_MIN_HISTORY_DAY_COUNT = 4
_MIN_OUTCOME_FRACTION = 0.1
"""An outcome that is rarer than this adds noise to a history, rather than information."""
_MIN_INTERACTION_Z_SCORE = 8
_SMOOTHING = 10

type Categories = Mapping[str, pl.Series]
"""The sampled values of the logs' categorical fields, by field name."""


class History(NamedTuple):
    """An entry of the schema's `history`, by the names of its keys."""

    keys: list[str]
    outcomes: list[str]


def infer_entity_roles(
    categories: Categories, sources: Mapping[str, str], requests: pl.Series | None
) -> dict[str, Setting]:
    """Return the schema's `user` and `item`, as far as they are found.

    Args:
        categories: The candidates.
        sources: The column of each field.
        requests: Each row's request, if that is known. A request has one user and several items.
    """
    names = sorted(categories, key=lambda name: -categories[name].n_unique())
    roles = {}
    for role in ENTITY_ROLES:
        if name := next((n for n in names if get_entity_role(sources[n]) == role), None):
            roles[role] = Setting(name)
    if requests is None:
        return roles
    request_count = requests.n_unique()
    for name in names:
        if categories[name].n_unique() < _MIN_ENTITY_COUNT or get_entity_role(sources[name]):
            continue
        pair_count = pl.DataFrame({"request": requests, "value": categories[name]}).n_unique()
        if pair_count <= 1.01 * request_count:
            if categories[name].n_unique() >= _MIN_UNNAMED_ENTITY_COUNT:
                roles.setdefault("user", Setting(name, "Inferred: each request has one value."))
        elif pair_count >= 0.9 * len(requests):
            roles.setdefault("item", Setting(name, "Inferred: it differs within each request."))
    return roles


def supports_history(logs: LabelledSample) -> bool:
    """Return whether the logs span enough days for a history to be learned from."""
    has_days = logs.labels[DAY].n_unique() >= _MIN_HISTORY_DAY_COUNT or logs.sample.is_truncated
    return logs.time is not None and has_days


def select_outcomes(columns: InferredColumns, kept_columns: InferredColumns) -> dict[str, str]:
    """Return the aggregate of each frequent reaction, such as a watch time, by column name.

    Args:
        columns: The logs' columns as they were inferred without regard to leakage.
        kept_columns: The same after the leakage tests.
    """
    outcomes = {}
    for name, inferred in columns.items():
        is_outcome = inferred.column and not kept_columns[name].column and has_outcome_name(name)
        if not is_outcome or not name.isidentifier() or inferred.values.dtype == pl.List:
            continue
        numbers = inferred.values.cast(pl.Float64, strict=False)
        is_valid = numbers.null_count() == inferred.values.null_count() and not (numbers < 0).any()
        has_tokens = inferred.column and inferred.column.missing
        if (
            is_valid
            and not has_tokens
            and (numbers > 0).sum() >= _MIN_OUTCOME_FRACTION * len(numbers)
        ):
            outcomes[name] = "log_mean" if (numbers > 1).any() else "mean"
    return dict(list(outcomes.items())[:_MAX_OUTCOME_COUNT])


def plan_histories(
    categories: Categories, roles: Mapping[str, Setting], logs: LabelledSample, outcomes: list[str]
) -> list[History]:
    """Return a history for each id whose values recur, and for each pair that interacts."""
    counts = {name: cells.n_unique() for name, cells in categories.items()}
    role_names = [str(setting.value) for setting in roles.values()]
    entities = [
        name
        for name, count in counts.items()
        if count >= _MIN_UNNAMED_ENTITY_COUNT
        or (count >= _MIN_ENTITY_COUNT and (name in role_names or ID_WORDS & {*split_words(name)}))
        if count <= len(logs.labels) / 2 or name in role_names
    ]
    entities.sort(key=lambda name: (name not in role_names, -counts[name]))
    keys = [[name] for name in entities[:_MAX_HISTORY_COUNT]]
    z_scores = {
        (entity, context): _test_interaction(categories[entity], categories[context], logs)
        for entity in entities
        if entity in role_names
        for context, count in counts.items()
        if count <= _MAX_CONTEXT_COUNT and context not in role_names
    }
    pairs = sorted(z_scores, key=z_scores.__getitem__, reverse=True)[:_MAX_CROSS_COUNT]
    keys += [list(pair) for pair in pairs if z_scores[pair] > _MIN_INTERACTION_Z_SCORE]
    return [History(names, outcomes if names[0] in role_names else []) for names in keys]


def _test_interaction(entities: pl.Series, contexts: pl.Series, logs: LabelledSample) -> float:
    """Return a z-score for whether an entity's click rate depends on the context, across days.

    Without an interaction, two residuals of one entity are as correlated in different contexts as
    in the same one.
    """
    rows = pl.DataFrame(
        {
            "entity": entities,
            "context": contexts,
            "day": logs.labels[DAY],
            "y": logs.get_click_rates(),
        }
    ).drop_nulls("entity")
    y = pl.col("y")
    rows = rows.with_columns(y - y.mean().over("context"))
    rows = rows.with_columns(y - (y.sum() / (pl.len() + _SMOOTHING)).over("entity"))
    rows = rows.with_columns(y / y.std().clip(1e-6))

    def sum_pairs(*keys: str) -> np.ndarray:
        """Return the sum of products, and the count, of the pairs with equal `keys` on two days."""
        totals = [
            rows.group_by(group).agg(y.sum(), pl.len()).select("y", "len").to_numpy() ** 2
            for group in (keys, [*keys, "day"])
        ]
        return (totals[0].sum(0) - totals[1].sum(0)) / 2

    same_sum, same_count = sum_pairs("entity", "context")
    other_sum, other_count = sum_pairs("entity") - (same_sum, same_count)
    if not (same_count and other_count):
        return 0
    difference = same_sum / same_count - other_sum / other_count
    return float(difference / np.sqrt(1 / same_count + 1 / other_count))
