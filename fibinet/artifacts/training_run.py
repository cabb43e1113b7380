"""The output directory of one model's training: its bundle and logits, or its error."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fibinet.artifacts.bundle import Bundle, BundleManifest, BundleMember
from fibinet.config.params import BLEND
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.errors import FibinetError
from fibinet.filesystem import read_json, replace_atomically, write_files, write_json
from fibinet.metrics import Array, compute_metrics
from fibinet.project import Project

_RUN_FILE = "run.json"


@dataclass(frozen=True)
class TrainingStats:
    """A run's size and speed. They are not in the bundle, whose bytes must be reproducible."""

    parameters: int
    dense_parameters: int
    train_rows_per_s: int
    score_rows_per_s: int
    train_seconds: float
    hardware: str
    curve: list[Any]
    """The epoch, training loss and validation loss at each validation."""


@dataclass(frozen=True)
class TrainingRun:
    """A model that the last run trained successfully."""

    name: str
    directory: Path
    config_fingerprint: str
    dataset_checksum: str
    metrics: dict[str, float]
    stats: TrainingStats

    @classmethod
    def open(cls, project: Project, name: str) -> TrainingRun:
        """Read the run of the model `name`, or raise `FibinetError` if it failed or is missing."""
        if name != BLEND:
            project.params.get_model(name)
        directory = project.get_run_directory(name)
        document = read_json(directory / _RUN_FILE, "compare" if name == BLEND else f"train {name}")
        if "error" in document:
            raise FibinetError(f"{name} failed: {document['error']}")
        return cls(
            name=name,
            directory=directory,
            config_fingerprint=document["recipe"],
            dataset_checksum=document["rows"],
            metrics=document["metrics"],
            stats=TrainingStats(**document["effort"]),
        )

    def require_current(self, project: Project, dataset: EncodedDataset) -> None:
        """Raise `FibinetError` unless the run has the current model config and dataset."""
        if self.config_fingerprint != project.params.fingerprint_config(self.name):
            cause = "with another model config than the one in params.yaml"
        elif self.dataset_checksum != dataset.metadata.checksum:
            cause = "on an earlier dataset"
        else:
            return
        raise FibinetError(f"{self.name} was trained {cause}. Run `dvc repro`.")

    @cached_property
    def bundle(self) -> Bundle:
        """The trained model."""
        return Bundle.read(self.directory / "bundle")

    def load_logits(self, subset: str) -> Array:
        """Return the model's logit for each row of the subset "validation" or "test"."""
        return np.load(self.directory / f"{subset}.npy")


def load_finished_runs(
    project: Project, dataset: EncodedDataset
) -> tuple[dict[str, TrainingRun], dict[str, str]]:
    """Return the current runs, and an error message for each other candidate model, by name."""
    runs, failures = {}, {}
    for name in [*project.params.models, BLEND]:
        try:
            run = TrainingRun.open(project, name)
            run.require_current(project, dataset)
            runs[name] = run
        except FibinetError as error:
            if name != BLEND:
                failures[name] = str(error)
    return runs, failures


def save_run(
    project: Project,
    dataset: EncodedDataset,
    name: str,
    members: Sequence[tuple[BundleMember, bytes]],
    logits: Mapping[str, Array],
    stats: TrainingStats,
) -> TrainingRun:
    """Compute a model's metrics, assemble its bundle, and replace its run directory.

    Args:
        project: The project to write to.
        dataset: The dataset that the model was trained on.
        name: The model's name in `params.yaml`, or "blend".
        members: Each network with its weights in safetensors format.
        logits: The model's logits on the subsets "validation" and "test".
        stats: The run's size and speed.
    """

    def evaluate_subset(subset: str) -> dict[str, float]:
        rows = dataset.load_rows(subset)
        return compute_metrics(rows.labels, logits[subset], rows.sample_weights)

    metrics, validation = evaluate_subset("test"), evaluate_subset("validation")
    metrics |= {f"validation_{key}": validation[key] for key in ("auc", "log_loss")}
    fingerprint = project.params.fingerprint_config(name)
    manifest = BundleManifest(
        name, fingerprint, [member for member, _ in members], metrics, dataset.metadata
    )
    bundle = Bundle.assemble(manifest, dataset, {member.file: data for member, data in members})
    document = {
        "recipe": fingerprint,
        "rows": dataset.metadata.checksum,
        "metrics": metrics,
        "effort": asdict(stats),
    }
    with replace_atomically(project.get_run_directory(name)) as temp_directory:
        write_files(temp_directory / "bundle", bundle.files)
        for subset, values in logits.items():
            np.save(temp_directory / f"{subset}.npy", values)
        write_json(temp_directory / _RUN_FILE, document)
    return TrainingRun.open(project, name)


def save_failure(project: Project, name: str, reason: str, *, is_retryable: bool = False) -> None:
    """Replace the run directory of the model `name` with the reason that it has no result.

    A failure is retryable if training may succeed with the same settings and dataset.
    """
    with replace_atomically(project.get_run_directory(name)) as temp_directory:
        write_json(temp_directory / _RUN_FILE, {"error": reason, "retryable": is_retryable})


def list_retryable_failures(project: Project) -> list[Path]:
    """Return the files that record the candidate models' retryable failures."""
    paths = (project.get_run_directory(name) / _RUN_FILE for name in project.params.models)
    return [path for path in paths if path.exists() and read_json(path).get("retryable")]
