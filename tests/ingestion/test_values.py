"""Each way of writing a value parses to the same value."""

import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fibinet import sql
from fibinet.config.params import DatasetConfig
from fibinet.config.schema import ModelInput, Schema, TimeConfig
from fibinet.dataset.fitting import fit_encoder
from fibinet.errors import FibinetError
from fibinet.ingestion import formats, values
from fibinet.ingestion.reader import Reader
from fibinet.ingestion.times import parse_times
from fibinet.resources import Resources

SCHEMA = Schema.from_dict({"label": "y", "fields": {"id": "categorical", "n": "numeric"}})


def read_file(path):
    blocks = list(Reader.for_logs(SCHEMA).read(path, path.name))
    return pl.concat(block.rows for block in blocks), pl.concat(block.rejected for block in blocks)


def test_seven_is_one_id_in_every_format(tmp_path):
    (tmp_path / "a.csv").write_text('y,id,n\n1,7,1\n0,"7",1\n0,7.0,1\n0,,1\n')
    lines = [json.dumps({"y": 1, "id": value, "n": 1}) for value in (7, "7", 7.0, None)]
    (tmp_path / "b.jsonl").write_text("\n".join(lines))
    for name, dtype in ("c", pl.Float64), ("d", pl.Int32), ("e", pl.String):
        ids = pl.Series([7, 7, 7, None]).cast(dtype)
        pl.DataFrame({"y": True, "id": ids, "n": 1}).write_parquet(tmp_path / f"{name}.parquet")
    for path in tmp_path.iterdir():
        assert read_file(path)[0]["id"].to_list() == ["7", "7", "7", None], path.name


def test_hashes_that_look_like_numbers_stay_text():
    hashes = ["00e12345", "12e45678", "007"]
    assert values.parse_categories(pl.Series(hashes)).values.to_list() == hashes


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_huge_ids_late_in_a_file_keep_every_digit(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(formats, "CHUNK_CHARACTERS", 10_000)
    ids = [*range(5000), 18446744073709551615, 18446744073709551614]
    csv, jsonl = (f"0,{n},1" for n in ids), (f'{{"y":0,"id":{n},"n":1}}' for n in ids)
    (path := tmp_path / f"a.{suffix}").write_text(
        "\n".join(["y,id,n", *csv] if suffix == "csv" else jsonl)
    )
    assert read_file(path)[0]["id"].to_list() == list(map(str, ids))


def test_ids_that_a_spreadsheet_rounded_are_rejected(tmp_path):
    (tmp_path / "a.csv").write_text("y,id,n\n1,1.84467E+19,1\n0,5,1\n")
    assert "lost digits" in read_file(tmp_path / "a.csv")[1]["_reason"].item()


@pytest.mark.parametrize("method", ["knots", "bins", "scaled"])
def test_extreme_counts_give_finite_input_and_empty_is_not_zero(method, tmp_path):
    numbers = values.parse_numbers(pl.Series(["-3", "0", "", "2147483647", "inf", "-inf"])).values
    rows = numbers.alias("n").to_frame()
    rows.with_columns(_line=1, _time=0).write_parquet(path := tmp_path / "rows.parquet")
    encoder = fit_encoder(
        [ModelInput("n", "number")],
        sql.scan_parquet(path),
        6,
        DatasetConfig(numbers=method),
        Resources(),
    )
    encoded = encoder.encode(rows)
    assert encoded.weights is None or np.isfinite(encoded.weights).all()
    assert encoded.ids[2].tolist() != encoded.ids[1].tolist()
    restored = type(encoder).from_files(encoder.to_files())
    assert all(np.array_equal(restored.encode(rows[i]).ids[0], encoded.ids[i]) for i in range(6))


def test_an_empty_column_keeps_its_declared_type(tmp_path):
    (tmp_path / "a.csv").write_text("y,id,n\n1,,\n0,,\n")
    rows, _ = read_file(tmp_path / "a.csv")
    assert (rows["id"].dtype, rows["n"].dtype, len(rows)) == (pl.String, pl.Float64, 2)


@pytest.mark.parametrize("pair", [("1", "0"), ("1", "-1"), ("TRUE", "false"), ("1.0", "0.0")])
def test_each_spelling_of_labels_gives_a_click_and_a_non_click(pair):
    assert values.parse_labels(pl.Series(pair)).values.clip(0, 1).to_list() == [1, 0]


def test_a_rare_minus_one_among_zeros_is_an_invalid_label():
    assert values.parse_labels(pl.Series(["-1", *["0", "1"] * 100])).bad.arg_true().to_list() == [0]


@pytest.mark.parametrize(
    ("text", "time_format"),
    [
        ("2025-03-14T15:00:00+01:00", "iso"),
        ("2025-03-14 14:00:00Z", "iso"),
        ("2025-03-14 15:00", "iso"),
        ("14.03.2025 15:00:00", "iso"),
        ("14/03/2025 15:00", "iso"),
        ("3/14/2025 3:00:00 PM", "iso"),
        ("1741960800", "epoch_s"),
        ("1741960800000", "epoch_ms"),
        ("25031415", "%y%m%d%H"),
    ],
)
def test_each_time_format_gives_the_same_instant(text, time_format):
    timestamp = parse_times(
        pl.Series([text]), TimeConfig("t", time_format, "Europe/Paris"), "a.csv"
    ).values.item()
    assert timestamp.timestamp() == 1741960800


def test_a_date_that_can_be_read_in_two_ways_is_refused():
    with pytest.raises(FibinetError, match="day first or month first"):
        parse_times(pl.Series(["03/04/2025"]), TimeConfig("t"), "a.csv")


@given(st.lists(st.floats(-1e9, 1e9).map(lambda x: round(x, 2)), min_size=1), st.sampled_from(".,"))
def test_numbers_survive_grouping_and_either_decimal_mark(numbers, mark):
    swap = str.maketrans(".,", ",." if mark == "," else ".,")
    cells = pl.Series([f"{number:,.2f}".translate(swap) for number in numbers])
    assert (
        values.parse_numbers(cells, values.detect_decimal_mark([cells], ";")).values.to_list()
        == numbers
    )


@given(st.lists(st.none() | st.text("07a.,+ \xa0") | st.sampled_from(["tRuE", *values.MISSING])))
def test_a_category_does_not_depend_on_the_other_cells(cells):
    individual_values = [
        values.parse_categories(pl.Series([c], dtype=pl.String)).values.item() for c in cells
    ]
    assert values.parse_categories(pl.Series([*cells, " 7.0"])).values.to_list() == [
        *individual_values,
        "7",
    ]
    assert not {"tRuE", *values.MISSING} & set(individual_values)


@given(st.lists(st.text('01a,"; ', max_size=9), max_size=30))
def test_every_line_is_a_row_or_rejected_or_skipped(tmp_path_factory, lines):
    lines = ["y,id,n", *["1,a,2"] * 40, *lines, "0,b,3"]
    (path := tmp_path_factory.mktemp("lines") / "a.csv").write_text("\n".join(lines) + "\n")
    blocks = list(
        Reader.for_logs(Schema.from_dict(SCHEMA.to_dict() | {"decimal": "."})).read(path, "a")
    )
    assert sum(len(block.rows) + len(block.rejected) + block.skipped for block in blocks) == len(
        lines
    )
    assert blocks[-1].rows["_line"][-1] == len(lines)
