"""Joining clicks and outcomes to impressions."""

from collections import Counter, defaultdict
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta

import feature_projects
import numpy as np
import polars as pl
import pytest
import support
from event_streams import (
    MINUTE_MS,
    SEPARATE_SCHEMA,
    STREAM_SCHEMA,
    create_schema,
    merge_streams,
    simulate_streams,
    split_by_day,
)
from ingestion.helpers import DAY_MS, HOUR_MS, START_MS, ingest_contents, read_rows, write_files
from ruamel.yaml import YAML

from fibinet.config.params import LogsConfig
from fibinet.config.schema import CLICK_STREAM, Schema
from fibinet.errors import FibinetError
from fibinet.ingestion.attribution import labelling
from fibinet.ingestion.attribution.accounting import (
    EventTotals,
    count_delays,
    count_events_by_day,
    count_ignored_types,
    sum_totals,
)
from fibinet.ingestion.ingest import IngestOptions, ingest_files
from fibinet.ingestion.partitions import Partitions
from fibinet.scaffold.creation import read_preset_schema

TS = pl.col("ts")
HOUR = TS // HOUR_MS % 24
SMALL_SCHEMA = {
    "time": {"column": "ts", "format": "epoch_ms"},
    "fields": {"id": "categorical", "user": "categorical"},
    "events": {"click_files": "clicks*", "keys": ["user", "ad"], "window": "2h"},
}


def create_events(*rows, columns=("ts", "user", "ad")):
    """Return a frame of rows whose first value is a time in minutes."""
    frame = pl.DataFrame(rows, columns, orient="row")
    return frame.with_columns(TS * MINUTE_MS + START_MS)


def create_impressions(*rows):
    return create_events(*rows).with_row_index("id")


def read_labels(partitions, column="_label"):
    return read_rows(partitions).sort(pl.col("id").cast(int))[column].to_list()


def get_totals(partitions, stream=CLICK_STREAM):
    return sum_totals(count_events_by_day(partitions, stream).values())


def convert_to_instant(hours):
    return datetime.fromtimestamp(START_MS / 1000, UTC) + timedelta(hours=hours)


def attribute_with_loop(impressions, clicks, window_ms):
    """Return the clicks that label each (user, ad, time), and the count of each kind of click."""
    impression_counts = Counter(impressions.select("user", "ad", "ts").rows())
    times = defaultdict(list)
    for user, ad, time in impression_counts:
        times[user, ad].append(time)
    labels, kinds = Counter(), Counter()
    for user, ad, click_time in clicks.select("user", "ad", "ts").rows():
        time = max((time for time in times[user, ad] if time <= click_time), default=None)
        if ad is None or time is None or click_time - time > window_ms + DAY_MS:
            kinds["unmatched_count"] += 1
        elif click_time - time > window_ms:
            kinds["late_count"] += 1
        elif labels[user, ad, time] == impression_counts[user, ad, time]:
            kinds["repeated_count"] += 1
        else:
            labels[user, ad, time] += 1
            kinds["attributed_count"] += 1
    return labels, EventTotals(**kinds)


def draw_events(rng, row_count):
    """Times are on a coarse grid, so that ties and delays of exactly the window occur."""
    ads = pl.Series(rng.integers(5, size=row_count)).replace(0, None).cast(pl.String)
    times = START_MS + 30 * MINUTE_MS * rng.integers(5 * 48, size=row_count)
    users = rng.zipf(1.5, row_count).clip(max=12).astype(str)
    return pl.DataFrame({"ts": times, "user": users, "ad": ads})


def batch_randomly(rng, rows, prefix, file_count):
    file_indices = rng.integers(file_count, size=len(rows))
    rows = rows.sample(fraction=1, shuffle=True, seed=int(rng.integers(1000)))
    return {
        f"{prefix}{index}.csv": rows.filter(file_indices == index) for index in range(file_count)
    }


