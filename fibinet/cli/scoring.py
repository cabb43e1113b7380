"""Commands that score with a trained model."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fibinet.project import Project

app = typer.Typer()
ModelOption = Annotated[
    str | None, Option(help="Use this model of the last run instead of the champion.")
]


@app.command("predict")
def run_predict(
    file: Annotated[Path, Argument(help="Impressions, in any format that logs may have.")],
    model: ModelOption = None,
) -> None:
    """Print each row's line number and click probability as CSV."""
    from fibinet.serving.bundle_loading import load_bundle

    project = Project.find()
    bundle = load_bundle(project, model)  # Report a missing model before torch is imported.
    from fibinet.serving.predict import predict_file

    predict_file(project, bundle, file, sys.stdout.buffer)


@app.command("serve")
def run_serve(
    port: Annotated[int, Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback requires FIBINET_TOKEN.")
    ] = "127.0.0.1",
    workers: Annotated[int, Option(min=1, help="The number of worker processes.")] = 1,
) -> None:
    """Serve the champion over HTTP, and reload when it changes."""
    from fibinet.serving.server import run_server

    run_server(Project.find(), host, port, workers)


@app.command("export")
def run_export(
    directory: Annotated[Path, Argument(help="A new or empty directory.")] = Path("export"),
    model: ModelOption = None,
) -> None:
    """Write the champion as an ONNX graph, with its encoder."""
    from fibinet.serving.bundle_loading import load_bundle

    project = Project.find()
    bundle = load_bundle(project, model)
    from fibinet.serving.export import export_onnx

    export_onnx(project, bundle, directory)
