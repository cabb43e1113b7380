"""Initializes a model from the previous run's, although vocabularies and knots have changed."""

import logging
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from torch import Tensor

from fibinet.artifacts.bundle import Bundle
from fibinet.artifacts.scorer import load_member
from fibinet.artifacts.training_run import TrainingRun
from fibinet.dataset.encoded_dataset import DatasetMetadata, EncodedDataset
from fibinet.dataset.encoder import CategoricalCodec, Codec, NumericCodec
from fibinet.dataset.vector_codec import VectorCodec
from fibinet.filesystem import read_json, replace_atomically, write_files, write_json
from fibinet.model.fields import RARE
from fibinet.model.layers.table import Table
from fibinet.model.rows import EncodedRows
from fibinet.model.training.step import TrainStep
from fibinet.project import Project

logger = logging.getLogger(__name__)

_BUNDLE_DIRECTORY, _ACCUMULATORS_FILE, _STATE_FILE = "bundle", "sums.safetensors", "state.json"


class _UnusableStateError(Exception):
    """The previous run's weights must not be reused. The message gives the reason."""


@dataclass(frozen=True)
class _State:
    """What the saved weights were trained on.

    Attributes:
        day_checksums: A checksum of each training day's logged values.
        cold_start_time: When the run without a warm start that they descend from ended.
    """

    day_checksums: dict[str, int]
    cold_start_time: str


@dataclass(frozen=True)
class WarmStart:
    """The previous run's weights, and the first day of `dataset` that they must be trained on."""

    project: Project
    directory: Path
    bundle: Bundle
    state: _State
    dataset: EncodedDataset
    first_day: str

    @torch.no_grad()
    def initialize_step(self, step: TrainStep) -> EncodedRows:
        """Copy the weights and Adagrad's state to `step`, and return the rows to train on."""
        source = load_member(self.bundle, self.bundle.manifest.members[0], self.project.root)
        table_pointers = {table.weight.data_ptr() for table in step.model.list_tables()}
        source_weights = source.net.state_dict()
        for name, weight in step.model.net.state_dict().items():
            if (
                weight.data_ptr() not in table_pointers
                and weight.shape == source_weights[name].shape
            ):
                weight.copy_(source_weights[name])
        accumulators = load_file(self.directory / _ACCUMULATORS_FILE)
        for index, tables in enumerate(
            zip(source.list_tables(), step.model.list_tables(), strict=True)
        ):
            self._copy_rows(tables, tables[0].weight, tables[1].weight, fill_new_ids=True)
            if step.table_optimizers:
                sums = step.table_optimizers[index].sums
                self._copy_rows(tables, accumulators[str(index)], sums, fill_new_ids=False)
        row_counts = self.dataset.metadata.days["train"]
        first_index = sum(count for day, count in row_counts.items() if day < self.first_day)
        rows = self.dataset.load_rows("train")
        return rows[first_index:].divide_heavy_rows(1 - first_index / len(rows))

    def _copy_rows(
        self, tables: tuple[Table, Table], source: Tensor, target: Tensor, fill_new_ids: bool
    ) -> None:
        """Copy per-row values from an old embedding table's layout to a new one's.

        Args:
            tables: The old and the new table.
            source: A value for each row of the old table, of shape (old rows, k).
            target: The tensor to fill, of shape (new rows, k).
            fill_new_ids: Whether an id that is new to the vocabulary gets the old "rare" row.
        """
        old_table, new_table = tables
        old_codecs = {codec.name: codec for codec in self.bundle.encoder.codecs}
        for codec in self.dataset.encoder.codecs:
            if codec.name not in new_table.first_row:
                continue
            ids, weights = _map_to_old_rows(old_codecs[codec.name], codec)
            if not fill_new_ids:  # Accumulators are positive, and so must their mixtures be.
                weights = weights.abs() / weights.abs().sum(1, keepdim=True)
                weights = weights.nan_to_num(1 / weights.shape[1])
            values = (source[old_table.first_row[codec.name] + ids] * weights[:, :, None]).sum(1)
            mask = (ids[:, 0] != RARE) | fill_new_ids
            mask[RARE] = True
            indices = new_table.first_row[codec.name] + mask.nonzero()[:, 0]
            target[indices.to(target.device)] = values[mask].to(target.device)


