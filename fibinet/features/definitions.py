"""Feast's entities, feature views and feature service, derived from the schema."""

import re
from typing import Any

import pyarrow.parquet as pq
from feast import Entity, FeatureService, FeatureStore, FeatureView, Field, FileSource, ValueType
from feast.errors import FeastError
from feast.repo_config import RepoConfig, load_repo_config
from feast.types import Array, Float32, Float64, String
from yaml import YAMLError

from fibinet.config.schema import TIME
from fibinet.errors import FibinetError
from fibinet.features.views import DELIVERED_AT, View, list_views
from fibinet.project import Project

SERVICE_NAME = "ctr"
KIND_TAG = "kind"
_OWNER_TAGS = {"made_by": "fibinet"}
"""Only objects with these tags are ever deleted from Feast's registry."""
_FEAST_TYPES: dict[str, Any] = {
    "category": String,
    "number": Float64,
    "moment": Float64,
    "list": Array(String),
    "vector": Array(Float32),
}


def definitions(project: Project) -> list[Any]:
    """Return the Feast objects of the project's schema. `features/repo.py` calls this."""
    views = list_views(project.params.schema, project.features_directory)
    if not views:
        return []
    keys = dict.fromkeys(key for view in views for key in view.keys)
    entities = {key: Entity(name=key, value_type=ValueType.STRING) for key in keys}
    feature_views = [_create_feature_view(view, entities) for view in views]
    service = FeatureService(name=SERVICE_NAME, features=list(feature_views), tags=_OWNER_TAGS)
    return [*entities.values(), *feature_views, service]


def apply_definitions(project: Project) -> FeatureStore:
    """Register the schema's objects, delete those of earlier schemas, and return the store."""
    project.feast_directory.mkdir(parents=True, exist_ok=True)
    store = FeatureStore(str(project.feast_repository), load_store_config(project))
    current_objects = definitions(project)
    current_names = {(type(item), item.name) for item in current_objects}
    registered_objects: list[Any] = [
        *store.list_feature_views(tags=_OWNER_TAGS),
        *store.list_feature_services(tags=_OWNER_TAGS),
    ]
    obsolete_objects = [
        item for item in registered_objects if (type(item), item.name) not in current_names
    ]
    store.apply(current_objects, objects_to_delete=obsolete_objects, partial=False)
    return store


def load_store_config(project: Project) -> RepoConfig:
    """Read and validate `features/feature_store.yaml`."""
    repository = project.feast_repository
    try:
        config = load_repo_config(repository, repository / "feature_store.yaml")
        if config.online_store.type == "redis":  # Feast validates this section on first access.
            _check_redis_addresses(config.online_store.connection_string)
            # Otherwise Feast ignores a correction that has the time of the value it corrects.
            config.online_store.skip_dedup = True
    except (FeastError, YAMLError, ValueError, TypeError, OSError) as error:
        raise FibinetError(f"features/feature_store.yaml: {error}") from error
    return config


def _check_redis_addresses(connection_string: str) -> None:
    """Refuse what Feast would misparse. The message omits the string, which may hold a password."""
    addresses = [item for item in connection_string.split(",") if "=" not in item]
    if not addresses or not all(re.fullmatch(r"[^:/@]+:\d+", address) for address in addresses):
        raise ValueError(
            "online_store.connection_string must have Feast's form, HOST:PORT followed by options, "
            'such as "127.0.0.1:6379,db=0,username=NAME,password=SECRET,ssl=true". '
            "Feast does not read redis:// URLs."
        )


def _create_feature_view(view: View, entities: dict[str, Entity]) -> FeatureView:
    key_fields = [Field(name=key, dtype=String) for key in view.keys]
    feature_fields = [
        Field(name=feature.name, dtype=_FEAST_TYPES[feature.value_type])
        for feature in view.features
    ]
    source = FileSource(
        name=view.name,
        path=str(view.path),
        timestamp_field=TIME,
        created_timestamp_column=DELIVERED_AT if _has_delivery_times(view) else "",
    )
    return FeatureView(
        name=view.name,
        entities=[entities[key] for key in view.keys],
        schema=key_fields + feature_fields,
        source=source,
        ttl=view.ttl,
        tags=_OWNER_TAGS | {KIND_TAG: view.kind},
    )


def _has_delivery_times(view: View) -> bool:
    """Return False for history, and for a table that was last built by an earlier release."""
    if view.kind != "table":
        return False
    return not view.path.exists() or DELIVERED_AT in pq.read_schema(view.path).names
