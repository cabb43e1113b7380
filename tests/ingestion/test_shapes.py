"""Nested records, lists of items, Hive paths and unusual separators give flat rows."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ingestion.helpers import ingest_contents, read_rows
from polars.testing import assert_frame_equal

from fibinet.config.schema import Schema
from fibinet.errors import FibinetError
from fibinet.ingestion import formats, items, json_records
from fibinet.ingestion.nested import MAX_DEPTH
from fibinet.ingestion.reader import Reader
from fibinet.ingestion.row_ids import (
    MAX_ITEM_COUNT,
    get_line_number,
    pack_row_ids,
    split_row_ids,
    unpack_row_ids,
)
from fibinet.ingestion.selection import ColumnSelection

NESTED_FORMATS = pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
REQUESTS = [
    {"id": 7, "ctx": {"page": {"site": "a"}}, "ads": [{"id": 1, "y": 0}, {"id": 2, "y": 1}]},
    {"id": 8, "ctx": {"page": {"site": "b"}}, "ads": []},
    {"id": 9, "ctx": {"page": None}, "ads": [{"id": 3, "y": 1}]},
    {"id": 10, "ctx": None, "ads": None},
]


def select_column(column, kind="categorical", **options):
    return {"kind": kind, "column": column, **options}


def write_records(directory, records, suffix):
    path = directory / f"log.{suffix}"
    if suffix == "parquet":
        pl.DataFrame(records, infer_schema_length=None).write_parquet(path)
    elif suffix == "json":
        path.write_text(json.dumps(records, indent=2))
    else:
        path.write_text("\n".join(map(json.dumps, records)))
    return path


def read_file(path, fields, name=None, **options):
    """Return the rows, the rejected rows and the number of skipped lines."""
    schema = Schema.from_dict({"label": "y", "fields": fields} | options)
    blocks = list(Reader.for_logs(schema).read(path, name or path.name))
    rows, rejected = pl.concat(b.rows for b in blocks), pl.concat(b.rejected for b in blocks)
    return rows, rejected, sum(block.skipped for block in blocks)


def survey_file(path, name=None, **options):
    selection = ColumnSelection(["y"], survey=True, **options)
    return next(formats.read_cells(path, selection, name or path.name))


@given(st.lists(st.tuples(st.integers(1, 2**40), st.integers(0, MAX_ITEM_COUNT)), unique=True))
def test_row_ids_ascend_and_keep_their_line(pairs):
    lines, indices = pl.DataFrame(sorted(pairs), {"a": pl.Int64, "b": pl.Int64}, orient="row")
    first_ids, second_ids = split_row_ids(pack_row_ids(lines, indices))
    row_ids = [row_id for pair in zip(first_ids, second_ids, strict=True) for row_id in pair]
    assert row_ids == sorted(set(row_ids))
    assert list(zip(*unpack_row_ids(second_ids), strict=True)) == sorted(pairs)
    assert list(map(get_line_number, split_row_ids(lines)[1])) == lines.to_list()


@NESTED_FORMATS
def test_each_item_is_a_row_with_its_requests_columns(tmp_path, suffix):
    fields = {
        "ad": select_column("id"),
        "same_ad": select_column("ads.id"),
        "request": select_column("$.id"),
        "site": select_column("CTX.page.site"),
    }
    path = write_records(tmp_path, REQUESTS[:3], suffix)
    rows, rejected, skip_count = read_file(path, fields, items="ads")
    expected = [(0, "1", "1", "7", "a"), (1, "2", "2", "7", "a"), (1, "3", "3", "9", None)]
    assert rows.select("_label", *fields).rows() == expected
    assert list(zip(*unpack_row_ids(rows["_line"]), strict=True)) == [(1, 0), (1, 1), (3, 0)]
    assert (len(rejected), skip_count) == (0, 1)


ITEM = st.fixed_dictionaries({"ad": st.integers(0, 9), "y": st.integers(0, 1)})


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.none() | st.lists(ITEM, max_size=4), max_size=12), st.integers(20, 400))
def test_items_equal_a_plain_loop_in_any_chunks(tmp_path_factory, item_lists, chunk_size):
    item_lists = [[{"ad": 0, "y": 0}], *item_lists]
    records = [{"user": index, "r": {"ads": ads}} for index, ads in enumerate(item_lists)]
    expected = [
        (str(user), str(ad["ad"]), ad["y"])
        for user, ads in enumerate(item_lists)
        for ad in ads or ()
    ]
    directory, fields = (
        tmp_path_factory.mktemp("items"),
        {"user": "categorical", "ad": "categorical"},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "CHUNK_CHARACTERS", chunk_size)
        patch.setattr(json_records, "MAX_LINE_CHARACTERS", 500)
        patch.setattr(items, "CHUNK_ROWS", 5)
        for suffix in "jsonl", "json", "parquet":
            path = write_records(directory, records, suffix)
            rows, rejected, skip_count = read_file(path, fields, items="r.ads")
            assert rows.select("user", "ad", "_label").rows() == expected
            assert rows["_line"].is_sorted()
            assert (len(rejected), skip_count) == (0, sum(not ads for ads in item_lists))


def test_an_invalid_item_is_rejected_alone(tmp_path):
    records = [{"ads": [{"id": 1, "y": 0}]}, {"ads": [{"id": 2, "y": "?"}, {"id": 3, "y": 1}]}]
    path = write_records(tmp_path, records, "jsonl")
    rows, rejected, _ = read_file(path, {"id": "categorical"}, items="ads")
    assert rows["id"].to_list() == ["1", "3"]
    assert list(map(get_line_number, rejected["_line"])) == [2]


def test_a_line_with_too_many_items_is_rejected(tmp_path):
    records = [{"ads": [{"id": 1, "y": 0}] * count} for count in (1, MAX_ITEM_COUNT + 1)]
    path = write_records(tmp_path, records, "jsonl")
    rows, rejected, _ = read_file(path, {"id": "categorical"}, items="ads")
    assert len(rows) == 1
    assert "10,000" in rejected["_reason"].item()


@NESTED_FORMATS
def test_flat_records_mix_with_lists_of_items(tmp_path, suffix):
    records = [{"id": 1, "y": 1}, {"ads": [{"id": 2, "y": 0}]}]
    rows, _, _ = read_file(
        write_records(tmp_path, records, suffix), {"id": "categorical"}, items="ads"
    )
    assert rows.select("id", "_label").rows() == [("1", 1), ("2", 0)]


@NESTED_FORMATS
def test_parallel_lists_are_expanded_together(tmp_path, suffix):
    records = [
        {"ad": [1, 2], "y": [0, 1], "seen": [5]},
        {"ad": [3], "y": [1], "seen": [5, 6]},
        {"ad": [4, 5], "y": [1], "seen": []},
    ]
    path = write_records(tmp_path, records, suffix)
    rows, rejected, _ = read_file(path, {"ad": "categorical", "seen": "multi"}, items="ad")
    expected = [("1", 0, ["5"]), ("2", 1, ["5"]), ("3", 1, ["5", "6"])]
    assert rows.select("ad", "_label", "seen").rows() == expected
    assert "y has 1 values for the 2 items" in rejected["_reason"].item()
    cells = survey_file(write_records(tmp_path, records[:2], suffix))
    assert cells.items == "ad"
    assert cells.types == {"ad": pl.Int64, "y": pl.Int64, "seen": pl.List(pl.Int64)}


@NESTED_FORMATS
def test_a_path_through_a_list_of_objects_gives_a_list(tmp_path, suffix):
    records = [{"y": 0, "seen": seen} for seen in ([{"id": 1}, {"id": 2}], None, [{"id": 3}])]
    path = write_records(tmp_path, records, suffix)
    rows, _, _ = read_file(path, {"seen": select_column("seen.id", "multi")})
    assert rows["seen"].to_list() == [["1", "2"], None, ["3"]]
    cells = survey_file(path)
    assert (cells.items, cells.types["seen.id"]) == (None, pl.List(pl.Int64))


@NESTED_FORMATS
def test_a_missing_path_is_named(tmp_path, suffix):
    path = write_records(tmp_path, REQUESTS, suffix)
    with pytest.raises(FibinetError, match=r"missing columns ctx\.page\.url.*ctx\.page\.site"):
        read_file(path, {"url": select_column("ctx.page.url")}, items="ads")


@NESTED_FORMATS
def test_nesting_is_limited(tmp_path, suffix):
    value = 1
    for _ in range(MAX_DEPTH + 1):
        value = {"a": value}
    path = write_records(tmp_path, [value | {"y": 1}], suffix)
    with pytest.raises(FibinetError, match="nested more than 10"):
        read_file(path, {"a": select_column(".".join("a" * (MAX_DEPTH + 1)))})
    assert survey_file(path).types[".".join("a" * MAX_DEPTH)] == pl.Struct


@NESTED_FORMATS
def test_a_survey_finds_the_items_and_the_paths(tmp_path, suffix):
    cells = survey_file(write_records(tmp_path, REQUESTS[:3], suffix), "dt=2025-03-01/log")
    assert (cells.items, cells.partition_columns) == ("ads", ("dt",))
    integers = dict.fromkeys(["$.id", "id", "y"], pl.Int64)
    assert cells.types == integers | {"ctx.page.site": pl.String}
    assert cells.columns["$.id"].cast(int).to_list() == [7, 7, 9]
    assert cells.columns["id"].cast(int).to_list() == [1, 2, 3]


@pytest.mark.parametrize("text", ['[{"y": 1, "a": 1}, {"y": 1, "a', '[{"y": 1, "a": 1},'])
def test_a_truncated_array_is_an_error(tmp_path, text):
    (path := tmp_path / "log.json").write_text(text)
    with pytest.raises(FibinetError, match="element"):
        read_file(path, {"a": "numeric"})


def test_parquet_types_are_converted(tmp_path):
    columns = {
        "y": pa.array([True, None]).fill_null(False),
        "cookie": [b"u1", b"\xff\x00"],
        "cookies": [[b"u1", b"\x01"], None],
        "wait": [timedelta(seconds=1.5), None],
        "price": [Decimal("1.25"), None],
        "shop": [Decimal("7.00"), None],
        "os": pa.array(["ios", None]).dictionary_encode(),
        "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
        "tags": pa.array([[("k", "v")], []], pa.map_(pa.string(), pa.string())),
    }
    pq.write_table(pa.table(columns), path := tmp_path / "000000_0")
    fields = dict.fromkeys(["cookie", "shop", "os", "tags.k"], "categorical")
    fields |= {"wait": "numeric", "price": "numeric", "cookies": "multi", "pair": "multi"}
    fields["vector"] = select_column("pair", "vector", size=2)
    assert read_file(path, fields)[0].select(*fields).rows() == [
        ("u1", "7", "ios", "v", 1.5, 1.25, ["u1", "01"], ["1", "2"], [1, 2]),
        ("ff00", None, None, None, None, None, None, ["3", "4"], [3, 4]),
    ]
    assert survey_file(path).types["wait"] == pl.Duration


@pytest.mark.parametrize(
    ("directory", "column", "expected"),
    [
        ("dt=2025-03-01", "dt", datetime(2025, 3, 1, tzinfo=UTC)),
        ("dt=20250301/hour=7", "partition_time", datetime(2025, 3, 1, 7, tzinfo=UTC)),
        ("year=2025/month=3/day=1", "partition_time", datetime(2025, 3, 1, tzinfo=UTC)),
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_hive_directories_are_columns(tmp_path, directory, column, expected, suffix):
    path = write_records(tmp_path, [{"y": 1, "ad": "a"}], suffix)
    if suffix == "csv":
        path.write_text("y,ad\n1,a\n")
    name = f"_archive/3/{directory}/Site=a%2Fb/os=__HIVE_DEFAULT_PARTITION__/ad=b/{path.name}"
    fields = dict.fromkeys(["site", "os", "ad"], "categorical")
    rows, _, _ = read_file(path, fields, name, time=column)
    assert rows.select("_time", *fields).rows() == [(expected, "a/b", None, "a")]


@pytest.mark.parametrize("separator", ["\x01", " ", "^", "~", "\\", "¦", "\x1f"])
def test_any_separator_is_read(tmp_path, separator):
    lines = [["y", "a", "b"], ["1", "", f'"p{separator}q"'], ["0", "x", "r"]]
    (path := tmp_path / "log.txt").write_text("\n".join(map(separator.join, lines)))
    fields, expected = (
        {"a": "categorical", "b": "categorical"},
        [(None, f"p{separator}q"), ("x", "r")],
    )
    assert read_file(path, fields)[0].select(*fields).rows() == expected
    assert survey_file(path).separator == separator
    path.write_text("\n".join(map(separator.join, lines[1:])))
    rows, _, _ = read_file(path, fields, columns=lines[0], separator=separator)
    assert rows.select(*fields).rows() == expected


@pytest.mark.parametrize("time_format", ["%Y%m%d%H%M%S%3f", "%Y%m%d%H%M%S%f"])
def test_hive_text_needs_no_header_and_no_quoting(tmp_path, time_format):
    (path := tmp_path / "000000_0").write_text('1\x0120250301010203456\x01a^b\x01"x" y,,,,,z\n')
    fields = {"seen": {"kind": "multi", "separator": "^"}, "title": "categorical"}
    time = {"column": "ts", "format": time_format}
    rows, _, _ = read_file(path, fields, columns=["y", "ts", "seen", "title"], time=time)
    expected_time = datetime(2025, 3, 1, 1, 2, 3, 456000, tzinfo=UTC)
    assert rows.select("_time", *fields).rows() == [(expected_time, ["a", "b"], '"x" y,,,,,z')]


def test_a_survey_without_a_header_names_the_option(tmp_path):
    (path := tmp_path / "log.csv").write_text("1,a\n0,b\n")
    with pytest.raises(FibinetError, match="--columns"):
        survey_file(path)
    assert survey_file(path, order=["y", "ad"]).columns["ad"].to_list() == ["a", "b"]


def test_vectors_are_read_from_lists_and_text(tmp_path):
    fields = {"v": {"kind": "vector", "size": 2}}
    lists = [[0.5, -2], None, [], [1, None], [1], [1, "x"]]
    texts = ["[0.5, -2]", "", "[]", "1,nan", "1", "1,x"]
    for vectors in lists, texts:
        path = write_records(tmp_path, [{"y": 0, "v": vector} for vector in vectors], "jsonl")
        rows, rejected, _ = read_file(path, fields)
        assert rows["v"].to_list() == [[0.5, -2], None, None, None]
        assert rejected["_line"].to_list() == [5, 6]


def test_a_table_may_name_its_key_differently(tmp_path):
    table = {"files": "ads.csv", "key": "ad", "column": "id", "fields": {"brand": "categorical"}}
    schema = {"label": "y", "fields": {"ad": select_column("ad_id")}, "tables": {"ads": table}}
    contents = {"log.csv": "y,ad_id\n1,a\n", "ads.csv": "id,brand\na,b\n"}
    partitions = ingest_contents(tmp_path, contents, schema)
    assert read_rows(partitions, "ads").select("ad", "brand").rows() == [("a", "b")]


def test_overlapping_exports_of_requests_lose_only_repeated_items(tmp_path):
    records = [
        {"ts": 1_740_787_200 + n, "ads": [{"id": 3 * n + k, "y": k % 2} for k in range(3)]}
        for n in range(100)
    ]
    schema = {"label": "y", "items": "ads", "fields": {"id": "numeric"}}
    schema["time"] = {"column": "ts", "format": "epoch_s"}
    contents = {"a.json": json.dumps(records[:60]), "b.json": json.dumps(records[40:])}
    rows = read_rows(ingest_contents(tmp_path, contents, schema))
    assert_frame_equal(rows.select("id").sort("id"), pl.DataFrame({"id": range(300)}).cast(float))
