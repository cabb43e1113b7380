"""Milliseconds to rank one user's candidates: with plain Feast, `Ranker.rank`, and over HTTP.

    python benchmarks/serving.py PROJECT LOG.csv --context user_id,tab

Requests are drawn from the log; no two are equal. Plain Feast means `get_online_features`
with a column for each feature, then pandas, then the same encoder and model.
"""

import argparse
import gc
import http.client
import json
import logging
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from fibinet.console import configure_logging, format_table
from fibinet.metrics import sigmoid
from fibinet.process import configure_process
from fibinet.project import Project

logger = logging.getLogger("fibinet.benchmarks")

if TYPE_CHECKING:
    from fibinet import Ranker

RankFunction = Callable[[dict[str, Any]], list[float]]


def create_feast_ranker(project: Project, ranker: "Ranker") -> RankFunction:
    from feast import FeatureStore

    store, model = FeatureStore(str(project.root / "features")), ranker.model
    assert model.lookup
    rounds = model.lookup.round_trips
    value_types = {i.name: i.value_type for i in model.bundle.schema.list_inputs()}

    def rank(request: dict[str, Any]) -> list[float]:
        frame = model.parser.parse(**request).to_pandas()
        for views in rounds:
            names = {f.name: f"{view.name}:{f.name}" for view in views for f in view.features}
            keys = {key: frame[key].fillna("").tolist() for view in views for key in view.keys}
            features = store.get_online_features(list(names.values()), keys).to_df()
            frame = frame.join(features[list(names)])
        lists = {name: pl.List(pl.String) for name in value_types if value_types[name] == "list"}
        strings = {name: pl.String for name in value_types if value_types[name] == "category"}
        rows = model.bundle.encoder.encode(pl.from_pandas(frame, schema_overrides=lists | strings))
        return sigmoid(model.scorer(rows)).tolist()

    return rank


def create_http_ranker(port: int) -> RankFunction:
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def rank(request: dict[str, Any]) -> list[float]:
        connection.request("POST", "/rank", json.dumps(request).encode())
        return json.load(connection.getresponse())["probabilities"]

    return rank


def time_requests(rank: RankFunction, requests: list[dict[str, Any]]) -> list[float]:
    times = []
    for request in requests:
        start_time = time.perf_counter()
        rank(request)
        times.append(1000 * (time.perf_counter() - start_time))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Project.find)
    parser.add_argument("log", type=pl.read_csv)
    parser.add_argument("--context", type=lambda text: text.split(","), required=True)
    parser.add_argument("--port", type=int, default=8765)
    options = parser.parse_args()
    configure_process()
    configure_logging()
    from fibinet import Ranker

    project, ranker = options.project, Ranker(options.project.root)
    schema, needed = ranker.model.bundle.schema, ranker.model.parser.required_columns.values()
    context_columns = [*options.context, *([schema.time.column] if schema.time else [])]
    items = options.log.select(name for name in needed if name not in context_columns)
    command = ["fibinet", "serve", "--port", str(options.port)]
    server, rows = subprocess.Popen(command, cwd=project.root, env=project.get_environment()), []
    try:
        while server.poll() is None:
            with suppress(OSError):
                create_http_ranker(options.port)({"candidates": []})
                break
            time.sleep(0.2)
        rankers = [
            create_feast_ranker(project, ranker),
            lambda request: ranker.rank(**request).probabilities,
        ]
        gc.freeze()
        for size, request_count in (1, 100), (50, 100), (500, 200), (5000, 10):
            requests: list[dict[str, Any]] = [
                {
                    "context": options.log[context_columns].sample(1, seed=n).row(0, named=True),
                    "candidates": items.sample(size, with_replacement=True, seed=n).to_dicts(),
                }
                for n in range(request_count)
            ]
            np.testing.assert_allclose(rankers[0](requests[0]), rankers[1](requests[0]), atol=1e-5)
            times: list[list[float]] = [[], [], []]
            for round_index in range(5):  # Interleaved, so all three run under the same load.
                for rank, durations in zip(
                    [*rankers, create_http_ranker(options.port)], times, strict=True
                ):
                    durations += time_requests(
                        rank,
                        requests[round_index::5][
                            : request_count // 20 + 1 if rank is rankers[0] else None
                        ],
                    )
            feast, direct, remote = (np.percentile(durations, [50, 99]) for durations in times)
            results = feast[0], *direct, feast[0] / direct[0], *remote
            logger.info(f"Timed {size:,} candidates: {feast[0]:.0f} ms with plain Feast.")
            rows.append([f"{size:,}", *(f"{result:.1f}" for result in results)])
    finally:
        server.terminate()
    print(
        format_table(["candidates", "feast p50", "Ranker p50", "p99", "×", "HTTP p50", "p99"], rows)
    )


if __name__ == "__main__":
    main()
