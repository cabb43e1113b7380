"""Ingests simulated impressions with their clicks, and the same rows ready labelled.

    python benchmarks/attribution.py DIR --rows 1000000 10000000

Each size has three projects over ten days of the demo's logs: with a label column, with separate
click files, and with one stream that has a type column. Clicks come up to an hour late, and 2% of
them come twice. The time is the median of `--repeats` runs of `fibinet ingest` from empty
partitions, and includes the start of the process.
"""

import argparse
import os
import shutil
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl
from processes import create_simulated_project, measure_command

from fibinet.config.loading import edit_yaml
from fibinet.ingestion.partitions import Partitions
from fibinet.project import Project
from fibinet.simulation.demo import write_simulated_logs

_DAY_COUNT = 10
_KEY = "impression_id"
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
_EVENT_SETTINGS: dict[str, dict[str, str]] = {
    "labelled": {},
    "click files": {"click_files": "events/*"},
    "one stream": {"type_column": "event_type", "impression": "impression", "click": "click"},
}


def create_projects(directory: Path, row_count: int, memory_gb: float) -> dict[str, Project]:
    """Write the same logs in each layout, and collect them."""
    simulation = {"days": _DAY_COUNT, "rows_per_day": row_count // _DAY_COUNT, "users": 100_000}
    projects = {
        layout: create_simulated_project(
            directory / layout.replace(" ", "_"), ["lr"], memory_gb, **simulation
        )
        for layout in _EVENT_SETTINGS
    }
    params, source_directory = projects["labelled"].params, directory / "source"
    assert params.logs.simulate
    assert params.schema.time
    write_simulated_logs(source_directory, params.logs.simulate)
    for path in sorted(source_directory.glob("*.csv")):
        if params.schema.find_table(path.name):
            continue
        rows = pl.read_csv(path, infer_schema=False)
        layouts = _create_layouts(rows, path.name, params.schema.label, params.schema.time.column)
        for layout, files in layouts.items():
            for name, frame in files.items():
                output_path = projects[layout].data_directory / name
                output_path.parent.mkdir(parents=True, exist_ok=True)
                frame.write_csv(output_path)
    shutil.rmtree(source_directory)
    for layout, project in projects.items():
        with edit_yaml(project.params_path) as document:
            document["logs"] = {}
            document["schema"].update(tables={}, history={})
            if settings := _EVENT_SETTINGS[layout]:
                document["schema"]["events"] = {"keys": [_KEY], "window": "2h", **settings}
        measure_command(project, "fibinet", "collect")
    return projects


def _create_layouts(
    rows: pl.DataFrame, name: str, label: str, time_column: str
) -> dict[str, dict[str, pl.DataFrame]]:
    """Return the files that one day's labelled rows become in each layout."""
    ids = pl.Series([name] * len(rows)).hash() + pl.int_range(
        len(rows), dtype=pl.UInt64, eager=True
    )
    rows = rows.with_columns(ids.hash().cast(pl.String).alias(_KEY))
    clicks = rows.filter(pl.col(label) == "1").select(time_column, _KEY)
    delays = pl.Series(np.random.default_rng(0).integers(3600, size=len(clicks)))
    click_times = pl.col(time_column).str.to_datetime(_TIME_FORMAT) + pl.duration(
        seconds=pl.lit(delays)
    )
    clicks = clicks.with_columns(click_times.dt.strftime(_TIME_FORMAT))
    clicks, impressions = pl.concat([clicks, clicks[::50]]).sort(time_column), rows.drop(label)
    streams = {"impression": impressions, "click": clicks}
    typed = (frame.with_columns(event_type=pl.lit(kind)) for kind, frame in streams.items())
    return {
        "labelled": {name: rows},
        "click files": {name: impressions, f"events/{name}": clicks},
        "one stream": {name: pl.concat(typed, how="diagonal").sort(time_column)},
    }


def measure_ingest(project: Project) -> tuple[float, float, float]:
    """Return the wall-clock seconds, the CPU seconds and the peak gigabytes of a first ingest."""
    shutil.rmtree(project.partitions_directory, ignore_errors=True)
    before = os.times()
    seconds, gigabytes = measure_command(project, "fibinet", "ingest")
    after = os.times()
    cpu_seconds = after.children_user + after.children_system
    return seconds, cpu_seconds - before.children_user - before.children_system, gigabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory-gb", type=float, default=4)
    options = parser.parse_args()
    if options.directory.exists():
        parser.error(f"{options.directory} exists already.")
    print("| Impressions | Clicks | Layout | Time | To labelled | To first size | CPU | Memory |")
    first_seconds: dict[str, float] = {}
    for row_count in options.rows:
        projects = create_projects(options.directory / str(row_count), row_count, options.memory_gb)
        # The layouts take turns, so that a change in the machine's load affects them equally.
        rounds = [list(map(measure_ingest, projects.values())) for _ in range(options.repeats)]
        counts = {
            Partitions.open(p.partitions_directory).count_impressions() for p in projects.values()
        }
        if len(counts) > 1:
            raise SystemExit(f"The layouts gave different counts of rows and clicks: {counts}")
        impression_count, click_count = counts.pop()
        labelled_seconds = median(usages[0][0] for usages in rounds)
        for layout, usages in zip(projects, zip(*rounds, strict=True), strict=True):
            times, cpu_times, gigabytes = zip(*usages, strict=True)
            seconds = median(times)
            print(
                f"| {impression_count:,} | {click_count:,} | {layout} | {seconds:.1f} s "
                f"| {seconds / labelled_seconds:.2f} "
                f"| {seconds / first_seconds.setdefault(layout, seconds):.1f} "
                f"| {median(cpu_times):.1f} s | {max(gigabytes):.2f} GB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
