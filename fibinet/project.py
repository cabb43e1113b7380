"""A project directory: its settings, its resources, and every path in it."""

import os
import re
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fibinet.errors import FibinetError
from fibinet.process import NO_TELEMETRY
from fibinet.resources import Resources, get_default_memory_bytes

if TYPE_CHECKING:
    from fibinet.config.params import Params

MEMORY_VARIABLE = "FIBINET_MEMORY_GB"
RAY_VARIABLE = "FIBINET_RAY"
PUBLISH_VARIABLE = "FIBINET_PUBLISH"


@dataclass(frozen=True)
class _ProjectPath:
    """A descriptor that resolves `relative_path` against a project's root."""

    relative_path: str

    def __get__(self, project: Project, owner: type | None = None) -> Path:
        return project.root / self.relative_path


@dataclass(frozen=True)
class Project:
    """The directory that holds `params.yaml`. Paths that `dvc.yaml` names must not change."""

    root: Path

    params_path = _ProjectPath("params.yaml")
    data_directory = _ProjectPath("data")
    data_dvc_path = _ProjectPath("data.dvc")
    dvc_lock_path = _ProjectPath("dvc.lock")
    deployments_path = _ProjectPath("prefect.yaml")
    feast_repository = _ProjectPath("features")
    expectations_directory = _ProjectPath("great_expectations")
    suites_directory = _ProjectPath("great_expectations/expectations")

    # Collection and ingestion.
    work_directory = _ProjectPath("work")
    fetch_record_path = _ProjectPath("work/fetched.json")
    collect_record_path = _ProjectPath("work/collected.json")
    digests_path = _ProjectPath("work/digests.json")
    versions_directory = _ProjectPath("work/versions")
    data_version_path = _ProjectPath("work/versions/data")
    as_of_path = _ProjectPath("work/versions/as-of")
    code_version_path = _ProjectPath("work/versions/code")
    custom_models_version_path = _ProjectPath("work/versions/own-models")
    partitions_directory = _ProjectPath("work/partitions")

    # Validation.
    profiles_directory = _ProjectPath("work/profiles")
    validation_path = _ProjectPath("work/validated")
    quarantine_path = _ProjectPath("work/quarantine.json")

    # Features.
    features_directory = _ProjectPath("work/features")
    feature_sets_directory = _ProjectPath("work/kept")
    feast_directory = _ProjectPath("work/feast")
    online_records_directory = _ProjectPath("work/online")
    materialization_path = _ProjectPath("work/materialized")

    # Training and promotion.
    dataset_directory = _ProjectPath("work/dataset")
    checkpoints_directory = _ProjectPath("work/checkpoints")
    warm_start_directory = _ProjectPath("work/warm")
    cache_record_path = _ProjectPath("work/cached.json")
    studies_directory = _ProjectPath("work/studies")
    tuning_directory = _ProjectPath("work/tuning")

    # Orchestration.
    prefect_home = _ProjectPath("work/prefect")
    project_id_path = _ProjectPath("work/project-id")
    job_token_path = _ProjectPath("work/job")
    remote_training_directory = _ProjectPath("work/guest")
    notifications_path = _ProjectPath("work/notified.json")

    # Reports.
    reports_directory = _ProjectPath("reports")
    quality_report_path = _ProjectPath("reports/data-quality/index.html")
    quality_verdict_path = _ProjectPath("reports/data-quality/verdict.json")
    model_report_path = _ProjectPath("reports/index.html")
    leaderboard_path = _ProjectPath("reports/leaderboard.json")
    metrics_path = _ProjectPath("reports/metrics.json")
    learning_curves_directory = _ProjectPath("reports/learning-curves")
    decision_path = _ProjectPath("reports/decision.json")
    champions_report_path = _ProjectPath("reports/champions.html")
    study_reports_directory = _ProjectPath("reports/studies")

    @classmethod
    def find(cls, start: Path | str = ".") -> Project:
        """Return the project at `start`, or at its nearest ancestor that has a `params.yaml`."""
        start = Path(start).resolve()
        for directory in (start, *start.parents):
            if (project := cls(directory)).params_path.is_file():
                return project
        raise FibinetError(f"There is no params.yaml in or above {start}. Run `fibinet init DIR`.")

    @cached_property
    def params(self) -> Params:
        """The validated contents of `params.yaml`."""
        from fibinet.config.loading import load_params

        return load_params(self.params_path)

    @cached_property
    def resources(self) -> Resources:
        """The `resources` section of `params.yaml`, overridden by environment variables."""
        config = self.params.resources
        memory_gb = _read_memory_override(os.environ) or config.memory_gb
        return Resources(
            memory_bytes=int(memory_gb * 1e9) if memory_gb else get_default_memory_bytes(),
            ray_address=os.environ.get(RAY_VARIABLE) or config.ray,
        )

    @property
    def as_of(self) -> str | None:
        """The last day of logs that the current run uses, if the run was given one."""
        day = self.as_of_path.read_text() if self.as_of_path.exists() else str(None)
        return None if day == str(None) else day

    @property
    def is_live(self) -> bool:
        """Whether the current run may change the online store and the champion.

        A run with an as-of day, or under `dvc exp run`, may do so only with `FIBINET_PUBLISH=1`.
        """
        is_experiment = self.as_of is not None or "DVC_EXP_BASELINE_REV" in os.environ
        return not is_experiment or os.environ.get(PUBLISH_VARIABLE) == "1"

    def get_run_directory(self, name: str) -> Path:
        """Return the directory of the model `name` in the last run."""
        if name == "blend":
            return self.work_directory / name
        return self.work_directory / "models" / name

    def get_join_directory(self, dataset_directory: Path) -> Path:
        """Return the directory that caches the joined rows of a dataset between runs."""
        return dataset_directory.with_name(f"{dataset_directory.name}-joined")

    def get_lock_path(self, name: str) -> Path:
        """Return the lock file that serializes the job `name` between processes."""
        return self.work_directory / "locks" / name

    def get_environment(self, as_of: str | None = None) -> dict[str, str]:
        """Return a child process's environment, with this installation's commands on its PATH."""
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        overrides = {"PATH": path, "FIBINET_PROJECT": str(self.root), "FIBINET_AS_OF": as_of or ""}
        return {**os.environ, **NO_TELEMETRY, **overrides}


def _read_memory_override(environment: Mapping[str, str]) -> float | None:
    if not (value := environment.get(MEMORY_VARIABLE)):
        return None
    if not re.fullmatch(r"[1-9]\d*(\.\d*)?", value):
        raise FibinetError(f'{MEMORY_VARIABLE} is "{value}"; it must be a number, such as 8.')
    return float(value)
