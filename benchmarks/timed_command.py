"""Runs `fibinet train` or `predict`, and records the rows per second of its steps or its scorer.

    python benchmarks/timed_command.py RATE_FILE train|predict …

Timing them inside the command exposes them to the same machine load as the command as a whole.
"""

import sys
import time
from pathlib import Path
from typing import Any

from fibinet import cli
from fibinet.process import configure_process


def main() -> None:
    configure_process()
    from fibinet.model.predictor import Predictor
    from fibinet.model.training.step import TrainStep

    rate_path, is_training = Path(sys.argv.pop(1)), sys.argv[1] == "train"
    owner, method_name = (TrainStep, "__call__") if is_training else (Predictor, "score")
    method, calls = getattr(owner, method_name), []

    def call_with_timer(self: object, batch: Any, *arguments: object) -> object:
        start_time, result = time.perf_counter(), method(self, batch, *arguments)
        calls.append((len(batch.ids), time.perf_counter() - start_time))
        return result

    setattr(owner, method_name, call_with_timer)
    try:
        cli.main()
    finally:
        row_counts, durations = zip(*calls[1:], strict=True)  # The first call loads the kernels.
        rate_path.write_text(str(sum(row_counts) / sum(durations)))


if __name__ == "__main__":
    main()
