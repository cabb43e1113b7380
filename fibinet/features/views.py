"""The feature views that a schema implies. This module does not import Feast."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Literal

from fibinet.config.schema import ModelInput, Schema, list_history_inputs
from fibinet.errors import FibinetError
from fibinet.ingestion.quarantine import QuarantinedItem

logger = logging.getLogger(__name__)

DELIVERED_AT, AVAILABLE_AT = "_delivered_at", "_available_at"
"""The columns of a side table's view, besides `TIME`. See `fibinet.features.tables`."""

type ViewKind = Literal["table", "history"]


@dataclass(frozen=True)
class View:
    """A Parquet file or directory with key columns, feature columns and the column `TIME`."""

    name: str
    kind: ViewKind
    keys: tuple[str, ...]
    features: tuple[ModelInput, ...]
    path: Path
    ttl: timedelta | None = None

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features)


def list_table_views(schema: Schema, directory: Path) -> list[View]:
    """Return a view for each side table, with its file under `directory`."""
    return [
        View(
            name=name,
            kind="table",
            keys=(table.key,),
            features=tuple(
                ModelInput(field, column.value_type) for field, column in table.fields.items()
            ),
            path=directory / f"{name}.parquet",
            ttl=timedelta(days=table.ttl_days) if table.ttl_days else None,
        )
        for name, table in schema.tables.items()
    ]


def list_history_views(schema: Schema, directory: Path) -> list[View]:
    """Return a view for each history, with its files under `directory`."""
    return [
        View(
            name=name,
            kind="history",
            keys=history.keys,
            features=tuple(list_history_inputs(name, history)),
            path=directory / f"{name}.parquet",
        )
        for name, history in schema.history.items()
    ]


def list_views(schema: Schema, directory: Path) -> list[View]:
    """Return all views in join order: tables first, because a history's key may come from one."""
    return list_table_views(schema, directory) + list_history_views(schema, directory)


def select_views(views: Sequence[View], field_names: Collection[str] | None) -> list[View]:
    """Return the views that provide `field_names` or those views' keys; for None, all views."""
    if field_names is None:
        return list(views)
    required_names = set(field_names)
    selected_views = []
    for view in reversed(views):
        if not required_names.isdisjoint(view.feature_names):
            required_names.update(view.keys)
            selected_views.append(view)
    return selected_views[::-1]


def list_usable_inputs(schema: Schema, quarantine: Sequence[QuarantinedItem]) -> list[ModelInput]:
    """Return the schema's inputs, except quarantined columns and history that derives from them.

    The views keep these columns, because a champion that predates the quarantine may read them.
    """
    reasons = {item.name: item.reason for item in quarantine if item.kind == "column"}
    excluded_names = set(reasons)
    for name, history in schema.history.items():
        inputs = list_history_inputs(name, history)
        if column := next((key for key in history.keys if key in reasons), None):
            excluded_names.update(model_input.name for model_input in inputs)
            logger.info(
                "The models do not get history.%s, because its key %s is quarantined: %s",
                name,
                column,
                reasons[column],
            )
        elif history.recent and history.recent.field in reasons:
            column = history.recent.field
            excluded_names.update(model_input.name for model_input in inputs if model_input.recent)
            logger.info(
                "The models do not get history.%s.recent, because %s is quarantined: %s",
                name,
                column,
                reasons[column],
            )
    if not (inputs := [item for item in schema.list_inputs() if item.name not in excluded_names]):
        names = ", ".join(sorted(excluded_names))
        raise FibinetError(f"Every model input is quarantined: {names}.")
    return inputs
