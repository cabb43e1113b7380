"""Slices: subsets of the test rows that are evaluated separately."""

from collections.abc import Iterator

import numpy as np

from fibinet import metrics
from fibinet.config.schema import Schema
from fibinet.dataset.encoder import Encoder
from fibinet.metrics import Array
from fibinet.model.fields import RARE
from fibinet.model.rows import EncodedRows

MIN_SLICE_ROWS = 300
_MIN_SLICE_FRACTION = 0.05
_MIN_COLD_START_ROWS = 30


def list_slices(encoder: Encoder, schema: Schema, rows: EncodedRows) -> Iterator[tuple[str, Array]]:
    """Yield each slice's name and row mask: unseen users and items, and each common category."""
    total_weight = metrics.sum_weights(rows.labels, rows.sample_weights)
    min_row_count = max(MIN_SLICE_ROWS, _MIN_SLICE_FRACTION * total_weight)
    roles = {schema.user: "users", schema.item: "items"}
    for codec in sorted(
        encoder.list_categorical_codecs(), key=lambda codec: codec.name not in roles
    ):
        ids = np.ascontiguousarray(rows.ids[:, encoder.slots[codec.name].start])
        counts = np.bincount(ids, rows.sample_weights)
        is_common = (counts >= min_row_count) & (np.count_nonzero(counts) > 1)
        if codec.name in roles and counts[RARE] >= _MIN_COLD_START_ROWS:
            yield f"unseen or rare {roles[codec.name]}", ids == RARE
            is_common[RARE] = False
        for index in np.flatnonzero(is_common).tolist():
            value = "unseen or rare" if index == RARE else codec.vocabulary[index - 1] or "empty"
            yield f"{codec.name}: {value}", ids == index
