"""The result of validation that later stages need: whether it passed, and what it quarantined.

`work/quarantine.json` is written by every validation. `work/validated` is written only by one
that passes, and is the stage's DVC output. Its first line is the fingerprint of the validated
partitions, and the remainder repeats the quarantine, so that DVC's cache restores both together.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from fibinet.errors import FibinetError
from fibinet.filesystem import format_json, read_json, write_json, write_text
from fibinet.ingestion.partitions import Partitions
from fibinet.project import Project

type QuarantineKind = Literal["file", "day", "column"]


@dataclass(frozen=True)
class QuarantinedItem:
    """A file, a day or a side table's column that stays in the archive but is not used.

    Attributes:
        kind: What `name` identifies.
        name: The file's path under `data/`, the day as YYYY-MM-DD, or the field's name.
        reason: The message of the check that failed.
    """

    kind: QuarantineKind
    name: str
    reason: str


def write_quarantine(project: Project, items: Sequence[QuarantinedItem]) -> None:
    """Record the quarantined items, whether or not validation passes."""
    write_json(project.quarantine_path, [asdict(item) for item in items])


def record_validation(
    project: Project, partitions: Partitions, items: Sequence[QuarantinedItem]
) -> None:
    """Record that `partitions` passed validation, with `items` quarantined."""
    serialized_items = format_json([asdict(item) for item in items])
    write_text(project.validation_path, f"{partitions.fingerprint()}\n{serialized_items}")


def read_quarantine(project: Project) -> list[QuarantinedItem]:
    """Return what the last validation quarantined; an empty list if none has run."""
    if project.validation_path.exists():
        return _read_validation_record(project)[1]
    if project.quarantine_path.exists():
        return [QuarantinedItem(**item) for item in read_json(project.quarantine_path)]
    return []


def list_names(items: Sequence[QuarantinedItem], kind: QuarantineKind) -> list[str]:
    """Return the names of the items of one kind."""
    return [item.name for item in items if item.kind == kind]


def exclude_items(partitions: Partitions, items: Sequence[QuarantinedItem]) -> Partitions:
    """Return `partitions` without the files and days among `items`."""
    files, days = list_names(items, "file"), list_names(items, "day")
    return partitions.exclude(files=files, days=days) if files or days else partitions


def apply_quarantine(project: Project, partitions: Partitions) -> Partitions:
    """Return `partitions` without the files and days that the last validation quarantined."""
    return exclude_items(partitions, read_quarantine(project))


def load_validated_partitions(project: Project) -> Partitions:
    """Open the project's partitions, without the quarantined files and days.

    Raises:
        FibinetError: If these partitions have not passed validation.
    """
    partitions = Partitions.open(project.partitions_directory)
    if project.validation_path.exists():
        fingerprint, items = _read_validation_record(project)
        if fingerprint == partitions.fingerprint():
            return exclude_items(partitions, items)
    raise FibinetError("The ingested logs have not passed validation. Run `fibinet validate`.")


def _read_validation_record(project: Project) -> tuple[str, list[QuarantinedItem]]:
    fingerprint, _, serialized_items = project.validation_path.read_text("utf-8").partition("\n")
    return fingerprint, [QuarantinedItem(**item) for item in json.loads(serialized_items or "[]")]
