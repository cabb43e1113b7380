"""An entry of the registry's history."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

_STORED_KEYS = {
    "champions": "line",
    "training_fingerprint": "attempt",
    "dataset_checksum": "rows",
    "gate_fingerprint": "rules",
}
"""Internal fields, which `to_dict` omits, and the keys under which they are stored."""


@dataclass(frozen=True)
class RegistryEvent:
    """A promotion, a refusal ("kept") or a rollback.

    Attributes:
        action: What happened.
        reason: The gate's measurements, or the operator's text.
        champions: The champions that rollbacks return through, oldest first. The last one serves.
        subject: The version that was promoted, refused or rolled back from.
        metrics: The subject's test metrics; after a rollback, those of the restored version.
        champion_metrics: The previous champion's metrics on the new test rows, with its `version`
            and the last test `day`.
        data_version: The hash in `data.dvc` of the version that `metrics` describes.
        training_days: That version's first and last training day. Format 1 did not record them.
        git_commit: The project's commit at the time of the event.
        training_fingerprint: A hash of the subject's model config and dataset, which is equal when
            the subject is trained again.
        dataset_checksum: The checksum of the subject's dataset.
        gate_fingerprint: A hash of the gate's settings and of the candidate models.
        number: The event's position in the history, from 1.
        time: When it was appended, in ISO 8601 format and UTC.
    """

    action: Literal["promoted", "kept", "rolled back"]
    reason: str
    champions: list[str]
    subject: str
    metrics: dict[str, float] = field(default_factory=dict)
    champion_metrics: dict[str, Any] | None = None
    data_version: str | None = None
    training_days: list[str] | None = None
    git_commit: str | None = None
    training_fingerprint: str | None = None
    dataset_checksum: str | None = None
    gate_fingerprint: str | None = None
    number: int = 0
    time: str = ""

    @property
    def champion(self) -> str | None:
        """The champion's version after this event."""
        return self.champions[-1] if self.champions else None

    @classmethod
    def from_stored_dict(cls, document: dict[str, Any]) -> RegistryEvent:
        """Restore an event from the result of `to_stored_dict`."""
        field_names = {key: name for name, key in _STORED_KEYS.items()}
        return cls(**{field_names.get(key, key): value for key, value in document.items()})

    def to_stored_dict(self) -> dict[str, Any]:
        """Return all fields, under the keys of the registry's format."""
        return {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}

    def to_dict(self) -> dict[str, Any]:
        """Return the public fields, as in `fibinet history --json`."""
        public = {name: value for name, value in asdict(self).items() if name not in _STORED_KEYS}
        return {"version": self.champion} | public

    def format_summary(self) -> str:
        """Describe the event in one sentence."""
        if self.action == "promoted":
            return f"Promoted {self.subject}: {self.reason}."
        if self.action == "rolled back":
            return f"Rolled back from {self.subject} to {self.champion}: {self.reason}."
        outcome = f"Champion kept ({self.champion})" if self.champion else "No champion yet"
        return f"{outcome}: {self.reason}."
