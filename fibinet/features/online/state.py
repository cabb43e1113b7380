"""The local record of each packed table's last refresh, under `work/online`."""

from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from fibinet.config.schema import Schema
from fibinet.filesystem import read_json, write_text
from fibinet.project import Project

PACKED_TABLE_PREFIX = "packed_"
_FILE_NAME = "state.json"


class OnlineState(BaseModel, frozen=True):
    """The last completed refresh of one schema's online features."""

    refreshed_at: datetime
    """The wall-clock time of the refresh."""
    watermark: datetime | None
    """The features reflect the logs until this instant. None without `schema.time`."""
    store_fingerprint: str
    """A hash of the `online_store` section that was written to."""

    def save(self, record_directory: Path) -> None:
        """Write the state into a packed table's record directory."""
        write_text(record_directory / _FILE_NAME, self.model_dump_json(indent=2))


def get_packed_table_name(schema: Schema) -> str:
    """Return the name of the online table that holds the features of `schema`."""
    return f"{PACKED_TABLE_PREFIX}{schema.fingerprint()}"


def get_record_directory(project: Project, schema: Schema) -> Path:
    """Return the directory that records what was written to the packed table of `schema`."""
    return project.online_records_directory / get_packed_table_name(schema)


def read_online_state(project: Project, schema: Schema) -> OnlineState | None:
    """Return the last refresh of the features of `schema`, or None if none is recorded."""
    path = get_record_directory(project, schema) / _FILE_NAME
    return OnlineState.model_validate(read_json(path)) if path.exists() else None
