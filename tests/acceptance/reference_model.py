"""A plain in-memory model of what a project should store, and of the features that follow from it.

It shares no code with fibinet. Times are in UTC, and the nightly run is at 03:00.
"""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache
from typing import NamedTuple

SCHEDULE_OFFSET = timedelta(hours=3)
SMOOTHING = 10


class Impression(NamedTuple):
    ts: datetime
    user: str
    ad: str
    site: str
    device: str


@dataclass
class ReferenceModel:
    logged_until: datetime
    """The logs are complete before this instant."""
    row_counts: Counter = field(default_factory=Counter)
    """How many times each impression really occurred."""
    labels: dict = field(default_factory=dict)
    """Each impression's most recently delivered label."""
    category_snapshots: list = field(default_factory=list)
    """(first day, {ad: category}) for each delivery of the side table, oldest first."""

    def list_rows(self, before_day=None):
        """Return each stored row as (impression, label)."""
        return [
            (impression, self.labels[impression])
            for impression in self.row_counts.elements()
            if before_day is None or impression.ts.date() < before_day
        ]

    def compute_features(self, impressions):
        """Return the features that a server has at each impression's time, as dictionaries."""
        compute_history = cache(self._compute_history)
        features = []
        for impression in impressions:
            refresh_day = (impression.ts - SCHEDULE_OFFSET).date()
            row = {"category": self._get_category(impression.ad, refresh_day)}
            for key in ("ad", "user"):
                history = compute_history(key, refresh_day)
                count, click_rate = history.get(getattr(impression, key), (None, None))
                row |= {f"{key}_impressions": count, f"{key}_click_rate": click_rate}
            features.append(row)
        return features

    def _get_category(self, ad, refresh_day):
        category = None
        for index, (first_day, categories) in enumerate(self.category_snapshots):
            if index == 0 or first_day <= refresh_day:
                category = categories.get(ad, category)
        return category

    def _compute_history(self, key, refresh_day):
        """Return each value's count and smoothed click rate, from the days before `refresh_day`."""
        rows = self.list_rows(before_day=refresh_day)

        @cache
        def compute_prior(last_day):
            labels = [label for impression, label in rows if impression.ts.date() <= last_day]
            return sum(labels) / len(labels)

        history = {}
        for value in {getattr(impression, key) for impression, _ in rows}:
            key_rows = [row for row in rows if getattr(row[0], key) == value]
            prior = compute_prior(max(impression.ts.date() for impression, _ in key_rows))
            click_count = sum(label for _, label in key_rows)
            click_rate = (click_count + SMOOTHING * prior) / (len(key_rows) + SMOOTHING)
            history[value] = len(key_rows), click_rate
        return history