@pytest.mark.parametrize("seed", range(4))
def test_attribution_equals_a_loop_for_any_order_and_batching(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    impressions, clicks = draw_events(rng, 400).with_row_index("id"), draw_events(rng, 500)
    window_hours, zone = [0.5, 2, 7, 30][seed], ["UTC", "Asia/Kathmandu"][seed // 2]
    schema = SMALL_SCHEMA | {"time": SMALL_SCHEMA["time"] | {"zone": zone}}
    schema["events"] = schema["events"] | {"window": f"{window_hours}h"}
    at_once = ingest_contents(
        tmp_path / "at_once", {"impressions.csv": impressions, "clicks.csv": clicks}, schema
    )

    if seed % 2:
        schema["events"] = STREAM_SCHEMA["events"] | {"keys": ["user", "ad"]}
        schema["events"]["window"] = f"{window_hours}h"
        files = batch_randomly(rng, merge_streams(impression=impressions, click=clicks), "log", 4)
    else:
        files = batch_randomly(rng, impressions, "impressions", 2)
        files |= batch_randomly(rng, clicks, "clicks", 2)
    monkeypatch.setattr(labelling, "_MAX_BATCH_ROW_COUNT", 200)
    names = list(files)
    for delivery in [names[0], names[-1]], *([name] for name in rng.permutation(names[1:-1])):
        contents = {str(name): files[name] for name in delivery}
        partitions = ingest_contents(tmp_path / "in_batches", contents, schema)

    expected_labels, expected_totals = attribute_with_loop(
        impressions, clicks, window_hours * HOUR_MS
    )
    labelled = impressions.filter(pl.Series(read_labels(partitions)) == 1)
    assert Counter(labelled.select("user", "ad", "ts").rows()) == expected_labels
    assert read_labels(partitions) == read_labels(at_once)
    assert get_totals(partitions) == get_totals(at_once) == expected_totals
    assert min(vars(expected_totals).values()) > 0
    assert count_delays(partitions, CLICK_STREAM).total() == 500 - expected_totals.unmatched_count
    assert partitions.count_impressions() == (400, expected_totals.attributed_count)


def test_a_click_labels_the_latest_impression_at_or_before_it_within_the_window(tmp_path):
    impressions = create_impressions(
        (0, "a", 7), (10, "a", 7), (30, "a", 7), (0, "b", 7), (0, "c", 7), (0, "d", 7)
    )
    clicks = create_events(
        (20, "a", "7.0"), (25, "a", "7"), (0, "b", "7"),
        (120, "c", "7"), (121, "d", "7"), (5, "a", "8"),
    )  # fmt: skip
    partitions = ingest_contents(
        tmp_path, {"log.csv": impressions, "clicks.csv": clicks}, SMALL_SCHEMA
    )
    assert read_labels(partitions) == [0, 1, 0, 1, 1, 0]
    assert get_totals(partitions) == EventTotals(3, 1, 1, 1)


def test_a_late_click_rewrites_only_the_day_of_its_impression(tmp_path):
    impressions = create_impressions(*[(1440 * day + 1430, f"u{day}", 1) for day in range(4)])
    contents = {"log.csv": impressions, "clicks0.csv": create_events((1435, "u0", 1))}
    before = ingest_contents(tmp_path, contents, SMALL_SCHEMA).list_parts()
    times = [path.stat().st_mtime_ns for path in before]

    after_midnight = create_events((2 * 1440 + 20, "u1", 1))
    partitions = ingest_contents(tmp_path, {"clicks1.csv": after_midnight}, SMALL_SCHEMA)
    assert read_labels(partitions) == [1, 1, 0, 0]
    unchanged = [
        path.stat().st_mtime_ns == time
        for path, time in zip(partitions.list_parts(), times, strict=True)
    ]
    assert unchanged == [True, False, True, True]
    assert sorted(partitions.directory.glob("days/*/*")) == partitions.list_parts()


def test_a_changed_window_or_a_deleted_part_is_labelled_again(tmp_path, monkeypatch):
    contents = {
        "log.csv": create_impressions((0, "a", 1), (0, "b", 1)),
        "clicks.csv": create_events((5, "a", 1), (150, "b", 1)),
    }
    assert read_labels(ingest_contents(tmp_path, contents, SMALL_SCHEMA)) == [1, 0]
    schema = SMALL_SCHEMA | {"events": SMALL_SCHEMA["events"] | {"window": "3h"}}
    with monkeypatch.context() as patch:
        patch.delattr("fibinet.ingestion.conversion._write_parts")  # No raw file is read again.
        partitions = ingest_contents(tmp_path, {}, schema)
    assert read_labels(partitions) == [1, 1]
    partitions.list_parts()[0].unlink()
    assert read_labels(ingest_contents(tmp_path, {}, schema)) == [1, 1]


def test_overlapping_exports_of_one_stream_keep_the_clicks_of_a_repeated_file(tmp_path):
    labelled, impressions, clicks = simulate_streams(2, 300)
    stream = merge_streams(impression=impressions, click=clicks)
    ingest_contents(tmp_path, {"a.csv": stream[:500]}, STREAM_SCHEMA)
    contents = {"b.csv": stream[400:], "c.csv": stream[:500].filter(type="impression")}
    partitions = ingest_contents(tmp_path, contents, STREAM_SCHEMA)
    assert partitions.count_impressions() == (len(labelled), labelled["click"].sum())
    assert get_totals(partitions).repeated_count == len(stream[400:500].filter(type="click"))


def test_a_corrected_click_file_replaces_its_clicks_and_a_rolling_one_does_not(tmp_path):
    schema = SMALL_SCHEMA | {"label": "click", "history": {}}
    project = feature_projects.create_project(tmp_path, **schema)
    impressions = create_impressions(*[(60 * hour, hour, 1) for hour in range(8)])
    clicks = create_events(*[(60 * hour + 1, hour, 1) for hour in range(8)])
    feature_projects.deliver_files(project, log=impressions, clicks=clicks[:5])
    feature_projects.deliver_files(project, clicks=clicks[[0, 2, 4]])
    feature_projects.deliver_files(project, clicks=clicks[6:])
    partitions = Partitions.open(project.partitions_directory)
    assert read_labels(partitions) == [1, 0, 1, 0, 1, 0, 1, 1]
    assert get_totals(partitions).event_count == 10


def test_excluding_a_click_file_withdraws_its_labels(tmp_path):
    contents = {
        "log.csv": create_impressions((0, "a", 1), (0, "b", 1)),
        "clicks.csv": create_events((5, "a", 1)),
        "clicks_bots.csv": create_events((5, "b", 1)),
    }
    assert read_labels(ingest_contents(tmp_path, contents, SMALL_SCHEMA)) == [1, 1]
    options = IngestOptions(LogsConfig(exclude=("clicks_bots.csv",)))
    assert read_labels(ingest_contents(tmp_path, {}, SMALL_SCHEMA, options=options)) == [1, 0]


def test_a_file_of_one_stream_needs_only_the_columns_of_its_own_types(tmp_path):
    _, impressions, clicks = simulate_streams(1, 100)
    files = {
        "a.jsonl": merge_streams(impression=impressions),
        "b.jsonl": merge_streams(click=clicks),
        "c.jsonl": merge_streams(impression=impressions.drop("site")),
    }
    contents = {name: rows.write_ndjson() for name, rows in files.items()}
    partitions = ingest_contents(tmp_path, contents, STREAM_SCHEMA)
    assert partitions.count_impressions() == (100, len(clicks))
    assert "missing columns site" in partitions.files["c.jsonl"].error


def test_a_click_labels_one_item_of_a_request_whose_type_is_in_the_path(tmp_path):
    items = [{"id": index, "ad": index, "tags": ["x", str(index)]} for index in range(3)]
    request = pl.DataFrame([{"ts": START_MS, "user": "a", "shown": items}])
    contents = {
        "type=impression/0.jsonl": request.write_ndjson(),
        "type=click/0.jsonl": create_events((5, "a", 1)).write_ndjson(),
    }
    schema = SMALL_SCHEMA | {"items": "shown", "fields": {"id": "categorical", "tags": "multi"}}
    schema["events"] = STREAM_SCHEMA["events"] | {"keys": ["user", "ad"]}
    partitions = ingest_contents(tmp_path, contents, schema)
    assert read_labels(partitions) == [0, 1, 0]
    assert read_labels(partitions, "tags") == [["x", "0"], ["x", "1"], ["x", "2"]]


def test_outcomes_join_with_their_own_keys_columns_and_windows(tmp_path):
    outcomes = {
        "saved": {"type": "save"},
        "revenue": {
            "files": "orders*",
            "keys": ["user"],
            "window": "1d",
            "columns": {"ts": "paid_at", "user": "buyer"},
            "value": "amount",
        },
    }
    schema = SMALL_SCHEMA | {"outcomes": {"saved": "mean", "revenue": "log_mean"}}
    schema["events"] = STREAM_SCHEMA["events"] | {"keys": ["user", "ad"], "outcomes": outcomes}
    stream = merge_streams(
        impression=create_impressions((0, "a", 1), (1, "a", 2), (0, "b", 1)),
        Click=create_events((5, "a", 1)),
        save=create_events((6, "b", 1), (7, "b", 1)),
        scroll=create_events((2, "a", 1)),
    )
    orders = create_events(
        (600, "a", 10.0), (600, "a", 10.0), (700, "a", 2.5), (1500, "b", 9.0),
        columns=("ts", "buyer", "amount"),
    )  # fmt: skip
    contents = {"log.csv": stream, "orders.csv": orders.rename({"ts": "paid_at"})}
    partitions = ingest_contents(tmp_path, contents, schema)
    assert read_labels(partitions) == [1, 0, 0]
    assert read_labels(partitions, "_outcome_saved") == [0, 0, 1]
    assert read_labels(partitions, "_outcome_revenue") == [0, 12.5, 0]
    assert get_totals(partitions, "revenue") == EventTotals(2, 1, 1, 0)
    assert count_ignored_types(partitions.files.values()) == {"scroll": 1}
    assert partitions.files["log.csv"].rejected == 0


@pytest.mark.parametrize(
    ("events", "pattern"),
    [
        ({"click_files": "taps*"}, r"schema\.events\.click_files"),
        (
            {"type_column": "type", "impression": "impression", "click": "tap"},
            r'events\.click .*"click"',
        ),
        ({"type_column": "type", "impression": "view", "click": "click"}, r"events\.impression"),
    ],
)
def test_a_setting_that_matches_no_event_is_an_error(tmp_path, events, pattern):
    _, impressions, clicks = simulate_streams(1, 20)
    contents = {"log.csv": merge_streams(impression=impressions, click=clicks)}
    schema = SEPARATE_SCHEMA | {"events": {"keys": ["request"], **events}}
    with pytest.raises(FibinetError, match=pattern):
        ingest_contents(tmp_path, contents, schema)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"click": "tap"}, "either click_files"),
        ({"click_files": None, "click": "tap"}, "type_column and impression"),
        ({"window": "2 weeks"}, "not a duration"),
        ({"window": "0s"}, "longer than 0s"),
        ({"columns": {"tss": "time"}}, "neither the time column nor a key"),
        ({"outcomes": {"bought": {"files": "orders*"}}}, "bought: mean"),
    ],
)
def test_invalid_event_settings_are_refused(changes, pattern):
    with pytest.raises(ValueError, match=pattern):
        Schema.from_dict(create_schema(**changes))


