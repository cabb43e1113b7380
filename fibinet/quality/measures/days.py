"""The tables of the suites `days`, with one row for each day, and `logs`, with one row."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import pairwise
from math import prod
from statistics import median

from fibinet.quality.day_profile import DayProfile
from fibinet.quality.distributions import sum_histograms
from fibinet.quality.measures.reference import REFERENCE_DAY_COUNT, Comparison, get_closest_ratio

_MIN_CLICK_COUNT = 50
_MIN_BUSY_HOUR_ROW_COUNT = 10
_DEFAULT_COARSE_DUPLICATE_FRACTION = 0.3
"""Without reference days or precise times, this fraction may be the same user's repeat views."""


@dataclass(frozen=True)
class LogMeasures:
    """The totals of the rows that are not quarantined."""

    row_count: int
    click_count: int | None
    non_click_count: int | None


@dataclass(frozen=True)
class DayMeasures:
    """The measures of one day.

    A ratio is relative to the closest of three baselines: all reference days, the previous day
    and, for the volume, the day a week earlier. A lasting change therefore warns once.

    Attributes:
        day: The date, or in logs without a time the file's name.
        row_count: The number of rows, or for rows of counts of their impressions.
        click_count: The number of clicks.
        click_rate: `click_count / row_count`, or with sample weights the weighted rate.
        missing_click_count: On a day without clicks, how many the reference days predict.
        missing_non_click_count: The same for a day without non-clicks.
        volume_ratio: `row_count`, or the total sample weight, relative to its baseline.
        click_rate_ratio: `click_rate` relative to its baseline.
        missing_day_count: The number of days without logs directly before this day.
        missing_hour_count: The number of empty hours in which at least 10 rows were expected.
        excess_duplicate_fraction: The fraction of duplicate rows, less the fraction that the
            reference days have or that chance explains.
    """

    day: str
    row_count: int
    click_count: int
    click_rate: float
    missing_click_count: float
    missing_non_click_count: float
    volume_ratio: float | None
    click_rate_ratio: float | None
    missing_day_count: int | None
    missing_hour_count: int
    excess_duplicate_fraction: float | None


def measure_logs(profiles: Sequence[DayProfile]) -> LogMeasures:
    """Add up the rows and clicks of `profiles`."""
    row_count = sum(profile.row_count for profile in profiles)
    click_count = sum(profile.click_count for profile in profiles)
    if not row_count:
        return LogMeasures(0, None, None)
    return LogMeasures(row_count, click_count, row_count - click_count)


def measure_days(comparisons: Sequence[Comparison], dates: Collection[str]) -> list[DayMeasures]:
    """Measure each day.

    Args:
        comparisons: Each day with its reference days.
        dates: All days that have logs, quarantined or not. Empty for logs without a time.
    """
    profiles = [comparison.profile for comparison in comparisons]
    two_class_profiles = [day for day in profiles if 0 < day.click_count < day.row_count]
    default_rate = _compute_click_rate(two_class_profiles or profiles)
    ordinals = sorted(date.fromisoformat(day).toordinal() for day in dates)
    gaps = {
        str(date.fromordinal(ordinal)): ordinal - previous - 1
        for previous, ordinal in pairwise(ordinals)
    }
    return [
        _measure_day(comparison, default_rate, gaps.get(comparison.day.name), bool(dates))
        for comparison in comparisons
    ]


def _measure_day(
    comparison: Comparison, default_rate: float, missing_day_count: int | None, is_dated: bool
) -> DayMeasures:
    day, profile, references = comparison.day, comparison.profile, comparison.references
    row_count, click_count = profile.row_count, profile.click_count
    has_rate = sum(reference.click_count for reference in references) >= _MIN_CLICK_COUNT
    rate = _compute_click_rate(references) if has_rate else default_rate

    click_rate = _compute_weighted_click_rate([profile])
    volume_ratio = click_rate_ratio = None
    if references and is_dated:
        volumes = [reference.row_weight for reference in references]
        baselines = [median(volumes), volumes[-1]]
        if len(volumes) == REFERENCE_DAY_COUNT:
            baselines.append(volumes[0])
        volume_ratio = get_closest_ratio(profile.row_weight, baselines)
    if has_rate and day.has_final_labels and row_count * rate >= _MIN_CLICK_COUNT:
        rates = map(_compute_weighted_click_rate, (references, references[-1:]))
        click_rate_ratio = get_closest_ratio(click_rate, rates)
    return DayMeasures(
        day=day.name,
        row_count=row_count,
        click_count=click_count,
        click_rate=click_rate,
        missing_click_count=row_count * rate if day.has_final_labels and not click_count else 0.0,
        missing_non_click_count=row_count * (1 - rate) if click_count == row_count else 0.0,
        volume_ratio=volume_ratio,
        click_rate_ratio=click_rate_ratio,
        missing_day_count=missing_day_count,
        missing_hour_count=_count_missing_hours(profile, references),
        excess_duplicate_fraction=_compute_excess_duplicates(comparison),
    )


def _compute_click_rate(profiles: Sequence[DayProfile]) -> float:
    row_count = sum(profile.row_count for profile in profiles)
    return sum(profile.click_count for profile in profiles) / max(1, row_count)


def _compute_weighted_click_rate(profiles: Sequence[DayProfile]) -> float:
    return sum(day.click_weight for day in profiles) / sum(day.row_weight for day in profiles)


def _count_missing_hours(profile: DayProfile, references: Sequence[DayProfile]) -> int:
    hourly_counts = sum_histograms(reference.hourly_row_counts for reference in references)
    scale = profile.row_count / max(1, sum(hourly_counts.values()))
    return sum(
        count * scale >= _MIN_BUSY_HOUR_ROW_COUNT and hour not in profile.hourly_row_counts
        for hour, count in hourly_counts.items()
    )


def _compute_excess_duplicates(comparison: Comparison) -> float | None:
    if not comparison.day.is_finished:
        return None
    profile = comparison.profile
    # The expected number of other rows that equal a row, if the fields were independent.
    collision_probability = prod(field.collision_probability for field in profile.fields.values())
    chance_fraction = profile.row_count * collision_probability / profile.distinct_time_count
    if profile.has_counts:  # Aggregation has merged the rows that are equal by chance.
        chance_fraction = 0
    fractions = [day.duplicate_count / day.row_count for day in comparison.references]
    if not fractions and profile.distinct_time_count < profile.row_count / 10:
        fractions = [_DEFAULT_COARSE_DUPLICATE_FRACTION]
    return max(
        0.0, profile.duplicate_count / profile.row_count - max([chance_fraction, *fractions])
    )
