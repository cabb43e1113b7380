"""Compares a challenger that separates the position's effect with a champion that ignores it.

The features of such a champion have absorbed the positions that the production ranker gave. That
predicts the logged clicks well, and ranks badly, so it would block every challenger.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from fibinet.config.params import PromotionConfig
from fibinet.metrics import Array
from fibinet.promotion.gate import GateDecision, GateInputs, evaluate_gate


def evaluate_gate_given_positions(
    inputs: GateInputs, positions: Array, config: PromotionConfig
) -> GateDecision:
    """Apply the floors to the served scores, and compare the models within each position.

    Args:
        inputs: The gate's inputs, with a champion.
        positions: Each row's position id.
        config: The gate's thresholds.
    """
    assert inputs.champion is not None
    if not (decision := evaluate_gate(replace(inputs, champion=None), config)).promote:
        return decision
    challenger, champion = (
        _fit_position_logits(inputs, logits, positions)
        for logits in (inputs.challenger, inputs.champion)
    )
    return evaluate_gate(replace(inputs, challenger=challenger, champion=champion), config)


def _fit_position_logits(inputs: GateInputs, logits: Array, positions: Array) -> Array:
    """Return `logits` with a fitted, non-negative slope, plus a fitted bias for each position."""
    from sklearn.linear_model import LogisticRegression

    one_hot = sparse.eye_array(int(positions.max()) + 1, format="csr")[positions]
    for column in (logits.astype(np.float64), np.zeros(len(logits))):
        design = sparse.hstack([column[:, None], one_hot], format="csr")
        regression = LogisticRegression(solver="newton-cholesky")
        if regression.fit(design, inputs.labels, inputs.sample_weights).coef_[0, 0] >= 0:
            break
    return np.asarray(regression.decision_function(design))
