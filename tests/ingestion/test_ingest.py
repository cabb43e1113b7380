"""Converting raw files to partitions."""

import gzip
import io
import json
from datetime import UTC, date, datetime

import polars as pl
import pyarrow as pa
import pytest
import support
from ingestion.helpers import SCHEMA, ingest_contents, read_rows

from fibinet.config.schema import Schema
from fibinet.errors import FibinetError
from fibinet.hashing import compute_fingerprint
from fibinet.ingestion.ingest import IngestOptions
from fibinet.ingestion.partitions import Partitions

LOGS = support.simulate_flat_day(0, 60)
CLEAN = LOGS.write_csv()


def write_parquet(rows=LOGS):
    rows.write_parquet(sink := io.BytesIO())
    return sink.getvalue()


VARIANTS = {
    "tabs.tsv": LOGS.write_csv(separator="\t"),
    "european.csv": LOGS.write_csv(separator=";", decimal_comma=True),
    "bars.txt": LOGS.write_csv(separator="|"),
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "quoted.csv": LOGS.write_csv(quote_style="always"),
    "gaps.csv": CLEAN.replace("\n", "\n\n,,,,,,\n"),
    "titled.csv": "Clicks by day,,,\n\n" + CLEAN,
    "hinted.csv": "sep=;\n" + LOGS.write_csv(separator=";"),
    "uppercase.CSV": LOGS.rename(str.upper).write_csv(),
    "reordered.csv": LOGS[LOGS.columns[::-1]].with_row_index("").write_csv(),
    "padded.csv": CLEAN.replace(",", ", "),
    "trailing.csv": CLEAN.replace("\n", ",\n"),
    "concatenated.csv": LOGS[:30].write_csv() + LOGS[30:].write_csv(),
    "words.csv": LOGS.with_columns(pl.col("click") == 1).write_csv(),
    "signs.csv": LOGS.with_columns(pl.col("click") * 2 - 1).write_csv(),
    "a.jsonl": LOGS.write_ndjson(),
    "a.csv.gz": gzip.compress(CLEAN.encode()),
    "a.jsonl.zst": pa.compress(LOGS.write_ndjson().encode(), "zstd", asbytes=True),
    "a.parquet": write_parquet(),
}


@pytest.fixture(scope="module")
def expected_rows(tmp_path_factory):
    return read_rows(ingest_contents(tmp_path_factory.mktemp("clean"), {"a.csv": CLEAN}))


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it_gives_the_same_rows(tmp_path, expected_rows, name):
    rows = read_rows(ingest_contents(tmp_path, {name: VARIANTS[name]}))
    assert len(rows) == 60
    assert rows.equals(expected_rows)


UNREADABLE = {
    "wide.csv": (CLEAN.encode("utf-16"), "not UTF-8"),
    "cut.csv.gz": (gzip.compress(CLEAN.encode())[:-30], "cannot be read to its end"),
    "cut.parquet": (write_parquet()[:-30], "cannot be read to its end"),
    "less.csv": (LOGS.drop("click", "site").write_csv(), 'no label column "click" and missing'),
    "short.csv": (LOGS.with_row_index("x").write_csv().removeprefix("x,"), "7 names, 8 fields"),
    "twice.csv": (LOGS.with_columns(AD=1).write_csv(), "appears twice"),
    "array.json": (json.dumps(LOGS.to_dicts())[:-1], "without closing"),
    "manifest.json": (json.dumps({"exported": 12}), "no label column"),
    "bare.csv": (LOGS.write_csv(include_header=False), "no header"),
    "lists.parquet": (
        write_parquet(LOGS.with_columns(user=pl.lit([[1], [2]]))),
        '"user" has the type',
    ),
    "empty.csv": ("", "is empty"),
    "header.csv": (LOGS[:0].write_csv(), "has no rows"),
}


def test_unreadable_files_get_an_error_and_the_others_are_ingested(tmp_path, expected_rows):
    contents = {name: content for name, (content, _) in UNREADABLE.items()}
    partitions = ingest_contents(tmp_path, contents | {"good.csv": CLEAN})
    assert read_rows(partitions).equals(expected_rows)
    for name, (_, cause) in UNREADABLE.items():
        assert partitions.files[name].error.startswith(name)
        assert cause in partitions.files[name].error


