"""The training loop of all models: step, validate, and keep the best weights."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fibinet import metrics
from fibinet.errors import FibinetError, ResourceError
from fibinet.model import distributed
from fibinet.model.fields import Field
from fibinet.model.hardware import Hardware
from fibinet.model.predictor import Predictor, to_batch
from fibinet.model.rows import EncodedRows
from fibinet.model.settings import ARCHITECTURES, TrainingConfig
from fibinet.model.training.checkpoints import Checkpoint
from fibinet.model.training.step import TrainStep
from fibinet.model.training.weight_average import WeightAverage

_DIVERGENCE_LOSS = 100.0
"""No model that is still learning has a log loss near this."""
_TYPICAL_EPOCHS = 3
_VALIDATION_SAMPLE_ROWS = 20_000
"""Checks score at most this many validation rows, or a fortieth of the training rows if more."""
_POSITION_SAMPLE_ROWS = 200_000
_BYTES_PER_WEIGHT, _BASE_BYTES = 24, 1e9
"""Each weight has an optimizer state, an average, a best value and two temporary copies."""
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _MIN_EPOCH_STEPS = 64, 1024, 200


class ValidationPoint(NamedTuple):
    """One point of the learning curve."""

    epoch: float
    train_loss: float
    validation_loss: float


@dataclass(frozen=True)
class TrainingResult:
    model: Predictor
    hardware: Hardware
    curve: list[ValidationPoint]
    rows_per_second: float
    """The rate of the whole loop, including loading, shuffling and validation checks."""
    step: TrainStep
    validation: metrics.Array
    """The model's logits on the validation rows."""


ProgressCallback = Callable[[int, ValidationPoint | None], None]
"""Called with (row count, None) after each step, and with (0, point) after each check."""


def train_predictor(
    kind: str,
    settings: Any,
    training: TrainingConfig,
    fields: Sequence[Field],
    rows: EncodedRows,
    validation: EncodedRows,
    progress: ProgressCallback = lambda row_count, point: None,
    checkpoint: Checkpoint | None = None,
    warm_start: Callable[[TrainStep], EncodedRows] | None = None,
    memory: float = math.inf,
) -> TrainingResult:
    """Train a model, and return it with the weights that had the lowest validation loss.

    Args:
        kind: The name of a built-in architecture, or `module:Class` for a custom model.
        settings: The architecture's settings.
        training: The trainer's settings.
        fields: The model's inputs.
        rows: The training rows.
        validation: The rows for early stopping and calibration.
        progress: Called after each step and each validation check.
        checkpoint: Where to save the state periodically, and to resume from if it exists.
        warm_start: Initializes the weights and the optimizer, and returns the rows to train on.
        memory: The memory limit in bytes. On a CPU, a model that needs more is refused.
    """
    torch.manual_seed(training.seed)
    epoch_rows = len(validation if warm_start else rows)  # A warm start trains on about a day.
    hardware = Hardware.choose(training, epoch_rows * min(_TYPICAL_EPOCHS, training.epochs))
    model = Predictor(kind, fields, settings).to(hardware.device)
    if hardware.device.type == "cpu":
        _check_memory(model, memory)
    if not warm_start and kind in ARCHITECTURES and (source := ARCHITECTURES[kind].starts_from):
        pretrained = train_predictor(source, settings, training, fields, rows, validation, progress)
        model.load_state_dict(pretrained.model.state_dict(), strict=False)
        del pretrained
    model.slope.fill_(1)
    model.shift.fill_(metrics.logit(metrics.compute_mean(rows.labels, rows.sample_weights)))

    start_time = time.perf_counter()
    step = TrainStep(model, training, hardware, rows)
    if warm_start:
        rows = warm_start(step)
    if step.position_bias:
        sample = _sample_rows(rows, _POSITION_SAMPLE_ROWS)
        # An untrained network's output is noise, so a cold start begins with the click rates.
        logits = np.full(len(sample), float(model.shift), np.float32)
        if warm_start:
            logits = _score_rows(model, sample, hardware)
        step.position_bias.fit(sample, logits)
    weights = WeightAverage(model, training.averaging)
    curve, row_count = _run_epochs(step, weights, rows, validation, progress, checkpoint)
    rows_per_second = row_count / (time.perf_counter() - start_time)

    step.close()
    weights.restore_best()
    logits = _score_rows(model, validation, hardware)
    if training.calibrate or step.position_bias:  # Without its term, the logits' level is wrong.
        slope, shift = metrics.fit_calibration(validation.labels, logits, validation.sample_weights)
        model.slope.fill_(slope)
        model.shift.mul_(slope).add_(shift)
        logits = logits * np.float32(slope) + np.float32(shift)
    return TrainingResult(model.eval(), hardware, curve, rows_per_second, step, logits)


