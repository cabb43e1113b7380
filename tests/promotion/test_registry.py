"""The registry under failures and concurrent writers, and pruning."""

import errno
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import support
from botocore.exceptions import ClientError

from fibinet.artifacts.training_run import TrainingRun
from fibinet.errors import FibinetError, TransientError
from fibinet.filesystem import remove_path, write_text
from fibinet.promotion.cache_pruning import prune_artifacts
from fibinet.promotion.provenance import create_provenance_record
from fibinet.promotion.workflow import promote_manually, roll_back_champion
from fibinet.registry import stores
from fibinet.registry.model_registry import DamagedVersionError, Registry


def list_online_records(project):
    return sorted(project.online_records_directory.iterdir())


def test_damaged_version_is_refused_and_can_be_rolled_back_from(project):
    first_version = support.get_champion_version(project)
    promote_manually(project, "lr", "")
    path = (
        project.root / "registry/versions" / support.get_champion_version(project) / "bundle.json"
    )
    path.write_bytes(path.read_bytes()[:-9])
    registry = Registry.from_project(project)

    for read in (registry.load_champion, registry.list_serving_schemas):
        with pytest.raises(DamagedVersionError):
            read()
    roll_back_champion(project, "")
    assert support.get_champion_version(project) == first_version


def test_damaged_previous_champion_does_not_stop_the_run(project):
    remove_path(project.root / "registry/versions" / support.get_champion_version(project))
    promote_manually(project, "lr", "")

    assert len(Registry.from_project(project).list_serving_schemas()) == 1


@pytest.mark.parametrize("fault", ["missing", "empty mount point", "dangling link", "unreadable"])
def test_unavailable_registry_stops_the_run_and_deletes_nothing(project, tmp_path, fault):
    directory, records = project.root / "registry", list_online_records(project)
    directory.rename(tmp_path / "unmounted")
    if fault == "empty mount point":
        directory.mkdir()
    elif fault == "dangling link":
        directory.symlink_to(tmp_path / "missing")
        project.decision_path.unlink()
    elif fault == "unreadable":
        directory.symlink_to(directory)
        project.decision_path.unlink()

    for stage in ("materialize", "promote"):
        with pytest.raises(FibinetError, match="The registry"):
            support.run_stages(project, stage)

    assert list_online_records(project) == records
    assert not (directory / "history").exists()


def test_fresh_clone_starts_a_new_registry(project):
    for path in (project.root / "registry", project.decision_path):
        remove_path(path)

    support.run_stages(project, "promote")

    assert len(Registry.from_project(project).list_events()) == 1


def test_registry_that_answers_403_is_an_error(project, s3):
    project = support.set_param(project, "promotion.registry", "s3://bucket/models")
    registry = Registry.from_project(support.run_stages(project, "promote"))

    def deny_versions(params, **_):
        if "/versions/" in params["Key"]:
            response = {
                "Error": {"Code": "AccessDenied"},
                "ResponseMetadata": {"HTTPStatusCode": 403},
            }
            raise ClientError(response, "GetObject")

    client = registry._store._bucket.client
    client.meta.events.register("provide-client-params.s3.GetObject", deny_versions)
    with pytest.raises(FibinetError, match="AccessDenied"):
        registry.list_serving_schemas()


@pytest.mark.parametrize("write_count", range(6))
def test_full_disk_at_any_write_leaves_the_champion_intact(project, monkeypatch, write_count):
    first_version, written_paths = support.get_champion_version(project), []
    write_durably = stores.write_durably

    def write_until_full(path, data):
        written_paths.append(path)
        write_durably(path, data if len(written_paths) <= write_count else data[:10])
        if len(written_paths) > write_count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(stores, "write_durably", write_until_full)
        promote_manually(project, "lr", "")

    assert support.get_champion_version(project) == first_version
    promote_manually(project, "lr", "")
    assert support.get_champion_version(project).startswith("lr-")


@pytest.mark.parametrize("location", ["registry2", "s3://bucket/models"])
def test_one_of_several_concurrent_promotions_succeeds(project, request, location):
    if location.startswith("s3"):
        request.getfixturevalue("s3")
    project = support.set_param(project, "promotion.registry", location)
    registry = Registry.from_project(support.run_stages(project, "promote"))
    latest, bundle = registry.get_latest_event(), TrainingRun.open(project, "lr").bundle
    registry.publish_version(bundle, create_provenance_record(project, bundle))

    def try_promotion(index):
        event = replace(latest, reason=str(index), champions=[*latest.champions, bundle.version])
        try:
            return Registry.from_project(project).append_event(event, latest)
        except TransientError:
            return None

    with ThreadPoolExecutor(6) as pool:
        (appended_event,) = filter(None, pool.map(try_promotion, range(6)))

    assert registry.list_events() == [latest, appended_event]
    assert registry.load_champion().files == bundle.files


def test_pruning_keeps_the_champion_and_the_previous_one(project):
    support.set_param(project, "promotion.keep", 2)
    support.set_param(project, "models", {"lr": {}})
    versions = []
    for seed in (1, 2):
        project = support.run_stages(support.set_param(project, "training.seed", seed), "train")
        promote_manually(project, "lr", "")
        versions.append(support.get_champion_version(project))

    prune_artifacts(project)

    assert {path.name for path in (project.root / "registry/versions").iterdir()} == set(versions)
    roll_back_champion(project, "")
    assert support.get_champion_version(project) == versions[0]


def simulate_dvc_run(project, cache_directory, number):
    """Cache one directory output as DVC does, then prune. Return the path of its file's object."""

    def add_object(text, suffix=""):
        digest = hashlib.md5(text.encode()).hexdigest() + suffix
        write_text(path := cache_directory / "files/md5" / digest[:2] / digest[2:], text)
        return digest, path

    file_digest, path = add_object(f"metrics of run {number}")
    digest, _ = add_object(json.dumps([{"md5": file_digest, "relpath": "metrics"}]), ".dir")
    outputs = [{"path": "work/blend", "hash": "md5", "md5": digest}]
    lock = {"schema": "2.0", "stages": {"compare": {"cmd": "fibinet compare", "outs": outputs}}}
    project.dvc_lock_path.write_text(json.dumps(lock))
    prune_artifacts(project)
    return path


def test_cache_pruning_keeps_commits_and_the_last_two_runs(project):
    paths = []
    for number in range(5):
        paths.append(simulate_dvc_run(project, project.root / ".dvc/cache", number))
        if number < 2:
            support.run_command(project, "git", "add", "dvc.lock")
            identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
            support.run_command(project, "git", *identity, "commit", "--message", "Run")

    assert [path.exists() for path in paths] == [True, True, False, True, True]


def test_shared_cache_is_not_pruned(project, tmp_path):
    (project.root / ".dvc/config.local").write_text(f"[cache]\ndir = {tmp_path / 'shared'}\n")

    paths = [simulate_dvc_run(project, tmp_path / "shared", number) for number in range(4)]

    assert all(path.exists() for path in paths)
