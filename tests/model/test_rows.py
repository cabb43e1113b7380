import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fibinet.model import rows as rows_module
from fibinet.model.rows import EncodedRows


def create_rows(row_count):
    """Return rows whose only id is their index. Every fifth is a click."""
    indices = np.arange(row_count, dtype=np.int32)
    return EncodedRows(indices[:, None], None, (indices % 5 == 0).astype(np.uint8))


@given(st.integers(1, 700), st.integers(1, 90), st.sampled_from([1.0, 0.3]))
def test_epoch_has_each_sampled_row_once(row_count, batch_size, keep_negatives):
    rows = create_rows(row_count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows_module, "BLOCK_ROWS", 16)
        patch.setattr(rows_module, "BLOCKS_PER_WINDOW", 5)
        batches = list(rows.iter_shuffled(batch_size, np.random.default_rng(0), keep_negatives))
    ids = np.concatenate([batch.ids[:, 0] for batch in batches])
    assert len(set(ids)) == len(ids) == rows.count_sampled_rows(keep_negatives)
    assert set(range(0, row_count, 5)) <= set(ids)
    assert all(len(batch) == batch_size for batch in batches[:-1])


def test_ids_are_counted_at_their_offset():
    assert create_rows(3).count_ids(np.array([2], np.int32), 6).tolist() == [0, 0, 1, 1, 1, 0]