@pytest.mark.parametrize(
    ("impression_hours", "click_hours", "last_day"),
    [(75, 75, 3), (72, 72, 2), (75, 73, 2), (75, 40, 1), (72, 75, 2)],
    ids=["at 03:00", "at midnight", "clicks lag", "clicks stop", "impressions lag"],
)
def test_a_day_is_complete_once_both_streams_pass_its_last_window(
    tmp_path, impression_hours, click_hours, last_day
):
    _, impressions, clicks = simulate_streams(4)
    contents = {
        "log.csv": impressions.filter(START_MS + impression_hours * HOUR_MS > TS),
        "clicks/all.csv": clicks.filter(START_MS + click_hours * HOUR_MS > TS),
    }
    partitions = ingest_contents(tmp_path, contents, SEPARATE_SCHEMA)
    end = convert_to_instant(min(impression_hours, click_hours))
    assert end - timedelta(minutes=30) <= partitions.watermark <= end
    assert partitions.get_last_complete_day(Schema.from_dict(SEPARATE_SCHEMA)) == date(
        2025, 3, last_day
    )
    assert partitions.count_impressions()[0] == len(contents["log.csv"])


@pytest.mark.parametrize(
    ("is_kept", "click_step", "last_day"),
    [
        (True, 100, 3),
        ((HOUR >= 6) | (pl.col("request") % 20 == 0), 1, 3),
        (HOUR.is_between(8, 18), 1, 3),
        ((TS < START_MS + 72 * HOUR_MS) | (pl.col("request") % 20 == 0), 1, 2),
    ],
    ids=["sparse clicks", "quiet nights", "office hours", "stray rows after midnight"],
)
def test_yesterday_is_complete_at_three_unless_the_night_is_unusually_empty(
    tmp_path, is_kept, click_step, last_day
):
    _, impressions, clicks = simulate_streams(4)
    is_delivered = TS < START_MS + 75 * HOUR_MS
    impressions = impressions.filter(is_kept, is_delivered)
    clicks = clicks.join(impressions, "request", "semi").filter(is_delivered)
    contents = {"log.csv": impressions, "clicks/all.csv": clicks.gather_every(click_step)}
    partitions = ingest_contents(tmp_path, contents, SEPARATE_SCHEMA)
    schema = Schema.from_dict(SEPARATE_SCHEMA)
    assert partitions.get_last_complete_day(schema) == date(2025, 3, last_day)


