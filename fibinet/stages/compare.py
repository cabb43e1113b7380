"""The `compare` stage: rank the trained models and write the model report."""

from fibinet.evaluation.comparison import compare_models
from fibinet.project import Project


def compare_candidates(project: Project) -> None:
    """Write the leaderboard and the model report."""
    compare_models(project)
