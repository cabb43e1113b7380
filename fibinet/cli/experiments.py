"""Commands that run studies and hyperparameter searches."""

from typing import Annotated

import typer
from typer import Argument, Option

from fibinet.experiments.catalog import STUDIES
from fibinet.process import retain_freed_memory
from fibinet.stages.locking import lock_stage

app = typer.Typer()


@app.command("study")
def run_study_command(
    name: Annotated[str, Argument(help=f"One of: {', '.join(STUDIES)}.")],
    seeds: Annotated[int, Option(min=1, max=100, help="The number of seeds per variant.")] = 3,
    protocol: Annotated[
        str | None, Option(help="Use the papers' settings for criteo or avazu.")
    ] = None,
) -> None:
    """Run or resume one of the papers' ablation studies."""
    from fibinet.experiments.study import run_study

    retain_freed_memory()
    with lock_stage("study") as project:
        run_study(project, name, seeds, protocol)


@app.command("tune")
def run_tune(
    model: Annotated[str, Argument(help="A key of `models` in params.yaml.")] = "fibinetpp",
    trials: Annotated[int, Option(min=1, help="The total, including earlier runs' trials.")] = 30,
    write: Annotated[
        bool, Option("--write", help="Write the best settings to params.yaml.")
    ] = False,
) -> None:
    """Tune a model's hyperparameters on the validation rows."""
    from fibinet.experiments.tuning import tune_model

    retain_freed_memory()
    with lock_stage(f"tune-{model}".replace("/", "-")) as project:
        tune_model(project, model, trials, write)