def choose_batch_size(training: TrainingConfig, row_count: int) -> int:
    """Return `training.batch_size`, or by default a power of two that grows with `row_count`."""
    if training.batch_size:
        return training.batch_size
    limit = min(_MAX_BATCH_SIZE, row_count // _MIN_EPOCH_STEPS)
    return 1 << max(_MIN_BATCH_SIZE, limit).bit_length() - 1


def _run_epochs(
    step: TrainStep,
    weights: WeightAverage,
    rows: EncodedRows,
    validation: EncodedRows,
    progress: ProgressCallback,
    checkpoint: Checkpoint | None,
) -> tuple[list[ValidationPoint], int]:
    """Train until early stopping. Return the learning curve and this call's row count."""
    state = weights.get_state() | {"optimizer": step.get_state()}
    saved = (checkpoint and checkpoint.restore(state)) or {"step_count": 0, "curve": []}
    step_count, curve = saved["step_count"], [ValidationPoint(*point) for point in saved["curve"]]
    sample = _sample_rows(validation, max(_VALIDATION_SAMPLE_ROWS, len(rows) // 40))
    row_count = 0
    for epoch, batches in _iter_intervals(rows, step.training, skip_count=len(curve)):
        step.model.train()
        losses = []
        for batch in batches:
            losses.append(step(to_batch(batch), torch.from_numpy(batch.get_targets()).float()))
            row_count += len(batch)
            progress(len(batch), None)
        train_losses = torch.stack(losses)
        _check_divergence(train_losses, step_count)
        step_count += len(losses)

        step.apply_pending_decay()
        weights.update_average(is_first=not curve)
        with weights.use_average():
            logits = _score_rows(step.model, sample, step.hardware)
            validation_loss = _compute_validation_loss(sample, logits)
            _check_divergence(torch.tensor([validation_loss]), step_count - 1)
            curve.append(ValidationPoint(epoch, float(train_losses.mean()), validation_loss))
            checks_since_best = len(curve) - 1 - int(np.argmin([p.validation_loss for p in curve]))
            if checks_since_best == 0:
                weights.save_best()
        progress(0, curve[-1])
        if checks_since_best >= step.training.patience:
            break
        if checkpoint and distributed.get_rank() == 0:
            checkpoint.save_if_due(state, {"step_count": step_count, "curve": curve})
    return curve, row_count


def _compute_validation_loss(rows: EncodedRows, logits: metrics.Array) -> float:
    """Return the log loss. Logits that lack a position's term are first calibrated, as served."""
    if rows.positions is not None and np.isfinite(logits).all():
        slope, shift = metrics.fit_calibration(rows.labels, logits, rows.sample_weights)
        logits = logits * slope + shift
    return metrics.compute_log_loss(rows.labels, logits, rows.sample_weights)


def _iter_intervals(
    rows: EncodedRows, training: TrainingConfig, skip_count: int
) -> Iterator[tuple[float, Iterator[EncodedRows]]]:
    """For each validation check after the first `skip_count`, yield its epoch and its batches."""
    epoch_rows = rows.count_sampled_rows(training.keep_negatives)
    batch_size = choose_batch_size(training, epoch_rows)
    step_count = math.ceil(epoch_rows / batch_size)
    check_count = min(training.checks_per_epoch, step_count)
    for epoch in range(skip_count // check_count, training.epochs):
        rng = np.random.default_rng([training.seed, epoch])
        epoch_batches = rows.iter_shuffled(batch_size, rng, training.keep_negatives)
        for check in range(check_count):
            batches = islice(epoch_batches, (step_count + check) // check_count)
            if epoch * check_count + check >= skip_count:
                yield epoch + (check + 1) / check_count, batches
            for _ in batches:  # Discard the batches that precede the checkpoint.
                pass


def _sample_rows(rows: EncodedRows, max_count: int) -> EncodedRows:
    """Return a fixed random subset. Every nth row would alias with requests of n candidates."""
    if len(rows) <= max_count:
        return rows
    if rows.sample_weights is not None:
        return rows.sample_by_weight(max_count, np.random.default_rng(0))
    count = len(rows) // math.ceil(len(rows) / max_count)
    return rows[np.sort(np.random.default_rng(0).choice(len(rows), count, replace=False))]


def _score_rows(model: Predictor, rows: EncodedRows, hardware: Hardware) -> metrics.Array:
    """Return the logits of `rows`, computing one shard in each process."""
    shard = distributed.Shard(len(rows))
    return shard.all_gather(torch.tensor(model.score(rows[shard.indices], hardware))).numpy()


def _check_memory(model: Predictor, limit_bytes: float) -> None:
    weight_count = sum(parameter.numel() for parameter in model.parameters())
    if (required_bytes := _BYTES_PER_WEIGHT * weight_count + _BASE_BYTES) > limit_bytes:
        raise ResourceError(
            f"Training {weight_count:,} weights takes about {required_bytes / 1e9:.1f} GB, and "
            f"{limit_bytes / 1e9:.1f} GB are allowed. Raise resources.memory_gb or "
            "dataset.min_count, or lower dataset.max_values or dim."
        )


def _check_divergence(losses: Tensor, previous_step_count: int) -> None:
    diverged = (~(losses < _DIVERGENCE_LOSS)).nonzero()
    if len(diverged):
        index = int(diverged[0])
        raise FibinetError(
            f"Training diverged at step {previous_step_count + index + 1:,}, with a loss of "
            f"{float(losses[index]):.3g}. Lower learning_rate or table_learning_rate."
        )
