"""Serializes the runs of a stage between processes."""

from collections.abc import Iterator
from contextlib import contextmanager

from fibinet.filesystem import acquire_lock
from fibinet.project import Project


@contextmanager
def lock_stage(name: str) -> Iterator[Project]:
    """Yield the current directory's project while holding the lock of the stage `name`.

    DVC's own lock is not enough, because killing `dvc` leaves its stage running.
    """
    project = Project.find()
    _ = project.resources  # Report invalid settings before any work.
    with acquire_lock(project.get_lock_path(name)):
        yield project
