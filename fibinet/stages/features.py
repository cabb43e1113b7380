"""The `features` stage: build the side tables and the history."""

import logging

from fibinet.features.feature_sets import build_main_feature_set
from fibinet.ingestion.quarantine import load_validated_partitions
from fibinet.project import Project

logger = logging.getLogger(__name__)


def update_features(project: Project) -> None:
    """Bring `work/features` up to date with the validated partitions."""
    logger.info(build_main_feature_set(project, load_validated_partitions(project)))