def find_warm_start(
    project: Project, name: str, dataset: EncodedDataset, last_rollback_time: datetime | None
) -> WarmStart | None:
    """Return a warm start for the model `name`, or log why it is trained from the start."""
    directory = project.warm_start_directory / name
    try:
        if not (directory / _STATE_FILE).exists():
            raise _UnusableStateError("no earlier run saved its state")
        bundle = Bundle.read(directory / _BUNDLE_DIRECTORY)
        state = _State(**read_json(directory / _STATE_FILE))
        if bundle.manifest.config_fingerprint != project.params.fingerprint_config(name):
            raise _UnusableStateError("its model config or the schema changed")
        if last_rollback_time and last_rollback_time >= datetime.fromisoformat(
            state.cold_start_time
        ):
            raise _UnusableStateError(f"the champion was rolled back at {last_rollback_time}")
        first_day = _find_first_changed_day(bundle.manifest.dataset, state, dataset)
    except _UnusableStateError as error:
        logger.info("%s is trained without a warm start, because %s.", name, error)
        return None
    logger.info(
        "%s has a warm start from %s, on the days from %s.", name, bundle.version, first_day
    )
    return WarmStart(project, directory, bundle, state, dataset, first_day)


def save_warm_start(
    project: Project,
    dataset: EncodedDataset,
    run: TrainingRun,
    step: TrainStep,
    previous: WarmStart | None,
) -> None:
    """Save `run` for the next one, outside the stage's outputs, which DVC deletes beforehand."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    state = _State(
        dataset.load_day_checksums(), previous.state.cold_start_time if previous else now
    )
    accumulators = {str(index): table.sums for index, table in enumerate(step.table_optimizers)}
    with replace_atomically(project.warm_start_directory / run.name) as temp_directory:
        write_files(temp_directory / _BUNDLE_DIRECTORY, run.bundle.files)
        save_file(accumulators, temp_directory / _ACCUMULATORS_FILE)
        write_json(temp_directory / _STATE_FILE, asdict(state))


def _find_first_changed_day(old: DatasetMetadata, state: _State, dataset: EncodedDataset) -> str:
    """Return the first training day that is new or has gained rows since the dataset `old`."""
    new, checksums = dataset.metadata, dataset.load_day_checksums()
    if not old.split_by == new.split_by == "day":
        raise _UnusableStateError("the split is not by day")
    if old.excluded_inputs != new.excluded_inputs:
        raise _UnusableStateError("the quarantined inputs changed")
    if old.last_seen[0] >= min(new.days["test"]):
        raise _UnusableStateError(f"the previous run has seen the test day {min(new.days['test'])}")
    # Further training adds rows, but does not undo rows that were wrong. Days before the first
    # training day have only left the window.
    for day, checksum in state.day_checksums.items():
        is_changed = day >= min(checksums) and checksums.get(day) != checksum
        if is_changed and new.days["train"].get(day, 0) <= old.days["train"][day]:
            raise _UnusableStateError(f"the training rows of {day} were corrected or removed")
    changed_days = [day for day in checksums if checksums[day] != state.day_checksums.get(day)]
    if not changed_days:
        raise _UnusableStateError("no training rows are new")
    return min(changed_days)


def _map_to_old_rows(old: Codec, new: Codec) -> tuple[Tensor, Tensor]:
    """Express each of a field's new rows as a weighted sum of its old rows.

    Returns:
        The old rows' ids and their weights, both of shape (new rows, terms).
    """
    weights: NDArray[np.floating] | None
    if isinstance(old, CategoricalCodec) and isinstance(new, CategoricalCodec):
        ids, weights = old.look_up_ids(new.vocabulary)[:, None], None
    elif isinstance(old, VectorCodec) and isinstance(new, VectorCodec):
        ids, weights = new.map_rows_from(old)
    else:
        assert isinstance(old, NumericCodec)
        assert isinstance(new, NumericCodec)
        if new.method == "scaled":
            return torch.arange(2)[:, None], torch.ones(2, 1)
        edges = pl.DataFrame({"x": new.edges}, {"x": pl.Float64})
        edge_ids, weights = NumericCodec("x", old.method, old.edges).encode(edges)
        ids = edge_ids.astype(np.int32)
    weights = np.ones(ids.shape) if weights is None else weights
    all_ids = np.vstack([np.full(ids.shape[1], RARE), ids])
    all_weights = np.vstack([np.eye(1, ids.shape[1]), weights])
    return torch.from_numpy(all_ids), torch.from_numpy(all_weights).float()
