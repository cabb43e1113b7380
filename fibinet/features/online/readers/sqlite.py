"""Reads a packed table from Feast's SQLite store."""

import sqlite3
import threading
from itertools import batched
from pathlib import Path

from feast import RepoConfig

from fibinet import sql
from fibinet.features.online.readers.base import (
    TIMEOUT_SECONDS,
    get_key_prefix,
    join_stored_values,
    serialize_keys,
)

_KEYS_PER_QUERY = 20_000
"""SQLite accepts at most 32,766 parameters in a statement."""
_CACHE_KILOBYTES = 64_000


def get_database_path(config: RepoConfig) -> Path:
    """Return the file of the configured SQLite store."""
    return Path(config.repo_path or "", config.online_store.path).resolve()


class SqliteReader:
    """A `Reader` that keeps one connection open, for its page cache."""

    def __init__(self, config: RepoConfig, table_name: str) -> None:
        self._path = get_database_path(config)
        self._table = sql.quote_identifier(f"{config.project}_{table_name}")
        self._key_prefix = get_key_prefix(table_name)
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None

    def read_values(self, keys: list[str]) -> bytes:
        entity_keys = serialize_keys(self._key_prefix, keys)
        values: dict[bytes, bytes] = {}
        with self._lock:
            connection = self._get_connection()
            for batch in batched(entity_keys, _KEYS_PER_QUERY, strict=False):
                query = f"""
                    SELECT entity_key, value FROM {self._table}
                    WHERE entity_key IN ({",".join("?" * len(batch))})
                """
                values.update(connection.execute(query, batch))
        return join_stored_values(map(values.get, entity_keys))

    def _get_connection(self) -> sqlite3.Connection:
        """Return the connection, reopened if the file has been deleted or replaced."""
        inode = self._path.stat().st_ino if self._path.exists() else None
        if self._connection is None or inode != self._inode:
            self._connection = None  # If the next line fails, the next call tries again.
            self._connection = sqlite3.connect(
                f"{self._path.as_uri()}?mode=rw",
                timeout=TIMEOUT_SECONDS,
                check_same_thread=False,
                cached_statements=0,
                uri=True,
            )
            self._connection.execute(f"PRAGMA cache_size = -{_CACHE_KILOBYTES}")
            self._inode = inode
        return self._connection
