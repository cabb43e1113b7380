"""The layout of a packed table: one row per key, with all of a view's features in one value.

Feast stores and decodes each feature separately, which would be most of a request's time. So each
schema in use has one packed table in the same store, besides Feast's plain views. The table is
not in Feast's registry, where `feast apply` would delete a champion's table after a schema change.

A row's key is the view's name and the entity values, joined by `KEY_SEPARATOR`. Its value is a
JSON array of the row's event time, in seconds since 1970, and the features; or `null`.
"""

from dataclasses import dataclass

from feast import Entity, FeatureView, Field, FileSource, RepoConfig, ValueType
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value
from feast.types import Bytes, String

from fibinet.hashing import compute_fingerprint

FEATURE_NAME = "row"
KEY_SEPARATOR = "\x1f"
MARKER_KEY = KEY_SEPARATOR
"""The key of the `Marker`, which a refresh writes last. A table without it is incomplete."""
TOKEN_KEY = KEY_SEPARATOR * 2
"""The key of a random token, which a refresh writes first and also records locally."""


@dataclass(frozen=True)
class Marker:
    """Describes a table's last completed refresh. Times are in seconds since 1970."""

    watermark: float
    refreshed_at: float = 0
    expires_at: float | None = None
    """When the first row expires, in a store that has a TTL for keys."""

    @classmethod
    def from_dict(cls, stored: dict[str, float]) -> Marker:
        """Read a stored marker, in which the watermark has the key `newest`."""
        return cls(stored["newest"], stored.get("refreshed_at", 0), stored.get("expires_at"))

    def to_dict(self) -> dict[str, float | None]:
        """Return the stored form."""
        return {
            "newest": self.watermark,
            "refreshed_at": self.refreshed_at,
            "expires_at": self.expires_at,
        }


def create_packed_view(table_name: str) -> FeatureView:
    """Return the feature view through which Feast's stores address a packed table."""
    return FeatureView(
        name=table_name,
        entities=[Entity(name=table_name, value_type=ValueType.STRING)],
        schema=[Field(name=table_name, dtype=String), Field(name=FEATURE_NAME, dtype=Bytes)],
        source=FileSource(name=table_name, path=table_name),
    )


def create_entity_key(names: list[str], values: list[str]) -> EntityKey:
    """Return Feast's entity key for text `values`."""
    return EntityKey(join_keys=names, entity_values=[Value(string_val=value) for value in values])


def fingerprint_store(config: RepoConfig) -> str:
    """Return a hash of the configuration of the online store."""
    return compute_fingerprint([config.project, config.online_store.model_dump()])
