"""Decides which rows of one file another file delivers again.

Equal rows in two files are not always repeats: with coarse times and few distinct values,
independent files share rows by chance. Rows count as repeats only if chance cannot explain them.
Labels and outcomes are not compared, so that a corrected row matches the row that it corrects.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

type Mask = NDArray[np.bool_]
type Hashes = NDArray[np.uint64]

_TIME_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MAX_CHANCE_FRACTION = 0.05
"""The largest fraction of the rows removed as repeats that may be chance matches."""
_MAX_CHANCE_PROBABILITY = 1e-6
_MAX_ALIGNMENT_COUNT = 8
_EDGE_ROW_COUNT = 12
"""A corrected day may start or end this many rows away from the day that it replaces."""
_MAX_EQUAL_COUNT_CHANCE = 1 / 3
"""A positive Poisson count equals any given value above 1 with at most this probability."""
_MIN_EQUAL_COUNT_FRACTION = 0.8
_MAX_EXPANDED_COUNT = 8


@dataclass(frozen=True)
class Rows:
    """The rows of one file on one day, in the file's order.

    Attributes:
        features: A hash of each row's fields.
        times: Each row's time, in microseconds since 1970.
        counts: Each row's number of impressions, for rows of counts.
    """

    features: Hashes
    times: NDArray[np.int64]
    counts: NDArray[np.float64] | None = None

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, selection: Mask | slice) -> Self:
        counts = None if self.counts is None else self.counts[selection]
        return type(self)(self.features[selection], self.times[selection], counts)

    def expand_counts(self) -> Rows:
        """Repeat each row once for each of its first few impressions."""
        assert self.counts is not None
        repeats = self.counts.clip(max=_MAX_EXPANDED_COUNT).astype(np.intp)
        return Rows(self.features.repeat(repeats), self.times.repeat(repeats))

    @cached_property
    def hashes(self) -> Hashes:
        """A hash of each row's fields and time."""
        return self.features + self.times.view(np.uint64) * _TIME_MULTIPLIER

    def is_within(self, other: Rows) -> Mask:
        """Return which rows lie in the time range of `other`."""
        mask: Mask = (self.times >= other.times.min()) & (self.times <= other.times.max())
        return mask


def match_rows(older: Rows, newer: Rows) -> Mask:
    """Return which rows of `older` have an equal row in `newer`. Each row is matched only once."""
    counts = pl.DataFrame({"hash": newer.hashes}).group_by("hash").len()
    matches = pl.DataFrame({"hash": older.hashes}).join(
        counts, "hash", "left", maintain_order="left"
    )
    is_matched = pl.col("hash").cum_count().over("hash") <= pl.col("len").fill_null(0)
    return matches.select(is_matched).to_series().to_numpy(writable=True)


def has_repeats(older: Rows, newer: Rows, comparison_count: int) -> bool:
    """Return whether the rows that two files share are repeats, in whatever order they come.

    Args:
        older: All rows, or those whose `features` hash is below some threshold.
        newer: Selected in the same way.
        comparison_count: How many files `newer` is compared with. More need stronger evidence.
    """
    if not len(older) or not len(newer):
        return False
    if older.counts is not None:
        if _has_equal_counts(older, newer):
            return True
        # Aggregation makes each row unique, which hides how often rows are equal by chance.
        older, newer = older.expand_counts(), newer.expand_counts()
    if not (match_count := int(match_rows(older, newer).sum())):
        return False
    chance_count = _estimate_chance_matches(older, newer)
    log_probability = match_count * math.log(chance_count) - math.lgamma(match_count + 1)
    if chance_count <= _MAX_CHANCE_FRACTION * match_count and log_probability < math.log(
        0.01 / comparison_count**2
    ):
        return True
    older, newer = older[older.is_within(newer)], newer[newer.is_within(older)]
    return _is_contained(*sorted((older, newer), key=len))


def find_repeated_run(older: Rows, newer: Rows) -> Mask:
    """Return the rows of `older` that `newer` repeats in the same order, at either end of a file.

    This finds overlapping exports, and copies that lack a row, even if single rows prove nothing.
    """
    older_hashes, newer_hashes = older.hashes, newer.hashes
    mask = np.zeros(len(older), bool)
    runs = [
        slice(0, _count_common_prefix(older_hashes, newer_hashes)),
        slice(len(older) - _count_common_prefix(older_hashes[::-1], newer_hashes[::-1]), None),
    ]
    if (start := _find_alignment(older_hashes, newer_hashes)) is not None:
        runs.append(slice(start, start + len(newer)))
    if (start := _find_alignment(newer_hashes, older_hashes)) is not None:
        runs.append(slice(0, len(newer) - start))
    for run in runs:
        # Sorted files share long runs of one value by chance, so only changes are evidence.
        if change_count := np.count_nonzero(np.diff(older_hashes[run])):
            collision_rate = _estimate_collision_rate(older.features[:100_000])
            if change_count >= 3 and collision_rate**change_count < _MAX_CHANCE_PROBABILITY:
                mask[run] = True
    # A prefix and a suffix may claim the same row of `newer`.
    mask[mask] = match_rows(older[mask], newer)
    return mask


