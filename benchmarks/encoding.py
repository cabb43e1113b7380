"""From raw text to encoded dataset, and on to FiBiNET's test AUC, beside other libraries.

    python benchmarks/encoding.py DIR PYTHON [--train]

PYTHON runs `peer_encoding.py`. `--train` also times the peers' training with `peers.py`. Their
epoch is extrapolated from that rate, since a whole one takes them half an hour.
"""

import argparse
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from processes import ResourceUsage, create_simulated_project, measure_command
from ratios import PEERS_COMMAND, read_peer_results

from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.project import Project
from fibinet.simulation.demo import write_simulated_logs

_INTERLEAVE_SECONDS = 25


def time_interleaved_training(project: Project) -> tuple[float, float]:
    """Return our seconds per epoch and the fastest peer's, which is timed while we are paused."""
    rows, peer_command = (
        EncodedDataset(project.dataset_directory).metadata.rows,
        [*PEERS_COMMAND, "--models", "fibinet-all"],
    )

    def estimate_epoch_seconds(peer: dict[str, Any]) -> float:
        scoring = (rows["validation"] + rows["test"]) / peer["score_rows_per_s"]
        return rows["train"] / peer["train_rows_per_s"] + scoring

    fastest, our_seconds, peer_seconds = (
        min(read_peer_results(*peer_command), key=estimate_epoch_seconds)["peer"],
        0.0,
        list[float](),
    )
    command = ["fibinet", "train", "fibinet"]
    with subprocess.Popen(command, cwd=project.root, env=project.get_environment()) as process:
        while process.returncode is None:
            start_time = time.perf_counter()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_INTERLEAVE_SECONDS)
            our_seconds += time.perf_counter() - start_time
            process.send_signal(signal.SIGSTOP)
            try:
                peer_seconds += map(
                    estimate_epoch_seconds, read_peer_results(*peer_command, "--peers", fastest)
                )
            finally:
                process.send_signal(signal.SIGCONT)
    if process.returncode:
        sys.exit(process.returncode)
    return our_seconds, statistics.mean(peer_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("python")
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--rows", type=int, default=2_000_000)
    options = parser.parse_args()
    if (options.directory / "work").exists():
        parser.error(f"{options.directory} has been used already.")
    logs = {"format": "criteo", "days": 1, "rows_per_day": options.rows}
    project = create_simulated_project(options.directory, ["fibinet"], **logs)
    assert project.params.logs.simulate
    write_simulated_logs(project.data_directory, project.params.logs.simulate)
    measure_command(
        project, "fibinet", "collect"
    )  # Versioning the logs is not part of the peers' work.

    stages = [
        measure_command(project, "fibinet", s)
        for s in ("ingest", "validate", "features", "dataset")
    ]
    our_usage = ResourceUsage(
        sum(stage.seconds for stage in stages), max(stage.gigabytes for stage in stages)
    )
    script, peer_usages = Path(__file__).resolve().with_name("peer_encoding.py"), {}
    for name in "split", "fuxictr", "pandas":
        peer_usages[name] = measure_command(
            project, options.python, script, name, "data/day_0.tsv", project.work_directory
        )
    del peer_usages["split"]
    for name, (seconds, memory) in ({"ours": our_usage} | peer_usages).items():
        print(
            f"{name}: {seconds:.1f} s, {memory:.2f} GB, {seconds / our_usage.seconds:.1f}×",
            flush=True,
        )

    if options.train:
        our_epoch, peer_epoch = time_interleaved_training(project)
        our_total, peer_total = (
            our_usage.seconds + our_epoch,
            min(s for s, _ in peer_usages.values()) + peer_epoch,
        )
        print(
            f"To FiBiNET's AUC: fibinet {our_total:.0f} s, the fastest peer {peer_total:.0f} s, "
            f"{peer_total / our_total:.1f}×"
        )


if __name__ == "__main__":
    main()
