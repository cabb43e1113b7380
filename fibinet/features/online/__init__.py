"""The online store: the packed table that servers read, its writer, and a reader for each store.

This module and `state` do not import Feast.
"""

import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fibinet.errors import TransientError


class StoreError(TransientError):
    """The online store is unreachable, or its contents cannot be trusted."""


@contextmanager
def translate_store_errors() -> Iterator[None]:
    """Raise the errors of the SQLite and Redis clients as `StoreError`."""
    try:
        yield
    except Exception as error:
        error_types: list[type[Exception]] = [sqlite3.Error]
        if redis_errors := sys.modules.get("redis.exceptions"):
            error_types += [redis_errors.RedisError, redis_errors.RedisClusterException]
        if not isinstance(error, tuple(error_types)):
            raise
        raise StoreError(f"A request to the online store failed: {error}") from error
