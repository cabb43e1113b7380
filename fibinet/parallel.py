"""Runs independent jobs on threads or on a Ray cluster.

Ray's nodes must have fibinet installed and see the project at the same path.
"""

import logging
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from fibinet.errors import FibinetError
from fibinet.resources import Resources

_CONNECT_TIMEOUT_SECONDS = 10


def map_jobs[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], resources: Resources, thread_count: int
) -> Iterator[Result]:
    """Apply `function` to each job, and yield the results in order.

    Args:
        function: Must be idempotent, since Ray runs a job again if its node dies.
        jobs: One argument for each call.
        resources: With a `ray_address`, the jobs run on that cluster.
        thread_count: How many jobs run at once without a cluster.
    """
    if resources.ray_address:
        return _map_on_ray(function, list(jobs), resources.ray_address)
    return map_in_threads(function, jobs, thread_count)


def map_in_threads[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], thread_count: int
) -> Iterator[Result]:
    """Yield the results in order, with at most `thread_count` jobs ahead of the consumer."""
    if thread_count == 1:
        yield from map(function, jobs)
        return
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, jobs, buffersize=thread_count)


def _map_on_ray[Job, Result](
    function: Callable[[Job], Result], jobs: list[Job], address: str
) -> Iterator[Result]:
    if not jobs:
        return
    ray = _connect_to_ray(address)
    task = ray.remote(_run_job).options(scheduling_strategy="SPREAD")
    function_reference = ray.put(function)
    max_pending = 2 * int(ray.cluster_resources().get("CPU", 1))
    pending: deque[Any] = deque()
    try:
        for job in jobs:
            pending.append(task.remote(function_reference, job))
            if len(pending) > max_pending:
                yield ray.get(pending.popleft())
        while pending:
            yield ray.get(pending.popleft())
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise FibinetError(f"A job failed on the Ray cluster at {address}: {error}") from error


def _run_job[Job, Result](function: Callable[[Job], Result], job: Job) -> Result:
    return function(job)


def _connect_to_ray(address: str) -> Any:
    try:
        import ray
    except ImportError as error:
        raise FibinetError("resources.ray requires Ray: pip install '.[ray]'.") from error
    try:
        if not ray.is_initialized():
            # `ray.init` retries a closed port for minutes, so the port is probed first.
            if (url := urlsplit(f"//{address}")).port:
                socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SECONDS).close()
            ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise FibinetError(f"The Ray cluster at {address} is unreachable: {error}") from error
    return ray
