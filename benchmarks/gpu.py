"""Measures training on a CUDA device, on simulated rows of Criteo's shape.

    python benchmarks/gpu.py [agreement] [steps] [loop] [batch-sizes]

agreement    The largest difference in probability between the device and the CPU.
steps        The rate of the training step, and that of a compiled PyTorch baseline.
loop         The rate of the whole training loop, as a fraction of the step's.
batch-sizes  The validation loss at each batch size. This one runs only when it is named.

It runs from a checkout, and needs only torch, NumPy, SciPy, scikit-learn and safetensors.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))

import numpy as np
import torch
from gpu_baseline import BaselineStep
from timing import CRITEO
from torch import Tensor

from fibinet.metrics import compute_log_loss, sigmoid
from fibinet.model.fields import Batch, Field
from fibinet.model.hardware import Hardware
from fibinet.model.predictor import Predictor, to_batch
from fibinet.model.rows import EncodedRows
from fibinet.model.settings import ARCHITECTURES, TrainingConfig
from fibinet.model.training.step import TrainStep
from fibinet.model.training.trainer import TrainingResult, train_predictor

FIELDS = [Field(str(index), size) for index, size in enumerate(CRITEO)]
TRAINING = TrainingConfig(device="cuda")
_TIMED_BATCHES, _TIMED_ROUNDS, _CHUNK_ROWS = 50, 9, 500_000
_MAX_DIFFERENCE = 0.005

Results = Iterator[dict[str, Any]]


def simulate_rows(row_count: int, seed: int = 0) -> EncodedRows:
    """Draw Zipf-distributed ids, and labels from one factorization machine for all seeds."""
    generator = torch.Generator("cuda").manual_seed(2**32)
    sizes = torch.tensor(CRITEO, device="cuda")
    factors = torch.randn(sum(CRITEO), 5, generator=generator, device="cuda")
    generator.manual_seed(seed)
    ids, labels = np.empty((row_count, len(CRITEO)), np.int32), np.empty(row_count, np.uint8)
    for start in range(0, row_count, _CHUNK_ROWS):
        shape = min(_CHUNK_ROWS, row_count - start), len(CRITEO) + 1
        draws = 1 - torch.rand(shape, generator=generator, device="cuda", dtype=torch.float64)
        chunk = (draws[:, 1:].pow(-5).clamp_max(2**62).long() - 1) % sizes  # Exponent 1.2.
        terms = factors[chunk + sizes.cumsum(0) - sizes]
        linear, vectors = terms[:, :, 0], terms[:, :, 1:]
        interaction = (vectors.sum(1).square().sum(1) - vectors.square().sum((1, 2))) / 2
        logits = -1.4 + 0.15 * linear.sum(1) + 0.015 * interaction
        ids[start : start + len(chunk)] = chunk.int().cpu().numpy()
        labels[start : start + len(chunk)] = (draws[:, 0] < logits.sigmoid()).cpu().numpy()
    return EncodedRows(ids, None, labels)


def create_step(kind: str, rows: EncodedRows) -> TrainStep:
    """Return the trainer's step for a model with default settings."""
    hardware = Hardware.choose(TRAINING)
    model = Predictor(kind, FIELDS, ARCHITECTURES[kind].settings()).to(hardware.device)
    return TrainStep(model, TRAINING, hardware, rows)


def load_batches(rows: EncodedRows, batch_size: int) -> list[tuple[Batch, Tensor]]:
    """Return the rows as batches on the device."""
    hardware = Hardware.choose(TRAINING)
    return [
        (
            hardware.move_batch(to_batch(batch)),
            hardware.move_tensor(torch.tensor(batch.labels).float()),
        )
        for batch in rows.iter_batches(batch_size)
    ]


