"""A bundle's networks, loaded and ready to score."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from fibinet.artifacts.bundle import Bundle, BundleMember
from fibinet.model.hardware import NUMBA_ROWS, Hardware
from fibinet.model.predictor import Predictor
from fibinet.model.rows import EncodedRows
from fibinet.model.settings import TrainingConfig

_WARM_UP_ROWS = 1, 2, 256


class Scorer:
    """Computes a bundle's logits.

    Args:
        bundle: The model.
        root: The directory from which custom models are imported.
        training: The settings that select the device and the precision.
        row_count: About how many rows will be scored. By default, as many as a server scores.
    """

    def __init__(
        self, bundle: Bundle, root: Path, training: TrainingConfig, row_count: int = NUMBA_ROWS
    ) -> None:
        self.hardware = Hardware.for_scoring(training, row_count)
        self._encoder = bundle.encoder
        self.members = [
            (member.weight, load_member(bundle, member, root).freeze(self.hardware))
            for member in bundle.manifest.members
        ]

    def __call__(self, rows: EncodedRows) -> NDArray[np.float32]:
        """Return the logit of each row."""
        logits = np.zeros(len(rows), np.float32)
        for weight, model in self.members:
            logits += weight * model.score(rows, self.hardware)
        return logits

    def warm_up(self) -> None:
        """Compile the kernels now, so that the first requests do not wait for that."""
        for row_count in _WARM_UP_ROWS:
            self(self._encoder.create_unseen_rows(row_count))


def load_member(bundle: Bundle, member: BundleMember, root: Path) -> Predictor:
    """Build one of a bundle's networks with its weights, in evaluation mode."""
    settings = TypeAdapter(member.load_settings_class(root)).validate_python(member.settings)
    model = Predictor(member.kind, bundle.encoder.fields, settings)
    model.load_safetensors(bundle.files[member.file])
    return model.eval()
