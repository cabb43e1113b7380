"""A finding is one failed check on one file, day or field, with its consequence."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import polars as pl

from fibinet.console import escape_control_characters
from fibinet.ingestion.quarantine import QuarantinedItem, QuarantineKind

MAX_EXAMPLE_COUNT = 5


class Severity(IntEnum):
    """The consequence of a finding, most serious first."""

    BLOCKING = 0
    QUARANTINE = 1
    WARNING = 2


class Subject(NamedTuple):
    """The file, day or column that a finding is about."""

    kind: QuarantineKind
    name: str


class Example(NamedTuple):
    """A line of a raw file that illustrates a finding."""

    file: str
    line: int
    description: str
    text: str


@dataclass
class Finding:
    """One failed check.

    Attributes:
        check: What was expected. The report groups findings by it.
        severity: With `QUARANTINE`, `subject` is left out.
        message: What was found. Control characters from the logs are escaped.
        subject: None if the finding is about the logs as a whole.
        is_new: Whether it is about new data. Only such warnings are printed.
        examples: Lines to look at.
    """

    check: str
    severity: Severity
    message: str
    subject: Subject | None = None
    is_new: bool = True
    examples: tuple[Example, ...] = ()

    def __post_init__(self) -> None:
        self.message = escape_control_characters(self.message).replace("\n", "\\n")


def list_quarantined_items(findings: Iterable[Finding]) -> list[QuarantinedItem]:
    """Return each quarantined subject once, with the message of its first finding."""
    reasons: dict[Subject, str] = {}
    for finding in findings:
        if finding.severity == Severity.QUARANTINE and finding.subject:
            reasons.setdefault(finding.subject, finding.message)
    return [QuarantinedItem(kind, name, reason) for (kind, name), reason in reasons.items()]


def format_cell(value: object) -> str:
    """Format a parsed value of the logs for an `Example`."""
    if value is None:
        return "(empty)"
    return str(value.to_list() if isinstance(value, pl.Series) else value)
