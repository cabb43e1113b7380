"""A Feast offline store on DuckDB's ASOF join, for Parquet sources.

Feast's file store drops impressions that share a key and a time, and holds everything in memory.
This store keeps every row, and can stream its result to Parquet. The entity rows may be a pandas
frame or a SQL query.

Rows are joined by event time, as in Feast's own stores. Rows that have the lookup times of
`fibinet.features.join.add_lookup_times` are joined by availability time.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, cast

import pandas as pd
import pyarrow as pa
from feast import FeatureView, FileSource, RepoConfig
from feast.data_source import DataSource
from feast.feature_view import DUMMY_ENTITY_ID, DUMMY_ENTITY_VAL
from feast.infra.offline_stores.offline_store import OfflineStore, RetrievalJob
from feast.infra.registry.base_registry import BaseRegistry
from feast.on_demand_feature_view import OnDemandFeatureView
from feast.repo_config import FeastConfigBaseModel
from feast.utils import make_tzaware

from fibinet import sql
from fibinet.config.schema import TIME
from fibinet.features.definitions import KIND_TAG
from fibinet.features.join import (
    HISTORY_TIME,
    TABLE_TIME,
    AsOfJoin,
    get_availability_columns,
    join_as_of,
    quote_timestamp,
    select_latest_rows,
)
from fibinet.features.views import ViewKind
from fibinet.resources import Resources

POSITION = "_position"
"""The column that orders the result. It is added unless the entity rows have it."""
_EVENT_TIMESTAMP = "event_timestamp"
_ENTITY_FRAME_NAME = "_entities"

type _ColumnTypes = dict[str, str]


class AsOfOfflineStoreConfig(FeastConfigBaseModel):
    type: Literal["fibinet.features.offline_store.AsOfOfflineStore"] = (
        "fibinet.features.offline_store.AsOfOfflineStore"
    )


@dataclass
class AsOfRetrievalJob(RetrievalJob):
    """A DuckDB query that runs when its result is requested."""

    query: str
    entity_frame: pd.DataFrame | None = None
    has_full_names: bool = False
    on_demand_views: list[OnDemandFeatureView] = field(default_factory=list)

    @property
    def full_feature_names(self) -> bool:
        return self.has_full_names

    @property
    def on_demand_feature_views(self) -> list[OnDemandFeatureView]:
        return self.on_demand_views

    @property
    def metadata(self) -> None:
        return None

    def to_sql(self) -> str:
        return self.query

    def to_parquet(self, path: Path, resources: Resources | None = None) -> int:
        """Stream the result, without on-demand features, to `path`, and return its row count."""
        with sql.connect(resources or Resources()) as connection:
            return sql.write_parquet(self._register_frame(connection), self.query, path)

    def get_column_types(self) -> _ColumnTypes:
        """Return the DuckDB type of each column of the result, without running the query."""
        with sql.connect(Resources()) as connection:
            relation = self._register_frame(connection).sql(self.query)
            return dict(zip(relation.columns, map(str, relation.types), strict=True))

    def _to_arrow_internal(self, timeout: int | None = None) -> pa.Table:
        with sql.connect(Resources()) as connection:
            table = self._register_frame(connection).sql(self.query).to_arrow_table()
        # History is stored as float32, but is declared to Feast as Float64.
        fields = [
            column.with_type(pa.float64()) if column.type == pa.float32() else column
            for column in table.schema
        ]
        return table.cast(pa.schema(fields))

    def _to_df_internal(self, timeout: int | None = None) -> pd.DataFrame:
        return self._to_arrow_internal().to_pandas()

    def _register_frame(self, connection: sql.Connection) -> sql.Connection:
        if self.entity_frame is not None:
            connection.register(_ENTITY_FRAME_NAME, self.entity_frame)
        return connection


class AsOfOfflineStore(OfflineStore):
    """The class that `offline_store.type` names in `features/feature_store.yaml`."""

    @staticmethod
    def get_historical_features(
        config: RepoConfig,
        feature_views: list[FeatureView],
        feature_refs: list[str],
        entity_df: pd.DataFrame | str | None,
        registry: BaseRegistry,
        project: str,
        full_feature_names: bool = False,
        **options: Any,
    ) -> AsOfRetrievalJob:
        if entity_df is None or options:
            raise ValueError("AsOfOfflineStore needs entity_df, and takes no further options.")
        entity_frame = None if isinstance(entity_df, str) else entity_df
        entities = f"({entity_df})" if entity_frame is None else _ENTITY_FRAME_NAME
        entity_types = AsOfRetrievalJob(f"FROM {entities}", entity_frame).get_column_types()
        time_column = _find_time_column(entity_types)

        views = sorted(
            feature_views,
            # Views whose keys are features of other views are joined last.
            key=lambda view: (not entity_types.keys() >= {*_map_keys(view).values()}, view.name),
        )
        output_names = {
            view.projection.name_to_use(): _map_features(view, feature_refs, full_feature_names)
            for view in views
        }
        helper_columns = {} if POSITION in entity_types else {POSITION: "row_number() OVER ()"}
        joins = [
            _create_join(config, view, output_names, entity_types, time_column, helper_columns)
            for view in views
            if output_names[view.projection.name_to_use()]
        ]
        projection = ["*", *_format_aliases(helper_columns)]
        rows = f"(SELECT {', '.join(projection)} FROM {entities})"
        hidden_columns = {
            *helper_columns,
            *entity_types.keys() & {POSITION, TABLE_TIME, HISTORY_TIME},
        }
        query = f"""
            SELECT * EXCLUDE ({sql.quote_identifiers(sorted(hidden_columns))})
            FROM {join_as_of(rows, joins, time_column)} ORDER BY {POSITION}
        """
        on_demand_views = OnDemandFeatureView.get_requested_odfvs(feature_refs, project, registry)
        return AsOfRetrievalJob(query, entity_frame, full_feature_names, on_demand_views)

    @staticmethod
    def pull_latest_from_table_or_query(
        config: RepoConfig,
        data_source: DataSource,
        join_key_columns: list[str],
        feature_name_columns: list[str],
        timestamp_field: str,
        created_timestamp_column: str | None = None,
        start_date: datetime | None = None,
        end_date: datetime | None = None,
    ) -> AsOfRetrievalJob:
        job = AsOfOfflineStore.pull_all_from_table_or_query(
            config,
            data_source,
            join_key_columns,
            feature_name_columns,
            timestamp_field,
            created_timestamp_column,
            start_date,
            end_date,
        )
        order_columns = list(filter(None, [timestamp_field, created_timestamp_column]))
        keys = join_key_columns or [DUMMY_ENTITY_ID]
        return AsOfRetrievalJob(f"FROM {select_latest_rows(f'({job.query})', keys, order_columns)}")

    @staticmethod
    def pull_all_from_table_or_query(
        config: RepoConfig,
        data_source: DataSource,
        join_key_columns: list[str],
        feature_name_columns: list[str],
        timestamp_field: str,
        created_timestamp_column: str | None = None,
        start_date: datetime | None = None,
        end_date: datetime | None = None,
    ) -> AsOfRetrievalJob:
        source, time = _scan_source(config, data_source), sql.quote_identifier(timestamp_field)
        order_columns = list(filter(None, [timestamp_field, created_timestamp_column]))
        if timestamp_field == TIME:
            # fibinet's views return each key's current value, whatever the window. Feast's SQLite
            # store keeps the last write, so an old window would otherwise undo a newer one, and a
            # first incremental window would miss the first snapshot of each table.
            current_rows = f"(FROM {source} WHERE {time} <= {quote_timestamp(datetime.now(UTC))})"
            source = select_latest_rows(current_rows, join_key_columns, order_columns)
        else:
            start, end = (
                quote_timestamp(make_tzaware(instant))
                for instant in (start_date or datetime.min, end_date or datetime.max)
            )
            source = f"(FROM {source} WHERE {time} BETWEEN {start} AND {end})"
        columns = [*map(sql.quote_identifier, join_key_columns)]
        columns = columns or [f"{sql.quote_literal(DUMMY_ENTITY_VAL)} AS {DUMMY_ENTITY_ID}"]
        columns += map(sql.quote_identifier, [*feature_name_columns, *order_columns])
        return AsOfRetrievalJob(f"SELECT {', '.join(dict.fromkeys(columns))} FROM {source}")


def _create_join(
    config: RepoConfig,
    view: FeatureView,
    output_names: dict[str, dict[str, str]],
    entity_types: _ColumnTypes,
    time_column: str,
    helper_columns: dict[str, str],
) -> AsOfJoin:
    """Return the join of one view, and add the key columns that it needs to `helper_columns`."""
    data_source = cast(DataSource, view.batch_source)
    source = _scan_source(config, data_source)
    source_names = {new: old for old, new in (data_source.field_mapping or {}).items()}

    def quote_source_column(name: str) -> str:
        return sql.quote_identifier(source_names.get(name, name))

    feature_names = output_names[view.projection.name_to_use()]
    columns = {output: quote_source_column(name) for name, output in feature_names.items()}
    keys = []
    for source_key, entity_key in _map_keys(view).items():
        key = _resolve_key(entity_key, entity_types, output_names, helper_columns)
        columns[key] = f"{quote_source_column(source_key)}::VARCHAR"
        keys.append(key)
    if not keys:  # A view without entities has one row for each instant.
        helper_columns[DUMMY_ENTITY_ID] = columns[DUMMY_ENTITY_ID] = "''"
        keys.append(DUMMY_ENTITY_ID)
    columns[TIME] = f"{quote_source_column(data_source.timestamp_field)}::TIMESTAMPTZ"

    lookup_column, start_column = time_column, TIME
    if TABLE_TIME in entity_types:
        lookup_column, start_column = get_availability_columns(cast(ViewKind, view.tags[KIND_TAG]))
        columns.setdefault(start_column, start_column)
    elif created_column := data_source.created_timestamp_column:
        identity = [*_map_keys(view), data_source.timestamp_field]
        identity = [source_names.get(name, name) for name in identity]
        source = select_latest_rows(
            source, identity, [source_names.get(created_column, created_column)]
        )
    source = f"(SELECT {', '.join(_format_aliases(columns))} FROM {source})"
    features = tuple(feature_names.values())
    return AsOfJoin(source, tuple(keys), features, lookup_column, start_column, view.ttl or None)


def _resolve_key(
    key: str,
    entity_types: _ColumnTypes,
    output_names: dict[str, dict[str, str]],
    helper_columns: dict[str, str],
) -> str:
    """Return the text column to join on: an entity column, its cast, or another view's feature."""
    if key not in entity_types:
        for feature_names in output_names.values():
            if key in feature_names:
                return feature_names[key]
        raise ValueError(f'entity_df has no column "{key}", which a feature view has as its key.')
    if entity_types[key] == "VARCHAR":
        return key
    text = f"{sql.quote_identifier(key)}::VARCHAR"
    if entity_types[key] in ("FLOAT", "DOUBLE"):  # pandas stores integers with gaps as floats.
        text = rf"regexp_replace({text}, '\.0$', '')"
    helper_columns[f"_key_{key}"] = text
    return f"_key_{key}"


