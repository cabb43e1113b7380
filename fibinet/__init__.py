"""A nightly click-through-rate pipeline: from raw logs to a promoted FiBiNET."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fibinet.serving.ranker import Ranker

__all__ = ["Ranker"]


def __getattr__(name: str) -> object:
    # Every command imports this package, and few of them need torch and Feast.
    if name == "Ranker":
        from fibinet.serving.ranker import Ranker

        return Ranker
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
