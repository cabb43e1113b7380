"""Runs the stages of `dvc.yaml` as Prefect tasks."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import chdir
from dataclasses import dataclass
from datetime import date
from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from fibinet.errors import TransientError
from fibinet.flows import notifications
from fibinet.flows.dvc_process import Logger, run_dvc
from fibinet.project import PUBLISH_VARIABLE, Project

RETRY_DELAYS_SECONDS = [10.0, 60.0, 300.0]
TRAINING_PREFIX = "train@"


def enter_project() -> dict[str, str]:
    """Change to the project in which the worker was started. It is the deployments' pull step."""
    root = Project.find(os.environ.get("FIBINET_PROJECT") or os.environ.get("PWD", ".")).root
    os.chdir(root)
    return {"directory": str(root)}


def read_default_remote(project: Project) -> dict[str, Any] | None:
    """Return the settings of DVC's default remote, or None if there is none."""
    from dvc.repo import Repo

    with Repo(str(project.root)) as repo:
        name = repo.config["core"].get("remote")
        return dict(repo.config["remote"][name]) if name else None


@dataclass(frozen=True)
class StagePlan:
    """The stage names of `dvc.yaml` by phase, in execution order.

    A stage that the user has added joins the first phase that depends on it. Otherwise it joins
    `promotion` if it depends on `materialize`, and `evaluation` if it does not.
    """

    features: list[str]
    materialization: list[str]
    dataset: list[str]
    training: list[str]
    evaluation: list[str]
    promotion: list[str]


@dataclass(frozen=True)
class Pipeline:
    """A project's DVC pipeline, with the parameters of one flow run."""

    project: Project
    stage_minutes: float
    as_of: date | None = None
    publish: bool = False

    def plan_stages(self) -> StagePlan:
        """Order the stages so that `materialize` runs as early as its dependencies allow."""
        import networkx
        from dvc.repo import Repo

        _ = self.project.params  # Its error messages are more specific than DVC's.
        with chdir(self.project.root), Repo() as repo:  # Stage addresses are relative paths.
            names = {s: s.addressing for s in repo.index.stages if hasattr(s, "name")}
            graph = networkx.relabel_nodes(repo.index.graph.subgraph(names).reverse(), names)
        file_order = list(names.values())
        remaining = list(networkx.lexicographical_topological_sort(graph, key=file_order.index))

        def pop_stages(selected: Iterable[str]) -> list[str]:
            phase = sorted(set(selected).intersection(remaining), key=remaining.index)
            remaining[:] = [name for name in remaining if name not in phase]
            return phase

        def find_related(relation: Any, stages: Sequence[str]) -> set[str]:
            return {related for stage in stages for related in relation(graph, stage)}

        materialization = [name for name in file_order if name == "materialize"]
        training = [name for name in file_order if name.startswith(TRAINING_PREFIX)]
        return StagePlan(
            features=pop_stages(find_related(networkx.ancestors, materialization)),
            materialization=pop_stages(materialization),
            dataset=pop_stages(find_related(networkx.ancestors, training)),
            training=pop_stages(training),
            evaluation=pop_stages(set(graph) - find_related(networkx.descendants, materialization)),
            promotion=pop_stages(graph),
        )

    def run_stages(self, stages: Sequence[str]) -> None:
        """Run each stage as a task, and report its results."""
        for stage in stages:
            with notifications.report_stage(self.project, stage):
                self._run_task(stage, "repro", "--single-item", stage)

    def try_stages(self, stages: Sequence[str]) -> list[str]:
        """Run `stages`, and return them if a store was unreachable, so that they can run later."""
        try:
            self.run_stages(stages)
        except TransientError:
            get_run_logger().warning("%s is postponed until after training.", ", ".join(stages))
            return list(stages)
        return []

    def push(self, *stages: str) -> None:
        """Push the outputs of `stages`, by default of all, if DVC has a default remote."""
        if read_default_remote(self.project):
            self._run_task("push", "push", *stages)

    def pull(self, *stages: str) -> None:
        """Replace the outputs of `stages` with those that `dvc.lock` names."""
        self._run_task("pull", "pull", "--force", *stages)

    def list_outdated_stages(self, stages: Sequence[str]) -> list[str]:
        """Return those of `stages` whose dependencies, parameters or outputs have changed."""
        output = self.run_command(["status", "--json", *stages], logger=None)
        changes = json.loads(output.splitlines()[-1])
        return [stage for stage in stages if stage in changes]

    def run_command(self, arguments: Sequence[str], logger: Logger | None) -> str:
        """Run `dvc` with this run's parameters in its environment. See `run_dvc`."""
        environment = self.project.get_environment(str(self.as_of) if self.as_of else None)
        environment[PUBLISH_VARIABLE] = "1" if self.publish else ""
        return run_dvc(arguments, self.project.root, environment, self.stage_minutes, logger)

    def _run_task(self, name: str, *arguments: str) -> None:
        _run_dvc_task.with_options(name=name, task_run_name=name)(self, arguments)


def _is_transient_failure(task: Any, task_run: Any, state: Any) -> bool:
    return isinstance(state.result(raise_on_failure=False), TransientError)


@task(
    cache_policy=NO_CACHE,
    retries=len(RETRY_DELAYS_SECONDS),
    retry_delay_seconds=RETRY_DELAYS_SECONDS,
    retry_condition_fn=_is_transient_failure,
)
def _run_dvc_task(pipeline: Pipeline, arguments: Sequence[str]) -> None:
    pipeline.run_command(arguments, get_run_logger())
