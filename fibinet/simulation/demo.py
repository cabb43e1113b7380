"""The demo's click logs. They are simulated, so each row's true click probability is known."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fibinet.config.params import SimulationConfig
from fibinet.console import track_progress
from fibinet.filesystem import read_json, replace_atomically, write_json
from fibinet.metrics import convert_to_logits, sigmoid
from fibinet.simulation.criteo import simulate_criteo_day

FIRST_DAY = date(2025, 3, 1)
TRUE_PROBABILITY = "true_probability"

_DEVICES = np.array(["phone", "desktop", "tablet", "tv"])
_AGES = np.array(["18-24", "25-34", "35-44", "45-54", "55-64", "65+"])
_SEGMENT_COUNT, _CATEGORY_COUNT, _SITE_COUNT, _TOPIC_COUNT, _RANK = 8, 12, 30, 20, 3
_POSITION_COUNT, _POSITION_POWER, _POSITION_SLOPE = 5, 1.3, 0.2
_CHUNK_ROW_COUNT = 1_000_000
_RECORD_NAME = ".simulated.json"


def write_simulated_logs(directory: Path, simulation: SimulationConfig) -> set[str]:
    """Write a log file for each day, and any side tables, unless these settings already did.

    Returns:
        The names of the files that were written or deleted.
    """
    record = _read_record(directory)
    if record["settings"] == asdict(simulation):
        return set()
    files, is_demo = _simulate_files(simulation), simulation.format == "demo"
    with track_progress(None, "Simulating", "rows", unit_scale=True) as bar:
        for name, frames in files.items():
            with replace_atomically(directory / name) as temp_path, temp_path.open("wb") as file:
                for index, frame in enumerate(frames):
                    frame.write_csv(
                        file,
                        include_header=is_demo and index == 0,
                        separator="," if is_demo else "\t",
                        datetime_format="%FT%TZ",
                    )
                    bar.update(len(frame))
    for name in record["files"].keys() - files.keys():
        (directory / name).unlink(missing_ok=True)
    checksums = {name: _compute_checksum(directory / name) if is_demo else None for name in files}
    write_json(directory / _RECORD_NAME, {"settings": asdict(simulation), "files": checksums})
    return {*files, *record["files"]}


def list_simulated_files(directory: Path) -> set[str]:
    """Return the names of the files that the simulator last wrote to `directory`."""
    return set(_read_record(directory)["files"])


def is_simulated(directory: Path, name: str) -> bool:
    """Return whether a file has true probabilities, and is still as the simulator wrote it."""
    checksum, path = _read_record(directory)["files"].get(name), directory / name
    return checksum is not None and path.exists() and checksum == _compute_checksum(path)


def read_true_probabilities(path: Path, knows_position: bool) -> pl.Series:
    """Return each row's click probability: at its own position, or averaged over all positions."""
    rows = pl.read_csv(path, columns=["position", TRUE_PROBABILITY], glob=False)
    if knows_position:
        return rows[TRUE_PROBABILITY]
    # The position is independent of everything else, and is a term of the logit.
    frequencies = np.diff(np.linspace(0, 1, _POSITION_COUNT + 1) ** (1 / _POSITION_POWER))
    logits = convert_to_logits(rows[TRUE_PROBABILITY].to_numpy())
    offsets = rows["position"].to_numpy()[:, None] - np.arange(1, _POSITION_COUNT + 1)
    probabilities = sigmoid(logits[:, None] + _POSITION_SLOPE * offsets) @ frequencies
    return pl.Series(TRUE_PROBABILITY, probabilities)


def _read_record(directory: Path) -> Any:
    path = directory / _RECORD_NAME
    return read_json(path) if path.exists() else {"settings": None, "files": {}}


