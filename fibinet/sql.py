"""DuckDB connections that spill to disk, and quoting for users' names and values."""

import glob
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import duckdb

from fibinet.errors import FibinetError
from fibinet.resources import Resources

Connection = duckdb.DuckDBPyConnection
_BYTES_PER_THREAD = 400e6
_SHARED_DATABASE = ContextVar[Connection | None]("shared_database", default=None)


@contextmanager
def connect(resources: Resources) -> Iterator[Connection]:
    """Connect to an in-memory database that stays within `resources.memory_bytes`."""
    shared_database = _SHARED_DATABASE.get()
    with shared_database.cursor() if shared_database else _open_database(resources) as connection:
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        try:
            yield connection
        except duckdb.OutOfMemoryException as error:
            raise FibinetError(
                f"A query ran out of memory (the limit is {resources.memory_bytes / 1e9:.1f} GB), "
                f"or of disk space in {tempfile.gettempdir()}. "
                "Raise resources.memory_gb, or point TMPDIR at a larger disk."
            ) from error
        except duckdb.IOException as error:
            raise OSError(str(error)) from error


@contextmanager
def share_database(resources: Resources) -> Iterator[None]:
    """Make this thread's connections share one database, since opening one takes about 15 ms.

    Each connection still has its own temporary tables.
    """
    with _open_database(resources) as database, _SHARED_DATABASE.set(database):
        yield


@contextmanager
def _open_database(resources: Resources) -> Iterator[Connection]:
    with tempfile.TemporaryDirectory(prefix="fibinet-") as spill_directory:
        config = {
            "temp_directory": spill_directory,
            "autoinstall_known_extensions": "false",
            # DuckDB's limit counts neither all of its own buffers nor the other libraries'.
            "memory_limit": f"{resources.memory_bytes * 2 // 5} bytes",
            "threads": str(resources.choose_thread_count(_BYTES_PER_THREAD)),
        }
        with duckdb.connect(config=dict(config)) as database:
            yield database


def quote_identifier(identifier: str) -> str:
    """Quote a column or table name."""
    return '"' + identifier.replace('"', '""') + '"'


def quote_identifiers(identifiers: Iterable[str]) -> str:
    """Quote each name, and join them with commas."""
    return ", ".join(map(quote_identifier, identifiers))


def quote_literal(value: object) -> str:
    """Quote `str(value)` as a string literal."""
    return "'" + str(value).replace("'", "''") + "'"


def scan_parquet(*paths: Path) -> str:
    """Return a table expression that reads these files, or directories of them, in this order."""
    files: list[Path] = []
    for path in paths:
        files += sorted(path.glob("*.parquet")) if path.is_dir() else [path]
    # DuckDB reads paths as globs, and a project's directory may have brackets in its name.
    literals = ", ".join(quote_literal(glob.escape(str(file))) for file in files)
    return f"read_parquet([{literals}], hive_partitioning = false)"


def write_parquet(connection: Connection, query: str, path: Path) -> int:
    """Stream the result of `query` to `path`, and return its row count."""
    statement = f"COPY ({query}) TO {quote_literal(path)} (FORMAT parquet)"
    return connection.execute(statement).fetchall()[0][0]
