"""The codec of vectors standardizes, reduces and survives a change of its statistics."""

import numpy as np
import polars as pl
import pytest

from fibinet.dataset.encoder import Encoder
from fibinet.dataset.vector_codec import MAX_COMPONENTS, VectorCodec
from fibinet.model.fields import RARE


def create_rows(matrix):
    return pl.DataFrame({"v": matrix}).cast(pl.List(pl.Float32))


def fit_codec(matrix):
    return VectorCodec.fit("v", create_rows(matrix)["v"], matrix.shape[1])


def test_the_encoding_ignores_each_components_scale_and_offset():
    matrix = np.random.default_rng(0).normal(size=(200, 3)) * [1, 1, 0]
    weights = [
        fit_codec(m).encode(create_rows(m))[1] for m in (matrix, matrix * [1e6, 1e-3, 1] + 0.1)
    ]
    assert weights[0] == pytest.approx(weights[1], abs=1e-3)


def test_a_missing_vector_has_only_the_rare_row():
    rows = pl.DataFrame({"v": [None, [1e38, 0]]}, {"v": pl.List(pl.Float32)})
    encoded = Encoder([fit_codec(np.eye(2))]).encode(rows)
    assert (encoded.ids[0, 0], encoded.weights[0].tolist()) == (RARE, [1, 0, 0])
    assert np.isfinite(encoded.weights).all()


def test_a_long_vector_keeps_its_principal_components_when_stored():
    rng = np.random.default_rng(1)
    factors = rng.normal(size=(500, 10))
    rows = create_rows(matrix := factors @ rng.normal(size=(10, 200)))
    weights = Encoder.from_files(Encoder([fit_codec(matrix)]).to_files()).encode(rows).weights
    assert weights.shape == (500, MAX_COMPONENTS + 1)
    assert np.linalg.lstsq(weights[:, :11].astype(float), factors)[1].max() < 1


def test_a_warm_start_keeps_the_fields_embedding():
    rng = np.random.default_rng(2)
    old, new = fit_codec(rng.normal(size=(50, 3))), fit_codec(matrix := rng.normal(1, 2, (50, 3)))
    old_table = rng.normal(size=(old.field.rows, 4))
    ids, weights = new.map_rows_from(old)
    new_table = np.vstack([old_table[:1], (old_table[ids] * weights[:, :, None]).sum(1)])

    def embed(codec, table):
        ids, weights = codec.encode(create_rows(matrix))
        return (table[ids] * weights[:, :, None]).sum(1)

    assert embed(new, new_table) == pytest.approx(embed(old, old_table), abs=1e-4)
