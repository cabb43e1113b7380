"""Runs a `fibinet` command, and sends itself SIGKILL just before its Nth rename or deletion.

    python kill_stage.py N COMMAND [ARGUMENT ...]

Counting operations, not seconds, makes the point of the kill reproducible.
"""

import itertools
import os
import signal
import sys

from fibinet.cli import main


def install_kill_hook(operation_number):
    counter = itertools.count(1)

    def count_operation(event, arguments):
        is_mutation = event in ("os.rename", "os.remove") and "__pycache__" not in str(arguments[0])
        if is_mutation and next(counter) == operation_number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count_operation)


if __name__ == "__main__":
    install_kill_hook(int(sys.argv.pop(1)))
    main()
