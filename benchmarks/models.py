"""Rows per second of the trainer's step and of the scorer, at the FiBiNET paper's shape.

Prints one JSON object per line.
"""

import argparse
import json
import resource

from fibinet.model.settings import TrainingConfig
from fibinet.process import configure_process, retain_freed_memory


def main() -> None:
    configure_process()
    retain_freed_memory()
    from workload import Workload, add_options

    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--seconds", type=float, default=3.0)
    parser.add_argument("--precision", choices=["auto", "float32", "bfloat16"], default="auto")
    options = parser.parse_args()
    for name in options.models.split(","):
        workload = Workload(
            name, options, TrainingConfig(device="cpu", precision=options.precision)
        )
        results = {
            "train_rows_per_s": round(workload.measure_train_rate(options.seconds)),
            "score_rows_per_s": round(workload.measure_score_rate(options.seconds / 3)),
            "hardware": str(workload.hardware),
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
        }
        print(json.dumps({"model": name, "peer": "ours", **results}), flush=True)


if __name__ == "__main__":
    main()