def measure_step_rate(step: Callable[[Batch, Tensor], Tensor], rows: EncodedRows) -> int:
    """Return the median rows per second over several passes. The first one compiles."""
    batches, durations = load_batches(rows, len(rows) // _TIMED_BATCHES), []
    for _ in range(_TIMED_ROUNDS):
        start_time = time.perf_counter()
        losses = [step(*batch) for batch in batches]
        if not losses[-1].isfinite():  # This also waits for the device.
            sys.exit("The training loss is not finite.")
        durations.append(time.perf_counter() - start_time)
    return round(len(rows) / statistics.median(durations[1:]))


def train_model(
    kind: str, rows: EncodedRows, validation: EncodedRows, **training: Any
) -> TrainingResult:
    """Run the trainer, with default settings but for `training`."""
    settings = ARCHITECTURES[kind].settings()
    return train_predictor(kind, settings, replace(TRAINING, **training), FIELDS, rows, validation)


def measure_agreement(options: argparse.Namespace) -> Results:
    rows = simulate_rows(10_000)
    for kind in sorted(ARCHITECTURES.keys() - {"din"}):  # DIN needs a list of recent clicks.
        step = create_step(kind, rows)
        for batch in load_batches(rows, 1000):
            step(*batch)
        step.apply_pending_decay()
        cpu_model = Predictor(kind, FIELDS, ARCHITECTURES[kind].settings())
        cpu_model.load_safetensors(step.model.to_safetensors())
        actual = step.model.score(rows[:1000], step.hardware)
        expected = cpu_model.score(rows[:1000], Hardware(torch.device("cpu"), bfloat16=False))
        difference = float(np.abs(sigmoid(actual) - sigmoid(expected)).max())
        yield {"model": kind, "max_difference": round(difference, 5)}
        if not difference < _MAX_DIFFERENCE:
            sys.exit(f"{kind} differs from the CPU by more than {_MAX_DIFFERENCE}.")


def measure_steps(options: argparse.Namespace) -> Results:
    for kind in options.models:
        for batch_size in options.batch_sizes or [1000, 16_000]:
            rows = simulate_rows(batch_size * _TIMED_BATCHES)
            rate = measure_step_rate(create_step(kind, rows), rows)
            baseline_rate = measure_step_rate(BaselineStep(kind, CRITEO), rows)
            rates = {
                "step": rate,
                "baseline": baseline_rate,
                "ratio": round(rate / baseline_rate, 2),
            }
            yield {"model": kind, "batch_size": batch_size} | rates


def measure_loop(options: argparse.Namespace) -> Results:
    rows, validation = simulate_rows(options.rows), simulate_rows(options.rows // 10, seed=1)
    for kind in options.models:
        for batch_size in options.batch_sizes or [1000, 16_000]:
            sample = rows[: batch_size * _TIMED_BATCHES]
            rate = measure_step_rate(create_step(kind, sample), sample)
            result = train_model(
                kind, rows, validation, epochs=options.epochs, batch_size=batch_size
            )
            loop_rate = round(result.rows_per_second)
            rates = {"step": rate, "loop": loop_rate, "fraction": round(loop_rate / rate, 2)}
            yield {"model": kind, "batch_size": batch_size} | rates


def measure_batch_sizes(options: argparse.Namespace) -> Results:
    rows, validation = simulate_rows(options.rows), simulate_rows(2_000_000, seed=1)
    for kind in options.models:
        for batch_size in options.batch_sizes or [1024, 4096, 16_384]:
            result = train_model(kind, rows, validation, batch_size=batch_size, seed=options.seed)
            loss = round(compute_log_loss(validation.labels, result.validation), 5)
            values = {"validation_loss": loss, "epochs": result.curve[-1].epoch}
            yield {"model": kind, "batch_size": batch_size} | values


def main() -> None:
    benchmarks = {
        "agreement": measure_agreement,
        "steps": measure_steps,
        "loop": measure_loop,
        "batch-sizes": measure_batch_sizes,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="*", choices=[*benchmarks, []])
    parser.add_argument("--models", nargs="+", default=["fibinet", "fibinetpp"])
    parser.add_argument("--batch-sizes", type=int, nargs="+")
    parser.add_argument("--rows", type=int, default=16_000_000, help="The rows in an epoch.")
    parser.add_argument("--epochs", type=int, default=3, help="The epochs of `loop`.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of `batch-sizes`.")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device.")
    print(json.dumps({"device": torch.cuda.get_device_name(), "torch": torch.__version__}))
    for name in options.benchmarks or ["agreement", "steps", "loop"]:
        for result in benchmarks[name](options):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
