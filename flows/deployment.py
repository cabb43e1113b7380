"""Prepares a Prefect server for a project: its work pools, deployments and automation."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolCreate
from prefect.client.schemas.filters import FlowFilter
from prefect.exceptions import ObjectAlreadyExists
from prefect.workers.process import ProcessWorker

from fibinet.errors import FibinetError
from fibinet.flows.heartbeat import FLOW_NAMES, mark_orphaned_runs, register_heartbeat_monitor
from fibinet.flows.ownership import check_ownership, record_owner
from fibinet.project import Project

_MAX_OUTPUT_LENGTH = 600


def prepare_server(
    project: Project, pools: tuple[str, ...], deploy: bool, is_own_server: bool
) -> None:
    """Prepare the server at `PREFECT_API_URL` for this project's workers.

    Args:
        project: The project.
        pools: The work pools to create.
        deploy: Whether this machine runs the nightly flow, and so deploys `prefect.yaml`.
        is_own_server: Whether this command has just started the server.
    """
    with _translate_api_errors(), get_client(sync_client=True) as client:
        if is_own_server:
            mark_orphaned_runs(client)
        else:
            check_ownership(project, allow_clone=not deploy)
        template = ProcessWorker.get_default_base_job_template()
        for name in pools:
            with suppress(ObjectAlreadyExists):
                client.create_work_pool(
                    WorkPoolCreate(name=name, type="process", base_job_template=template)
                )
        if deploy:
            record_owner(project)
            register_heartbeat_monitor(client)
            _deploy_flows(project)
            _remove_concurrency_limits(client)


def _deploy_flows(project: Project) -> None:
    command = ["prefect", "--no-prompt", "deploy", "--all"]
    result = subprocess.run(command, cwd=project.root, capture_output=True, text=True, check=False)
    if result.returncode:
        output = (result.stdout + result.stderr).strip()[-_MAX_OUTPUT_LENGTH:]
        raise FibinetError(f"prefect.yaml could not be deployed:\n{output}")


def _remove_concurrency_limits(client: SyncPrefectClient) -> None:
    """Remove the limit of 1 that earlier releases wrote to `prefect.yaml`.

    The server keeps a limit's leases in memory, and a run that loses its lease in a restart is
    cancelled. The nightly flow's file lock already admits one run at a time.
    """
    flow_names: Any = {"any_": FLOW_NAMES[:1]}
    for deployment in client.read_deployments(flow_filter=FlowFilter(name=flow_names)):
        if (limit := deployment.global_concurrency_limit) and limit.limit == 1:
            client.update_deployment(deployment.id, DeploymentUpdate(concurrency_limit=None))


@contextmanager
def _translate_api_errors() -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, RuntimeError) as error:
        # The client's version check wraps an HTTP error in a RuntimeError.
        cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
        if isinstance(cause, httpx.HTTPStatusError):
            response = cause.response
            reason = f"HTTP {response.status_code} {response.reason_phrase}."
            if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
                reason += " Check PREFECT_API_AUTH_STRING, or PREFECT_API_KEY for Prefect Cloud."
        else:
            reason = str(cause) or type(cause).__name__
        raise FibinetError(f"The Prefect server at PREFECT_API_URL failed: {reason}") from error
