"""The description and the encoding of a model's inputs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

RARE = 0
"""In every field, the id of values that are rare in the training rows, or absent from them."""


@dataclass(frozen=True)
class Field:
    """One input of a model. Its vector is the weighted sum of the table rows in its slots.

    A category fills one slot. A list fills several, with weights that average them. A number is
    a bin, the two adjacent knots that it is interpolated between, or one row scaled by the value.
    """

    name: str
    rows: int
    """The number of ids, each of which has one table row."""
    slots: int = 1
    scaled: bool = False
    """Whether the weight is the number itself."""
    recent_of: str | None = None
    """For a list of recent clicks: the field whose ids it holds."""


class Batch(NamedTuple):
    """Encoded impressions. The fields' slots are concatenated in the fields' order."""

    ids: "Tensor"
    """(B, S) integers, each counted from 0 within its field."""
    weights: "Tensor | None" = None
    """(B, S) floats, or None when every weight is 1."""
