"""`reports/decision.json`, typed. Flows and `status` read it, so its imports are light."""

from dataclasses import dataclass
from typing import Literal

from fibinet.filesystem import read_json, write_json
from fibinet.project import Project
from fibinet.registry.events import RegistryEvent


@dataclass(frozen=True)
class Decision:
    """The outcome of the last `promote` or `rollback` in this project."""

    action: Literal["promoted", "kept", "rolled back"]
    reason: str
    summary: str
    """One sentence with the action, the versions and the reason."""
    champion_version: str | None
    """The champion after the decision."""
    subject_version: str
    """The version that was promoted, refused or rolled back from."""
    is_new: bool
    """Whether the run added an event to the registry."""
    time: str
    """When the registry's newest event or the experiment took place, in ISO 8601 format."""


def read_decision(project: Project) -> Decision:
    """Read the last decision, or raise `FibinetError` if there is none."""
    document = read_json(project.decision_path, made_by="promote")
    return Decision(
        action=document["action"],
        reason=document["reason"],
        summary=document["sentence"],
        champion_version=document["version"],
        subject_version=document["subject"],
        is_new=document["new"],
        time=document["time"],
    )


def write_decision(project: Project, event: RegistryEvent, *, is_new: bool) -> None:
    """Write `event` as the last decision. `is_new` tells whether the run appended it."""
    extra_keys = {
        "new": is_new,
        "sentence": event.format_summary(),
        "registry": project.params.promotion.registry,
    }
    write_json(project.decision_path, event.to_dict() | extra_keys)
