"""`fibinet history`: the registry's events, as text or JSON."""

from fibinet.console import escape_control_characters
from fibinet.filesystem import format_json
from fibinet.project import Project
from fibinet.registry.model_registry import Registry


def format_history(project: Project, as_json: bool, include_refusals: bool) -> str:
    """Format the promotions and rollbacks, oldest first, with a final newline."""
    events = Registry.from_project(project).list_events()
    if not include_refusals:
        events = [event for event in events if event.action != "kept"]
    if as_json:
        return format_json([event.to_dict() for event in events])
    lines = [f"{event.time[:16].replace('T', ' ')}  {event.format_summary()}\n" for event in events]
    return escape_control_characters("".join(lines)) or "Nothing has been promoted yet.\n"
