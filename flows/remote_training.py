"""Transfers training to a worker that shares only DVC's remote, and transfers the results back.

The worker receives `dvc.yaml`, `dvc.lock` and `params.yaml`, pulls the dataset into a temporary
project, trains, pushes the models, and returns their entries of `dvc.lock` as an artifact.
"""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from configobj import ConfigObj
from prefect import get_client
from prefect.artifacts import Artifact
from prefect.client.schemas.filters import ArtifactFilter

from fibinet.config.loading import edit_yaml, hash_custom_models, read_yaml
from fibinet.errors import FibinetError
from fibinet.filesystem import acquire_lock, remove_path, write_text
from fibinet.flows.stages import Pipeline, read_default_remote
from fibinet.hashing import hash_code
from fibinet.project import Project

_TRANSFERRED_FILES = ("dvc.yaml", "dvc.lock", "params.yaml")
_RESULT_ARTIFACT_KEY = "lock-entries"


@dataclass(frozen=True)
class TrainingJob:
    """What a gpu worker needs from the nightly run.

    Attributes:
        token: Also written to the project. A worker that finds it there shares that directory.
        code_hashes: The hashes of fibinet's code and of the custom models' code.
        stage_minutes: The timeout of each stage.
        files: The text of each transferred file, by name.
    """

    token: str
    code_hashes: list[str]
    stage_minutes: float
    files: dict[str, str]


def create_job(pipeline: Pipeline) -> TrainingJob:
    """Describe the pipeline's current state for a gpu worker."""
    project, token = pipeline.project, uuid.uuid4().hex
    write_text(project.job_token_path, token)
    files = {name: (project.root / name).read_text("utf-8-sig") for name in _TRANSFERRED_FILES}
    return TrainingJob(token, _compute_code_hashes(project), pipeline.stage_minutes, files)


@contextmanager
def open_workspace(project: Project, job: TrainingJob, stages: list[str]) -> Iterator[Pipeline]:
    """Yield the pipeline in which the worker of `project` runs `stages`.

    That is the project's own if the nightly run shares its directory. Otherwise it belongs to a
    temporary project, whose outputs are pushed when the block ends.
    """
    if project.job_token_path.exists() and project.job_token_path.read_text() == job.token:
        yield Pipeline(project, job.stage_minutes)
        return
    if not (remote := read_default_remote(project)):
        raise FibinetError(
            f"This worker's project, {project.root}, is not the nightly run's, and has no DVC "
            "remote to share with it. Give both the same one with `dvc remote add -d`."
        )
    with acquire_lock(project.get_lock_path("remote-training")):
        pipeline = Pipeline(_create_temporary_project(project, job, remote), job.stage_minutes)
        pipeline.pull("collect", "dataset")
        yield pipeline
        _push_results(pipeline, stages)
        remove_path(pipeline.project.root)


def fetch_results(pipeline: Pipeline, run_id: uuid.UUID) -> None:
    """Pull the models that the training run `run_id` pushed, if it ran in another directory."""
    criteria: Any = {"flow_run_id": {"any_": [run_id]}, "key": {"any_": [_RESULT_ARTIFACT_KEY]}}
    with get_client(sync_client=True) as client:
        artifacts = client.read_artifacts(artifact_filter=ArtifactFilter(**criteria))
    for artifact in artifacts:
        if lock_entries := json.loads(str(artifact.data)):
            with edit_yaml(pipeline.project.dvc_lock_path) as lock:
                lock["stages"] = dict(lock["stages"]) | lock_entries
            pipeline.pull(*lock_entries)


def _push_results(pipeline: Pipeline, stages: list[str]) -> None:
    failed_stages = pipeline.list_outdated_stages(stages)
    lock = read_yaml(pipeline.project.dvc_lock_path)
    lock_entries = {stage: lock["stages"][stage] for stage in stages if stage not in failed_stages}
    if lock_entries:
        pipeline.push(*lock_entries)
    Artifact(type="result", key=_RESULT_ARTIFACT_KEY, data=lock_entries).create()


def _create_temporary_project(
    project: Project, job: TrainingJob, remote: dict[str, Any]
) -> Project:
    workspace = Project(project.remote_training_directory)
    remove_path(workspace.root)
    for name in _TRANSFERRED_FILES:
        write_text(workspace.root / name, job.files[name])
    for module in project.root.glob("*"):  # Custom models are imported from the project's root.
        if module.suffix == ".py" or (module / "__init__.py").exists():
            (workspace.root / module.name).symlink_to(module)
    if (code_hashes := _compute_code_hashes(workspace)) != job.code_hashes:
        raise FibinetError(
            f"This worker has other code than the nightly run: the hashes of fibinet and the "
            f"custom models are {code_hashes}, not {job.code_hashes}. Install the same on both."
        )
    dvc_directory = workspace.root / ".dvc"
    dvc_directory.mkdir(mode=0o700)  # The remote's settings may include credentials.
    core = {"no_scm": True, "remote": "shared", "analytics": False, "check_update": False}
    config = ConfigObj({"core": core, 'remote "shared"': remote})
    config.filename = os.fspath(dvc_directory / "config")
    config.write()
    return workspace


def _compute_code_hashes(project: Project) -> list[str]:
    return [hash_code(), hash_custom_models(project.params)]
