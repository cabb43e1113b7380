"""`fibinet rebuild`: train a promoted version again from its provenance record."""

import logging
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo

from fibinet.artifacts.training_run import TrainingRun
from fibinet.config.loading import edit_yaml
from fibinet.config.params import BLEND
from fibinet.errors import FibinetError
from fibinet.filesystem import remove_path, write_text
from fibinet.hashing import hash_code
from fibinet.project import Project
from fibinet.registry.model_registry import ProvenanceRecord, Registry
from fibinet.scaffold.creation import create_project

logger = logging.getLogger(__name__)


def rebuild_version(project: Project, version: str, output_directory: Path) -> None:
    """Train `version` again from its settings and raw logs, in a new project."""
    record = Registry.from_project(project).load_record(version)
    if project.data_dvc_path.name not in record.files:
        raise FibinetError(f"{version} was trained without data.dvc, so its logs are unknown.")
    new_project = _restore_project(record, output_directory)
    _pull_logs(project, new_project, version)

    # Custom models are imported from the original project.
    sys.path.append(str(project.root))
    python_path = os.pathsep.join([str(project.root), *sys.path[1:]])
    environment = new_project.get_environment(record.as_of) | {"PYTHONPATH": python_path}
    stage = "compare" if record.name == BLEND else f"train@{record.name}"
    if subprocess.run(["dvc", "repro", stage], cwd=new_project.root, env=environment).returncode:
        raise FibinetError(f"`dvc repro {stage}` failed in {output_directory}; see above.")
    run = TrainingRun.open(new_project, record.name)
    if run.bundle.version == version:
        logger.info("Rebuilt %s, byte for byte, in %s.", version, run.directory)
    else:
        logger.warning(
            "The rebuilt version is %s, not %s, because %s. It is in %s.",
            run.bundle.version,
            version,
            _explain_difference(record, run),
            run.directory,
        )


def _restore_project(record: ProvenanceRecord, directory: Path) -> Project:
    """Create a project with the recorded files, which reads no source and has its own registry."""
    project = create_project(directory, record.files["params.yaml"])
    with edit_yaml(project.params_path) as params:
        logs = {key: value for key, value in (params["logs"] or {}).items() if key != "simulate"}
        params["logs"] = logs | {"path": "data"}
        params["promotion"] = dict(params["promotion"] or {}) | {"registry": "registry"}
    files = {project.root / name: text for name, text in record.files.items()}
    if suite_paths := [path for path in files if path.parent == project.suites_directory]:
        remove_path(project.suites_directory)
    for path in [project.data_dvc_path, project.deployments_path, *suite_paths]:
        if path in files:
            write_text(path, files[path])
    return project


def _pull_logs(project: Project, new_project: Project, version: str) -> None:
    """Fill the new project's `data/` from the original's cache, or else from its remote."""
    with Repo(str(project.root)) as repo:
        remotes = {"cache": {"url": repo.cache.local_cache_dir}}
        if default_remote := repo.config["core"].get("remote"):
            remotes["remote"] = repo.config["remote"][default_remote]
    with Repo(str(new_project.root), config={"remote": remotes}) as repo:
        for remote in remotes:
            with suppress(DvcException):
                repo.pull([str(new_project.data_dvc_path)], remote=remote)
                return
    raise FibinetError(f"The logs of {version} are neither in DVC's cache nor on its remote.")


def _explain_difference(record: ProvenanceRecord, run: TrainingRun) -> str:
    members = run.bundle.manifest.members
    if record.code != hash_code():
        return f"fibinet's code hash was {record.code} and is now {hash_code()}"
    if any(member.training["warm_start"] for member in members):
        return "with training.warm_start it depended on earlier runs"
    if any(member.code_hash for member in members):
        return "the custom model's code, the hardware or a library differs"
    return "the hardware or a library differs"
