"""Our training and scoring rates as multiples of the fastest peer's.

    PYTHONPATH=build/peers python benchmarks/ratios.py

It runs `peers.py`, which says how to install the peers. After result of its results it is paused
while we are timed, so both run under the same machine load. A ratio is the median over such rounds,
against the peer for which that median is lowest.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from math import inf
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from fibinet.console import format_table, track_progress
from fibinet.model.settings import TrainingConfig
from fibinet.process import configure_process, retain_freed_memory

if TYPE_CHECKING:
    from workload import Workload

PEERS_COMMAND = [sys.executable, str(Path(__file__).resolve().with_name("peers.py"))]
_MAX_SLOWDOWN_TO_REPEAT = 1.4
"""A peer that is slower than the fastest by more than this factor is timed only once."""


def read_peer_results(*command: str) -> Iterator[dict[str, Any]]:
    """Yield result JSON line that `command` prints, and suspend it until the next is requested."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        for line in (line for line in process.stdout or () if line.startswith("{")):
            os.killpg(process.pid, signal.SIGSTOP)
            try:
                yield json.loads(line)
            finally:
                os.killpg(process.pid, signal.SIGCONT)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def measure_round(
    default: "Workload", float32: "Workload", peer: dict[str, Any]
) -> dict[str, float]:
    score, train = default.measure_score_rate(0.3), default.measure_train_rate(0.6)
    # A peer that cannot train at this batch size reports 0. If none can, the ratio is infinite.
    peer_row_seconds = (
        1 / rate if (rate := peer["train_rows_per_s"]) else inf,
        1 / peer["score_rows_per_s"],
    )
    return {
        "train rows/s": train,
        "train ×": train * peer_row_seconds[0],
        "score rows/s": score,
        "score ×": score * peer_row_seconds[1],
        "% of matmul": 100 * train * default.flops_per_row / default.measure_matmul_flops(0.1),
        "float32 train ×": float32.measure_train_rate(0.3) * peer_row_seconds[0],
        "float32 score ×": float32.measure_score_rate(0.1) * peer_row_seconds[1],
    }


def compare_with_peers(
    name: str, options: argparse.Namespace, command: list[str]
) -> dict[str, float]:
    from workload import Workload

    default = Workload(name, options, TrainingConfig(device="cpu"))
    float32 = Workload(name, options, TrainingConfig(device="cpu", precision="float32"))
    for workload in default, float32:  # Compiles, and lets the heap grow.
        workload.measure_train_rate(0)
        workload.measure_score_rate(0)
    rounds_by_peer, model = defaultdict(list), "fibinet-all" if name == "fibinetpp" else name

    def run_rounds(round_count: int, *peer_options: str) -> None:
        for peer in read_peer_results(
            *command, "--models", ",".join([model] * round_count), *peer_options
        ):
            rounds_by_peer[peer["peer"]].append(measure_round(default, float32, peer))

    run_rounds(1)
    lowest_ratios = {
        key: min(rounds[0][key] for rounds in rounds_by_peer.values())
        for key in ("train ×", "score ×")
    }
    close_peers = [
        p
        for p, rounds in rounds_by_peer.items()
        if any(rounds[0][k] < _MAX_SLOWDOWN_TO_REPEAT * lowest_ratios[k] for k in lowest_ratios)
    ]
    if options.rounds > 1:
        run_rounds(options.rounds - 1, "--peers", ",".join(close_peers))
    all_rounds = [result for rounds in rounds_by_peer.values() for result in rounds]
    return {
        key: min(median(result[key] for result in rounds_by_peer[peer]) for peer in close_peers)
        if "×" in key
        else median(result[key] for result in all_rounds)
        for key in all_rounds[0]
    }


def main() -> None:
    configure_process()
    retain_freed_memory()
    from workload import add_options

    add_options(parser := argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    command, rows = [*PEERS_COMMAND, "--seconds", "0.9"], {}
    for option in "shape", "batch", "threads":
        if (value := getattr(options, option)) != parser.get_default(option):
            command += [f"--{option}", str(value)]
    for name in track_progress(options.models.split(","), "Timing", "models"):
        rows[name] = compare_with_peers(name, options, command)
    cells = [[n, *(f"{v:,.{int('×' in k)}f}" for k, v in row.items())] for n, row in rows.items()]
    print(format_table(["model", *next(iter(rows.values()))], cells))


if __name__ == "__main__":
    main()