def _simulate_files(simulation: SimulationConfig) -> dict[str, Iterable[pl.DataFrame]]:
    days = range(simulation.days)
    if simulation.format == "criteo":
        return {f"day_{day}.tsv": simulate_criteo_day(simulation, day) for day in days}
    simulator = ClickSimulator(simulation)
    logs = {f"clicks_{FIRST_DAY + timedelta(day)}.csv": simulator.simulate_day(day) for day in days}
    return {
        "users.csv": [simulator.create_user_table()],
        "ads.csv": [simulator.create_ad_table()],
        **logs,
    }


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class ClickSimulator:
    """Users, ads and sites, with main effects and pairwise effects on the click logit."""

    def __init__(self, simulation: SimulationConfig) -> None:
        self.simulation = simulation
        rng = np.random.default_rng([simulation.seed, 0])
        user_count, ad_count = simulation.users, simulation.ads

        def draw_pair_effects(row_count: int, column_count: int, std: float) -> NDArray[np.float64]:
            left, right = (
                rng.normal(size=(row_count, 1, _RANK)),
                rng.normal(size=(column_count, _RANK)),
            )
            products = ((left - left.mean(0)) * (right - right.mean(0))).sum(2)
            return std * products / products.std()

        self.segment, self.age = (
            rng.integers(_SEGMENT_COUNT, size=user_count),
            rng.integers(6, size=user_count),
        )
        self.category = rng.integers(_CATEGORY_COUNT, size=ad_count)
        self.topics = rng.integers(_TOPIC_COUNT, size=(ad_count, 2))
        self.price = np.round(np.exp(rng.normal(3, 0.8, ad_count)), 2)
        self.user_effect, self.ad_effect = (
            rng.normal(0, 0.4, user_count),
            rng.normal(0, 0.3, ad_count),
        )
        self.site_effect = rng.normal(0, 0.3, _SITE_COUNT)
        self.topic_effect = rng.normal(0, 0.3, _TOPIC_COUNT)
        self.segment_category = draw_pair_effects(_SEGMENT_COUNT, _CATEGORY_COUNT, 0.8)
        self.site_device = draw_pair_effects(_SITE_COUNT, len(_DEVICES), 0.5)
        self.age_price = np.linspace(-0.6, 0.6, len(_AGES))
        self.category_trend = rng.normal(0, 0.03, _CATEGORY_COUNT)

    def create_user_table(self) -> pl.DataFrame:
        """Return the side table of users."""
        ids = np.arange(self.simulation.users)
        return pl.DataFrame({"user_id": ids, "segment": self.segment, "age": _AGES[self.age]})

    def create_ad_table(self) -> pl.DataFrame:
        """Return the side table of ads."""
        return pl.DataFrame(
            {
                "ad_id": np.arange(self.simulation.ads),
                "category": self.category,
                "topics": [f"{first}|{second}" for first, second in self.topics],
                "price": self.price,
            }
        )

    def simulate_day(self, day: int) -> Iterator[pl.DataFrame]:
        """Yield the impressions of the day with this index. They do not depend on `days`."""
        rng = np.random.default_rng([self.simulation.seed, 1, day])
        for offset in range(0, self.simulation.rows_per_day, _CHUNK_ROW_COUNT):
            yield self._simulate_impressions(
                day, min(_CHUNK_ROW_COUNT, self.simulation.rows_per_day - offset), rng
            )

    def _simulate_impressions(
        self, day: int, row_count: int, rng: np.random.Generator
    ) -> pl.DataFrame:
        def draw_long_tailed_ids(count: int, power: float) -> NDArray[np.int64]:
            return (count * rng.random(row_count) ** power).astype(np.int64)

        user, site = (
            draw_long_tailed_ids(self.simulation.users, 3),
            draw_long_tailed_ids(_SITE_COUNT, 1.5),
        )
        # Drift: the popular ads change a little every day, and so does each category's effect.
        ad = (draw_long_tailed_ids(self.simulation.ads, 2) + day) % self.simulation.ads
        device, position = (
            draw_long_tailed_ids(len(_DEVICES), 1.3),
            1 + draw_long_tailed_ids(_POSITION_COUNT, _POSITION_POWER),
        )
        second = np.sort(rng.integers(86_400, size=row_count))
        category = self.category[ad]
        probability = sigmoid(
            -1.3
            - _POSITION_SLOPE * position
            + 0.3 * np.sin(second * 2 * np.pi / 86_400)
            + self.user_effect[user]
            + self.ad_effect[ad]
            + self.site_effect[site]
            + self.topic_effect[self.topics[ad]].mean(1)
            + self.category_trend[category] * min(day, 30)
            + self.segment_category[self.segment[user], category]
            + self.site_device[site, device]
            + self.age_price[self.age[user]] * (np.log(self.price[ad]) - 3)
        )
        midnight = np.datetime64(FIRST_DAY + timedelta(day), "ms")
        frame = pl.DataFrame(
            {
                "time": midnight + second * 1000,
                "user_id": user,
                "ad_id": ad,
                "site": site,
                "device": _DEVICES[device],
                "position": position,
                "experiment": rng.integers(8, size=row_count),
                "request_ms": np.round(rng.gamma(4, 10, row_count), 1),
                "click": (rng.random(row_count) < probability).astype(np.int8),
                TRUE_PROBABILITY: probability.round(5),
            }
        )
        return frame.with_columns(
            pl.when(pl.Series(rng.random(row_count) > missing_fraction)).then(name).alias(name)
            for name, missing_fraction in (("device", 0.03), ("request_ms", 0.1))
        )
