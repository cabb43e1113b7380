"""The gate on simulated logs of the kinds that make a decision difficult."""

import numpy as np
import polars as pl
import pytest
import support

from fibinet import metrics
from fibinet.promotion.decision import read_decision

SCHEMA = {
    "label": "click",
    "time": {"column": "ts", "format": "epoch_ms"},
    "user": "user",
    "fields": {"user": "categorical", "ad": "categorical", "affinity": "numeric"},
}
USER_EFFECTS, AD_EFFECTS = np.random.default_rng(0).normal(0, 0.7, (2, 50))


@pytest.fixture
def project(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    return support.create_test_project(
        tmp_path / "project", logs=logs, models=["lr"], schema=SCHEMA, training={}
    )


def write_day(project, day, row_count, bias, affinity_weight=0.0):
    rng = np.random.default_rng([1, day])
    users, ads = rng.integers(50, size=(2, row_count))
    affinity = rng.normal(size=row_count).round(3)
    logits = bias + USER_EFFECTS[users] + AD_EFFECTS[ads] + affinity_weight * affinity
    columns = {
        "ts": 1_740_787_200_000
        + 86_400_000 * day
        + np.linspace(0, 86_399_000, row_count, dtype=int),
        "user": users,
        "ad": ads,
        "affinity": affinity,
        "click": (rng.random(row_count) < metrics.sigmoid(logits)).astype(int),
    }
    pl.DataFrame(columns).write_csv(project.root.parent / "logs" / f"day-{day}.csv")


def run_night(project):
    return read_decision(support.run_stages(project))


def test_each_night_promotes_while_the_click_rate_rises(project):
    for day in range(5):
        write_day(project, day, 2000, bias=-1.6 + 0.4 * max(0, day - 1))
        if day >= 2:
            decision = run_night(project)
            assert decision.action == "promoted", decision.reason


def test_small_days_get_a_champion_that_is_refreshed(project):
    for day in range(15):
        write_day(project, day, 200, bias=-1.6)
    assert run_night(project).action == "promoted"
    actions = []
    for day in range(15, 17):
        write_day(project, day, 200, bias=-1.6)
        actions.append(run_night(project).action)
    assert "promoted" in actions


def test_rare_clicks_get_a_champion(project):
    for day in range(5):
        write_day(project, day, 8000, bias=-9, affinity_weight=2.2)
    decision = run_night(project)
    assert decision.action == "promoted", decision.reason
