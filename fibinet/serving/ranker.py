"""Scores candidates with the champion, using features from the online store."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import polars as pl

from fibinet.artifacts.bundle import Bundle
from fibinet.artifacts.scorer import Scorer
from fibinet.metrics import sigmoid
from fibinet.model.rows import EncodedRows
from fibinet.project import Project
from fibinet.registry.model_registry import Registry
from fibinet.serving.feast_import import import_feast
from fibinet.serving.requests import RequestParser, list_log_columns

if TYPE_CHECKING:
    from fibinet.serving.lookup import Lookup

logger = logging.getLogger(__name__)

type Values = Mapping[str, Any]

_ERROR_BACKOFF_FACTOR = 5


@dataclass(frozen=True)
class Ranking:
    """A model version, and its click probability for each candidate, in the request's order."""

    version: str
    probabilities: list[float]


@dataclass(frozen=True)
class LoadedModel:
    """One model version, ready to score. A request uses the same instance throughout."""

    bundle: Bundle
    parser: RequestParser
    lookup: Lookup | None
    scorer: Scorer

    def get_features(self, context: Values, candidates: Sequence[Values]) -> pl.DataFrame:
        """Return one row per candidate, with the request's values and the online features."""
        rows = self.parser.parse(context, candidates)
        return self.lookup.add_features(rows) if self.lookup else rows

    def check_store(self) -> None:
        """Raise `StoreError` unless the online store has this model's features."""
        if self.lookup:
            self.lookup.check_store()

    def get_feature_timestamp(self) -> float | None:
        """Return the Unix time up to which the online features were complete when last read."""
        return (self.lookup.watermark_seconds or None) if self.lookup else None


class Ranker:
    """Ranks candidates with a project's champion. It is thread-safe.

    Args:
        project: The project's directory, or a directory inside it.
        precision: Overrides `training.precision` for scoring.
        follow_seconds: How often to poll the registry for a new champion. None disables polling.

    Attributes:
        model: The model that is being served.
        load_error: Why the registry's champion is not that model, or None if it is.
        observer: Called with each request's features and their encoding.
    """

    def __init__(
        self,
        project: Path | str = ".",
        precision: Literal["auto", "float32", "bfloat16"] | None = None,
        follow_seconds: float | None = 1.0,
    ) -> None:
        self._project = Project.find(project)
        training = self._project.params.training
        self._training_config = replace(training, precision=precision or training.precision)
        self._registry = Registry.from_project(self._project)
        self._known_columns = set[str]()
        self.model = self._load_model(self._registry.get_champion_version())
        self.load_error: str | None = None
        self.observer: Callable[[LoadedModel, pl.DataFrame, EncodedRows], None] | None = None
        self._closed = threading.Event()
        if follow_seconds:
            threading.Thread(target=self._poll_registry, args=[follow_seconds], daemon=True).start()

    @property
    def version(self) -> str:
        """The version that is being served."""
        return self.model.bundle.version

    def rank(self, context: Values, candidates: Sequence[Values]) -> Ranking:
        """Return the click probability of each candidate.

        Args:
            context: The values that all candidates share, by the logs' column names. The time
                defaults to now.
            candidates: Each candidate's own values, which override the context's.

        Raises:
            RequestError: If a key or a value is invalid.
            StoreError: If the online store is unreachable or lacks the features.
        """
        model = self.model
        if not candidates:
            return Ranking(model.bundle.version, [])
        features = model.get_features(context, candidates)
        rows = model.bundle.encoder.encode(features)
        if self.observer:
            self.observer(model, features, rows)
        return Ranking(model.bundle.version, sigmoid(model.scorer(rows)).tolist())

    def features(self, context: Values, candidates: Sequence[Values]) -> pl.DataFrame:
        """Return the model's inputs for a request: a row per candidate and a column per field."""
        model = self.model
        field_names = [field.name for field in model.bundle.encoder.fields]
        return model.get_features(context, candidates)[field_names]

    def refresh(self) -> None:
        """Switch to the registry's champion. If that cannot be served, keep the current model."""
        try:
            if (version := self._registry.get_champion_version()) != self.version:
                model = self._load_model(version)
                model.check_store()
                self.model = model
                logger.info("Now serving %s.", version)
            self.load_error = None
        except Exception as error:  # No failure of the new model may interrupt the current one.
            if self.load_error != str(error):
                logger.warning("Still serving %s: %s", self.version, error)
            self.load_error = str(error)

    def close(self) -> None:
        """Stop polling the registry."""
        self._closed.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _poll_registry(self, interval_seconds: float) -> None:
        backoff_seconds = interval_seconds * _ERROR_BACKOFF_FACTOR
        while not self._closed.wait(backoff_seconds if self.load_error else interval_seconds):
            self.refresh()

    def _load_model(self, version: str) -> LoadedModel:
        bundle, project = self._registry.load(version), self._project
        for schema in [project.params.schema, *self._registry.list_serving_schemas()]:
            self._known_columns.update(list_log_columns(schema))
        parser = RequestParser(bundle.schema, bundle.encoder.fields, self._known_columns)
        lookup = None
        if bundle.schema.has_views:
            import_feast()
            from fibinet.serving.lookup import Lookup

            lookup = Lookup(project, bundle.schema, [field.name for field in bundle.encoder.fields])
        scorer = Scorer(bundle, project.root, self._training_config)
        scorer.warm_up()
        return LoadedModel(bundle, parser, lookup, scorer)
