"""Minimal projects for the feature tests. They need neither DVC nor Great Expectations."""

import json
import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import support

from fibinet import sql
from fibinet.config.schema import FILE, LINE, TIME
from fibinet.features.feature_sets import build_main_feature_set
from fibinet.features.join import join_features
from fibinet.ingestion.archive import Archive
from fibinet.ingestion.digests import DigestCache
from fibinet.ingestion.ingest import ingest_project
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.quarantine import apply_quarantine
from fibinet.project import Project
from fibinet.serving.lookup import Lookup

START = datetime(2025, 3, 1, tzinfo=UTC)
SCHEMA = {
    "label": "click",
    "time": "at",
    "fields": {"user": "categorical", "ad": "categorical"},
    "history": {"user": {"keys": ["user"]}},
}
ADS_TABLE = {"files": "ads*.csv", "key": "ad", "fields": {"category": "categorical"}}


def create_project(directory, **schema_changes):
    """Create or reconfigure a project whose schema is `SCHEMA` with `schema_changes`."""
    project = Project(directory)
    if not project.data_directory.exists():
        project.data_directory.mkdir(parents=True)
        shutil.copytree(support.CHECKOUT / "features", project.feast_repository)
    params = {name: {} for name in ("logs", "dataset", "training", "comparison", "promotion")}
    params |= {"schema": SCHEMA | schema_changes, "models": {"lr": {}}}
    project.params_path.write_text(json.dumps(params))
    return project


def get_time(day, hours=0):
    return START + timedelta(days=day, hours=hours)


def simulate_logs(start, end, rows_per_hour=4):
    """Return evenly spaced impressions of five users and four ads, from `start` until `end`."""
    step = timedelta(hours=1 / rows_per_hour)
    times = pl.datetime_range(start + step / 2, end, step, eager=True)
    rng = np.random.default_rng(int(start.timestamp()))
    users, ads, clicks = rng.integers([[5], [4], [2]], size=(3, len(times)))
    rows = pl.DataFrame({"at": times, "user": users, "ad": ads, "click": clicks})
    return rows.cast({"user": pl.String, "ad": pl.String})


def simulate_days(first_day, end_day):
    return simulate_logs(get_time(first_day), get_time(end_day))


def create_ads(category, ads="0123"):
    return pl.DataFrame({"ad": list(ads), "category": category})


def deliver_files(project, received_at=None, **frames):
    """Archive each frame as NAME.csv in one delivery, ingest, and build the features."""
    archive = Archive.open(project.data_directory)
    for name, frame in frames.items():
        if version := archive.get_current_versions().get(f"{name}.csv"):
            archived_path = project.data_directory / version.archived_path
            archived_path.parent.mkdir(parents=True, exist_ok=True)
            archive.get_path(version).replace(archived_path)
        frame.write_csv(project.data_directory / f"{name}.csv")
    archive.register_changes(DigestCache(), lambda *_: False, received_at)
    archive.save()
    partitions = ingest_project(project, project.params.schema, project.partitions_directory)
    return build_main_feature_set(project, apply_quarantine(project, partitions))


def join_logs(project):
    """Return all ingested impressions with their offline features, in time order."""
    partitions = apply_quarantine(project, Partitions.open(project.partitions_directory))
    rows = join_features(partitions.scan_sql(), project.params.schema, project.features_directory)
    with sql.connect(project.resources) as connection:
        return connection.sql(f"FROM {rows} ORDER BY {TIME}, {FILE}, {LINE}").pl()


def look_up_features(project, logs, schema=None):
    """Return `logs` with their online features."""
    lookup = Lookup(project, schema or project.params.schema)
    return lookup.add_features(logs.rename({"at": TIME}))


def select_features(project, rows):
    """Return the model inputs of `rows`, with the same types offline and online."""
    names = [model_input.name for model_input in project.params.schema.list_inputs()]
    return rows.select(names).cast({pl.Float32: pl.Float64})
