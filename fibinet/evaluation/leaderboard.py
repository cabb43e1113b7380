"""`reports/leaderboard.json`, typed. Flows and `status` read it, so its imports are light."""

from dataclasses import asdict, dataclass
from typing import Any

from fibinet.console import format_table
from fibinet.filesystem import read_json, write_json
from fibinet.project import Project

_COLUMNS = {
    "validation_log_loss": ("validation loss", ".4f"),
    "auc": ("test AUC", ".4f"),
    "request_auc": ("per-request AUC", ".4f"),
    "request_ndcg": ("NDCG", ".4f"),
    "log_loss": ("test log loss", ".4f"),
    "parameters": ("parameters", ","),
    "train_rows_per_s": ("train rows/s", ","),
}
"""The title and the number format of each column of the table."""


@dataclass(frozen=True)
class LeaderboardEntry:
    """One model's results. Metrics without the prefix `validation_` are on the test rows."""

    auc: float
    log_loss: float
    normalised_entropy: float
    calibration: float
    validation_auc: float
    validation_log_loss: float
    parameters: int
    dense_parameters: int
    train_rows_per_s: int
    score_rows_per_s: int
    train_seconds: float
    hardware: str
    user_auc: float | None
    test_rows: int
    minus_winner: dict[str, list[float]]
    """For each metric, the 95% confidence interval of its difference from the winner's."""
    members: dict[str, float] | None = None
    """The blend's member models and their weights."""
    request_auc: float | None = None
    request_ndcg: float | None = None


@dataclass(frozen=True)
class BaselineEntry:
    """The production model's results, on the test rows that have its score.

    Attributes:
        column: The value of `schema.baseline_score`.
        test_rows: The number of those rows.
        metrics: By the names of `LeaderboardEntry`. Scores that are not probabilities have only
            the ranking metrics, and rows without both a click and a non-click have none.
        winner_metrics: The winner's values of the same metrics, on the same rows.
        minus_winner: For each metric, the 95% confidence interval of the difference.
    """

    column: str
    test_rows: int
    metrics: dict[str, float]
    winner_metrics: dict[str, float]
    minus_winner: dict[str, list[float]]

    @property
    def title(self) -> str:
        return f"{self.column} (baseline)"


@dataclass(frozen=True)
class Leaderboard:
    """The result of the `compare` stage. The field names are the keys of the JSON file."""

    winner: str
    models: dict[str, LeaderboardEntry]
    """In ascending order of validation log loss."""
    failed: dict[str, str]
    """The error message of each candidate model that has no usable training run."""
    split: str
    best_possible: dict[str, float] | None
    """The metrics of the true click probabilities, if the logs are simulated."""
    baseline: BaselineEntry | None = None
    """It is not among `models`, so it cannot win."""

    def to_table(self) -> list[dict[str, str]]:
        """Return one row per model, as formatted cells by column title."""
        results: dict[str, dict[str, Any]] = {n: asdict(entry) for n, entry in self.models.items()}
        columns = [key for key in _COLUMNS if results[self.winner][key] is not None]
        if self.baseline and self.baseline.metrics:
            results[self.baseline.title] = self.baseline.metrics

        def format_cell(values: dict[str, Any], key: str) -> str:
            return "" if values.get(key) is None else format(values[key], _COLUMNS[key][1])

        return [
            {"model": name} | {_COLUMNS[key][0]: format_cell(values, key) for key in columns}
            for name, values in results.items()
        ]

    def describe_baseline(self) -> str | None:
        """Return a sentence that compares the winner with the baseline, if there is one."""
        if not (baseline := self.baseline):
            return None
        row_count = self.models[self.winner].test_rows
        coverage = f"{baseline.test_rows:,} of {row_count:,} test rows"
        if not baseline.metrics:
            return (
                f'schema.baseline_score: {coverage} have a value in "{baseline.column}"; '
                "a comparison requires clicks and non-clicks among them."
            )
        lower_bound, upper_bound = baseline.minus_winner.get("auc", (0, 0))
        significance = "not significant" if lower_bound <= 0 <= upper_bound else "significant"
        rows = f" on the {coverage} that have its score" if baseline.test_rows < row_count else ""
        return (
            f"The baseline, {baseline.column}, has test AUC {baseline.metrics['auc']:.4f} against "
            f"the winner's {baseline.winner_metrics['auc']:.4f}{rows}; "
            f"the difference is {significance}."
        )

    def list_notes(self) -> list[str]:
        """Return the sentences that accompany the table: the failures first, the winner last."""
        notes = list(self.failed.values())
        if comparison := self.describe_baseline():
            notes.append(comparison)
        if self.best_possible:
            auc = self.best_possible["auc"]
            notes.append(f"The logs are simulated; the best possible test AUC is {auc:.4f}.")
        return [*notes, f"Winner, by validation log loss: {self.winner}."]


def read_leaderboard(project: Project) -> Leaderboard:
    """Read the last run's leaderboard, or raise `FibinetError` if there is none."""
    document: dict[str, Any] = read_json(project.leaderboard_path, made_by="compare")
    models = {name: LeaderboardEntry(**entry) for name, entry in document.pop("models").items()}
    if "baseline" in document:
        document["baseline"] = BaselineEntry(**document["baseline"])
    return Leaderboard(models=models, **document)


def write_leaderboard(project: Project, leaderboard: Leaderboard) -> None:
    """Write `reports/leaderboard.json`. Optional keys are omitted where they do not apply."""
    document = asdict(leaderboard)
    for section in (document, *document["models"].values()):
        for key in ("baseline", "members", "request_auc", "request_ndcg"):
            if section.get(key) is None:
                section.pop(key, None)
    write_json(project.leaderboard_path, document)


def format_leaderboard(leaderboard: Leaderboard) -> str:
    """Format the leaderboard as a Markdown table, followed by its notes."""
    rows = leaderboard.to_table()
    table = format_table(list(rows[0]), [list(row.values()) for row in rows])
    return "\n".join([table, "", *leaderboard.list_notes()])
