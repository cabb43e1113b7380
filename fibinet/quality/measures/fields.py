"""The table of the suite `fields`: one row for each field on each day."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import median

from fibinet.config.schema import Schema
from fibinet.quality.day_profile import DayProfile, Novelty
from fibinet.quality.distributions import (
    MIN_ROW_COUNT,
    Histogram,
    compute_drift,
    compute_out_of_range_fraction,
    sum_histograms,
)
from fibinet.quality.measures.reference import Comparison, get_closest_ratio
from fibinet.quality.value_counts import NUMERIC_TYPES

_MIN_SWAP_DRIFT = 0.2
_MAX_FLAG_VALUE_COUNT = 3
_MIN_CONSTANT_FRACTION = 0.9


@dataclass
class FieldMeasures:
    """The measures of one field on one day.

    A change is relative to all reference days or to the previous day, whichever is closer.

    Attributes:
        day: The date, or in logs without a time the file's name.
        field: The field's name.
        missing_fraction: The fraction of rows without a value.
        empty_row_count: The day's row count if no row has a value, and else 0.
        distinct_count: For categories, the number of distinct values.
        minimum: For numbers, the lowest finite value.
        maximum: For numbers, the highest finite value.
        missing_increase: The change in `missing_fraction`.
        unseen_fraction: The fraction of values that the reference days lack.
        unseen_increase: `unseen_fraction` less its expected value.
        distinct_ratio: `distinct_count` relative to reference days of a similar volume.
        out_of_range_fraction: The fraction of numbers outside the range of the reference days.
        drift: The change of the distribution, from 0 to 1.
        swap_score: How much closer, from 0 to 1, this field and `swapped_with` each are to the
            other's reference distribution than to their own.
        swapped_with: The field with the highest `swap_score`.
    """

    day: str
    field: str
    missing_fraction: float
    empty_row_count: int
    distinct_count: int | None
    minimum: float | None
    maximum: float | None
    missing_increase: float | None = None
    unseen_fraction: float | None = None
    unseen_increase: float | None = None
    distinct_ratio: float | None = None
    out_of_range_fraction: float | None = None
    drift: float | None = None
    swap_score: float = 0.0
    swapped_with: str | None = None


def measure_fields(
    comparison: Comparison,
    novelties: Mapping[str, Novelty],
    successors: Sequence[DayProfile],
    schema: Schema,
) -> list[FieldMeasures]:
    """Measure each field on one day.

    Args:
        comparison: The day and its reference days.
        novelties: By field name.
        successors: For a day without reference days, the following days. Otherwise a swap on the
            first day would make every later day appear swapped.
        schema: Gives the fields.
    """
    profile, references = comparison.profile, comparison.references
    is_numeric = {
        name: column.value_type in NUMERIC_TYPES
        for name, column in schema.fields.items()
        if not column.from_time
    }
    measures = {name: _describe_field(name, comparison) for name in is_numeric}
    if min(profile.row_count, sum(day.row_count for day in references)) >= MIN_ROW_COUNT:
        for name, field_measures in measures.items():
            _compare_field(field_measures, comparison, novelties.get(name), is_numeric[name])
        shifted = {
            name: is_numeric[name]
            for name in is_numeric
            if (measures[name].drift or 0) > _MIN_SWAP_DRIFT
        }
        swaps = _score_swaps(profile, references, shifted)
    else:
        candidates = [_score_swaps(profile, [day], is_numeric) for day in successors]
        swaps = {
            pair: min(scores.get(pair, 0) for scores in candidates)
            for pair in (candidates[0] if len(candidates) > 1 else ())
        }
    for (name, other_name), score in swaps.items():
        if score > measures[name].swap_score:
            measures[name].swap_score, measures[name].swapped_with = score, other_name
    return list(measures.values())


def _describe_field(name: str, comparison: Comparison) -> FieldMeasures:
    field, row_count = comparison.profile.fields[name], comparison.profile.row_count
    is_empty = comparison.day.is_finished and field.missing_count == row_count
    return FieldMeasures(
        day=comparison.day.name,
        field=name,
        missing_fraction=field.missing_count / row_count,
        empty_row_count=row_count if is_empty else 0,
        distinct_count=field.distinct_count,
        minimum=field.minimum,
        maximum=field.maximum,
    )


def _compare_field(
    measures: FieldMeasures, comparison: Comparison, novelty: Novelty | None, is_numeric: bool
) -> None:
    """Fill in the attributes of `measures` that depend on the reference days."""
    name, profile, references = measures.field, comparison.profile, comparison.references
    histogram, baselines = profile.fields[name].histogram, (references, references[-1:])
    measures.missing_increase = measures.missing_fraction - max(
        sum(day.fields[name].missing_count for day in days) / sum(day.row_count for day in days)
        for days in baselines
    )
    histograms = [_sum_field_histograms(name, days) for days in baselines]
    drifts = [compute_drift(histogram, reference, is_numeric) for reference in histograms]
    measures.drift = min((drift for drift in drifts if drift is not None), default=None)
    if is_numeric:
        measures.out_of_range_fraction = compute_out_of_range_fraction(histogram, histograms[0])
    if novelty:
        measures.unseen_fraction = novelty.fraction
        measures.unseen_increase = novelty.fraction - novelty.expected_fraction
    distinct_counts = [
        distinct_count
        for day in references
        if (distinct_count := day.fields[name].distinct_count)
        and 0.67 < day.row_count / profile.row_count < 1.5
    ]
    if measures.distinct_count and distinct_counts:
        usual_counts = [median(distinct_counts), distinct_counts[-1]]
        measures.distinct_ratio = get_closest_ratio(measures.distinct_count, usual_counts)


def _sum_field_histograms(name: str, profiles: Sequence[DayProfile]) -> Histogram:
    return sum_histograms(profile.fields[name].histogram for profile in profiles)


def _score_swaps(
    profile: DayProfile, references: Sequence[DayProfile], is_numeric: Mapping[str, bool]
) -> dict[tuple[str, str], float]:
    """Return the swap score of each pair of shifted fields among the keys of `is_numeric`."""
    histograms = {name: _sum_field_histograms(name, references) for name in is_numeric}

    def compare(name: str, reference_name: str) -> float | None:
        histogram = profile.fields[name].histogram
        return compute_drift(histogram, histograms[reference_name], is_numeric[name])

    drifts = {name: compare(name, name) or 0 for name in is_numeric}
    shifted_names = [name for name, drift in drifts.items() if drift > _MIN_SWAP_DRIFT]
    return {
        (first, second): min(
            1 - (compare(name, other_name) or 0) / drifts[name]
            for name, other_name in ((first, second), (second, first))
        )
        for first, second in combinations(shifted_names, 2)
        if is_numeric[first] == is_numeric[second]
        and not _are_experiment_flags(histograms[first], histograms[second])
    }


def _are_experiment_flags(first: Histogram, second: Histogram) -> bool:
    """Return whether one experiment ending while another starts would look like a swap.

    That holds if the fields have a value in common, and either one was nearly constant or both
    have very few values.
    """
    is_constant = any(
        max(histogram.values()) >= _MIN_CONSTANT_FRACTION * sum(histogram.values())
        for histogram in (first, second)
    )
    has_few_values = max(len(first), len(second)) <= _MAX_FLAG_VALUE_COUNT
    return bool(first.keys() & second.keys()) and (is_constant or has_few_values)
