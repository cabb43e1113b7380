"""Collects the gate's inputs for a champion and its challengers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fibinet import metrics
from fibinet.artifacts.bundle import Bundle, ModelCodeError
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.evaluation.slices import list_slices
from fibinet.evaluation.statistics import get_group_ids
from fibinet.project import Project
from fibinet.promotion.champion_scoring import list_position_inputs, score_champion
from fibinet.promotion.gate import GateDecision, GateInputs, evaluate_gate
from fibinet.promotion.position_adjustment import evaluate_gate_given_positions
from fibinet.promotion.smoke_test import ModelScores, run_smoke_test


@dataclass(frozen=True)
class ChampionComparison:
    """The champion's side of the gate, computed once for all challengers of a run.

    Attributes:
        project: The project.
        dataset: The challengers' dataset.
        champion: None if there is no champion, or none whose scores are valid.
        scores: The champion's scores on the dataset's test rows.
        note: Why the registry's champion is not compared, or not on the logged values.
        ignores_position: Whether the champion was trained without the project's position.
    """

    project: Project
    dataset: EncodedDataset
    champion: Bundle | None = None
    scores: ModelScores | None = None
    note: str | None = None
    ignores_position: bool = False

    @classmethod
    def create(
        cls, project: Project, dataset: EncodedDataset, champion: Bundle | None
    ) -> ChampionComparison:
        """Score `champion`, unless its scores would be invalid and would block every challenger."""
        if champion is None:
            return cls(project, dataset)
        try:
            champion.verify_code(project.root)
        except ModelCodeError:
            note = f"{champion.version} cannot be scored, as its model's code was edited or removed"
            return cls(project, dataset, note=note)
        field_names = {field.name for field in champion.encoder.fields}
        if leaking_names := field_names.intersection(dataset.metadata.excluded_inputs):
            note = (
                f"{champion.version} is not compared, as it uses quarantined inputs "
                f"({', '.join(sorted(leaking_names))})"
            )
            return cls(project, dataset, note=note)
        scores = score_champion(project, champion, dataset)
        if list_position_inputs(project.params.schema, champion.schema):
            note = "the champion reads schema.position, so it was scored at the first position"
            return cls(project, dataset, champion, scores, note)
        if project.params.schema.position and not champion.schema.position:
            note = "the champion ignores schema.position, so they were compared within positions"
            return cls(project, dataset, champion, scores, note, ignores_position=True)
        return cls(project, dataset, champion, scores)

    def is_refresh(self, challenger: Bundle) -> bool:
        """Return whether `challenger` is the champion's model config, trained on newer data."""
        if self.champion is None:
            return False
        new, old = challenger.manifest, self.champion.manifest
        return (
            new.config_fingerprint == old.config_fingerprint
            and new.dataset.checksum != old.dataset.checksum
            and new.dataset.last_seen[0] >= old.dataset.last_seen[0]
        )

    def evaluate_challenger(self, challenger: Bundle) -> GateDecision:
        """Run the smoke test on `challenger`, and apply the gate to its scores."""
        dataset, champion_scores = self.dataset, self.scores
        rows, scores = dataset.load_rows("test"), run_smoke_test(self.project, challenger)
        mask = ~np.isnan((champion_scores or scores).logits)
        slices = list_slices(dataset.encoder, challenger.schema, rows)
        inputs = GateInputs(
            labels=rows.labels[mask],
            groups=get_group_ids(dataset.load_test_index())[mask],
            challenger=scores.logits[mask],
            champion=champion_scores.logits[mask] if champion_scores else None,
            refresh=self.is_refresh(challenger),
            slices={name: slice_mask[mask] for name, slice_mask in slices},
            past_click_rates=[
                metrics.compute_mean(past.labels, past.sample_weights)
                for past in map(dataset.load_rows, ("train", "validation"))
            ],
            latency_ms=scores.latency_ms,
            champion_latency_ms=champion_scores.latency_ms if champion_scores else None,
            sample_weights=metrics.select_weights(rows.sample_weights, mask),
        )
        config = self.project.params.promotion
        if self.ignores_position and rows.positions is not None:
            decision = evaluate_gate_given_positions(inputs, rows.positions[mask], config)
        else:
            decision = evaluate_gate(inputs, config)
        if self.note:
            return decision._replace(reason=f"{decision.reason}; {self.note}")
        if self.champion is None and decision.promote:
            return decision._replace(reason=f"first champion; {decision.reason}")
        return decision

    def compute_champion_metrics(self) -> dict[str, Any] | None:
        """Return the champion's metrics on the test rows that it has not seen, if there are any."""
        if self.champion is None or self.scores is None:
            return None
        mask = ~np.isnan(self.scores.logits)
        rows = self.dataset.load_rows("test")
        labels, weights = rows.labels[mask], metrics.select_weights(rows.sample_weights, mask)
        if labels.all() or not labels.any():
            return None
        return {
            "version": self.champion.version,
            "day": max(self.dataset.metadata.days["test"]),
            **metrics.compute_metrics(labels, self.scores.logits[mask], weights),
        }
