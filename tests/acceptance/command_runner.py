"""Runs several `fibinet` commands in one child process, which imports the libraries once."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path


def build_environment():
    """Return an environment in which child processes find this interpreter's scripts."""
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    return os.environ | {"PATH": search_path, "DVC_NO_ANALYTICS": "1", "DO_NOT_TRACK": "1"}


def run_process(project_directory, *command):
    """Run `command`, assert that it succeeds, and return its standard output."""
    result = subprocess.run(
        list(map(str, command)),
        cwd=project_directory,
        env=build_environment(),
        capture_output=True,
        text=True,
        timeout=1800,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_commands(project_directory, commands):
    """Run each list of arguments as a `fibinet` command, and return the standard output of each."""
    with tempfile.TemporaryDirectory() as output_directory:
        encoded_commands = json.dumps(commands, default=str)
        run_process(
            project_directory, sys.executable, "-P", __file__, output_directory, encoded_commands
        )
        return [Path(output_directory, str(index)).read_text() for index in range(len(commands))]


def _run_in_this_process(output_directory, commands):
    from fibinet.cli import main

    for index, arguments in enumerate(commands):
        with Path(output_directory, str(index)).open("w") as output_file:
            os.dup2(output_file.fileno(), sys.stdout.fileno())
        sys.argv = ["fibinet", *arguments]
        try:
            main()
        except SystemExit as exit_request:
            if exit_request.code:
                sys.exit(f"`{' '.join(sys.argv)}` exited with {exit_request.code}.")
        sys.stdout.flush()


if __name__ == "__main__":
    _run_in_this_process(sys.argv[1], json.loads(sys.argv[2]))
