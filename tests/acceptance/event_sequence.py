"""Plays random operational events against a real project, and compares it with a reference."""

import json
import random
import signal
import subprocess
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import support
from acceptance.reference_model import SCHEDULE_OFFSET, Impression
from acceptance.simulated_source import ADS, USERS, SimulatedSource
from acceptance.training_features import load_training_features
from polars.testing import assert_frame_equal

from fibinet import Ranker
from fibinet.artifacts.training_run import TrainingRun
from fibinet.config.schema import LABEL, TIME
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.ingestion.partitions import Partitions
from fibinet.registry.model_registry import Registry

KILL_SCRIPT = Path(__file__).with_name("kill_stage.py")
STAGES = ("collect", "ingest", "validate", "features", "materialize", "dataset", "train")
STAGES += ("compare", "promote")
SCHEMA_VARIANTS = [
    (["user", "ad", "site"], ["ad"]),
    (["site", "ad", "user"], ["ad"]),
    (["user", "ad", "site", "device"], ["ad"]),
    (["user", "ad", "site"], ["ad", "user"]),
    (["user", "ad", "device", "site"], ["user"]),
]
"""Each variant's fields and history keys."""


def build_schema(field_names, history_keys):
    return {
        "label": "click",
        "time": {"column": "ts"},
        "item": "ad",
        "fields": dict.fromkeys(field_names, "categorical"),
        "tables": {"ads": {"files": "ads.csv", "key": "ad", "fields": {"category": "categorical"}}},
        "history": {key: {"keys": [key]} for key in history_keys},
    }


