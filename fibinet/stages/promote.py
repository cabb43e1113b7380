"""The `promote` stage: make the winner the champion if it passes the gate."""

from fibinet.project import Project
from fibinet.promotion.cache_pruning import prune_artifacts
from fibinet.promotion.workflow import promote_manually, promote_winner


def promote_model(project: Project, name: str | None, reason: str) -> None:
    """Promote `name` manually or, without one, the winner through the gate.

    Afterwards, a live run prunes the registry and DVC's cache.
    """
    if name:
        promote_manually(project, name, reason)
    else:
        promote_winner(project)
    if project.is_live:
        prune_artifacts(project)
