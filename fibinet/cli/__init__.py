"""The `fibinet` command: argument parsing only. Each subcommand imports its code when it runs."""

import os
import sys
from enum import StrEnum, auto
from typing import Annotated, NoReturn

import typer
from typer import Option

from fibinet.cli import experiments, operation, scoring, stages
from fibinet.console import LOG_LEVEL_VARIABLE, configure_logging, escape_control_characters
from fibinet.errors import FibinetError
from fibinet.process import configure_process

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _group in (stages, scoring, operation, experiments):
    app.add_typer(_group.app)


class LogLevel(StrEnum):
    DEBUG = auto()
    INFO = auto()
    WARNING = auto()
    ERROR = auto()


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"fibinet {version('fibinet')}")
        raise typer.Exit


@app.callback()
def apply_global_options(
    log_level: Annotated[
        LogLevel,
        Option(envvar=LOG_LEVEL_VARIABLE, case_sensitive=False, help="The lowest level to log."),
    ] = LogLevel.INFO,
    version: Annotated[
        bool,
        Option("--version", callback=_print_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """A nightly click-through-rate pipeline. Start with `fibinet init`, then run `dvc repro`."""
    os.environ[LOG_LEVEL_VARIABLE] = log_level  # Child processes log at the same level.
    configure_logging(log_level.name)


def main() -> None:
    """Run the command line. Expected errors are printed as a message, without a traceback."""
    configure_process()
    try:
        app()
    except FibinetError as error:
        _exit_with_message(str(error), error.exit_code)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        _exit_with_message(message, FibinetError.exit_code)


def _exit_with_message(message: str, exit_code: int) -> NoReturn:
    print(escape_control_characters(message), file=sys.stderr)
    sys.exit(exit_code)
