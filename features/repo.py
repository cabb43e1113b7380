"""The definitions that `feast apply` reads. They follow the schema in `params.yaml`."""

from fibinet.features.definitions import definitions
from fibinet.project import Project

# Feast looks for definitions among a module's globals, and runs in this file's directory.
globals().update({f"_{index}": item for index, item in enumerate(definitions(Project.find()))})
