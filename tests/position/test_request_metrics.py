import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score, roc_auc_score

from fibinet import metrics
from fibinet.config.schema import BASELINE_SCORE, FILE, LINE, REQUEST
from fibinet.dataset.encoded_dataset import USER
from fibinet.dataset.split import Split
from fibinet.evaluation.baseline import evaluate_baseline
from fibinet.evaluation.held_out_rows import HeldOutRows

ROWS = st.tuples(st.sampled_from(["a", "b", "c", None]), st.integers(0, 1), st.integers(0, 3))


@settings(max_examples=25)
@given(st.lists(ROWS, min_size=1, max_size=25))
def test_request_metrics_equal_a_loop_over_requests(rows):
    requests, labels, scores = (np.array(column) for column in zip(*rows, strict=True))
    index = pl.DataFrame({REQUEST: requests.tolist()}, {REQUEST: pl.String})
    masks = [requests == key for key in "abc" if len(set(labels[requests == key])) == 2]
    expected = {}
    if masks:
        aucs = [roc_auc_score(labels[mask], scores[mask]) for mask in masks]
        expected = {
            "request_auc": np.average(aucs, weights=[mask.sum() for mask in masks]),
            "request_ndcg": np.mean([ndcg_score([labels[m]], [scores[m]]) for m in masks]),
        }
    assert HeldOutRows(labels, None, index).compute_group_metrics(scores) == pytest.approx(expected)


def test_equal_keys_of_two_users_are_two_requests():
    index = pl.DataFrame({REQUEST: ["1"] * 4, USER: ["a", "a", "b", "b"]})
    rows = HeldOutRows(np.array([0, 1, 0, 1]), None, index)
    assert rows.compute_group_metrics(np.arange(4))["request_auc"] == 1


def test_a_random_split_keeps_each_request_whole():
    lines = pl.int_range(1000, eager=True)
    rows = pl.DataFrame({FILE: "a.csv", LINE: lines, REQUEST: (lines // 5).cast(pl.String)})
    subsets = Split("random", "", (0.6, 0.8)).assign_subsets(rows, 0).reshape(-1, 5)
    assert not np.ptp(subsets, axis=1).any()
    assert np.bincount(subsets[:, 0]) == pytest.approx([120, 40, 40], abs=20)


LOGITS = np.random.default_rng(0).normal(-1, 1.5, 600)
LABELS = (np.random.default_rng(1).random(600) < metrics.sigmoid(LOGITS)).astype(np.uint8)


def evaluate_scores(scores):
    index = pl.DataFrame({REQUEST: np.arange(600) // 6, BASELINE_SCORE: scores}).fill_nan(None)
    return evaluate_baseline("score", HeldOutRows(LABELS, None, index), LOGITS)


def test_a_baseline_is_paired_with_the_winner_on_the_rows_that_have_a_score():
    baseline = evaluate_scores(np.where(np.arange(600) < 400, metrics.sigmoid(LOGITS), np.nan))
    assert baseline.test_rows == 400
    assert baseline.metrics["auc"] == roc_auc_score(LABELS[:400], LOGITS[:400])
    assert baseline.metrics == pytest.approx(baseline.winner_metrics)
    assert baseline.minus_winner["log_loss"] == pytest.approx([0, 0], abs=1e-9)


def test_scores_that_are_not_probabilities_get_only_ranking_metrics():
    baseline = evaluate_scores(np.append(-1e6 * LOGITS[:-1], np.inf))
    assert baseline.metrics.keys() == {"auc", "request_auc", "request_ndcg"}
    assert baseline.minus_winner.keys() == baseline.metrics.keys()
    assert all(upper_bound < 0 for _, upper_bound in baseline.minus_winner.values())


def test_probabilities_of_0_and_1_have_a_finite_log_loss():
    assert np.isfinite(evaluate_scores((LOGITS > 0).astype(float)).metrics["log_loss"])


def test_a_baseline_without_scores_has_no_metrics():
    baseline = evaluate_scores(np.full(600, np.nan))
    assert (baseline.test_rows, baseline.metrics) == (0, {})
