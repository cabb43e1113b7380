"""Runs a DVC command as a child process, and forwards its output to a logger."""

import logging
import os
import re
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fibinet.console import escape_control_characters
from fibinet.errors import FibinetError, TransientError

type Logger = logging.Logger | logging.LoggerAdapter[logging.Logger]

_MAX_ERROR_LINES = 12
_TRANSIENT_FAILURE = re.compile(
    rf"exited with {TransientError.exit_code}$|is busy, it is being blocked|Unable to acquire lock",
    re.MULTILINE,
)
_DVC_HINT = re.compile(
    r"Running stage '|> fibinet |(Updating|Generating) lock file |To track the changes with git"
    r"|git add |To enable auto staging|dvc config core\.autostage |Use `dvc push` "
    r"|Data and pipelines are up to date"
)
_LEVEL_BY_PREFIX = {"Warning": logging.WARNING, "WARNING": logging.WARNING, "ERROR": logging.ERROR}


def run_dvc(
    arguments: Sequence[str],
    directory: Path,
    environment: Mapping[str, str],
    timeout_minutes: float,
    logger: Logger | None,
) -> str:
    """Run `dvc` with `arguments` in `directory`, and return the last lines of its output.

    Args:
        arguments: The subcommand and its arguments.
        directory: The project's root.
        environment: The child process's environment variables.
        timeout_minutes: When to kill DVC and the stage that it runs.
        logger: Receives each line of output except DVC's hints. None discards the output.

    Raises:
        TransientError: If a retry may succeed: a store was unreachable, or a lock was held.
        FibinetError: On any other failure, and on a timeout.
    """
    last_lines = deque[str](maxlen=_MAX_ERROR_LINES)
    with subprocess.Popen(
        ["dvc", *arguments],
        cwd=directory,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        timer = threading.Timer(60 * timeout_minutes, _kill_process_group, [process.pid])
        timer.start()
        try:
            for raw_line in process.stdout or []:
                line = escape_control_characters(raw_line.strip())
                if line and not _DVC_HINT.match(line):
                    last_lines.append(line)
                    if logger:
                        _log_line(logger, line)
            process.wait()
        finally:
            timed_out = timer.finished.is_set()
            timer.cancel()
            _kill_process_group(process.pid)
    output = "\n".join(last_lines)
    if timed_out:
        raise FibinetError(
            f"`dvc {' '.join(arguments)}` exceeded stage_minutes ({timeout_minutes:g})."
        )
    if process.returncode:
        is_transient = arguments[0] in ("push", "pull") or _TRANSIENT_FAILURE.search(output)
        raise (TransientError if is_transient else FibinetError)(output)
    return output


def _log_line(logger: Logger, line: str) -> None:
    prefix, _, message = line.partition(": ")
    if prefix in _LEVEL_BY_PREFIX:
        logger.log(_LEVEL_BY_PREFIX[prefix], "%s", message)
    else:
        logger.info("%s", line)


def _kill_process_group(leader_pid: int) -> None:
    # Killing `dvc` alone would leave its stage running.
    with suppress(ProcessLookupError):
        os.killpg(leader_pid, signal.SIGKILL)
