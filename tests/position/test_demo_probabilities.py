import polars as pl
import pytest

from fibinet.config.params import SimulationConfig
from fibinet.simulation.demo import TRUE_PROBABILITY, ClickSimulator, read_true_probabilities


def test_the_best_possible_scores_without_the_position_average_over_the_positions(tmp_path):
    rows = next(ClickSimulator(SimulationConfig(rows_per_day=30_000)).simulate_day(0))
    rows.write_csv(path := tmp_path / "day.csv")
    averaged = rows.with_columns(read_true_probabilities(path, knows_position=False))
    means = averaged.group_by("position").agg(pl.mean(TRUE_PROBABILITY))[TRUE_PROBABILITY]
    assert means.to_list() == pytest.approx([rows[TRUE_PROBABILITY].mean()] * 5, rel=0.04)
