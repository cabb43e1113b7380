"""Loads the bundle that the `--model` option selects."""

from fibinet.artifacts.bundle import Bundle
from fibinet.artifacts.training_run import TrainingRun
from fibinet.project import Project
from fibinet.registry.model_registry import Registry


def load_bundle(project: Project, model_name: str | None) -> Bundle:
    """Return the model `model_name` of the last run, or the champion if it is None."""
    if model_name:
        return TrainingRun.open(project, model_name).bundle
    return Registry.from_project(project).load_champion()
