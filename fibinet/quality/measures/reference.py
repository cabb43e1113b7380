"""Selects the reference days that a day is compared with."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from fibinet.quality.day_profile import DayProfile
from fibinet.quality.days import Day
from fibinet.quality.profiler import Profiler

REFERENCE_DAY_COUNT = 7
_MIN_FIRST_DAY_FRACTION = 0.1
_MIN_FIRST_DAY_HOUR_FRACTION = 0.75


@dataclass(frozen=True)
class Comparison:
    """A day and its reference days, oldest first, with their profiles."""

    day: Day
    profile: DayProfile
    reference_days: tuple[Day, ...]
    references: tuple[DayProfile, ...]


def list_comparisons(
    days: Sequence[Day], quarantined_names: Collection[str], profiler: Profiler
) -> list[Comparison]:
    """Pair each day with up to `REFERENCE_DAY_COUNT` earlier days that are not quarantined.

    An unfinished day is not representative of a whole day. It has no reference days, and the
    partial days with which the logs start are not reference days.
    """
    partial_count = count_partial_days(days, profiler)
    comparisons, valid_days = [], list[Day]()
    for index, day in enumerate(days):
        reference_days = tuple(valid_days[-REFERENCE_DAY_COUNT:]) if day.is_finished else ()
        references = tuple(map(profiler.get_profile, reference_days))
        comparisons.append(Comparison(day, profiler.get_profile(day), reference_days, references))
        if index >= partial_count and day.name not in quarantined_names:
            valid_days.append(day)
    return comparisons


def count_partial_days(days: Sequence[Day], profiler: Profiler) -> int:
    """Return how many of the first days hold only a few late rows, or start late in the day."""
    profiles = [profiler.get_profile(day) for day in days[:REFERENCE_DAY_COUNT]]
    for index, profile in enumerate(profiles[:-1]):
        successors = profiles[index + 1 : index + 3]
        row_count = max(successor.row_count for successor in successors)
        hour_count = len(successors[0].hourly_row_counts)
        if (
            profile.row_count >= _MIN_FIRST_DAY_FRACTION * row_count
            and len(profile.hourly_row_counts) >= _MIN_FIRST_DAY_HOUR_FRACTION * hour_count
        ):
            return index
    return max(0, len(profiles) - 1)


def get_closest_ratio(value: float, baselines: Iterable[float]) -> float | None:
    """Return the ratio of `value` to whichever positive baseline is closest to it."""
    ratios = [value / baseline for baseline in baselines if baseline > 0]
    return min(ratios, key=lambda ratio: max(ratio, 1 / max(ratio, 1e-9)), default=None)
