"""The manifest of a features directory: what it was built from."""

from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from fibinet.config.schema import Schema
from fibinet.filesystem import read_json, write_text

FORMAT = 2
_FILE_NAME = "built.json"


class FeatureManifest(BaseModel, frozen=True):
    """Two builds with equal manifests have equal files.

    A day's fingerprint covers all earlier days too, so the first changed day ends a common prefix.
    """

    format: int = FORMAT
    schema_fingerprint: str
    code_fingerprint: str
    partitions_fingerprint: str
    watermark: datetime | None
    last_delivery_at: datetime
    snapshots: dict[str, list[str]]
    """A fingerprint of each snapshot of each side table, oldest first."""
    history_days: dict[str, str]
    """For each complete calendar day, a fingerprint of the inputs of its history rows."""
    join_days: dict[str, str]
    """For each day with impressions, a fingerprint of the inputs of their features."""

    def save(self, directory: Path) -> None:
        """Write the manifest into `directory`."""
        write_text(directory / _FILE_NAME, self.model_dump_json(indent=2))


def read_manifest(directory: Path, schema: Schema | None = None) -> FeatureManifest | None:
    """Return the manifest, or None if `directory` has no build in this format (for `schema`)."""
    path = directory / _FILE_NAME
    if not path.exists() or (document := read_json(path)).get("format") != FORMAT:
        return None
    manifest = FeatureManifest.model_validate(document)
    return None if schema and manifest.schema_fingerprint != schema.fingerprint() else manifest