class EventSequence:
    """A project with a champion, its source of logs, and the events that can happen to them."""

    def __init__(self, directory, seed):
        self.rng = random.Random(seed)
        self.source = SimulatedSource(directory / "source", self.rng)
        self.reference = self.source.reference
        self.schema_variant = SCHEMA_VARIANTS[0]
        self.project = support.create_test_project(
            directory / "project",
            logs=self.source.directory,
            models=["lr"],
            schema=build_schema(*self.schema_variant),
        )
        self.event_counts = Counter()
        self.events = [
            self.source.deliver_new_file,
            self.source.deliver_late_file,
            self.source.correct_file,
            self.source.repeat_file,
            self.source.truncate_file,
            self.source.remove_file,
            self.source.deliver_table_snapshot,
            self.change_schema,
            self.roll_back,
            self.flush_online_store,
            self.kill_stage,
        ]
        for _ in range(4):
            self.source.deliver_new_file()
        self.source.deliver_table_snapshot()
        self.run_night()

    def play_step(self, event_count):
        """Play `event_count` events, run the night, and check every invariant."""
        for index in range(event_count):
            if index:
                # Otherwise this event could undo a change that the project has never seen.
                support.run_stages(self.project, "collect")
            event = self._choose_event()
            print(f"Event: {event.__name__}")
            self.event_counts[event.__name__] += 1
            event()
        self.run_night()
        if len(self._list_champions()) < 2 or self.rng.random() < 0.2:
            self.promote_by_hand()
        self.check_stored_rows()
        self.check_training_features()
        self.check_serving()

    def run_night(self):
        support.run_stages(self.project, *STAGES)

    def promote_by_hand(self):
        """Give a later rollback a target, since the gate rarely finds a new schema better."""
        if TrainingRun.open(self.project, "lr").bundle.version not in self._list_champions():
            support.run_command(self.project, "fibinet", "promote", "lr")

    def change_schema(self):
        self.schema_variant = self.rng.choice(
            [variant for variant in SCHEMA_VARIANTS if variant != self.schema_variant]
        )
        self.project = support.set_param(self.project, "schema", build_schema(*self.schema_variant))

    def roll_back(self):
        expected_version = self._list_champions()[-2]
        support.run_command(self.project, "fibinet", "rollback")
        assert support.get_champion_version(self.project) == expected_version

    def flush_online_store(self):
        paths = list(self.project.feast_directory.glob("online.db*"))
        assert paths
        for path in paths:
            path.unlink()

    def kill_stage(self):
        """Start a night with a new file, and kill one of its stages while it writes."""
        self.source.deliver_new_file()
        index = self.rng.randrange(len(STAGES))
        for stage in STAGES[:index]:
            support.run_stages(self.project, stage)
        arguments = ["train", "lr"] if STAGES[index] == "train" else [STAGES[index]]
        # A stage that makes fewer writes than the chosen number completes.
        result = subprocess.run(
            [sys.executable, "-P", KILL_SCRIPT, str(self.rng.randint(1, 4)), *arguments],
            cwd=self.project.root,
            env=self.project.get_environment(),
            check=False,
        )
        print(f"`fibinet {' '.join(arguments)}` exited with {result.returncode}.")
        assert result.returncode in (0, -signal.SIGKILL)
        assert Registry.from_project(self.project).load_champion()

    def check_stored_rows(self):
        """No row is lost or doubled, and each has its latest label."""
        partitions = Partitions.open(self.project.partitions_directory)
        expected_rows = self.reference.list_rows()
        self._assert_same_rows(pl.read_parquet(partitions.list_parts()), expected_rows)
        status = json.loads(support.run_command(self.project, "fibinet", "status", "--json").stdout)
        assert status["rows"] == len(expected_rows)
        assert status["clicks"] == sum(label for _, label in expected_rows)

    def check_training_features(self):
        """The dataset holds every complete day, and no feature that a server did not yet have."""
        expected_rows = self.reference.list_rows(before_day=self.reference.logged_until.date())
        row_counts = EncodedDataset(self.project.dataset_directory).metadata.rows
        assert sum(row_counts.values()) == len(expected_rows)
        rows = load_training_features(self.project)
        self._assert_same_rows(rows, expected_rows)
        keys = rows.select(pl.col(TIME).dt.replace_time_zone(None), "user", "ad", "site")
        self._assert_expected_features(rows, [Impression(*key, None) for key in keys.rows()])

    def check_serving(self):
        """The champion serves the features that training will join to the same impressions."""
        timestamp = self.reference.logged_until + SCHEDULE_OFFSET + timedelta(hours=1)
        impressions = [
            Impression(timestamp, user, ad, "news", "phone")
            for user, ad in zip(USERS, [*ADS, "unseen"], strict=False)
        ]
        requests = pl.DataFrame(impressions, schema=Impression._fields, orient="row")
        champion = Registry.from_project(self.project).load_champion()
        requests = requests.select(pl.col("ts").cast(str), *champion.schema.fields)
        with Ranker(self.project.root, follow_seconds=None) as ranker:
            self._assert_expected_features(ranker.features({}, requests.to_dicts()), impressions)
            ranking = ranker.rank({}, requests.to_dicts())
        assert ranking.version == champion.version
        requests.write_csv(path := self.project.root.parent / "requests.csv")
        offline_probabilities = support.predict_probabilities(self.project, path)
        np.testing.assert_allclose(ranking.probabilities, offline_probabilities, atol=1e-5)

    def _assert_same_rows(self, rows, expected_rows):
        timestamps = pl.col(TIME).dt.replace_time_zone(None)
        actual = Counter(rows.select(timestamps, "user", "ad", "site", LABEL).rows())
        expected = Counter((*impression[:4], label) for impression, label in expected_rows)
        assert not expected - actual, "These rows are lost."
        assert not actual - expected, "These rows are doubled or out of date."

    def _assert_expected_features(self, rows, impressions):
        expected = pl.DataFrame(
            self.reference.compute_features(impressions), infer_schema_length=None
        )
        names = [name for name in expected.columns if name in rows.columns]
        assert len(names) >= 3
        assert_frame_equal(rows[names], expected[names], check_dtypes=False)

    def _list_champions(self):
        return Registry.from_project(self.project).get_latest_event().champions

    def _choose_event(self):
        """Choose at random among the possible events that were played least often."""
        impossible_events = []
        if len(self._list_champions()) < 2:
            impossible_events.append(self.roll_back)
        if len(self.source.list_log_files()) < 2:
            impossible_events += [self.source.remove_file, self.source.truncate_file]
        events = [event for event in self.events if event not in impossible_events]
        self.rng.shuffle(events)
        return min(events, key=lambda event: self.event_counts[event.__name__])
