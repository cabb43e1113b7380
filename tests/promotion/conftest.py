import pytest

from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.promotion import champion_comparison, smoke_test, workflow


@pytest.fixture(autouse=True)
def run_smoke_test_in_process(monkeypatch):
    """Save the start of a process per decision. The session's project used the real smoke test."""

    def score_test_rows(project, bundle):
        rows = EncodedDataset(project.dataset_directory).load_rows("test")
        scorer = smoke_test.create_scorer(project, bundle, len(rows))
        return smoke_test.ModelScores(
            scorer(rows), smoke_test.measure_latency(project, scorer, rows)
        )

    for module in (champion_comparison, workflow):
        monkeypatch.setattr(module, "run_smoke_test", score_test_rows)
