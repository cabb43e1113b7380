"""The memory limit and the Ray cluster that a stage may use. Neither changes a result."""

import os
from dataclasses import dataclass, field
from pathlib import Path

_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def get_default_memory_bytes() -> int:
    """Return three quarters of the machine's memory, or of the container's if that is less."""
    machine_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cgroup_limit = _CGROUP_MEMORY_LIMIT.read_text().strip() if _CGROUP_MEMORY_LIMIT.exists() else ""
    container_bytes = int(cgroup_limit) if cgroup_limit.isdigit() else machine_bytes
    return min(machine_bytes, container_bytes) * 3 // 4


@dataclass(frozen=True)
class Resources:
    """What a stage may use. `Project.resources` resolves it from the settings."""

    memory_bytes: int = field(default_factory=get_default_memory_bytes)
    ray_address: str | None = None

    def choose_thread_count(self, bytes_per_thread: float) -> int:
        """Return how many jobs of `bytes_per_thread` fit in half of the memory limit."""
        cpu_count = os.process_cpu_count() or 1
        return max(1, min(cpu_count, int(self.memory_bytes / 2 / bytes_per_thread)))
