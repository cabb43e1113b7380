"""The blend: a weighted mean of a few models' logits, selected on the validation rows."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from fibinet import metrics
from fibinet.artifacts.training_run import TrainingRun, TrainingStats, save_run
from fibinet.config.params import BLEND
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.metrics import Array
from fibinet.project import Project

MAX_MEMBERS = 3
"""Each member adds its own latency to every request."""
_ROUND_COUNT = 6
"""Weights are multiples of 1/6, which limits overfitting to the validation rows."""


def select_blend_weights(
    labels: Array, logits: Mapping[str, Array], sample_weights: Array | None = None
) -> dict[str, float]:
    """Return the members' weights, by greedy selection with replacement (Caruana et al., 2004).

    Args:
        labels: The validation labels, of shape (rows,).
        logits: Each model's validation logits, of shape (rows,), by name.
        sample_weights: The validation rows' weights, if they have any.
    """
    selection_counts, logit_sum = Counter[str](), np.zeros_like(next(iter(logits.values())))
    for round_number in range(1, _ROUND_COUNT + 1):
        candidates = logits if len(selection_counts) < MAX_MEMBERS else selection_counts
        losses = {
            name: metrics.compute_log_loss(
                labels, (logit_sum + logits[name]) / round_number, sample_weights
            )
            for name in candidates
        }
        best_name = min(losses, key=losses.__getitem__)
        selection_counts[best_name] += 1
        logit_sum = logit_sum + logits[best_name]
    return {name: count / _ROUND_COUNT for name, count in selection_counts.most_common()}


def create_blend(
    project: Project, dataset: EncodedDataset, runs: Mapping[str, TrainingRun]
) -> TrainingRun | None:
    """Save the best blend of `runs` as the run "blend". Return None if it has only one member."""
    validation_logits = {name: run.load_logits("validation") for name, run in runs.items()}
    rows = dataset.load_rows("validation")
    weights = select_blend_weights(rows.labels, validation_logits, rows.sample_weights)
    if len(weights) < 2:
        return None
    members = []
    for name, weight in weights.items():
        (member,) = runs[name].bundle.manifest.members
        members.append((replace(member, weight=weight), runs[name].bundle.files[member.file]))
    logits = {
        subset: np.sum(
            [weight * runs[name].load_logits(subset) for name, weight in weights.items()], axis=0
        )
        for subset in ("validation", "test")
    }
    member_stats = [runs[name].stats for name in weights]
    blend_stats = TrainingStats(
        parameters=sum(stats.parameters for stats in member_stats),
        dense_parameters=sum(stats.dense_parameters for stats in member_stats),
        train_rows_per_s=_combine_throughputs(stats.train_rows_per_s for stats in member_stats),
        score_rows_per_s=_combine_throughputs(stats.score_rows_per_s for stats in member_stats),
        train_seconds=round(sum(stats.train_seconds for stats in member_stats), 1),
        hardware=member_stats[0].hardware,
        curve=[],
    )
    return save_run(project, dataset, BLEND, members, logits, blend_stats)


def _combine_throughputs(throughputs: Iterable[int]) -> int:
    """Return the rows per second of models that run one after another."""
    return round(1 / sum(1 / max(1, throughput) for throughput in throughputs))
