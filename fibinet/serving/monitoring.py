"""The server's Prometheus metrics. With several workers, each scrape sums over all of them."""

import time
from collections.abc import Iterator

import polars as pl
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from fibinet.model.rows import EncodedRows
from fibinet.serving.ranker import LoadedModel, Ranker

_LATENCY_BUCKETS_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2)


class ServerMetrics:
    """Collects the metrics of `ranker`, and becomes its observer.

    Args:
        ranker: The server's ranker.
        multiprocess: Whether several workers share counters through `PROMETHEUS_MULTIPROC_DIR`.
    """

    def __init__(self, ranker: Ranker, multiprocess: bool) -> None:
        self._ranker, self._registry = ranker, CollectorRegistry()
        registry = None if multiprocess else self._registry
        self.latency = Histogram(
            "fibinet_request_seconds",
            "Latency of /rank.",
            ["status"],
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self._candidates = Counter("fibinet_candidates", "Candidates scored.", registry=registry)
        self._unseen = Counter(
            "fibinet_unseen", "Candidates with an unseen value.", ["field"], registry=registry
        )
        self._missing = Counter(
            "fibinet_missing", "Candidates without a value.", ["field"], registry=registry
        )
        if multiprocess:
            MultiProcessCollector(self._registry)
        self._registry.register(self)
        ranker.observer = self.record_request

    def record_request(self, model: LoadedModel, features: pl.DataFrame, rows: EncodedRows) -> None:
        """Count a request's candidates, and their unseen and missing values by field."""
        encoder = model.bundle.encoder
        null_counts = {field.name: features[field.name].null_count() for field in encoder.fields}
        self._candidates.inc(len(rows))
        for counter, counts in (
            (self._unseen, encoder.count_unseen(rows)),
            (self._missing, null_counts),
        ):
            for name, count in counts.items():
                if count:
                    counter.labels(name).inc(count)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the current gauges. This is `prometheus_client`'s collector protocol."""
        model = self._ranker.model
        version = GaugeMetricFamily("fibinet_model", "The served version.", labels=["version"])
        version.add_metric([model.bundle.version], 1)
        yield version
        yield GaugeMetricFamily(
            "fibinet_champion_refused",
            "1 if the registry's champion could not be loaded.",
            self._ranker.load_error is not None,
        )
        if timestamp := model.get_feature_timestamp():
            age_seconds = time.time() - timestamp
            yield GaugeMetricFamily(
                "fibinet_feature_age_seconds", "Age of the online features.", age_seconds
            )

    def render_text(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self._registry)
