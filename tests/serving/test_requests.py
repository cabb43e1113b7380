"""Parsing of requests whose context is large."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fibinet.config.schema import Schema
from fibinet.model.fields import Field
from fibinet.serving.requests import MAX_CANDIDATES, RequestError, RequestParser

SLOT_COUNT = 5
FIELDS = {"ad": "categorical", "tags": "multi", "top_tag": {"kind": "first", "column": "tags"}}
TAGS = [f"tag{index}" for index in range(1000)]


def create_parser(**extra_fields):
    schema = Schema.from_dict({"label": "click", "fields": FIELDS | extra_fields})
    return RequestParser(schema, [Field("tags", 100, SLOT_COUNT)], ())


@pytest.mark.parametrize("tags", [TAGS, ",".join(TAGS)], ids=["list", "text"])
@pytest.mark.parametrize("last_candidate", [{}, {"tags": "other"}], ids=["shared", "overridden"])
def test_a_long_context_list_is_truncated_before_it_is_broadcast(tags, last_candidate):
    candidates = [{}] * (MAX_CANDIDATES - 1) + [last_candidate]
    rows = create_parser().parse({"ad": 1, "tags": tags}, candidates)
    assert len(rows) == MAX_CANDIDATES
    assert rows["tags"][:-1].unique().to_list() == [TAGS[:SLOT_COUNT]]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["a", " b", "7.0", 7, "", None, "null", "TRUE"])), st.booleans())
def test_truncation_keeps_the_items_that_the_model_uses(items, as_text):
    items = [None] * 300 + items + ["z"] * 300
    context = {"ad": 1, "tags": ",".join(map(str, items)) if as_text else items}
    expected, actual = (create_parser().parse(context, [{}] * count) for count in (1, 500))
    assert actual["tags"][0].to_list() == expected["tags"][0].to_list()[:SLOT_COUNT]
    assert actual["top_tag"][0] == expected["top_tag"][0]


@pytest.mark.parametrize(
    ("tags", "extra_fields"),
    [(["x" * 10_000] * 5, {}), (TAGS, {"all_tags": {"kind": "categorical", "column": "tags"}})],
    ids=["long items", "also read as a category"],
)
def test_a_context_that_is_too_large_to_broadcast_is_refused(tags, extra_fields):
    with pytest.raises(RequestError, match='"tags"'):
        create_parser(**extra_fields).parse({"ad": 1, "tags": tags}, [{}] * MAX_CANDIDATES)