def find_superseded_rows(older: Rows, newer: Rows) -> tuple[Mask, Mask]:
    """Compare two versions of the same file on one day.

    Returns:
        The rows of `older` that `newer` repeats, and those that it replaces if it is a correction.
        The second is empty if `newer` only continues `older`, or has only a few late rows.
    """
    is_repeated, is_covered = match_rows(older, newer), older.is_within(newer)
    covered_count = int(is_covered.sum())
    is_truncated = 1 < len(newer) < len(older) and (
        _count_common_prefix(older.hashes, newer.hashes) >= len(newer) - 1
    )
    if (
        is_truncated
        or is_repeated[is_covered].all()
        or covered_count < len(older) / 2
        or newer.is_within(older).sum() < covered_count / 10
    ):
        return is_repeated, np.zeros(len(older), bool)
    for is_outside in (older.times < newer.times.min(), older.times > newer.times.max()):
        if is_outside.sum() <= max(_EDGE_ROW_COUNT, 10 * len(older) / len(newer)):
            is_covered |= is_outside
    return is_repeated, is_covered


def _has_equal_counts(older: Rows, newer: Rows) -> bool:
    """Return whether equal rows of counts also have equal impression counts, beyond chance."""
    _, *indices = np.intersect1d(older.hashes, newer.hashes, return_indices=True)
    assert older.counts is not None and newer.counts is not None
    older_counts, newer_counts = older.counts[indices[0]], newer.counts[indices[1]]
    is_equal = (older_counts == newer_counts)[older_counts > 1]
    if not len(is_equal) or (fraction := is_equal.mean()) < _MIN_EQUAL_COUNT_FRACTION:
        return False
    return _is_beyond_chance(float(fraction), _MAX_EQUAL_COUNT_CHANCE, len(is_equal))


def _is_beyond_chance(fraction: float, chance_fraction: float, trial_count: int) -> bool:
    """Return whether Hoeffding's bound rules out so high a `fraction` of matches."""
    return -2 * trial_count * (fraction - chance_fraction) ** 2 < math.log(_MAX_CHANCE_PROBABILITY)


def _estimate_collision_rate(values: Hashes | NDArray[np.int64], prior_count: int = 1) -> float:
    """Return the probability that two different rows have the same value."""
    counts = np.unique(values, return_counts=True)[1].astype(float)
    pair_count = len(values) * (len(values) - 1) / 2
    return float(((counts * (counts - 1) / 2).sum() + prior_count) / (pair_count + 1))


def _estimate_chance_matches(older: Rows, newer: Rows) -> float:
    """Return how many pairs of equal rows two independent files like these would have."""
    larger = max(older, newer, key=len)
    times = np.concatenate([older.times, newer.times])
    offsets = times - times.min()
    resolution = int(np.gcd.reduce(offsets))
    slot_count = int(offsets.max()) // resolution + 1 if resolution else 1
    time_rate = max(1 / slot_count, _estimate_collision_rate(larger.times, prior_count=0))
    sorted_times = np.sort(older.times)
    bounds = [np.searchsorted(sorted_times, newer.times, side) for side in ("left", "right")]
    simultaneous_count = min(
        float((bounds[1] - bounds[0]).sum()), len(older) * len(newer) * time_rate
    )
    return simultaneous_count * _estimate_collision_rate(larger.features)


def _is_contained(smaller: Rows, larger: Rows) -> bool:
    """Return whether `larger` has nearly all distinct rows of `smaller`, beyond chance."""
    distinct = np.unique(smaller.hashes)
    values, counts = np.unique(larger.hashes, return_counts=True)
    matched_fraction = np.isin(distinct, values).mean()
    # Good-Turing: a new row is unseen about as often as a row of `larger` is unique in it.
    chance_fraction = 1 - max(0, (counts == 1).sum() - 1) / len(larger)
    if matched_fraction < 0.9 or matched_fraction <= (1 + chance_fraction) / 2:
        return False
    return _is_beyond_chance(float(matched_fraction), float(chance_fraction), len(distinct))


def _count_common_prefix(first: Hashes, second: Hashes) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _find_alignment(first: Hashes, second: Hashes) -> int | None:
    """Return the first index of `first` from which it equals `second`, until either ends."""
    starts = np.flatnonzero(first == second[0])
    for offset in range(1, min(64, len(second))):
        if len(starts) <= 1:
            break
        indices = starts + offset
        starts = starts[
            (indices >= len(first)) | (first.take(indices, mode="clip") == second[offset])
        ]
    for start in starts[:_MAX_ALIGNMENT_COUNT]:
        if _count_common_prefix(first[start:], second) == min(len(first) - start, len(second)):
            return int(start)
    return None
