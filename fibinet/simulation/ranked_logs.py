"""Logs of a simulated production ranker, in which an ad's position depends on its relevance."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl

from fibinet.config.params import SimulationConfig
from fibinet.metrics import Array, sigmoid
from fibinet.simulation.demo import FIRST_DAY

RELEVANCE = "relevance"
"""The column with the click probability that an ad would have in the first position."""

_SEGMENT_COUNT, _CATEGORY_COUNT, _SITE_COUNT = 8, 12, 10


@dataclass(frozen=True)
class RankedLogSimulator:
    """Each request shows `list_length` random ads, in the order of a production score.

    Attributes:
        simulation: The numbers of users, ads and rows, and the seed.
        bias: Whether position k divides the click probability by k, or its odds.
        ranker_error: The standard deviation of the production score's error, in logits, that is
            the same in every request for an ad, as a bid's would be.
        ranker_noise: The same for the error that is drawn anew for each impression.
        list_length: The number of ads in a request.
    """

    simulation: SimulationConfig
    bias: Literal["multiplicative", "additive"] = "multiplicative"
    ranker_error: float = 0.7
    ranker_noise: float = 0.5
    list_length: int = 8

    def simulate_day(self, day: int) -> pl.DataFrame:
        """Return the impressions of the day with this index, by request and then by position."""
        rng, effects = np.random.default_rng([self.simulation.seed, 1, day]), self._effects
        request_count = self.simulation.rows_per_day // self.list_length
        shape = request_count, self.list_length
        users = (self.simulation.users * rng.random((request_count, 1)) ** 2).astype(int)
        sites = rng.integers(_SITE_COUNT, size=(request_count, 1))
        ads = (self.simulation.ads * rng.random(shape) ** 1.5).astype(int)
        segments, categories = users % _SEGMENT_COUNT, ads % _CATEGORY_COUNT
        logits = -1.2 + effects["user"][users] + effects["site"][sites] + effects["ad"][ads]
        logits += effects["segment_category"][segments, categories]
        scores = logits + self.ranker_error * effects["ranker_error"][ads]
        scores += rng.normal(0, self.ranker_noise, shape)
        positions = 1 + (-scores).argsort(1).argsort(1)
        if self.bias == "multiplicative":
            probabilities = sigmoid(logits) / positions
        else:
            probabilities = sigmoid(logits - np.log(positions))
        seconds = np.sort(rng.integers(86_400, size=request_count))[:, None]
        columns = {
            "time": np.datetime64(FIRST_DAY + timedelta(day), "ms") + 1000 * seconds,
            "request_id": day * request_count + np.arange(request_count)[:, None],
            "user_id": users,
            "segment": segments,
            "site": sites,
            "ad_id": ads,
            "category": categories,
            "position": positions,
            "production_score": sigmoid(scores),
            "click": (rng.random(shape) < probabilities).astype(np.int8),
            RELEVANCE: sigmoid(logits),
        }
        rows = pl.DataFrame(
            {name: np.broadcast_to(v, shape).ravel() for name, v in columns.items()}
        )
        return rows.sort("request_id", "position")

    @cached_property
    def _effects(self) -> dict[str, Array]:
        rng = np.random.default_rng([self.simulation.seed, 0])
        return {
            "user": rng.normal(0, 0.4, self.simulation.users),
            "site": rng.normal(0, 0.3, _SITE_COUNT),
            "ad": rng.normal(0, 0.5, self.simulation.ads),
            "segment_category": rng.normal(0, 0.5, (_SEGMENT_COUNT, _CATEGORY_COUNT)),
            "ranker_error": rng.normal(0, 1, self.simulation.ads),
        }
