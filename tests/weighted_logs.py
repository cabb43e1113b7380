"""Simulated logs with sample weights, or with counts."""

import numpy as np
import polars as pl

FIELDS = {"user": "categorical", "ad": "categorical", "site": "categorical"}
PLAIN_SCHEMA = {"label": "click", "time": "at", "fields": FIELDS}
WEIGHT_SCHEMA = PLAIN_SCHEMA | {"weight": "weight"}
COUNT_SCHEMA = PLAIN_SCHEMA | {"impressions": "views"}


def simulate_day(day, row_count=4000, user_count=20, ad_count=10, seed=0):
    """Return single impressions with dates as times. About 8% are clicks."""
    effects, rng = np.random.default_rng(0), np.random.default_rng([1, seed, day])
    users, ads, sites = rng.integers([[user_count], [ad_count], [3]], size=(3, row_count))
    logits = effects.normal(0, 0.5, user_count)[users] + effects.normal(0, 0.7, ad_count)[ads]
    clicks = rng.random(row_count) < 1 / (1 + np.exp(2.7 - logits))
    columns = {"user": users, "ad": ads, "site": sites, "click": clicks.astype(int)}
    return pl.DataFrame(columns).with_columns(at=pl.date(2025, 3, 1 + day))


def aggregate_rows(rows):
    keys = "at", *FIELDS
    return rows.group_by(keys).agg(pl.col("click").sum(), views=pl.len().cast(int)).sort(keys)


def sample_non_clicks(rows, fraction, seed=0):
    """Keep all clicks and `fraction`, a number or an expression, of the other rows."""
    probability = pl.when(pl.col("click") == 1).then(1.0).otherwise(fraction)
    draws = pl.Series(np.random.default_rng(seed).random(len(rows)))
    return rows.with_columns(weight=1 / probability).filter(probability > draws)


def name_files(frames):
    return {f"day{day}.csv": rows for day, rows in enumerate(frames)}
