"""Compares two histograms of a field."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

type Histogram = Mapping[int, int]

MIN_ROW_COUNT = 200
"""A sample with fewer rows is too noisy to compare."""


def sum_histograms(histograms: Iterable[Histogram]) -> Histogram:
    """Add up the counts of each bucket."""
    total = Counter[int]()
    for histogram in histograms:
        total.update(histogram)
    return total


def compute_drift(current: Histogram, reference: Histogram, is_ordered: bool) -> float | None:
    """Return a distance from 0 to 1, less its expected sampling noise; None for small samples.

    It is the Kolmogorov-Smirnov distance if `is_ordered`, and else the total variation distance.
    """
    buckets = sorted({*current, *reference})
    p, q = (
        np.array([histogram.get(bucket, 0) for bucket in buckets], float)
        for histogram in (current, reference)
    )
    if min(p.sum(), q.sum()) < MIN_ROW_COUNT:
        return None
    noise = np.sqrt(1 / p.sum() + 1 / q.sum())
    p, q = p / p.sum(), q / q.sum()
    if is_ordered:
        return max(0.0, float(np.abs(np.cumsum(p - q)).max() - noise))
    return max(0.0, float(np.abs(p - q).sum() / 2 - 0.4 * noise * np.sqrt(q).sum()))


def compute_out_of_range_fraction(current: Histogram, reference: Histogram) -> float | None:
    """Return the fraction of `current` outside the range of `reference`; None for small samples."""
    row_count = sum(current.values())
    if min(row_count, sum(reference.values())) < MIN_ROW_COUNT:
        return None
    low, high = min(reference), max(reference)
    return sum(count for bucket, count in current.items() if not low <= bucket <= high) / row_count
