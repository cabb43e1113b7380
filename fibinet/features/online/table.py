"""Reads a packed table, and refuses one that is incomplete, expired or out of date."""

import json
import time
from datetime import UTC, datetime
from typing import Any

from fibinet.config.schema import Schema
from fibinet.features.definitions import load_store_config
from fibinet.features.online import StoreError, translate_store_errors
from fibinet.features.online.layout import MARKER_KEY, Marker, fingerprint_store
from fibinet.features.online.readers import create_reader
from fibinet.features.online.state import get_packed_table_name, read_online_state
from fibinet.project import Project

_REMEDY = "Run `fibinet materialize`."


class PackedTable:
    """The online features of one schema. It is safe to share between threads."""

    def __init__(self, project: Project, schema: Schema) -> None:
        config = load_store_config(project)
        self._project, self._schema = project, schema
        self._store_fingerprint = fingerprint_store(config)
        self._reader = create_reader(config, get_packed_table_name(schema))
        self._last_refresh_seconds = 0.0
        self._read_local_state()

    def read_rows(self, keys: list[str]) -> tuple[Marker, list[Any]]:
        """Return the table's marker, and for each key its array or None, in one round trip.

        Raises:
            StoreError: If the store is unreachable, or its rows may be missing or out of date.
        """
        # Read before the request, during which another thread may see a newer refresh.
        expected_seconds = self._last_refresh_seconds
        with translate_store_errors():
            stored_marker, *rows = json.loads(self._reader.read_values([MARKER_KEY, *keys]))
        if stored_marker is None:
            raise StoreError(f"The online store lacks the features. {_REMEDY}")
        marker = Marker.from_dict(stored_marker)
        if marker.expires_at and marker.expires_at <= time.time():
            raise StoreError(
                f"The online features expired at {_format_time(marker.expires_at)}, because of "
                f"online_store.key_ttl_seconds. {_REMEDY}"
            )
        if marker.refreshed_at < expected_seconds:
            raise StoreError(
                f"The online store has lost the refresh of {_format_time(expected_seconds)}, "
                f"as after a restart from an older snapshot. {_REMEDY}"
            )
        self._last_refresh_seconds = max(self._last_refresh_seconds, marker.refreshed_at)
        return marker, rows

    def verify(self) -> Marker:
        """Return the marker, after comparing it with the last refresh that `work/` records."""
        self._read_local_state()
        return self.read_rows([])[0]

    def _read_local_state(self) -> None:
        state = read_online_state(self._project, self._schema)
        if state and state.store_fingerprint == self._store_fingerprint:
            recorded_seconds = state.refreshed_at.timestamp()
            self._last_refresh_seconds = max(self._last_refresh_seconds, recorded_seconds)


def _format_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
