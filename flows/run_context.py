"""The setup that every flow run needs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefect import get_client
from prefect.logging.handlers import APILogHandler
from prefect.settings import temporary_settings

from fibinet.errors import FibinetError
from fibinet.flows.heartbeat import send_heartbeats
from fibinet.flows.stages import enter_project
from fibinet.project import Project

_MAX_API_RETRIES = 7
"""The delay doubles from 2 s, so a request outlasts about four minutes without a server."""


@contextmanager
def enter_run_context() -> Iterator[Project]:
    """Yield the worker's project, with heartbeats on and API requests that survive a restart."""
    _configure_run_logging()
    with temporary_settings({"client.max_retries": _MAX_API_RETRIES}), send_heartbeats():
        try:
            yield Project(Path(enter_project()["directory"]))
        finally:
            # Prefect reports the final state with its default retries, so wait for the server here.
            with get_client(sync_client=True) as client:
                client.api_healthcheck()


def _configure_run_logging() -> None:
    logger = logging.getLogger("fibinet")
    if not logger.handlers:
        logger.addHandler(APILogHandler())
        logger.setLevel(logging.INFO)
    for name in ("prefect.engine", "prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_omit_expected_traceback)


def _omit_expected_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], FibinetError):
        record.exc_info = None
    return True
