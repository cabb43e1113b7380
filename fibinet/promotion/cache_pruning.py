"""Deletes outputs of the pipeline's stages from DVC's local cache. Raw logs are never deleted."""

import hashlib
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML

from fibinet.artifacts.training_run import list_retryable_failures
from fibinet.filesystem import read_json, write_json
from fibinet.project import Project
from fibinet.promotion.provenance import run_git
from fibinet.registry.model_registry import Registry

logger = logging.getLogger(__name__)

_DIGEST_PATTERN = re.compile(r"\b[0-9a-f]{32}\b(?:\.dir)?")
_GIT_PATCH_OPTIONS = ("--patch", "--text", "--no-ext-diff", "--no-textconv", "--no-color")
_DVC_FILE_PATTERNS = ("*dvc.lock", "*.dvc")


@dataclass(frozen=True)
class _DvcCache:
    directory: Path
    is_shared: bool
    """Whether other clones may use it."""

    @classmethod
    def open(cls, project: Project) -> _DvcCache:
        from dvc.repo import Repo

        with Repo(str(project.root)) as repo:
            directory = Path(repo.cache.local.path)
            is_external = not directory.resolve().is_relative_to(project.root.resolve())
            return cls(directory, is_external or bool(repo.config["cache"].get("shared")))

    def get_object_path(self, digest: str) -> Path:
        return self.directory / digest[:2] / digest[2:]

    def expand_directories(self, digests: Iterable[str]) -> set[str]:
        """Return `digests`, and the digests of the files in the directories among them."""
        expanded = set(digests)
        for path in [self.get_object_path(d) for d in expanded if d.endswith(".dir")]:
            if path.exists():
                expanded.update(entry["md5"] for entry in read_json(path))
        return expanded

    def list_outputs(self, lock_text: str) -> set[str]:
        """Return the digests of all stage outputs in the text of a `dvc.lock`."""
        stages = YAML(typ="safe").load(lock_text)["stages"].values()
        return self.expand_directories(
            output["md5"] for stage in stages for output in stage.get("outs", [])
        )


def prune_artifacts(project: Project) -> None:
    """Delete old versions from the registry, and this project's unused outputs from the cache.

    An output is in use if this run, the previous run, a version in the registry or a git commit
    refers to it. A cache that other clones may share is not pruned.
    """
    lock_path, record_path = project.dvc_lock_path, project.cache_record_path
    lock_text = lock_path.read_text("utf-8") if lock_path.exists() else None
    record = read_json(record_path) if record_path.exists() else {"lock": "", "last": [], "all": []}
    if record["lock"] == lock_text:
        return
    registry = Registry.from_project(project)
    retained_versions = registry.prune_versions(project.params.promotion.keep)
    if lock_text is None:
        return
    cache = _DvcCache.open(project)
    current_digests, unused_digests = cache.list_outputs(lock_text), set[str]()
    if cache.is_shared:
        logger.debug("DVC's cache (%s) may serve other clones, and is not pruned.", cache.directory)
    else:
        unused_digests = set(record["all"]) - set(record["last"]) - current_digests
    for version in retained_versions:
        if unused_digests and (text := registry.load_record(version).files.get(lock_path.name)):
            unused_digests -= cache.list_outputs(text)
    if unused_digests:
        unused_digests = _exclude_committed(project, cache, unused_digests)
    for digest in unused_digests:
        cache.get_object_path(digest).unlink(missing_ok=True)
    all_digests = (set(record["all"]) - unused_digests) | current_digests
    write_json(
        record_path,
        {"lock": lock_text, "last": sorted(current_digests), "all": sorted(all_digests)},
    )


def evict_retryable_failures(project: Project) -> None:
    """Make DVC train each model again that last failed for a reason outside its inputs.

    Such a stage exits with 0 so that the other models go on, and DVC therefore caches its output.
    Without the cached object, DVC can restore it neither from `dvc.lock` nor from its run cache.
    """
    if paths := list_retryable_failures(project):
        cache = _DvcCache.open(project)
        for path in paths:
            digest = hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()
            cache.get_object_path(digest).unlink(missing_ok=True)


def _exclude_committed(project: Project, cache: _DvcCache, digests: set[str]) -> set[str]:
    """Return those of `digests` that no commit, stash, experiment or staged change refers to."""
    arguments = [*_GIT_PATCH_OPTIONS, "--", *_DVC_FILE_PATTERNS]
    history = run_git(
        project, "log", "--all", "--reflog", "--full-history", "-m", "--format=", *arguments
    )
    staged_changes = run_git(project, "diff", "--cached", *arguments)
    if history is None or staged_changes is None:
        logger.warning("git cannot list the project's commits, so DVC's cache is not pruned.")
        return set()
    data_dvc_text = project.data_dvc_path.read_text() if project.data_dvc_path.exists() else ""
    referenced = _DIGEST_PATTERN.findall(history + staged_changes + data_dvc_text)
    return digests - cache.expand_directories(referenced)
