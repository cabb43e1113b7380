"""The `train` stage: train one candidate model."""

from datetime import datetime

from fibinet.filesystem import acquire_lock
from fibinet.model import distributed
from fibinet.process import retain_freed_memory
from fibinet.project import Project
from fibinet.registry.model_registry import Registry
from fibinet.training.runner import train_model


def train_candidate(project: Project, name: str, keep_going: bool = False) -> None:
    """Train the model `name`. Under `torchrun`, all processes train it together."""
    retain_freed_memory()
    with distributed.init_distributed():
        rank = distributed.get_rank()
        lock_name = f"train-{name}-{rank}" if rank else f"train-{name}"
        with acquire_lock(project.get_lock_path(lock_name)):
            train_model(project, name, keep_going, _get_last_rollback_time(project, name))


def _get_last_rollback_time(project: Project, name: str) -> datetime | None:
    """Ask the registry, as any clone may have rolled back; but only if a warm start is possible."""
    is_enabled = project.params.get_model(name).training.warm_start
    if not (is_enabled and (project.warm_start_directory / name).exists()):
        return None
    events = Registry.from_project(project).list_events()
    times = [event.time for event in events if event.action == "rolled back"]
    return datetime.fromisoformat(times[-1]) if times else None
