import numpy as np
import polars as pl
import pytest
import support
from polars import col
from quality_support import INDEX

from fibinet.cli.stages import run_init
from fibinet.errors import FibinetError
from fibinet.ingestion.schedule import read_schedule
from fibinet.ingestion.sources import list_source
from fibinet.project import Project
from fibinet.scaffold import sampling
from fibinet.scaffold.file_groups import ANY_COLUMNS


@pytest.fixture(scope="module")
def logs_directory(tmp_path_factory):
    directory, rng, days = tmp_path_factory.mktemp("logs"), np.random.default_rng(0), []
    is_bought = col("click") * (INDEX % 20 == 0)
    for day in range(5):
        rows = support.simulate_flat_day(day).rename({"user": "user_id", "ad": "ad_id"})
        rows = rows.with_columns(
            request=INDEX + 1500 * day,
            visits=rng.geometric(0.05, 1500),
            tags=pl.Series(["|".join(rng.choice(list("abcdefgh"), 2)) for _ in range(1500)]),
            landing=pl.when(col("click") == 1).then(pl.lit("shop")),
            seconds=col("click") * 30 + rng.random(1500),
            order_id=is_bought * INDEX,
            recent_leak=is_bought if day == 4 else INDEX % 2,
            version=pl.lit("v1"),
            **{"geo:city": rng.choice(["Oslo", "Lima"], 1500)},
        )
        (directory / f"events-2025-03-0{day + 1}.csv").write_text(rows.write_csv() + "1,u1")
        days.append(rows)
    (directory / "events-2025-03-06.csv").touch()
    rows.clear().write_csv(directory / "events-2025-03-07.csv")
    ads = pl.concat(days).group_by(AD_ID="ad_id").agg(popularity=col("click").mean())
    ads.with_columns(shape=col("AD_ID") % 3).write_csv(directory / "ads.csv")
    (directory / "notes.txt").write_text("Exported by hand.")
    (directory / "manifest.json").write_text('{"exported": 5}')
    return directory


@pytest.fixture(scope="module")
def inferred_project(tmp_path_factory, logs_directory):
    directory = tmp_path_factory.mktemp("inferred")
    run_init(directory, logs=str(logs_directory), label="CLICK", models="lr")
    return Project(directory)


def test_fields_roles_and_history_are_inferred(inferred_project):
    schema = inferred_project.params.schema
    assert {name: column.kind for name, column in schema.get_all_fields().items()} == {
        **dict.fromkeys(["user_id", "ad_id", "site", "device", "geo_city", "shape"], "categorical"),
        **dict.fromkeys(["price", "visits"], "numeric"),
        "tags": "multi",
        "hour_of_day": "hour",
        "weekday": "weekday",
    }
    assert (schema.time.column, schema.time.format) == ("ts", "epoch_ms")
    assert (schema.user, schema.item) == ("user_id", "ad_id")
    assert [history.keys for history in schema.history.values()] == [("user_id",), ("ad_id",)]


@pytest.mark.parametrize(
    "reason",
    [
        "landing: it leaks the label: it is present only on clicks",
        "seconds: it leaks the label",
        "order_id: it leaks the label",
        "recent_leak: it leaks the label: from 2025-03-05 on",
        "popularity: it carries later labels",
        "request: it has a new value",
        "version: it is constant",
        "Not read: notes.txt",
        "Not read: manifest.json",
    ],
)
def test_what_is_left_out_is_explained(inferred_project, reason):
    assert reason in inferred_project.params_path.read_text()


def test_the_inferred_schema_trains_a_model(inferred_project):
    leaderboard = support.read_report(support.run_stages(inferred_project), "leaderboard.json")
    assert 0.68 < leaderboard["models"]["lr"]["auc"] < 0.8


def test_the_sample_does_not_alias_with_periodic_rows_or_files(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_ROW_COUNT", 1000)
    monkeypatch.setattr(sampling, "SAMPLE_FILE_COUNT", 10)
    for index in range(40):
        rows = pl.DataFrame({"position": np.arange(999) % 10, "quarter": index % 4, "click": 0})
        rows.write_csv(tmp_path / f"part-{index}.csv")
    files = list_source(str(tmp_path), tmp_path)
    columns = sampling.read_sample(files, list(files), ANY_COLUMNS).columns
    assert (len(columns["click"]), columns["position"].n_unique()) == (1000, 10)
    assert columns["quarter"].n_unique() > 2


@pytest.mark.parametrize(
    ("options", "zone"),
    [({"preset": "kuairand"}, "Asia/Shanghai"), ({"zone": "America/Lima"}, "America/Lima")],
)
def test_the_schedule_is_in_the_schemas_zone(tmp_path, options, zone):
    run_init(tmp_path, **options)
    assert read_schedule(Project(tmp_path).deployments_path) == (("0 3 * * *", zone),)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--label"),
        ({"label": "clicked"}, "clicked"),
        ({"label": "site"}, "a label must be 0 or 1"),
        ({"label": "click", "time": "site"}, "--time-format"),
        ({"label": "click", "time": "tss"}, '"ts"'),
        ({"label": "click", "zone": "Mars"}, "time zone"),
        ({"preset": "critoe"}, '"criteo"'),
        ({"preset": "demo", "models": "lr,fmm"}, "not a model"),
    ],
)
def test_an_invalid_option_creates_nothing(tmp_path, logs_directory, options, message):
    with pytest.raises(FibinetError, match=message):
        run_init(tmp_path / "project", logs=str(logs_directory), **options)
    assert not (tmp_path / "project").exists()


def test_a_project_is_never_overwritten(tmp_path):
    run_init(tmp_path)
    with pytest.raises(FibinetError, match="already exists"):
        run_init(tmp_path, preset="criteo")


@support.requires_public_data
def test_kuairands_outcomes_are_left_out_and_its_attributes_are_kept(tmp_path):
    run_init(tmp_path, logs=str(support.PUBLIC_DATA / "kuairand"), label="is_click", time="time_ms")
    project = Project(tmp_path)
    fields = project.params.schema.get_all_fields()
    assert {"user_id", "video_id", "tab", "duration_ms", "tag"} <= fields.keys()
    assert not {"long_view", "play_time_ms", "is_like"} & fields.keys()
    assert "carries later labels" not in project.params_path.read_text()
