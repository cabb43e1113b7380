"""Encoded impressions, in memory or mapped from disk."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK_ROWS = 2048
BLOCKS_PER_WINDOW = 256
_MIN_EPOCH_ROWS = 200_000
_IDS_PER_COUNT = 4_000_000


@dataclass(frozen=True)
class EncodedRows:
    """The arrays of a `Batch`, with a label for each row."""

    ids: NDArray[np.int32]
    weights: NDArray[np.float16] | None
    labels: NDArray[np.uint8]
    sample_weights: NDArray[np.float32] | None = None
    """The number of impressions that each row is worth as evidence; None if that is always 1."""
    has_counts: bool = False
    """Whether `sample_weights` count observed impressions, rather than estimate them."""
    positions: NDArray[np.uint8] | None = None
    """The id of the position in which each impression was shown. Only training reads it."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: slice | NDArray[Any]) -> "EncodedRows":
        def select_rows(array: Any) -> Any:
            if array is None:
                return None
            return array[index] if isinstance(index, slice) else array.take(index, 0)

        return EncodedRows(
            select_rows(self.ids),
            select_rows(self.weights),
            select_rows(self.labels),
            select_rows(self.sample_weights),
            self.has_counts,
            select_rows(self.positions),
        )

    def get_targets(self) -> NDArray[Any]:
        """Return the labels, (N,), or the labels with any sample weights and positions, (N, C)."""
        columns = [array for array in (self.sample_weights, self.positions) if array is not None]
        return np.stack([self.labels, *columns], axis=1) if columns else self.labels

    def compute_mean_weight(self, keep_negatives: float) -> float:
        """Return the mean sample weight of the rows that an epoch keeps."""
        if self.sample_weights is None:
            return 1.0
        total = self.sample_weights.sum(dtype=np.float64)
        clicks = self.sample_weights.sum(dtype=np.float64, where=self.labels > 0)
        return float(clicks + (total - clicks) * keep_negatives) / self.count_sampled_rows(
            keep_negatives
        )

    def divide_heavy_rows(self, training_fraction: float = 1.0) -> "EncodedRows":
        """Replace each of a few rows of counts by copies that share its weight. The loss is equal.

        Coarse aggregates would otherwise get far fewer optimizer steps than their impressions do.
        The number of copies is proportional to a row's gradient at the base rate.

        Args:
            training_fraction: The fraction of all training rows that these rows are.
        """
        weights, added_count = self.sample_weights, _MIN_EPOCH_ROWS * training_fraction - len(self)
        if weights is None or not self.has_counts or added_count <= 0:
            return self
        gradients = weights * np.abs(self.labels - np.average(self.labels, weights=weights))
        shares = gradients / (gradients.sum() or 1)
        copy_counts = np.ceil(shares * added_count).clip(1, np.ceil(weights))
        indices = np.arange(len(self)).repeat(copy_counts.astype(np.intp))
        return replace(
            self[indices], sample_weights=(weights / copy_counts).astype(np.float32)[indices]
        )

    def sample_by_weight(self, max_count: int, rng: np.random.Generator) -> "EncodedRows":
        """Return up to `max_count` rows, reweighted to have unbiased weighted sums.

        This is priority sampling (Duffield et al., 2007), which always keeps the heavy rows.
        """
        assert self.sample_weights is not None
        priorities = self.sample_weights / (1 - rng.random(len(self)))
        order = np.argsort(-priorities)
        threshold = priorities[order[max_count]] if len(self) > max_count else 0
        indices = order[:max_count]
        sample_weights = np.maximum(self.sample_weights[indices], np.float32(threshold))
        return replace(self[indices], sample_weights=sample_weights)

    def count_sampled_rows(self, keep_negatives: float) -> int:
        """Return the number of rows with all clicks and the fraction `keep_negatives` of others."""
        click_count = int(np.count_nonzero(self.labels))
        return click_count + int((len(self) - click_count) * keep_negatives)

    def count_ids(self, offsets: NDArray[np.int32], id_count: int) -> NDArray[np.int64]:
        """Return how often each value of `id + offsets[slot]`, up to `id_count`, occurs."""
        counts = np.zeros(id_count, np.int64)
        for batch in self.iter_batches(1 + max(_IDS_PER_COUNT, id_count) // len(offsets)):
            ids = (batch.ids + offsets).ravel()
            if batch.has_counts and batch.sample_weights is not None:
                impressions = batch.sample_weights.repeat(len(offsets))
                counts += np.bincount(ids, impressions, id_count).round().astype(np.int64)
            else:
                counts += np.bincount(ids, minlength=id_count)
        return counts

    def iter_batches(self, batch_size: int) -> Iterator["EncodedRows"]:
        """Yield the rows in order."""
        for start in range(0, len(self), batch_size):
            yield self[start : start + batch_size]

    def iter_shuffled(
        self, batch_size: int, rng: np.random.Generator, keep_negatives: float = 1.0
    ) -> Iterator["EncodedRows"]:
        """Yield each sampled row once. Only the last batch may be smaller than `batch_size`."""
        remainder = np.empty(0, np.int64)
        for window in self.sample_windows(rng, keep_negatives):
            indices = np.concatenate([remainder, window])
            rows, order = self[indices], rng.permutation(len(indices))
            stop = len(indices) // batch_size * batch_size
            for start in range(0, stop, batch_size):
                yield rows[order[start : start + batch_size]]
            remainder = indices[order[stop:]]
        if len(remainder):
            yield self[remainder]

    def sample_windows(
        self, rng: np.random.Generator, keep_negatives: float
    ) -> Iterator[NDArray[np.int64]]:
        """Yield the sorted row indices of each window of an epoch, to be shuffled by the caller.

        A window is half a million rows, in blocks drawn from the whole file. So the disk is read
        sequentially, and memory does not grow with the data.
        """
        blocks = rng.permutation(math.ceil(len(self) / BLOCK_ROWS))
        negative_count = 0
        for start in range(0, len(blocks), BLOCKS_PER_WINDOW):
            window_blocks = np.sort(blocks[start : start + BLOCKS_PER_WINDOW])
            indices = (window_blocks[:, None] * BLOCK_ROWS + np.arange(BLOCK_ROWS)).ravel()
            indices = indices[: np.searchsorted(indices, len(self))]
            if keep_negatives < 1:
                negatives = rng.permutation(np.flatnonzero(self.labels[indices] == 0))
                kept_before = int(negative_count * keep_negatives)
                negative_count += len(negatives)
                kept_count = int(negative_count * keep_negatives) - kept_before
                indices = np.delete(indices, negatives[kept_count:])
            yield indices
