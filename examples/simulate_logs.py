"""Writes simulated ad logs for the tutorial: a CSV file for each day, and a table of the ads.

python examples/simulate_logs.py DIRECTORY [--days 7]
"""

import argparse
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl

FIRST_DAY = date(2025, 3, 1)
ROWS_PER_DAY, USER_COUNT, AD_COUNT = 4000, 300, 80
CATEGORIES, SITES = ["books", "games", "shoes", "travel"], ["home", "news", "search"]


def simulate_day(day_index: int) -> pl.DataFrame:
    """Return one day's impressions. Each user prefers one category of ads."""
    ad_effects = np.random.default_rng(0).normal(0, 0.5, AD_COUNT)
    rng = np.random.default_rng([1, day_index])
    users, ads = rng.integers([[USER_COUNT], [AD_COUNT]], size=(2, ROWS_PER_DAY))
    is_preferred = users % len(CATEGORIES) == ads % len(CATEGORIES)
    logits = -2 + ad_effects[ads] + 1.5 * is_preferred
    seconds = np.sort(rng.integers(86_400, size=ROWS_PER_DAY))
    start = np.datetime64(FIRST_DAY + timedelta(day_index), "ms")
    return pl.DataFrame(
        {
            "ts": start + seconds * 1000,
            "user_id": [f"u{user}" for user in users],
            "ad_id": [f"a{ad}" for ad in ads],
            "site": rng.choice(SITES, ROWS_PER_DAY),
            "click": rng.binomial(1, 1 / (1 + np.exp(-logits))),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--days", type=int, default=7)
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    for day_index in range(options.days):
        path = options.directory / f"clicks_{FIRST_DAY + timedelta(day_index)}.csv"
        simulate_day(day_index).write_csv(path, datetime_format="%Y-%m-%d %H:%M:%S")
    ads = [(f"a{ad}", CATEGORIES[ad % len(CATEGORIES)]) for ad in range(AD_COUNT)]
    pl.DataFrame(ads, ["ad_id", "category"], orient="row").write_csv(options.directory / "ads.csv")


if __name__ == "__main__":
    main()
