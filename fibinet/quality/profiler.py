"""Provides the statistics of each day, and computes only those that the cache lacks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import call
from pathlib import Path

from fibinet.config.schema import Schema
from fibinet.console import track_progress
from fibinet.parallel import map_jobs
from fibinet.quality import day_profile
from fibinet.quality.cache import ResultCache, read_result, write_result
from fibinet.quality.day_profile import DayProfile, Novelty
from fibinet.quality.days import Day
from fibinet.resources import Resources


class Profiler:
    """The value counts and profiles of `days`. Creating it computes the missing ones."""

    def __init__(
        self, days: Sequence[Day], schema: Schema, cache: ResultCache, resources: Resources
    ) -> None:
        self.schema, self.cache, self.resources = schema, cache, resources
        self._counts_paths = {day.name: self.cache.get_path(day.key, "parquet") for day in days}
        profile_paths = {day.name: self.cache.get_path(day.key) for day in days}
        counting_jobs, profiling_jobs = {}, {}
        for day in days:
            counts_path, profile_path = self._counts_paths[day.name], profile_paths[day.name]
            compute = partial(day_profile.compute_profile, day, schema, counts_path, resources)
            counting_jobs[counts_path] = partial(
                day_profile.write_value_counts, day, schema, counts_path, resources
            )
            profiling_jobs[profile_path] = partial(write_result, profile_path, DayProfile, compute)
        self._run_missing_jobs("Counting", counting_jobs)
        self._run_missing_jobs("Profiling", profiling_jobs)
        self._profiles = {
            name: read_result(path, DayProfile) for name, path in profile_paths.items()
        }

    def get_profile(self, day: Day) -> DayProfile:
        """Return the profile of `day`."""
        return self._profiles[day.name]

    def list_counts_paths(self, days: Sequence[Day]) -> list[Path]:
        """Return the Parquet files that hold the value counts of `days`."""
        return [self._counts_paths[day.name] for day in days]

    def get_novelties(
        self, comparisons: Sequence[tuple[Day, Sequence[Day]]]
    ) -> dict[str, dict[str, Novelty]]:
        """Return the novelty by day name and field name, given each day's reference days."""
        result_type, jobs, result_paths = dict[str, Novelty], {}, {}
        for day, reference_days in comparisons:
            counts_path, *reference_paths = paths = self.list_counts_paths([day, *reference_days])
            compute = partial(
                day_profile.compute_novelty,
                self.schema,
                counts_path,
                reference_paths,
                self.resources,
            )
            path = self.cache.get_path(["novelty", *(path.stem for path in paths)])
            jobs[path] = partial(write_result, path, result_type, compute)
            result_paths[day.name] = path
        self._run_missing_jobs("Comparing", jobs)
        return {name: read_result(path, result_type) for name, path in result_paths.items()}

    def get_coverage(self, day: Day, key: str, table_parts: Sequence[Path]) -> float | None:
        """Return the fraction of the day's values of `key` that the table has, if there are any."""
        counts_path = self._counts_paths[day.name]
        keyed_count, covered_count = self.cache.get_or_compute(
            ["coverage", day.key, key, *(part.stem for part in table_parts)],
            list[int],
            partial(
                day_profile.compute_coverage,
                self.schema,
                key,
                counts_path,
                table_parts,
                self.resources,
            ),
        )
        return covered_count / keyed_count if keyed_count else None

    def _run_missing_jobs(self, description: str, jobs: Mapping[Path, Callable[[], None]]) -> None:
        missing_jobs = [job for path, job in jobs.items() if not path.exists()]
        results = map_jobs(call, missing_jobs, self.resources, thread_count=1)
        list(track_progress(results, description, "days", total=len(missing_jobs)))
