"""Readers of a packed table, one module per online store.

Every store that Feast supports works through `GenericReader`. To add a faster reader, write a
module with a class that implements `Reader`, and select it in `create_reader`.
"""

from feast import RepoConfig

from fibinet.features.online.readers.base import Reader


def create_reader(config: RepoConfig, table_name: str) -> Reader:
    """Return the fastest reader for the configured store. Only its client library is imported."""
    store_config = config.online_store
    if store_config.type == "sqlite":
        from fibinet.features.online.readers.sqlite import SqliteReader

        return SqliteReader(config, table_name)
    if store_config.type == "redis" and store_config.redis_type == "redis":
        from fibinet.features.online.readers.redis import RedisReader

        return RedisReader(config, table_name)
    from fibinet.features.online.readers.generic import GenericReader

    return GenericReader(config, table_name)
