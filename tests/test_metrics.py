import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from fibinet import metrics


@given(st.integers(0, 10**6), st.integers(4, 300), st.integers(0, 3))
def test_metrics_agree_with_scikit_learn(seed, row_count, decimals):
    rng = np.random.default_rng(seed)
    labels = np.append([0, 1], rng.integers(2, size=row_count - 2)).astype(np.uint8)
    logits, groups = rng.normal(size=row_count).round(decimals), rng.integers(6, size=row_count)
    probabilities = 1 / (1 + np.exp(-logits))
    result = metrics.compute_metrics(labels, logits)
    assert result["auc"] == pytest.approx(roc_auc_score(labels, logits))
    assert result["log_loss"] == pytest.approx(log_loss(labels, probabilities))
    base = log_loss(labels, np.full(row_count, labels.mean()))
    assert result["normalised_entropy"] == pytest.approx(log_loss(labels, probabilities) / base)
    assert result["calibration"] == pytest.approx(probabilities.mean() / labels.mean())
    for group, (auc, weight) in enumerate(
        zip(*metrics.compute_group_aucs(labels, logits, groups), strict=True)
    ):
        in_group = groups == group
        assert weight == (in_group.sum() if len(set(labels[in_group])) == 2 else 0)
        assert not weight or auc == pytest.approx(roc_auc_score(labels[in_group], logits[in_group]))


def test_calibration_undoes_a_distortion():
    rng = np.random.default_rng(0)
    true_logits = rng.normal(-1, 1, 100_000)
    labels = rng.random(len(true_logits)) < metrics.sigmoid(true_logits)
    assert metrics.fit_calibration(labels, 2 * true_logits + 1) == pytest.approx(
        (0.5, -0.5), abs=0.03
    )
