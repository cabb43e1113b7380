"""Imports Feast without changing the settings of the program that embeds a `Ranker`."""

import os
import sys
import warnings
from importlib import import_module

_PROMETHEUS_VARIABLES = ("PROMETHEUS_MULTIPROC_DIR", "PROMETHEUS_MULTIPROCESS_DIR")


def import_feast() -> None:
    """Import Feast, then restore the environment variables and warning filters that it changes.

    On import, Feast sets the variables that switch `prometheus_client` to multiprocess mode.
    """
    if "feast" in sys.modules:
        return
    import_module("prometheus_client")  # It selects its mode on import, so it must come first.
    unset_variables = [name for name in _PROMETHEUS_VARIABLES if name not in os.environ]
    with warnings.catch_warnings():
        import_module("feast.metrics")
    for name in unset_variables:
        os.environ.pop(name, None)
