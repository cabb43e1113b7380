"""Commands that operate a project."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fibinet.project import Project
from fibinet.stages.locking import lock_stage

app = typer.Typer()
JsonOption = Annotated[bool, Option("--json", help="Print JSON instead of text.")]


@app.command("up")
def run_up(
    port: Annotated[int, Option(min=1, max=65535, help="The Prefect server's port.")] = 4200,
    pools: Annotated[str, Option(help="The work pools to start a worker for.")] = "cpu,gpu",
) -> None:
    """Run Prefect's server and workers until Ctrl-C."""
    from fibinet.flows.services import run_services

    run_services(Project.find(), port, pools.replace(",", " ").split())


@app.command("status")
def run_status(as_json: JsonOption = False) -> None:
    """Show the champion, the logs, alerts and what to do next."""
    from fibinet.stages.status import get_status
    from fibinet.stages.status_format import format_status_json, format_status_text

    status = get_status(Project.find(), datetime.now(UTC))
    print(format_status_json(status) if as_json else format_status_text(status))


@app.command("history")
def run_history(
    as_json: JsonOption = False,
    include_refusals: Annotated[
        bool, Option("--all", help="Also list the models that the gate refused.")
    ] = False,
) -> None:
    """List promotions and rollbacks, oldest first."""
    from fibinet.stages.history import format_history

    print(format_history(Project.find(), as_json, include_refusals), end="")


@app.command("rollback")
def run_rollback(
    reason: Annotated[str, Option(help="The reason to record in the history.")] = "by hand",
) -> None:
    """Restore the previous champion."""
    from fibinet.promotion.workflow import roll_back_champion

    with lock_stage("promote") as project:
        roll_back_champion(project, reason)


@app.command("rebuild")
def run_rebuild(
    version: Annotated[str, Argument(help="A version that `fibinet history` lists.")],
    directory: Annotated[Path, Argument(help="Where to create the new project.")],
) -> None:
    """Train a promoted version again, in a new project."""
    from fibinet.stages.rebuild import rebuild_version

    rebuild_version(Project.find(), version, directory)
