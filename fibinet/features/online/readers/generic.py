"""Reads a packed table from any online store, through Feast's `online_read`."""

from feast import RepoConfig
from feast.infra.online_stores.helpers import get_online_store_from_config

from fibinet.features.online import StoreError
from fibinet.features.online.layout import FEATURE_NAME, create_entity_key, create_packed_view


class GenericReader:
    """A `Reader` that builds and parses a protobuf for each key."""

    def __init__(self, config: RepoConfig, table_name: str) -> None:
        self._config = config
        self._store = get_online_store_from_config(config.online_store)
        self._view = create_packed_view(table_name)

    def read_values(self, keys: list[str]) -> bytes:
        entity_keys = [create_entity_key([self._view.name], [key]) for key in keys]
        try:
            rows = self._store.online_read(self._config, self._view, entity_keys, [FEATURE_NAME])
        except Exception as error:  # Each store's client has its own exception types.
            raise StoreError(f"A request to the online store failed: {error}") from error
        values = ((row and row[FEATURE_NAME].bytes_val) or b"null" for _, row in rows)
        return b"[" + b",".join(values) + b"]"
