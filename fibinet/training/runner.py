"""Trains one candidate model, and saves its run."""

import logging
import math
import time
from dataclasses import replace
from datetime import datetime

import numpy as np

from fibinet.artifacts.bundle import BundleMember
from fibinet.artifacts.training_run import TrainingStats, save_failure, save_run
from fibinet.config.params import ModelConfig
from fibinet.config.schema import Schema
from fibinet.console import track_progress
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.errors import FibinetError, ResourceError
from fibinet.filesystem import remove_path
from fibinet.hashing import compute_fingerprint, hash_code
from fibinet.model import distributed
from fibinet.model.settings import TrainingConfig
from fibinet.model.training.checkpoints import Checkpoint
from fibinet.model.training.trainer import (
    TrainingResult,
    ValidationPoint,
    choose_batch_size,
    train_predictor,
)
from fibinet.project import Project
from fibinet.resources import Resources
from fibinet.training.warm_start import WarmStart, find_warm_start, save_warm_start

logger = logging.getLogger(__name__)


def train_model(
    project: Project,
    name: str,
    keep_going: bool = False,
    last_rollback_time: datetime | None = None,
) -> None:
    """Train a model on `work/dataset`, and write its run directory.

    Args:
        project: The project.
        name: The model's name in `params.yaml`.
        keep_going: Whether a failure is only recorded for the leaderboard, instead of raised.
        last_rollback_time: Weights that descend from a run before this time are not reused.
    """
    dataset, config = EncodedDataset(project.dataset_directory), project.params.get_model(name)
    if dataset.metadata.schema != project.params.schema.to_dict():
        dataset_hash = Schema.from_dict(dataset.metadata.schema).fingerprint()
        raise FibinetError(
            f"work/dataset was built with schema hash {dataset_hash}, but params.yaml has "
            f"{project.params.schema.fingerprint()}. Run `dvc repro dataset`."
        )
    try:
        warm_start = None
        if config.training.warm_start:
            warm_start = find_warm_start(project, name, dataset, last_rollback_time)
        _train_and_save(project, dataset, name, warm_start)
    except OSError:  # A full disk would fail the other models as well.
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, FibinetError) else f"{error!r}."
        # Only fibinet's own checks are known to fail again on the same inputs. Any other error may
        # be a failed allocation, which PyTorch reports as a plain RuntimeError.
        is_retryable = isinstance(error, ResourceError) or not isinstance(error, FibinetError)
        if distributed.get_rank() == 0:
            save_failure(project, name, reason, is_retryable=is_retryable)
        if not keep_going:
            raise FibinetError(f"{name} failed: {reason}") from error
        retry_note = " The next run trains it again." if is_retryable else ""
        logger.warning("%s failed: %s The other models continue.%s", name, reason, retry_note)


def fit_model(
    name: str,
    config: ModelConfig,
    dataset: EncodedDataset,
    resources: Resources,
    checkpoint: Checkpoint | None = None,
    warm_start: WarmStart | None = None,
) -> TrainingResult:
    """Train a model with a progress bar, and save nothing but checkpoints.

    Args:
        name: The label of the progress bar.
        config: The model's architecture and settings.
        dataset: The training and validation rows.
        resources: A model that needs more memory than this is refused.
        checkpoint: Where to save progress, and to resume from.
        warm_start: The initial weights, and the rows to train on.
    """
    rows, training = dataset.load_rows("train").divide_heavy_rows(), config.training
    if warm_start:
        training = _adapt_to_warm_start(training, len(rows))
    total = (
        None if warm_start else rows.count_sampled_rows(training.keep_negatives) * training.epochs
    )
    is_hidden = distributed.get_rank() > 0
    with track_progress(
        None, f"Training {name}", "rows", total=total, disable=is_hidden, unit_scale=True
    ) as progress:

        def update_progress(row_count: int, point: ValidationPoint | None) -> None:
            if point:
                status = f"epoch {point.epoch:.1f}, validation loss {point.validation_loss:.4f}"
                progress.set_postfix_str(status, refresh=False)
            progress.update(row_count)

        return train_predictor(
            config.kind,
            config.settings,
            training,
            dataset.encoder.fields,
            rows,
            dataset.load_rows("validation"),
            update_progress,
            checkpoint,
            warm_start.initialize_step if warm_start else None,
            resources.memory_bytes,
        )


def _adapt_to_warm_start(training: TrainingConfig, total_row_count: int) -> TrainingConfig:
    """Validate once per epoch, since an epoch has about as many rows as a validation.

    The batch size remains that of all the rows, so that the gradients are no noisier.
    """
    return replace(
        training,
        batch_size=choose_batch_size(training, total_row_count),
        checks_per_epoch=1,
        patience=math.ceil(training.patience / training.checks_per_epoch),
        averaging=training.averaging**training.checks_per_epoch,
    )


def _train_and_save(
    project: Project, dataset: EncodedDataset, name: str, warm_start: WarmStart | None
) -> None:
    config, training_start = project.params.get_model(name), time.perf_counter()
    checkpoint_key = compute_fingerprint(
        [
            project.params.fingerprint_config(name),
            dataset.metadata.checksum,
            hash_code("model"),
            warm_start.bundle.version if warm_start else None,
        ]
    )
    checkpoint = Checkpoint(project.checkpoints_directory / name / f"{checkpoint_key}.safetensors")
    if checkpoint.path.exists():
        logger.info("%s resumes from its checkpoint.", name)
    result = fit_model(name, config, dataset, project.resources, checkpoint, warm_start)
    if distributed.get_rank():  # Only rank 0 writes.
        return

    model, scoring_start = result.model, time.perf_counter()
    test_logits = model.score(dataset.load_rows("test"), result.hardware)
    scoring_seconds = time.perf_counter() - scoring_start
    logits = {"validation": result.validation, "test": test_logits}
    for subset, values in logits.items():
        if not np.isfinite(values).all():
            raise FibinetError(f"Some of its scores on the {subset} rows are not finite.")
    stats = TrainingStats(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        dense_parameters=sum(parameter.numel() for parameter in model.list_dense_parameters()),
        train_rows_per_s=round(result.rows_per_second),
        score_rows_per_s=round(len(test_logits) / scoring_seconds),
        train_seconds=round(scoring_start - training_start, 1),
        hardware=str(result.hardware),
        curve=result.curve,
    )
    member = BundleMember(name, **config.to_dict())
    run = save_run(project, dataset, name, [(member, model.to_safetensors())], logits, stats)
    if config.training.warm_start:
        save_warm_start(project, dataset, run, result.step, warm_start)
    remove_path(checkpoint.path.parent)
    logger.info(
        "%s: validation AUC %.4f, log loss %.4f; %s s on %s.",
        name,
        run.metrics["validation_auc"],
        run.metrics["validation_log_loss"],
        stats.train_seconds,
        stats.hardware,
    )
