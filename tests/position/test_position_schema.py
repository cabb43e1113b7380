import polars as pl
import pytest

from fibinet.config.schema import BASELINE_SCORE, REQUEST, Schema
from fibinet.ingestion.reader import Reader

FIELDS = {"ad": "categorical"}


def create_schema(fields=None, **keys):
    return Schema.from_dict({"label": "click", "fields": FIELDS | (fields or {}), **keys})


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({}, "Slot"),
        ({"slot": "numeric"}, "slot"),
        ({"rank": {"kind": "band", "column": "slot", "edges": [2, 5]}}, "rank"),
    ],
)
def test_the_position_is_a_field_that_no_model_or_request_has(fields, name):
    schema = create_schema(fields, position="Slot")
    assert schema.position == name
    assert [item.name for item in schema.list_inputs()] == ["ad"]
    assert Reader.for_requests(schema).list_columns() == ["ad"]
    assert Schema.from_dict(schema.to_dict()) == schema


@pytest.mark.parametrize(
    ("fields", "keys", "message"),
    [
        ({"slot": "multi"}, {"position": "slot"}, "position must be"),
        ({}, {"position": "click"}, "label"),
        ({}, {"position": "ad"}, "is the position"),
        (
            {"slot": "numeric", "top": {"kind": "band", "column": "slot", "edges": [2]}},
            {"position": "slot"},
            '`position` and the field "top"',
        ),
        (
            {},
            {"position": "slot", "time": "ts", "history": {"h": {"keys": ["ad", "slot"]}}},
            "history.h.keys",
        ),
        ({"id": "categorical"}, {"request": "id"}, '`request` and the field "id"'),
        ({"score": "numeric"}, {"baseline_score": "score"}, "`baseline_score` and the field"),
    ],
)
def test_no_feature_can_be_derived_from_these_columns(fields, keys, message):
    with pytest.raises(ValueError, match=message):
        create_schema(fields, **keys)


def test_unset_keys_are_not_serialized():
    assert not {"position", "request", "baseline_score"} & create_schema().to_dict().keys()


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ("click,ad,id,score\n1,a,r1,0.5\n0,b,r1,\n", [0.5, None]),
        ("click,ad,id\n1,a,r1\n0,b,r1\n", [None, None]),
    ],
)
def test_a_row_or_a_file_may_lack_the_baseline_score(tmp_path, text, scores):
    (path := tmp_path / "a.csv").write_text(text)
    reader = Reader.for_logs(create_schema(request="id", baseline_score="score"))
    rows = pl.concat(block.rows for block in reader.read(path, "a.csv"))
    assert rows[BASELINE_SCORE].to_list() == scores
    assert rows[REQUEST].to_list() == ["r1", "r1"]
