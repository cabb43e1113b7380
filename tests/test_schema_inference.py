"""The rules by which `init` infers columns, roles, tables and events."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars import col
from ruamel.yaml import YAML

from fibinet.cli.stages import run_init
from fibinet.config.schema import Column, Schema, matches_glob
from fibinet.errors import FibinetError
from fibinet.ingestion import values
from fibinet.ingestion.reader import Reader
from fibinet.project import Project
from fibinet.scaffold.file_patterns import find_pattern
from fibinet.scaffold.integer_evidence import classify_integers
from fibinet.scaffold.names import get_entity_role
from fibinet.scaffold.time_inference import infer_time_format
from fibinet.scaffold.yaml_syntax import format_value

START = datetime(2025, 3, 10)
INDEX = pl.int_range(pl.len())


def simulate_requests(request_count=400):
    """Four impressions a request, over five days. The click rate falls with `slot`."""
    rng = np.random.default_rng(0)
    seconds = np.sort(rng.integers(5 * 86_400, size=request_count)).repeat(4)
    slots = np.tile(np.arange(4), request_count)
    return pl.DataFrame(
        {
            "ts": [START + timedelta(seconds=int(second)) for second in seconds],
            "call": [f"c{index // 4}" for index in range(len(slots))],
            "user": rng.integers(150, size=request_count).repeat(4),
            "item": np.concatenate([rng.permutation(40)[:4] for _ in range(request_count)]),
            "slot": slots,
            "click": (rng.random(len(slots)) < 0.5 / (1 + slots)).astype(int),
        }
    )


ROWS = simulate_requests()
FLAT_ROWS = ROWS.drop("call", "slot")
CLICKS = ROWS.filter(click=1).select(col("ts") + timedelta(hours=3), "call", "item")


@pytest.fixture
def infer_params(tmp_path):
    def write_and_infer(files, **options):
        for name, rows in files.items():
            (path := tmp_path / "logs" / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(rows, str):
                path.write_text(rows)
            else:
                getattr(rows, f"write_{path.suffix[1:]}")(path)
        run_init(tmp_path / "project", logs=str(tmp_path / "logs"), models="lr", **options)
        return Project(tmp_path / "project").params

    return write_and_infer


INTEGER_COLUMNS = {
    "uniform codes": (lambda rng: rng.integers(500, size=20_000), "own", False),
    "codes without an effect": (lambda rng: rng.integers(500, size=20_000), "none", False),
    "codes ranked by frequency": (lambda rng: rng.zipf(1.3, 20_000) % 5000, "own", False),
    "hashes": (
        lambda rng: rng.integers(2**31, size=900)[rng.integers(900, size=20_000)],
        "own",
        False,
    ),
    "uniform quantity": (lambda rng: rng.integers(500, size=20_000), "trend", True),
    "count": (lambda rng: rng.geometric(0.05, 20_000), "trend", True),
    "count without an effect": (lambda rng: rng.geometric(0.05, 20_000), "none", True),
    "bell without an effect": (lambda rng: rng.normal(170, 12, 20_000).astype(int), "none", True),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", INTEGER_COLUMNS)
def test_integers_are_classified_without_their_name(case, seed):
    draw_numbers, effect, is_quantity = INTEGER_COLUMNS[case]
    numbers = draw_numbers(rng := np.random.default_rng(seed))
    distinct, indices = np.unique(numbers, return_inverse=True)
    logits = {
        "own": rng.normal(0, 0.7, len(distinct))[indices],
        "trend": 0.4 * (numbers - numbers.mean()) / numbers.std(),
        "none": 0,
    }[effect]
    labels = rng.random(len(numbers)) < 1 / (1 + np.exp(1.5 - logits))
    decision = classify_integers("f1", numbers.astype(float), labels.astype(float), lambda: False)
    assert decision.is_quantity == is_quantity


@pytest.mark.parametrize("is_attribute", [False, True])
def test_a_quantitys_name_yields_to_the_data_unless_an_entity_explains_it(is_attribute):
    rng = np.random.default_rng(0)
    numbers = rng.integers(100, size=20_000)
    labels = (rng.random(20_000) < rng.random(100)[numbers]).astype(float)
    decision = classify_integers("size", numbers.astype(float), labels, lambda: is_attribute)
    assert decision.is_quantity == is_attribute


@pytest.mark.parametrize(
    "pattern", ["%y%m%d%H", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M%S%3f", "%d/%m/%Y %H:%M", "%m/%d/%Y"]
)
def test_packed_and_ordered_times_get_their_pattern(pattern):
    assert infer_time_format("t", ROWS["ts"].dt.strftime(pattern)) == pattern


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_epoch_times_get_their_unit(unit):
    assert infer_time_format("t", ROWS["ts"].dt.epoch(unit).cast(str)) == f"epoch_{unit}"


@pytest.mark.parametrize(
    ("names", "other_name", "later_name"),
    [
        (
            ["clicks_2025-03-01.csv", "clicks_2025-03-02.csv"],
            "notes.txt",
            "clicks_2026-01-01.csv.gz",
        ),
        (["log_Mar_01.csv", "log_May_01.csv"], "log_notes.txt", "log_Dec_01.csv"),
        (["Mon_Mar_x.csv", "Tue_Mar_x.csv"], "manifest.csv", "Wed_Apr_x.csv"),
        (["dt=2025-03-01/a.parquet"], "notes.txt", "dt=2025-04-01/b.parquet"),
        (["a/site=x/part-0.csv"], "a/schema.csv", "a/site=y/part-0.csv"),
        (["today.csv"], "today_notes.txt", "today_2.csv"),
        (["20250301.csv"], "manifest.csv", "20260101.csv"),
    ],
)
def test_a_file_pattern_matches_later_files(names, other_name, later_name):
    pattern = find_pattern(names, [other_name])
    assert matches_glob(later_name, pattern)
    assert not matches_glob(other_name, pattern)


def test_any_text_survives_as_yaml():
    rng = np.random.default_rng(0)
    alphabet = list("ab1.:#'\"\\ {}[],\x01\x85\n\té名-*&!~\u2028")
    texts = ["".join(rng.choice(alphabet, rng.integers(1, 5))) for _ in range(300)] + ["no", "1e3"]
    assert YAML(typ="safe").load(format_value(texts)) == texts


def test_text_columns_get_their_kinds(infer_params):
    user = col("user")
    rows = FLAT_ROWS.with_columns(
        age=pl.when(user % 9 == 0).then(pl.lit("unknown")).otherwise((18 + user % 50).cast(str)),
        build_of_app="1." + (user % 12).cast(str),
        firmware="2." + (user % 12).cast(str),
        seen=pl.format("a{}^a{}", "item", user % 7),
        quoted=pl.format("['a{}', 'b{}']", "item", user % 7),
        interval=pl.format("[{},{})", user % 7, user % 7 + 1),
        point=pl.format("[{}, {}]", user / 8, col("item") / 8),
    )
    schema = infer_params({"a.csv": rows}, label="click").schema
    assert schema.fields["age"] == Column("numeric", missing=("unknown",))
    assert schema.fields["firmware"] == schema.fields["build_of_app"] == Column("categorical")
    assert schema.fields["seen"] == Column("multi", separator="^")
    assert schema.fields["quoted"] == Column("multi", brackets=True)
    assert schema.fields["interval"] == Column("categorical")
    assert schema.fields["point"] == Column("vector", size=2)
    assert (schema.user, schema.item) == ("user", "item")
    assert [history.keys for history in schema.history.values()] == [("user",), ("item",)]


def test_the_reader_takes_a_missing_token_for_a_null(tmp_path):
    (path := tmp_path / "a.csv").write_text("click,age\n1,30\n0, Unknown\n0,other\n")
    fields = {"age": {"kind": "numeric", "missing": ["unknown"]}}
    [block] = Reader.for_logs(Schema.from_dict({"label": "click", "fields": fields})).read(
        path, "a"
    )
    assert (block.rows["age"].to_list(), len(block.rejected)) == ([30, None], 1)


def test_brackets_and_quotes_are_no_part_of_a_lists_items():
    cells = pl.Series(['["a", "it\'s"]', "['a','b c']", "{1,2}", "[]", "a,b", None])
    lists = values.parse_lists(values.remove_brackets(cells, ","), ",").values.to_list()
    assert lists == [["a", "it's"], ["a", "b c"], ["1", "2"], None, ["a", "b"], None]


def test_declared_types_and_hive_columns_decide(infer_params):
    item = col("item")
    rows = FLAT_ROWS.drop("ts").with_columns(
        wait=pl.duration(seconds=item),
        digits=(INDEX // 20).cast(str),
        shops=pl.concat_list(item, item + 50),
        embedding=pl.concat_arr(item.sin(), item.cos()),
        device=pl.struct(os=item % 3),
    )
    files = {
        "dt=2025-03-01/site=a/0.parquet": rows[:800],
        "dt=2025-03-02/site=b/0.parquet": rows[800:],
    }
    schema = infer_params(files, label="click").schema
    assert schema.time.column == "dt"
    assert {c.column or name: c.kind for name, c in schema.fields.items()} == {
        **dict.fromkeys(["user", "item", "digits", "device.os", "site"], "categorical"),
        "wait": "numeric",
        "shops": "multi",
        "embedding": "vector",
        "weekday": "weekday",
    }


def test_roles_are_found_in_a_list_of_items_with_opaque_names(infer_params):
    rows = ROWS.rename({"user": "a", "item": "b", "slot": "c"})
    rows = rows.with_columns(pctr=0.5 / (1 + col("c")) + col("b") / 1000)
    requests = rows.group_by("ts", "call", "a").agg(ads=pl.struct("b", "c", "pctr", "click"))
    schema = infer_params({"a.parquet": requests}, label="click").schema
    assert (schema.items, schema.request, schema.position) == ("ads", "call", "c")
    assert (schema.user, schema.item, schema.baseline_score) == ("a", "b", "pctr")


@pytest.mark.parametrize(
    ("weight", "expected"), [(4 - 3 * col("click"), "weight"), (1 + col("item") / 8, None)]
)
def test_a_weight_is_told_from_an_attribute_of_that_name(infer_params, weight, expected):
    schema = infer_params({"a.csv": FLAT_ROWS.with_columns(weight=weight)}, label="click").schema
    assert (schema.weight, "weight" in schema.fields) == (expected, expected is None)


def test_a_count_of_impressions_is_told_from_other_large_integers(infer_params):
    rows = FLAT_ROWS.group_by(col("ts").dt.date(), "item").agg(col("click").sum(), n=pl.len())
    rows = rows.with_columns(price=100 + col("item"))
    assert infer_params({"a.csv": rows}, label="click").schema.impressions == "n"


def test_the_click_rate_of_a_row_of_counts_is_left_out(infer_params):
    rng = np.random.default_rng(0)
    impressions = rng.integers(50, 500, len(ROWS))
    rows = FLAT_ROWS.with_columns(views=impressions, click=rng.binomial(impressions, 0.2))
    schema = infer_params(
        {"a.csv": rows.with_columns(x=col("click") / col("views"))}, label="click"
    ).schema
    assert (schema.impressions, "x" in schema.fields) == ("views", False)


def test_tables_join_under_other_names_and_by_their_dates(infer_params):
    items = pl.DataFrame({"id": range(40)})
    versions = [items.with_columns(updated=START + timedelta(day), shape=day) for day in (-1, 3)]
    files = {
        "a.csv": FLAT_ROWS,
        "users.csv": pl.DataFrame({"id": range(150)}).with_columns(tier=INDEX % 3),
        "products.csv": pl.concat(versions),
    }
    tables = infer_params(files, label="click").schema.tables.values()
    assert [(t.key, t.column, t.time and t.time.column) for t in tables] == [
        ("item", "id", "updated"),
        ("user", "id", None),
    ]


def test_a_tables_own_row_id_is_not_its_key(infer_params):
    table = pl.DataFrame({"item_id": range(40)}).with_columns(id=39 - INDEX, shape=INDEX % 3)
    schema = infer_params(
        {"a.csv": FLAT_ROWS, "items.csv": table.select("id", "item_id", "shape")}, label="click"
    ).schema
    assert schema.tables["items_table"].column == "item_id"


def test_older_undated_copies_of_a_table_are_excluded(infer_params):
    items = pl.DataFrame({"item": range(40)})
    files = {f"items_{day}.csv": items.with_columns(shape=(INDEX + day) % 3) for day in (1, 2)}
    params = infer_params(files | {"log.csv": FLAT_ROWS}, label="click")
    assert (params.schema.find_table("items_3.csv"), params.logs.exclude) == (
        "items_table",
        ("items_1.csv",),
    )


def test_logs_without_a_header_are_told_from_a_table(infer_params):
    table = pl.DataFrame({"item": range(40)}).with_columns(a=INDEX % 2, b=INDEX % 3, c=INDEX % 2)
    files = {
        "log.txt": FLAT_ROWS.write_csv(include_header=False, separator="^"),
        "items.csv": table,
    }
    schema = infer_params(files, label="click", columns="ts,user,item,click").schema
    assert (schema.separator, schema.time.column, [*schema.tables]) == ("^", "ts", ["items_table"])


SEPARATE_STREAMS = {"views/0.csv": ROWS.drop("click"), "clicks/0.csv": CLICKS.rename({"ts": "at"})}
MIXED_STREAM = pl.concat(
    [
        ROWS.drop("click").with_columns(kind=pl.lit("view")),
        CLICKS.with_columns(kind=pl.lit("click")),
    ],
    how="diagonal",
)


@pytest.mark.parametrize(
    ("files", "options", "columns"),
    [
        (SEPARATE_STREAMS, {"click_files": "clicks/*"}, {"ts": "at"}),
        (
            {"a.csv": MIXED_STREAM},
            {"impression_event": "kind=view", "click_event": "kind=click"},
            {},
        ),
    ],
)
def test_the_keys_and_window_of_events_are_inferred(infer_params, files, options, columns):
    schema = infer_params(files, **options).schema
    assert (schema.events.keys, schema.events.window) == (("call", "item"), "6h")
    assert (schema.events.columns, schema.position) == (columns, "slot")


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (SEPARATE_STREAMS, {"label": "click"}, r"--click-files 'clicks/\*'"),
        ({"a.csv": MIXED_STREAM}, {}, "--impression-event kind=view --click-event kind=click"),
        ({"a.csv": ROWS.write_csv(include_header=False)}, {"label": "click"}, "--columns"),
        (SEPARATE_STREAMS, {"click_files": "taps/*"}, "matches 0 of 2"),
        (SEPARATE_STREAMS, {"click_files": "clicks/*", "attribution_window": "1h"}, "within 1h"),
        (SEPARATE_STREAMS, {"click_files": "clicks/*", "attribution_window": "2"}, "--attribution"),
        (SEPARATE_STREAMS, {"click_files": "clicks/*", "join_keys": "user"}, "--join-keys"),
        ({"a.csv": MIXED_STREAM}, {"click_event": "kind=click"}, "--impression-event"),
        ({"a.csv": ROWS.with_columns(click=0)}, {"label": "click"}, "no clicks"),
        ({"a.csv": ROWS.with_columns(click=INDEX % 9)}, {"label": "click"}, "--impressions"),
        (
            {"a.csv": ROWS[:200].with_columns(col("ts").dt.strftime("%d/%m/%Y"))},
            {"label": "click"},
            "--time-format",
        ),
        ({"a.csv": ROWS}, {"label": "click", "weight": "call"}, "Validation would refuse"),
    ],
)
def test_an_error_names_the_cause_or_the_option_to_use(infer_params, files, options, message):
    with pytest.raises(FibinetError, match=message):
        infer_params(files, **options)


def test_newest_days_without_clicks_become_the_label_lag(infer_params):
    rows = FLAT_ROWS.with_columns(col("click") * (col("ts") < START + timedelta(4)))
    assert infer_params({"a.csv": rows}, label="click").schema.label_lag_days == 1


def test_dates_of_another_zone_give_a_warning(infer_params, caplog):
    rows = FLAT_ROWS.with_columns(day=(col("ts") - timedelta(hours=5)).dt.date())
    infer_params({"a.csv": rows}, label="click")
    assert "UTC-5" in caplog.text


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("userId", "user"),
        ("uid", "user"),
        ("product.id", "item"),
        ("adid", "item"),
        ("user_ip", None),
        ("posts", None),
        ("ad_type", None),
    ],
)
def test_an_entitys_id_is_told_from_its_attributes(name, role):
    assert get_entity_role(name) == role


def test_options_override_a_preset(tmp_path):
    run_init(tmp_path, preset="avazu", position="banner_pos", weight="C21")
    schema = Project(tmp_path).params.schema
    assert (schema.position, schema.weight, "C21" in schema.fields) == ("banner_pos", "C21", False)
