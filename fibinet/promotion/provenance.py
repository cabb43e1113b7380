"""Records what a promoted version was trained from, so that it can be rebuilt."""

import subprocess

from fibinet.artifacts.bundle import Bundle
from fibinet.hashing import hash_code
from fibinet.project import Project
from fibinet.registry.model_registry import ProvenanceRecord


def run_git(project: Project, *arguments: str) -> str | None:
    """Return the output of a git command in the project's directory, or None if it fails."""
    result = subprocess.run(
        ["git", *arguments], cwd=project.root, capture_output=True, text=True, errors="replace"
    )
    return None if result.returncode else result.stdout


def get_git_commit(project: Project) -> str | None:
    """Return the hash of the project's current commit, if it has one."""
    output = run_git(project, "rev-parse", "--verify", "--quiet", "HEAD")
    return output.strip() if output else None


def create_provenance_record(project: Project, bundle: Bundle) -> ProvenanceRecord:
    """Record the project's current files as the origin of `bundle`."""
    paths = [
        project.params_path,
        project.data_dvc_path,
        project.dvc_lock_path,
        project.deployments_path,  # The schedule determines when each feature became available.
        *sorted(project.suites_directory.glob("*.json")),  # They determine the quarantine.
    ]
    files = {
        path.relative_to(project.root).as_posix(): path.read_text("utf-8-sig")
        for path in paths
        if path.exists()
    }
    return ProvenanceRecord(bundle.manifest.name, project.as_of, hash_code(), files)
