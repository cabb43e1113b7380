"""Builds released_project.tar.gz: a small project on simulated logs, as release eafc965 stored it.

Run it with release eafc965 installed, never with later code:

    PYTHONPATH=tests python -m acceptance.build_released_project

The archive holds:

    project/        the project after two nights, with every kind of model in its registry
    logs/           the project's source of logs
    next-night/     the following day's log file
    probe.csv       impressions at midday of the last logged day and of the following day
    expected.json   the release's history, and its probabilities for each version
"""

import csv
import hashlib
import io
import json
import shutil
import tarfile
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from acceptance.command_runner import run_commands, run_process
from ruamel.yaml import YAML

from fibinet import Ranker

ARCHIVE_PATH = Path(__file__).with_name("released_project.tar.gz")
TWO_TOWER_PATH = Path(__file__).parents[2] / "examples" / "two_tower.py"
FIRST_DAY = datetime(2025, 3, 1)
DAY_COUNT, ROWS_PER_DAY, USER_COUNT, AD_COUNT = 5, 700, 60, 24

OLD_SCHEMA = """
label: click
time: {column: time, format: iso, zone: UTC}
user: user_id
item: ad_id
files: clicks_*.csv
fields: {user_id: categorical, ad_id: categorical, site: categorical}
tables:
  users: {files: users.csv, key: user_id, fields: {segment: categorical}}
history:
  ad: {keys: [ad_id], window_days: 3}
"""
CURRENT_SCHEMA = """
label: click
time: {column: time, format: iso, zone: UTC}
user: user_id
item: ad_id
files: clicks_*.csv
fields:
  user_id: categorical
  ad_id: categorical
  site: categorical
  bid: numeric
  bid_band: {kind: band, column: bid, edges: [1, 2]}
  hour: hour
tables:
  users: {files: users.csv, key: user_id, fields: {segment: categorical}}
  ads:
    files: ads.csv
    key: ad_id
    time: updated_at
    fields: {category: categorical, topics: {kind: multi, separator: "|"}, price: numeric}
outcomes: {dwell_ms: log_mean}
history:
  user: {keys: [user_id], outcomes: [dwell_ms], recency: true, recent: {field: ad_id, length: 3}}
  taste: {keys: [user_id, category], half_life_days: 7}
"""
ALL_MODELS = """
fibinet: {dim: 2, hidden: [4], sharing: each}
se-fm: {dim: 2, head: weighted}
fibinetpp: {dim: 2, hidden: [4], compressed: 3, dims: {user_id: 4}}
fm: {dim: 2}
ffm: {dim: 1}
afm: {dim: 2, attention: 2}
fnn: {dim: 2, hidden: [4]}
wide-deep: {dim: 2, hidden: [4], crosses: [[site, ad_id]], cross_rows: 53}
dcn: {dim: 2, hidden: [4], cross_layers: 2}
deepfm: {dim: 2, hidden: [4]}
xdeepfm: {dim: 2, hidden: [4], cin: [2, 2]}
din: {dim: 2, hidden: [4], attention: 2}
towers: {kind: "two_tower:TwoTower", dim: 2, outputs: 2, user_fields: [user_id, segment]}
lr: {}
"""


def simulate_day(day_index):
    rng = np.random.default_rng(day_index)
    users, ads = rng.integers([[USER_COUNT], [AD_COUNT]], size=(2, ROWS_PER_DAY))
    is_mail = rng.random(ROWS_PER_DAY) < 0.4
    logits = -1.8 + 1.1 * (ads % 2) + 0.8 * is_mail + 1.2 * (users % 3 == ads % 3)
    clicks = (rng.random(ROWS_PER_DAY) < 1 / (1 + np.exp(-logits))).astype(int)
    seconds = np.linspace(0, 86_399, ROWS_PER_DAY).astype(int).tolist()
    times = [FIRST_DAY + timedelta(days=day_index, seconds=second) for second in seconds]
    return pl.DataFrame(
        {
            "time": [time.isoformat() for time in times],
            "user_id": users,
            "ad_id": ads,
            "site": np.where(is_mail, "mail", "news"),
            "bid": rng.lognormal(0.3, 0.5, ROWS_PER_DAY).round(1),
            "dwell_ms": clicks * rng.integers(1, 90, ROWS_PER_DAY) * 100,
            "click": clicks,
        }
    )


def write_day(directory, day_index):
    directory.mkdir(exist_ok=True)
    day = FIRST_DAY + timedelta(days=day_index)
    simulate_day(day_index).write_csv(directory / f"clicks_{day:%Y-%m-%d}.csv")


def write_tables(directory):
    users = [{"user_id": user, "segment": f"s{user % 3}"} for user in range(USER_COUNT)]
    ads = [
        {
            "ad_id": ad,
            "updated_at": updated_at,
            "category": f"c{ad % 3}",
            "topics": f"t{ad % 4}|t{4 + ad % 5}",
            "price": 5 + ad % 7 + markup,
        }
        for updated_at, markup in [("2025-02-20T00:00:00", 0), ("2025-03-02T18:00:00", 2)]
        for ad in range(AD_COUNT)
    ]
    pl.DataFrame(users).write_csv(directory / "users.csv")
    pl.DataFrame(ads).write_csv(directory / "ads.csv")


