"""Loads a bundle in a new process and scores the test rows. The gate evaluates those scores."""

import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fibinet.artifacts.bundle import Bundle
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.errors import FibinetError
from fibinet.filesystem import write_files
from fibinet.metrics import Array
from fibinet.model.rows import EncodedRows
from fibinet.project import Project

if TYPE_CHECKING:
    from fibinet.artifacts.scorer import Scorer

_REQUEST_ROWS, _LATENCY_REPEATS = 500, 7
_BUNDLE_DIRECTORY, _RESULT_FILE = "bundle", "result.npz"


class ModelScores(NamedTuple):
    """A model's logit for each test row, and its latency if `promotion.max_latency_ms` is set."""

    logits: Array
    latency_ms: float = 0.0


def run_smoke_test(project: Project, bundle: Bundle) -> ModelScores:
    """Score the dataset's test rows with `bundle`, in a process that has only its files."""
    with tempfile.TemporaryDirectory(prefix="fibinet-") as temp_directory:
        write_files(Path(temp_directory, _BUNDLE_DIRECTORY), bundle.files)
        command = [sys.executable, "-P", "-m", __name__, str(project.root), temp_directory]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        if process.returncode:
            cause = (process.stderr.strip().splitlines() or [f"exit code {process.returncode}"])[-1]
            raise FibinetError(f"{bundle.version} does not load in a new process: {cause}")
        with np.load(Path(temp_directory, _RESULT_FILE)) as result:
            scores = ModelScores(result["logits"], float(result["latency_ms"]))
    if not np.isfinite(scores.logits).all():
        raise FibinetError(f"{bundle.version} returns scores that are not finite.")
    return scores


def create_scorer(project: Project, bundle: Bundle, row_count: int) -> Scorer:
    """Load `bundle` to score `row_count` rows or, under a latency limit, as a server loads it."""
    from fibinet.artifacts.scorer import Scorer

    if project.params.promotion.max_latency_ms:
        return Scorer(bundle, project.root, project.params.training)
    return Scorer(bundle, project.root, project.params.training, row_count)


def measure_latency(project: Project, scorer: Scorer, rows: EncodedRows) -> float:
    """Return the median milliseconds to score 500 of `rows`, or 0 if there is no latency limit."""
    if not project.params.promotion.max_latency_ms:
        return 0.0
    request = rows[np.arange(_REQUEST_ROWS) % len(rows)]
    durations = timeit.repeat(lambda: scorer(request), number=1, repeat=_LATENCY_REPEATS)
    return 1000 * statistics.median(durations)


def _write_scores(project: Project, directory: Path) -> None:
    rows = EncodedDataset(project.dataset_directory).load_rows("test")
    scorer = create_scorer(project, Bundle.read(directory / _BUNDLE_DIRECTORY), len(rows))
    logits, latency_ms = scorer(rows), measure_latency(project, scorer, rows)
    np.savez(directory / _RESULT_FILE, logits=logits, latency_ms=latency_ms)


if __name__ == "__main__":
    _write_scores(Project(Path(sys.argv[1])), Path(sys.argv[2]))
