"""Measures how much a model depends on each field, and on each pair of fields."""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch

from fibinet import metrics
from fibinet.artifacts.scorer import Scorer
from fibinet.config.schema import Schema, list_history_inputs
from fibinet.console import track_progress
from fibinet.dataset.encoder import Encoder
from fibinet.metrics import Array
from fibinet.model.layers.senet import SENet, SENetPlus
from fibinet.model.rows import EncodedRows

ScoreFunction = Callable[[EncodedRows], Array]
FieldSlots = dict[str, list[int]]
"""The column indices of each field in `EncodedRows`."""

_MIN_INTERACTION = 1e-4
"""In logits. An additive model's interactions are float32 rounding errors, near 1e-7."""


def get_field_slots(encoder: Encoder, schema: Schema) -> FieldSlots:
    """Return the slots of the encoder's fields. The features of one history count as one field."""
    group_names = {
        feature.name: f"{name.removesuffix('_history')} history"
        for name, history in schema.history.items()
        for feature in list_history_inputs(name, history)
    }
    slots: FieldSlots = {}
    for name, span in encoder.slots.items():
        slots.setdefault(group_names.get(name, name), []).extend(range(span.start, span.stop))
    return slots


def compute_permutation_importance(
    score: ScoreFunction, rows: EncodedRows, slots: FieldSlots
) -> dict[str, float]:
    """Return the increase in log loss when each field is permuted across rows, largest first."""

    def compute_loss(rows: EncodedRows) -> float:
        return metrics.compute_log_loss(rows.labels, score(rows), rows.sample_weights)

    baseline_loss, increases = compute_loss(rows), {}
    for name in track_progress(slots, "Permutation importance", "fields"):
        increases[name] = compute_loss(_permute_slots(rows, slots[name])) - baseline_loss
    return _sort_descending(increases)


def compute_pair_interactions(
    score: ScoreFunction, rows: EncodedRows, slots: FieldSlots
) -> dict[str, float]:
    """Return the strength of each pair of fields that interact, largest first.

    The strength is the root mean square of the change in the logit from permuting both fields,
    less the changes from permuting each. The result is empty for an additive model.
    """
    baseline = score(rows)
    permuted = {name: score(_permute_slots(rows, indices)) for name, indices in slots.items()}
    strengths = {}
    for first, second in combinations(slots, 2):
        joint = score(_permute_slots(rows, slots[first] + slots[second]))
        interaction = joint - permuted[first] - permuted[second] + baseline
        strength = metrics.compute_mean(interaction**2, rows.sample_weights) ** 0.5
        if strength >= _MIN_INTERACTION:
            strengths[f"{first} × {second}"] = strength
    return _sort_descending(strengths)


@torch.inference_mode()
def compute_senet_weights(scorer: Scorer, rows: EncodedRows) -> dict[str, float]:
    """Return each field's mean SENET weight, largest first; nothing for a model without SENET."""
    _, model = scorer.members[0]
    senet = next((layer for layer in model.modules() if isinstance(layer, SENet | SENetPlus)), None)
    if senet is None:
        return {}
    senet_inputs = []
    with senet.register_forward_pre_hook(lambda _, inputs: senet_inputs.append(inputs[0])):
        model.score(rows, scorer.hardware)
    row_weights = senet.compute_field_weights(senet_inputs[0].float()).cpu().numpy()
    weights = np.average(row_weights, 0, rows.sample_weights).tolist()
    names = (field.name for field in model.fields)
    return _sort_descending(dict(zip(names, weights, strict=False)))


def _sort_descending(values: dict[str, float]) -> dict[str, float]:
    return dict(sorted(values.items(), key=lambda item: -item[1]))


def _permute_slots(rows: EncodedRows, slots: list[int]) -> EncodedRows:
    rng = np.random.default_rng(0)
    if rows.sample_weights is None:
        order = rng.permutation(len(rows))
    else:  # The values must be those of a random impression, rather than of a random row.
        shares = rows.sample_weights.astype(np.float64)
        order = rng.choice(len(rows), len(rows), p=shares / shares.sum())
    ids, weights = rows.ids.copy(), None if rows.weights is None else rows.weights.copy()
    ids[:, slots] = ids[:, slots][order]
    if weights is not None:
        weights[:, slots] = weights[:, slots][order]
    return replace(rows, ids=ids, weights=weights)