def test_a_single_day_is_complete_only_up_to_its_last_event(tmp_path):
    _, *streams = simulate_streams(1)
    impressions, clicks = (rows.filter(TS < START_MS + 22 * HOUR_MS) for rows in streams)
    partitions = ingest_contents(tmp_path, split_by_day(impressions, clicks), SEPARATE_SCHEMA)
    assert convert_to_instant(19.9) < partitions.get_label_watermark() <= convert_to_instant(20)


def test_the_as_of_day_is_complete_if_its_window_closes_that_night(tmp_path):
    _, impressions, clicks = simulate_streams(4, 300)
    partitions = ingest_contents(
        tmp_path, split_by_day(impressions, clicks), SEPARATE_SCHEMA, as_of="2025-03-02"
    )
    assert partitions.get_last_complete_day(Schema.from_dict(SEPARATE_SCHEMA)) == date(2025, 3, 2)


@support.requires_public_data
@pytest.mark.drill
def test_kuairand_as_two_streams_gives_the_original_labels(tmp_path):
    source, preset = support.PUBLIC_DATA / "kuairand", read_preset_schema("kuairand")
    schema = replace(
        Schema.from_dict(YAML(typ="safe").load(preset)["schema"]), tables={}, history={}
    )
    paths = sorted(source.glob("log_*"))
    files = {path.stem: pl.read_csv(path, infer_schema=False) for path in paths}
    keys, time = ["user_id", "video_id"], pl.col("time_ms")
    rows = pl.concat(files.values()).with_columns(time.cast(int))
    # A user clicks within an hour, and before the same video is shown again.
    times = rows.select(*keys, time).unique().sort(time)
    gaps = times.with_columns(gap=(time.shift(-1).over(keys) - time).clip(upper_bound=HOUR_MS))
    clicks = rows.filter(is_click="1").join(gaps, [*keys, "time_ms"], maintain_order="left")
    fractions = np.random.default_rng(0).random(len(clicks))
    delays = (clicks["gap"].fill_null(HOUR_MS) * fractions).cast(int)
    clicks = clicks.select(*keys, time + delays)
    contents = {name: impressions.drop("is_click") for name, impressions in files.items()}
    for (day,), day_clicks in clicks.group_by(time // DAY_MS):
        contents[f"clicks/{day}.csv"] = day_clicks
    write_files(tmp_path / "streams", contents)

    events = {"click_files": "clicks/*", "keys": keys, "window": "2h"}
    event_schema = Schema.from_dict(schema.to_dict() | {"events": events})
    joined = ingest_files(tmp_path / "streams", event_schema, tmp_path / "joined")
    original = read_rows(ingest_files(source, schema, tmp_path / "original"))
    click_count = original["_label"].sum()  # The daily files repeat a few rows of each other.
    columns = ["_time", *keys, "tab", "_label"]
    assert (
        read_rows(joined)
        .select(columns)
        .sort(columns)
        .equals(original.select(columns).sort(columns))
    )
    assert get_totals(joined) == EventTotals(click_count, len(clicks) - click_count)