def test_ingest_fails_with_the_cause_if_no_file_is_readable(tmp_path):
    with pytest.raises(FibinetError, match=r"less\.csv: no label column"):
        ingest_contents(tmp_path, {"less.csv": UNREADABLE["less.csv"][0]})


def test_malformed_lines_and_bad_labels_are_rejected_with_their_number_and_reason(tmp_path):
    lines = CLEAN.splitlines()
    lines[3], lines[9] = "1,2,3", lines[9].replace(",", ',"', 1)
    lines[20], lines[21] = lines[20][:-1] + "2", lines[21][:-1]
    partitions = ingest_contents(tmp_path, {"a.csv": "\n".join(lines)})
    entry = partitions.files["a.csv"]
    assert (entry.rows, entry.rejected, entry.bad_labels, entry.skipped) == (56, 4, 2, 1)
    rejected = pl.read_parquet(partitions.get_rejected_path(entry))
    assert rejected["_line"].to_list() == [4, 10, 21, 22]
    assert rejected[2, "_reason"].startswith('click is "2"')


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_replacement_character_is_text_and_an_invalid_byte_is_not(tmp_path, suffix):
    rows = LOGS.with_columns(site=pl.lit("caf\ufffd"))
    content = (rows.write_csv() if suffix == "csv" else rows.write_ndjson()).encode()
    content = content.replace("\ufffd".encode(), b"\xe9", 1)
    partitions = ingest_contents(tmp_path, {f"a.{suffix}": content})
    assert read_rows(partitions)["site"].to_list() == ["caf\ufffd"] * 59
    assert partitions.files[f"a.{suffix}"].rejected == 1


def test_only_a_changed_file_is_read_again(tmp_path):
    other_day = support.simulate_flat_day(1, 10)
    first = ingest_contents(tmp_path, {"a.csv": CLEAN, "b.csv": other_day})
    modified_at = first.list_parts()[1].stat().st_mtime_ns
    second = ingest_contents(tmp_path, {"a.csv": LOGS[::3]})
    assert second.count_rows_by_day() == {"2025-03-01": 20, "2025-03-02": 10}
    assert second.list_parts()[1].stat().st_mtime_ns == modified_at
    assert sorted(second.directory.glob("days/*/*")) == second.list_parts()


def test_rows_go_to_their_day_in_the_schemas_zone(tmp_path):
    schema = SCHEMA | {"time": SCHEMA["time"] | {"zone": "Asia/Shanghai"}}
    hours = (LOGS["ts"] // 3_600_000 % 24).to_numpy()
    row_counts = ingest_contents(tmp_path, {"a.csv": CLEAN}, schema).count_rows_by_day()
    assert row_counts == {"2025-03-01": (hours < 16).sum(), "2025-03-02": (hours >= 16).sum()}


def test_an_older_schema_does_not_read_a_new_side_table_as_a_log(tmp_path):
    table = {"files": "ads.*", "key": "ad", "fields": {"brand": "categorical"}}
    options = IngestOptions(current_schema=Schema.from_dict(SCHEMA | {"tables": {"ads": table}}))
    contents = {"a.csv": CLEAN, "ads.csv": "ad,brand\n1,x\n"}
    assert list(ingest_contents(tmp_path, contents, options=options).files) == ["a.csv"]


def test_partitions_of_a_later_release_are_refused(tmp_path):
    path = ingest_contents(tmp_path, {"a.csv": CLEAN}).directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(FibinetError, match="format 99"):
        Partitions.open(path.parent)


def test_format_1_opens_with_its_fingerprint_and_a_watermark(tmp_path, expected_rows):
    partitions = ingest_contents(tmp_path, {"a.csv": CLEAN})
    key = partitions.files["a.csv"].key
    entry = {"key": key, "table": None, "days": {"2025-03-01": 60}, "set_aside": 2, "copy_of": None}
    manifest = {"format": 1, "as_of": None, "files": {"a.csv": entry}}
    (partitions.directory / "manifest.json").write_text(json.dumps(manifest))

    migrated = Partitions.open(partitions.directory)

    assert read_rows(migrated).equals(expected_rows)
    assert migrated.files["a.csv"].rejected == 2
    assert migrated.count_impressions() == (60, LOGS["click"].sum())
    assert migrated.fingerprint() == compute_fingerprint([None, None, [key]])
    assert migrated.watermark >= datetime(2025, 3, 2, tzinfo=UTC)
    assert migrated.get_last_complete_day(Schema.from_dict(SCHEMA)) == date(2025, 3, 1)
