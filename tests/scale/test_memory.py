import shutil

import numpy as np
import polars as pl
import pytest
import support

from fibinet.dataset import shards
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.errors import FibinetError
from fibinet.features import retrieval
from fibinet.ingestion import formats
from fibinet.stages.train import train_candidate


def create_criteo_project(directory, **dataset):
    project = support.create_test_project(directory, "criteo", models=["lr"], dataset=dataset)
    simulation = {"format": "criteo", "days": 3, "rows_per_day": 4000}
    return support.set_param(project, "logs.simulate", simulation)


def rebuild_dataset(project):
    return EncodedDataset(support.run_stages(project, "dataset").dataset_directory)


@pytest.mark.parametrize("split", ["position", "random"])
def test_the_shard_size_does_not_change_the_dataset(tmp_path, monkeypatch, split):
    expected = support.build_dataset(create_criteo_project(tmp_path / "a", split=split))
    monkeypatch.setattr(formats, "CHUNK_CHARACTERS", 100_000)
    monkeypatch.setattr(shards, "SHARD_ROWS", 700)
    dataset = support.build_dataset(create_criteo_project(tmp_path / "b", split=split))
    assert (dataset.metadata, dataset.encoder_files) == (expected.metadata, expected.encoder_files)
    # Each vocabulary value occurs at least twice in the training rows, so no other row was counted.
    ids = dataset.load_rows("train").ids[:, dataset.encoder.slots["C3"].start]
    assert np.bincount(ids)[1:].min() == 2
    assert ids.max() == len(dataset.encoder.codecs[15].vocabulary)


@pytest.mark.parametrize("bytes_per_cell", [30_000, 200_000])
def test_the_join_batch_size_does_not_change_the_dataset(
    project, finished, monkeypatch, bytes_per_cell
):
    monkeypatch.setenv("FIBINET_MEMORY_GB", "4")
    monkeypatch.setattr(retrieval, "_BYTES_PER_CELL", bytes_per_cell)
    shutil.rmtree(project.get_join_directory(project.dataset_directory))
    assert rebuild_dataset(project).metadata == EncodedDataset(finished.dataset_directory).metadata


def test_an_incremental_join_covers_only_changed_days_and_equals_a_full_join(project, monkeypatch):
    joined_days, join_batches = [], retrieval._join_batches

    def record_joined_days(project, batches, max_rows):
        joined_days.extend(int(p.parent.name[-2:]) for parts in batches.values() for p in parts)
        join_batches(project, batches, max_rows)

    def run_night(project):
        joined_days.clear()
        metadata, days = support.build_dataset(project).metadata, list(joined_days)
        cache = project.get_join_directory(project.dataset_directory)
        backup = cache.rename(cache.with_name("backup"))
        assert rebuild_dataset(project).metadata == metadata
        shutil.rmtree(cache)
        backup.rename(cache)
        return days

    monkeypatch.setattr(retrieval, "_join_batches", record_joined_days)
    assert run_night(support.set_param(project, "logs.simulate.days", 6)) == [6]
    assert run_night(support.set_param(project, "dataset.window_days", 4)) == [3, 4, 5]
    support.rewrite_csv(support.list_day_files(project)[0], pl.col("click").reverse())
    assert run_night(project) == [3, 4, 5, 6]
    support.rewrite_csv(project.data_directory / "ads.csv", pl.col("price") * 2)
    assert run_night(project) == []


def test_simulated_criteo_logs_have_learnable_signal(tmp_path):
    project = support.run_stages(create_criteo_project(tmp_path / "p"))
    assert support.read_report(project, "leaderboard.json")["models"]["lr"]["auc"] > 0.6
    assert support.get_champion_version(project)


def test_large_held_out_subsets_are_sampled(project, finished):
    sample = rebuild_dataset(support.set_param(project, "dataset.max_held_out", 1000))
    expected_counts = {"train": 9000, "validation": 1000, "test": 1000}
    assert sample.metadata.rows == pytest.approx(expected_counts, abs=90)
    indices = sample.load_test_index()["_line"].to_numpy() - 2
    all_ids = EncodedDataset(finished.dataset_directory).load_rows("test").ids
    assert np.array_equal(sample.load_rows("test").ids, all_ids[indices])
    assert (indices > 1500).mean() == pytest.approx(0.5, abs=0.05)


def test_a_model_over_the_memory_limit_is_refused_before_training(project, monkeypatch):
    monkeypatch.setenv("FIBINET_MEMORY_GB", "1.1")
    project = support.set_param(project, "models", {"deepfm": {"hidden": [3000, 3000]}})
    with pytest.raises(FibinetError, match=r"1\.1 GB.*resources\.memory_gb"):
        train_candidate(project, "deepfm")


def test_field_names_do_not_collide_with_names_in_queries(tmp_path):
    fields = support.FLAT_SCHEMA["fields"]
    reserved_names = ["value", "rows", "file_row_number", "field", "row"]
    checksums = []
    for index, names in enumerate([list(fields), reserved_names]):
        schema = support.FLAT_SCHEMA | {"fields": dict(zip(names, fields.values(), strict=True))}
        project = support.create_test_project(tmp_path / str(index), schema=schema)
        for day in range(3):
            rows = support.simulate_flat_day(day).rename(dict(zip(fields, names, strict=True)))
            rows.write_csv(project.data_directory / f"{day}.csv")
        checksums.append(support.build_dataset(project).metadata.checksum)
    assert checksums[0] == checksums[1]
