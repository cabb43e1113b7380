"""`reports/data-quality/verdict.json`, the machine-readable result of validation."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from fibinet.filesystem import read_json, write_json
from fibinet.ingestion.quarantine import QuarantinedItem
from fibinet.project import Project


@dataclass(frozen=True)
class QualityVerdict:
    """The result of one validation. The attributes are the file's keys.

    Attributes:
        verdict: A summary of one sentence, which starts with "Passed" or "Blocked".
        blocking: Why validation failed. It is empty if validation passed.
        warnings: The warnings about new data. The HTML report also has those about older data.
        quarantined: Every quarantined item, new or old.
    """

    verdict: str
    blocking: list[str]
    warnings: list[str]
    quarantined: list[QuarantinedItem] = field(default_factory=list)

    def save(self, path: Path) -> None:
        """Write the verdict to `path` as JSON."""
        write_json(path, asdict(self))


def read_verdict(project: Project) -> QualityVerdict | None:
    """Return the verdict of the last validation, or None if there is none."""
    if not project.quality_verdict_path.exists():
        return None
    document = read_json(project.quality_verdict_path)
    quarantined = [QuarantinedItem(**item) for item in document.pop("quarantined", [])]
    return QualityVerdict(**document, quarantined=quarantined)
