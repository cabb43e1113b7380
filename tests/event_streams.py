"""Simulates impressions and clicks as separate events."""

import numpy as np
import polars as pl
import support

MINUTE_MS = 60_000
_UNLABELLED_SCHEMA = {key: value for key, value in support.FLAT_SCHEMA.items() if key != "label"}


def create_schema(**changes):
    """Return a schema whose clicks are under clicks/, with `changes` to its `events`."""
    events = {"click_files": "clicks/*", "keys": ["request"], "window": "2h"}
    return _UNLABELLED_SCHEMA | {"events": events | changes}


SEPARATE_SCHEMA = create_schema()
STREAM_SCHEMA = create_schema(
    click_files=None, type_column="type", impression="impression", click="click"
)


def simulate_streams(day_count, row_count=1500):
    """Return labelled rows, their impressions, and their clicks, which take up to 50 minutes."""
    days = (support.simulate_flat_day(day, row_count) for day in range(day_count))
    labelled = pl.concat(days).with_row_index("request")
    clicks = labelled.filter(click=1).select("ts", "request")
    delays = np.random.default_rng(0).integers(50 * MINUTE_MS, size=len(clicks))
    return labelled, labelled.drop("click"), clicks.with_columns(pl.col("ts") + delays).sort("ts")


def merge_streams(**streams):
    """Return one stream in time order, whose column `type` has the name of each row's argument."""
    frames = (rows.with_columns(type=pl.lit(name)) for name, rows in streams.items())
    return pl.concat(frames, how="diagonal_relaxed").sort("ts", maintain_order=True)


def split_by_day(impressions, clicks):
    """Return the frames of `impressions/2025-03-01.csv`, `clicks/2025-03-01.csv` and so on."""
    return {
        f"{directory}/{day}.csv": day_rows
        for directory, rows in {"impressions": impressions, "clicks": clicks}.items()
        for (day,), day_rows in rows.group_by(pl.from_epoch("ts", "ms").dt.date())
    }
