"""Adds the online store's features to typed rows. Each distinct key is read once."""

from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from fibinet.config.schema import TIME, Schema
from fibinet.features.views import View, list_views, select_views
from fibinet.project import Project

_ARROW_TYPES = {
    "category": pa.large_string(),
    "list": pa.large_list(pa.large_string()),
    "vector": pa.large_list(pa.float32()),
}


class Lookup:
    """The online features of one schema. It is safe to share between threads.

    Args:
        project: The project whose online store is read.
        schema: A schema that has views.
        field_names: The fields of the model's encoder. Other views are not read.
    """

    def __init__(
        self, project: Project, schema: Schema, field_names: Collection[str] | None = None
    ) -> None:
        # These import Feast, which a model without views does not need.
        from fibinet.features.online.layout import KEY_SEPARATOR
        from fibinet.features.online.table import PackedTable

        self._table, self._key_separator = PackedTable(project, schema), KEY_SEPARATOR
        views = select_views(list_views(schema, project.features_directory), field_names)
        # A view whose key comes from a side table needs a second round trip.
        direct_views = [view for view in views if set(view.keys) <= schema.fields.keys()]
        dependent_views = [view for view in views if view not in direct_views]
        self.round_trips = list(filter(None, [direct_views, dependent_views]))
        self.watermark_seconds = 0.0
        """The online features' watermark in seconds since 1970, as of the last read; else 0."""

    def add_features(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return `rows`, in order, with a column for each feature.

        Raises:
            StoreError: If the store is unreachable, or its rows may be missing or out of date.
        """
        for views in self.round_trips:
            key_names = {name for view in views for name in view.keys}
            key_values = {name: rows[name].to_list() for name in key_names}
            requests = [self._list_distinct_keys(view, key_values) for view in views]
            marker, stored = self._table.read_rows([key for keys, _ in requests for key in keys])
            self.watermark_seconds = marker.watermark
            columns: list[pl.Series] = []
            for view, (keys, indexes) in zip(views, requests, strict=True):
                view_rows, stored = stored[: len(keys)], stored[len(keys) :]
                columns += _unpack_columns(view, view_rows, indexes, rows[TIME])
            rows = rows.hstack(columns)
        return rows

    def check_store(self) -> None:
        """Raise `StoreError` unless the store holds the last refresh of these features."""
        self.watermark_seconds = self._table.verify().watermark

    def _list_distinct_keys(
        self, view: View, key_values: dict[str, list[Any]]
    ) -> tuple[list[str], NDArray[np.intp]]:
        """Return the distinct packed keys, and each row's index among them."""
        entities = list(zip(*(key_values[name] for name in view.keys), strict=True))
        indexes = dict(zip(dict.fromkeys(entities), count()))
        separator = self._key_separator
        prefix = view.name + separator
        # An entity with a missing value gets the empty key, which no table has.
        keys = ["" if None in entity else prefix + separator.join(entity) for entity in indexes]
        return keys, np.fromiter(map(indexes.__getitem__, entities), np.intp, len(entities))


def _unpack_columns(
    view: View, stored_rows: list[Any], indexes: NDArray[np.intp], times: pl.Series
) -> Iterator[pl.Series]:
    """Yield each feature's column, in which row `i` comes from `stored_rows[indexes[i]]`."""
    null_row = [None] * (1 + len(view.features))
    event_seconds, *columns = zip(*[row or null_row for row in stored_rows], null_row, strict=True)
    if view.ttl:  # Stores return a value regardless of its age.
        ages = times.to_physical().to_numpy() / 1e6 - np.array(event_seconds, float)[indexes]
        indexes = np.where(ages > view.ttl.total_seconds(), len(stored_rows), indexes)
    for feature, column in zip(view.features, columns, strict=True):
        if arrow_type := _ARROW_TYPES.get(feature.value_type):
            yield pl.Series(feature.name, pa.array(column, arrow_type).take(indexes))
        else:
            yield pl.Series(feature.name, np.array(column, float)[indexes], nan_to_null=True)