def _map_keys(view: FeatureView) -> dict[str, str]:
    """Return the entity rows' name for each of the view's keys."""
    names = (column.name for column in view.entity_columns if column.name != DUMMY_ENTITY_ID)
    return {name: view.projection.join_key_map.get(name, name) for name in names}


def _map_features(view: FeatureView, references: list[str], has_full_names: bool) -> dict[str, str]:
    """Return the output column of each of the view's features among `references`."""
    view_name = view.projection.name_to_use()
    return {
        name: f"{view_name}__{name}" if has_full_names else name
        for owner, _, name in (reference.partition(":") for reference in references)
        if owner == view_name
    }


def _find_time_column(entity_types: _ColumnTypes) -> str:
    if TABLE_TIME in entity_types:
        return TIME
    if _EVENT_TIMESTAMP in entity_types:
        return _EVENT_TIMESTAMP
    names = [name for name, type_name in entity_types.items() if type_name.startswith("TIMESTAMP")]
    if len(names) != 1:
        raise ValueError(f'entity_df needs a column "{_EVENT_TIMESTAMP}", or one of timestamps.')
    return names[0]


def _scan_source(config: RepoConfig, data_source: DataSource) -> str:
    if not isinstance(data_source, FileSource):
        raise TypeError(f"AsOfOfflineStore reads only FileSource, which {data_source.name} is not.")
    return sql.scan_parquet(Path(config.repo_path or "") / data_source.path)


def _format_aliases(expressions: dict[str, str]) -> list[str]:
    return [f"{value} AS {sql.quote_identifier(name)}" for name, value in expressions.items()]
