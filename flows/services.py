"""`fibinet up`: runs Prefect's server and workers as child processes until interrupted."""

import logging
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil

from fibinet.errors import FibinetError, suggest_choice
from fibinet.flows.webhook import post_event
from fibinet.project import Project

logger = logging.getLogger(__name__)

type Process = subprocess.Popen[bytes]

POOLS = ("cpu", "gpu")
_DEFAULT_PORT = 4200
_START_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS = 15


def run_services(project: Project, port: int, pools: list[str]) -> None:
    """Deploy the project's flows and run its workers, until a signal arrives or a process exits.

    Args:
        project: The project.
        port: The port of the server that is started unless `PREFECT_API_URL` is set.
        pools: The work pools that get a worker on this machine.
    """
    _ = project.params  # Report invalid settings before anything starts.
    for pool in set(pools) - set(POOLS):
        raise FibinetError(f'--pools: "{pool}" is not a work pool. {suggest_choice(pool, POOLS)}')
    is_own_server = not os.environ.get("PREFECT_API_URL")
    api_url = os.environ.get("PREFECT_API_URL") or f"http://127.0.0.1:{port}/api"
    _configure_environment(project, api_url, is_own_server)
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)

    with suppress(KeyboardInterrupt), ExitStack() as stack:
        processes = {}
        if is_own_server:
            _check_port(port)
            arguments = ["server", "start", "--host", "127.0.0.1", "--port", str(port)]
            processes["server"] = stack.enter_context(_start_prefect(project, arguments))
            _wait_for_server(api_url, processes["server"])
        # Prefect reads its settings from the environment when it is imported.
        from fibinet.flows.deployment import prepare_server

        prepare_server(project, POOLS, deploy="cpu" in pools, is_own_server=is_own_server)
        for pool in dict.fromkeys(pools):
            arguments = ["worker", "start", "--pool", pool, "--type", "process"]
            processes[f"{pool} worker"] = stack.enter_context(_start_prefect(project, arguments))
        needs_url = is_own_server and port != _DEFAULT_PORT
        logger.info(
            "Ready at %s. In this directory, start a run with:\n"
            "  %sprefect deployment run train-fibinet/nightly --watch",
            httpx.URL(api_url.removesuffix("/api")).copy_with(userinfo=b""),
            f"PREFECT_API_URL={api_url} " if needs_url else "",
        )
        _monitor_processes(processes)


def _configure_environment(project: Project, api_url: str, is_own_server: bool) -> None:
    os.environ.update(project.get_environment() | {"PREFECT_API_URL": api_url})
    os.environ.setdefault("PREFECT_WORKER_QUERY_SECONDS", "2")
    if is_own_server:
        # The project gets its own database, and its loopback server is never behind a proxy.
        os.environ.setdefault("PREFECT_HOME", str(project.prefect_home))
        project.work_directory.mkdir(exist_ok=True)
        exempt_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if exempt_hosts != "*":
            server_address = httpx.URL(api_url).netloc.decode()
            os.environ["no_proxy"] = ",".join(filter(None, [exempt_hosts, server_address]))


def _check_port(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise FibinetError(
            f"Port {port} is in use. Choose another with --port, or set PREFECT_API_URL to use a "
            "running server."
        ) from error


def _wait_for_server(api_url: str, server: Process) -> None:
    logger.info("Starting Prefect's server.")
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            httpx.get(f"{api_url}/health").raise_for_status()
            return
        time.sleep(0.2)
    raise FibinetError("Prefect's server did not start; see its output above.")


def _monitor_processes(processes: Mapping[str, Process]) -> None:
    """Block until one of `processes` exits, then post a `failed` event and raise."""
    while True:
        for name, process in processes.items():
            if (exit_code := process.poll()) is not None:
                message = f"Prefect's {name} exited with code {exit_code}, so `fibinet up` stopped."
                post_event("failed", message)
                raise FibinetError(message)
        time.sleep(0.5)


@contextmanager
def _start_prefect(project: Project, arguments: list[str]) -> Iterator[Process]:
    """Run `prefect`, and on exit stop it with all descendants, whatever their process group."""
    process = subprocess.Popen(["prefect", *arguments], cwd=project.root, stdin=subprocess.DEVNULL)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            process_tree = [parent, *parent.children(recursive=True)]
            process.terminate()
            psutil.wait_procs([parent], _STOP_TIMEOUT_SECONDS)
            for member in process_tree:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
