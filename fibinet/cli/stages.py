"""`fibinet init`, and a command for each stage of `dvc.yaml`."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fibinet.project import Project
from fibinet.stages.locking import lock_stage

app = typer.Typer()
AsOfOption = Annotated[
    datetime | None,
    Option(formats=["%Y-%m-%d"], envvar="FIBINET_AS_OF", help="Ignore the logs after this day."),
]


@app.command("init")
def run_init(
    directory: Annotated[Path, Argument(help="Where to create the project.")],
    logs: Annotated[str | None, Option(help="A file, directory, glob or s3:// URL.")] = None,
    preset: Annotated[
        str | None, Option(help="A known schema: demo, criteo, avazu or kuairand.")
    ] = None,
    label: Annotated[str | None, Option(help="The label (click) column.")] = None,
    time: Annotated[str | None, Option(help="The time column.")] = None,
    time_format: Annotated[
        str | None, Option(help="iso, epoch_s, epoch_ms, or a pattern such as %d/%m/%Y.")
    ] = None,
    zone: Annotated[
        str | None, Option(help="The time zone of day boundaries, such as Europe/Paris.")
    ] = None,
    columns: Annotated[
        str | None, Option(metavar="A,B,C", help="The columns of files that have no header.")
    ] = None,
    click_files: Annotated[
        str | None, Option(metavar="GLOB", help="The files with click events, under --logs.")
    ] = None,
    impression_event: Annotated[
        str | None, Option(metavar="COLUMN=VALUE", help="Marks an impression in a mixed stream.")
    ] = None,
    click_event: Annotated[
        str | None, Option(metavar="COLUMN=VALUE", help="Marks a click in a mixed stream.")
    ] = None,
    join_keys: Annotated[
        str | None, Option(metavar="A,B", help="The columns that match a click to its impression.")
    ] = None,
    attribution_window: Annotated[
        str | None, Option(help="How long after an impression a click counts, such as 2h.")
    ] = None,
    weight: Annotated[str | None, Option(help="The column with sample weights.")] = None,
    impressions: Annotated[
        str | None, Option(help="The column that counts a row's impressions.")
    ] = None,
    position: Annotated[
        str | None, Option(help="The column with the slot in which the item was shown.")
    ] = None,
    request: Annotated[str | None, Option(help="The column that identifies a request.")] = None,
    baseline_score: Annotated[
        str | None, Option(help="The column with the production model's scores.")
    ] = None,
    models: Annotated[
        str | None, Option(help="The candidate models, such as fibinetpp,lr.")
    ] = None,
) -> None:
    """Create a project, inferring the schema from --logs."""
    from fibinet.scaffold.init import init_project
    from fibinet.scaffold.options import SchemaOptions, parse_event_options, parse_names

    roles = {
        "weight": weight,
        "impressions": impressions,
        "position": position,
        "request": request,
        "baseline_score": baseline_score,
    }
    options = SchemaOptions(
        label,
        time,
        time_format,
        zone,
        parse_names(columns, "--columns"),
        {role: column for role, column in roles.items() if column},
        parse_event_options(
            click_files, impression_event, click_event, join_keys, attribution_window
        ),
    )
    model_names = models.lower().replace(",", " ").split() if models else None
    init_project(directory, logs, preset and preset.lower(), options, model_names)


@app.command("collect")
def run_collect(as_of: AsOfOption = None) -> None:
    """Copy new raw logs into data/ and version them."""
    from fibinet.stages.collect import collect_logs

    with lock_stage("collect") as project:
        collect_logs(project, as_of.date() if as_of else None)


@app.command("ingest")
def run_ingest() -> None:
    """Convert the raw logs to typed Parquet, by day."""
    from fibinet.stages.ingest import ingest_logs

    with lock_stage("ingest") as project:
        ingest_logs(project)


@app.command("validate")
def run_validate() -> None:
    """Check the logs, and quarantine bad files and days."""
    from fibinet.stages.validate import validate_logs

    with lock_stage("validate") as project:
        validate_logs(project)


@app.command("features")
def run_features() -> None:
    """Build the side-table and history features."""
    from fibinet.stages.features import update_features

    with lock_stage("features") as project:
        update_features(project)


@app.command("dataset")
def run_dataset() -> None:
    """Join the features, split the rows and encode them."""
    from fibinet.stages.dataset import update_dataset

    with lock_stage("dataset") as project:
        update_dataset(project)


@app.command("train")
def run_train(
    name: Annotated[str, Argument(help="A key of `models` in params.yaml.")],
    keep_going: Annotated[
        bool, Option("--keep-going", help="Record a training failure and exit with 0.")
    ] = False,
) -> None:
    """Train one model. Under torchrun, training is data-parallel."""
    project = Project.find()
    project.params.get_model(name)  # Refuse an unknown name before torch is imported.
    from fibinet.stages.train import train_candidate

    train_candidate(project, name, keep_going)


@app.command("compare")
def run_compare() -> None:
    """Write the leaderboard and the report on the models."""
    from fibinet.stages.compare import compare_candidates

    with lock_stage("compare") as project:
        compare_candidates(project)


@app.command("materialize")
def run_materialize(
    as_of: Annotated[
        datetime | None,
        Option(formats=["%Y-%m-%d"], help="Set the store to its state at the end of this day."),
    ] = None,
) -> None:
    """Write the features that changed to the online store."""
    from fibinet.stages.materialize import refresh_online_store

    with lock_stage("materialize") as project:
        refresh_online_store(project, as_of.date() if as_of else None)


@app.command("promote")
def run_promote(
    name: Annotated[
        str | None, Argument(help="Promote this model or version, bypassing the gate.")
    ] = None,
    reason: Annotated[str, Option(help="The reason to record in the history.")] = "no reason given",
) -> None:
    """Make the best model the champion if it passes the gate."""
    from fibinet.stages.promote import promote_model

    with lock_stage("promote") as project:
        promote_model(project, name, reason)
