"""The sections of `params.yaml`. Field names are the documented setting names."""

import json
import re
from dataclasses import asdict
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic.dataclasses import dataclass

from fibinet.config.schema import STRICT, Schema
from fibinet.errors import FibinetError, suggest_choice
from fibinet.hashing import compute_fingerprint
from fibinet.model.settings import TrainingConfig

BLEND = "blend"


@dataclass(frozen=True, config=STRICT)
class SimulationConfig:
    """The size and seed of simulated logs."""

    format: Literal["demo", "criteo"] = "demo"
    """The preset that reads these logs. Criteo's have no time, users or ads."""
    days: Annotated[int, Field(ge=1, le=3650)] = 10
    rows_per_day: Annotated[int, Field(ge=1)] = 10_000
    users: Annotated[int, Field(ge=10)] = 3000
    ads: Annotated[int, Field(ge=10)] = 600
    seed: Annotated[int, Field(ge=0)] = 0


def _check_exclusion(value: object) -> object:
    if isinstance(value, date):
        raise ValueError(f'write the day in quotes, as "{value}"; DVC cannot read a bare date')
    return value


@dataclass(frozen=True, config=STRICT)
class LogsConfig:
    """Where the logs come from, and which of them are kept and used."""

    path: str = "data"
    """A file, a directory, a glob or `s3://bucket/prefix`. With `data`, nothing is fetched."""
    simulate: SimulationConfig | None = None
    """Write the demo's logs into `data`."""
    exclude: tuple[Annotated[str, BeforeValidator(_check_exclusion)], ...] = ()
    """File patterns, and days as YYYY-MM-DD, that stay in the archive but are not used."""
    retention_days: Annotated[int, Field(ge=3)] | None = None
    """Delete rows that are this many days older than the watermark. By default all are kept."""
    stale_after_hours: Annotated[float, Field(gt=0)] = 24
    """Raise an alert if a run finds no new rows and the watermark is older than this."""

    def __post_init__(self) -> None:
        if self.simulate and self.path != "data":
            raise ValueError("simulated logs go to `data`; remove `simulate` to read another path")

    @property
    def excluded_days(self) -> frozenset[str]:
        """The entries of `exclude` that are days."""
        return frozenset(item for item in self.exclude if re.fullmatch(r"\d{4}-\d\d-\d\d", item))


@dataclass(frozen=True, config=STRICT)
class DatasetConfig:
    """How rows are split and encoded."""

    split: Literal["auto", "position", "random"] = "auto"
    """`auto` is by day; with too few complete days by time, and without a time by position."""
    test_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    """The fraction of test rows, when the split is not by day."""
    validation_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    window_days: Annotated[int, Field(ge=3)] | None = None
    """Use only this many of the newest days. History still looks back over all of them."""
    max_held_out: Annotated[int, Field(ge=1000)] = 5_000_000
    """Larger validation and test subsets are sampled down to about this many rows."""
    min_count: Annotated[int, Field(ge=1)] = 2
    """Values seen less often in training share the field's "rare" row."""
    max_values: Annotated[int, Field(ge=1)] = 1_000_000
    """The maximum vocabulary size of a field. The most frequent values are kept."""
    numbers: Literal["knots", "bins", "scaled"] = "knots"
    """Interpolate between quantiles, take the quantile's bin, or scale one vector."""
    bins: Annotated[int, Field(ge=2, le=1000)] | None = None
    """How many knots or bins; by default more for more data."""
    list_length: Annotated[int, Field(ge=1, le=200)] = 8
    """A multi-valued field keeps this many of its first values."""


@dataclass(frozen=True, config=STRICT)
class ComparisonConfig:
    """How the trained models are compared."""

    blend: bool = False
    """Add a weighted mean of the best models' logits to the candidates, as `blend`."""


@dataclass(frozen=True, config=STRICT)
class PromotionConfig:
    """The registry's location and the gate's thresholds."""

    registry: str = "registry"
    """A directory or `s3://bucket/prefix`."""
    min_rows: Annotated[int, Field(ge=1)] = 200
    """With fewer test rows, nothing is promoted."""
    significance: Annotated[float, Field(gt=0, lt=0.5)] = 0.02
    """The probability of promoting a challenger that is only as good as the champion."""
    refresh_margin: Annotated[float, Field(ge=0)] = 0.003
    """The relative increase in log loss allowed when the champion's config is retrained."""
    calibration_margin: Annotated[float, Field(gt=0)] = 0.1
    """The relative error allowed in the predicted clicks and in the logits' slope."""
    slice_margin: Annotated[float, Field(ge=0)] = 0.02
    """The relative increase in log loss allowed on any large slice."""
    max_latency_ms: Annotated[float, Field(gt=0)] | None = None
    """The time allowed for the model to score 500 rows."""
    keep: Annotated[int, Field(ge=2)] = 10
    """How many champions stay in the registry."""


@dataclass(frozen=True, config=STRICT)
class ResourcesConfig:
    """Limits that change no result, so changing them reruns no stage."""

    memory_gb: Annotated[float, Field(ge=2, le=100_000)] | None = None
    """The memory that a stage may use. By default, three quarters of the machine's."""
    ray: str | None = None
    """A Ray cluster's address, for ingest, profiling and encoding."""


@dataclass(frozen=True)
class ModelConfig:
    """One candidate model: its architecture, and its model and training settings."""

    kind: str
    settings: Any
    training: TrainingConfig
    code_hash: str | None = None
    """The hash of a custom model's code."""

    def to_dict(self) -> dict[str, Any]:
        """Serialize the config to JSON-compatible values, including all defaults."""
        document = json.loads(json.dumps(asdict(self)))
        if self.code_hash is None:  # Stored fingerprints of built-in models have no such key.
            del document["code_hash"]
        return document


@dataclass(frozen=True)
class Params:
    """The validated contents of `params.yaml`."""

    logs: LogsConfig
    schema: Schema
    dataset: DatasetConfig
    training: TrainingConfig
    models: dict[str, ModelConfig]
    comparison: ComparisonConfig
    promotion: PromotionConfig
    resources: ResourcesConfig

    def get_model(self, name: str) -> ModelConfig:
        """Return the config of the candidate model `name`."""
        if name not in self.models:
            raise FibinetError(
                f'"{name}" is not listed under `models`. {suggest_choice(name, self.models)}'
            )
        return self.models[name]

    def fingerprint_config(self, name: str) -> str:
        """Equal for two models that differ only in the days they were trained on."""
        entries = self.models.values() if name == BLEND else [self.get_model(name)]
        described = [entry.to_dict() for entry in entries]
        schema = self.schema.to_dict()
        for key in ("request", "baseline_score"):  # They change the reports, and no model.
            schema.pop(key, None)
        return compute_fingerprint([name == BLEND, described, schema, asdict(self.dataset)])
