"""A model of a values shape, with the trainer's step and the scorer on batches in memory."""

import argparse
import json
from copy import deepcopy
from dataclasses import fields
from functools import cached_property

import numpy as np
import torch
from timing import SHAPES, measure_median_seconds, simulate_long_tailed_rows

from fibinet.model.fields import Field
from fibinet.model.hardware import Hardware
from fibinet.model.predictor import Predictor, to_batch
from fibinet.model.rows import EncodedRows
from fibinet.model.settings import ARCHITECTURES, TrainingConfig
from fibinet.model.training.step import TrainStep

MODELS = "fibinet-interaction,fibinet-each,fibinet-all,fibinetpp,fm,ffm,deepfm,xdeepfm"
_RECENT_CLICK_COUNT, _MATRIX_SIZE = 10, 1024


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `Workload` reads."""
    parser.add_argument("--models", default=MODELS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch", type=int, default=1000)
    parser.add_argument("--shape", choices=SHAPES, default="criteo")
    parser.add_argument("--settings", type=json.loads, default={}, help="Model settings as JSON.")


class Workload:
    """Each rate is the batch size over the median time of a batch."""

    def __init__(self, name: str, options: argparse.Namespace, training: TrainingConfig) -> None:
        torch.set_num_threads(options.threads)
        self.kind, _, sharing = name.partition("-") if name.startswith("fibinet") else (name, 0, 0)
        shape, settings_class = SHAPES[options.shape], ARCHITECTURES[self.kind].settings
        values = {"hidden": (shape.width,) * 3, "sharing": sharing or "all"}
        values |= ({} if self.kind == "ffm" else {"dim": shape.dim}) | options.settings
        self.settings = settings_class(
            **{f.name: values[f.name] for f in fields(settings_class) if f.name in values}
        )
        self.fields = [Field(f"f{i}", rows) for i, rows in enumerate(shape.sizes)]
        if self.kind == "din":
            last = self.fields[-1]
            self.fields.append(Field("recent", last.rows, _RECENT_CLICK_COUNT, recent_of=last.name))
        sizes, rng = [f.rows for f in self.fields for _ in range(f.slots)], np.random.default_rng(0)
        self.hardware = Hardware.choose(training)
        model = Predictor(self.kind, self.fields, self.settings)
        self.step = TrainStep(
            model, training, self.hardware, simulate_long_tailed_rows(sizes, 100_000, rng)
        )
        self.batches = [simulate_long_tailed_rows(sizes, options.batch, rng) for _ in range(8)]

    def measure_train_rate(self, seconds: float) -> float:
        return len(self.batches[0]) / measure_median_seconds(
            self._train_batch, self.batches, seconds
        )

    def measure_score_rate(self, seconds: float) -> float:
        model, hardware = self._inference_model, self.hardware
        batch_seconds = measure_median_seconds(
            lambda rows: model.score(rows, hardware), self.batches, seconds
        )
        return len(self.batches[0]) / batch_seconds

    def measure_matmul_flops(self, seconds: float) -> float:
        """Return the floating-point operations per second of one large matrix product."""
        dtype = torch.bfloat16 if self.hardware.bfloat16 else torch.float32
        factors = torch.randn(2, _MATRIX_SIZE, _MATRIX_SIZE, dtype=dtype)
        return (
            2
            * _MATRIX_SIZE**3
            / measure_median_seconds(lambda pair: pair[0] @ pair[1], [factors], seconds)
        )

    @cached_property
    def flops_per_row(self) -> float:
        """The operations in a training step's matrix products; complete only in bfloat16."""
        with torch.profiler.profile(with_flops=True) as profile:
            self._train_batch(rows := self.batches[0])
        return sum(e.flops for e in profile.key_averages() if e.key.endswith("mm")) / len(rows)

    def _train_batch(self, rows: EncodedRows) -> None:
        self.step(to_batch(rows), torch.from_numpy(rows.labels).float())

    @cached_property
    def _inference_model(self) -> Predictor:
        model = self.step.model
        shared = [*model.parameters(), *(table.updater for table in model.list_tables())]
        return deepcopy(model, {id(part): part for part in shared}).freeze(self.hardware)