def build_probe_rows(day_index):
    """Return midday impressions, among them unseen ids and a missing number."""
    time = (FIRST_DAY + timedelta(days=day_index, hours=12)).isoformat()
    rows = simulate_day(day_index).head(10).select("user_id", "ad_id", "site", "bid").to_dicts()
    rows[0]["user_id"], rows[1]["ad_id"], rows[2]["bid"] = 9001, 9002, None
    return [{"time": time} | row for row in rows]


def update_params(project_directory, **sections):
    yaml = YAML()
    params = yaml.load(project_directory / "params.yaml")
    params.update({name: yaml.load(text) for name, text in sections.items()})
    yaml.dump(params, project_directory / "params.yaml")


def read_history(project_directory, *options):
    return json.loads(run_process(project_directory, "fibinet", "history", "--json", *options))


def train_old_schema(root):
    """Run the first night, and return its champion's version."""
    for day_index in range(DAY_COUNT - 1):
        write_day(root / "logs", day_index)
    write_tables(root / "logs")
    run_process(root, "fibinet", "init", "project", "--models", "lr")
    update_params(
        root / "project",
        logs="path: ../logs",
        schema=OLD_SCHEMA,
        training="{epochs: 4, precision: float32, learning_rate: 0.01, vector_l2: 1}",
        promotion="{registry: registry, keep: 100}",
    )
    run_process(root / "project", "dvc", "repro")
    return read_history(root / "project")[-1]["version"]


def train_all_models(root):
    """Run the second night on a new schema, and promote each model by hand."""
    project_directory = root / "project"
    write_day(root / "logs", DAY_COUNT - 1)
    shutil.copy(TWO_TOWER_PATH, project_directory)
    update_params(
        project_directory, schema=CURRENT_SCHEMA, models=ALL_MODELS, comparison="blend: true"
    )
    names = list(YAML().load(ALL_MODELS))
    commands = [[stage] for stage in ("collect", "ingest", "validate", "features", "dataset")]
    commands += [["train", name] for name in names] + [["compare"], ["materialize"]]
    run_commands(project_directory, commands + [["promote", name] for name in ["blend", *names]])

    # One candidate model keeps the test's night short.
    update_params(project_directory, models="lr: {}", comparison="blend: false")
    shutil.rmtree(project_directory / "work" / "models")
    run_process(project_directory, "dvc", "repro")


def record_predictions(root, old_version):
    """Score each version, and leave the old schema's version as the target of a rollback."""
    project_directory = root / "project"
    online_rows = build_probe_rows(DAY_COUNT)
    pl.DataFrame(build_probe_rows(DAY_COUNT - 1) + online_rows).write_csv(root / "probe.csv")
    history = read_history(project_directory)
    champion = history[-1]["version"]
    versions = [*sorted({e["version"] for e in history} - {old_version, champion})]
    versions += [old_version, champion]
    commands = []
    for version in versions:
        commands += [["promote", version], ["predict", root / "probe.csv"]]
    outputs = run_commands(project_directory, commands)[1::2]
    ranking = Ranker(project_directory).rank({}, online_rows)
    expected = {
        "history": read_history(project_directory, "--all"),
        "probabilities": {
            version: [float(row["probability"]) for row in csv.DictReader(io.StringIO(output))]
            for version, output in zip(versions, outputs, strict=True)
        },
        "online_rows": online_rows,
        "online_probabilities": list(map(float, ranking.probabilities)),
    }
    (root / "expected.json").write_text(json.dumps(expected))


def write_archive(root):
    """Store equal files once, as hard links, and omit git's files and temporary files."""
    excluded = ("/.git/", "/.dvc/tmp/", "/__pycache__/", "/uncommitted/", "/.dvc/cache/runs/")
    names_by_digest = {}
    with tarfile.open(ARCHIVE_PATH, "w:gz") as archive:
        for path in sorted(path for path in root.rglob("*") if path.is_file()):
            if any(part in str(path) for part in excluded):
                continue
            content, member = path.read_bytes(), tarfile.TarInfo(str(path.relative_to(root)))
            if path.name == "registry.db":
                # Feast's registry holds absolute paths. Equal lengths keep the protobuf valid.
                content = content.replace(bytes(root), b"_" * len(bytes(root)))
            assert bytes(root) not in content, f"{member.name} holds an absolute path."
            first_name = names_by_digest.setdefault(hashlib.sha256(content).digest(), member.name)
            if first_name == member.name:
                member.size = len(content)
            else:
                member.type, member.linkname = tarfile.LNKTYPE, first_name
            archive.addfile(member, io.BytesIO(content))


def main():
    with tempfile.TemporaryDirectory() as temp_directory:
        root = Path(temp_directory)
        old_version = train_old_schema(root)
        train_all_models(root)
        record_predictions(root, old_version)
        write_day(root / "next-night", DAY_COUNT)
        write_archive(root)


if __name__ == "__main__":
    main()
