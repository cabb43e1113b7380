"""`fibinet serve`: runs the HTTP application under Uvicorn, in one or more worker processes."""

import gc
import logging
import os
import sys
import tempfile
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn
from uvicorn.config import STARTUP_FAILURE

from fibinet.console import LOG_LEVEL_VARIABLE, configure_logging
from fibinet.errors import FibinetError
from fibinet.project import Project
from fibinet.registry.model_registry import Registry

if TYPE_CHECKING:
    from fastapi import FastAPI

logger = logging.getLogger(__name__)

TOKEN_VARIABLE = "FIBINET_TOKEN"
_SHARED_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
"""The workers' shared directory, which also holds the two files below."""
_STARTED_FILE = "started"
_ERROR_FILE = "startup-error"


def run_server(project: Project, host: str, port: int, worker_count: int) -> None:
    """Serve the project's champion until interrupted.

    Raises:
        FibinetError: If `host` needs a token and none is set, or if the champion cannot be served.
    """
    if not _is_loopback(host) and not os.environ.get(TOKEN_VARIABLE):
        raise FibinetError(
            f"--host {host} is reachable from other machines. Set {TOKEN_VARIABLE} to a secret "
            "that callers must send."
        )
    version = Registry.from_project(project).load_champion().version
    os.environ["FIBINET_PROJECT"] = str(project.root)
    logger.info("Starting to serve %s at http://%s:%d/rank", version, host, port)
    with tempfile.TemporaryDirectory(prefix="fibinet-") as shared_directory:
        if worker_count > 1:
            thread_count = max(1, (os.cpu_count() or 1) // worker_count)
            os.environ.setdefault("OMP_NUM_THREADS", str(thread_count))
            os.environ[_SHARED_DIRECTORY_VARIABLE] = shared_directory
        try:
            uvicorn.run(
                f"{__name__}:{'start_worker' if worker_count > 1 else 'load_app'}",
                factory=True,
                host=host,
                port=port,
                workers=worker_count,
                access_log=False,
                log_level="warning",
                timeout_worker_healthcheck=60,
            )
        finally:
            if (error_path := Path(shared_directory, _ERROR_FILE)).exists():
                raise FibinetError(error_path.read_text("utf-8"))


def load_app(multiprocess: bool = False) -> FastAPI:
    """Load the champion of `FIBINET_PROJECT`, and return the application that serves it."""
    from fibinet.serving.app import create_app
    from fibinet.serving.ranker import Ranker

    ranker = Ranker(os.environ["FIBINET_PROJECT"])
    app = create_app(ranker, os.environ.get(TOKEN_VARIABLE), multiprocess)
    # A full collection would scan all objects of the imports, and stall a request for 200 ms.
    gc.collect()
    gc.freeze()
    return app


def start_worker() -> FastAPI:
    """Call `load_app` in a child process, and report a failure to the parent.

    Uvicorn restarts a worker that exits, unless the exit code is `STARTUP_FAILURE`. That code
    stops the whole server, so it is used only while no worker has started.
    """
    configure_logging(os.environ.get(LOG_LEVEL_VARIABLE, "info").upper())
    shared_directory = Path(os.environ[_SHARED_DIRECTORY_VARIABLE])
    try:
        app = load_app(multiprocess=True)
    except Exception as error:
        if not isinstance(error, FibinetError | OSError):
            logger.exception("A worker failed to start.")
        if (shared_directory / _STARTED_FILE).exists():
            sys.exit(f"A worker failed to start, and will be restarted: {error}")
        temp_path = shared_directory / f"{_ERROR_FILE}.{os.getpid()}"
        temp_path.write_text(str(error), "utf-8")
        temp_path.replace(shared_directory / _ERROR_FILE)
        # During a normal exit, the parent's health check would block until its timeout.
        os._exit(STARTUP_FAILURE)
    (shared_directory / _STARTED_FILE).touch()
    return app


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"
