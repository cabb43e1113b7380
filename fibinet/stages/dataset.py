"""The `dataset` stage: join the features, split the rows and encode them."""

from fibinet.dataset.build import build_dataset
from fibinet.project import Project


def update_dataset(project: Project) -> None:
    """Write the encoded training, validation and test rows to `work/dataset`."""
    build_dataset(project, project.params.dataset, project.dataset_directory)
