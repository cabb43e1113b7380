"""Runs the training stages on the gpu work pool, whose worker may be on another machine."""

import time
from dataclasses import asdict
from typing import Any

from prefect import flow, get_client, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import FlowRun
from prefect.deployments import run_deployment
from prefect.states import Cancelled

from fibinet.errors import FibinetError
from fibinet.flows import remote_training
from fibinet.flows.remote_training import TrainingJob
from fibinet.flows.run_context import enter_run_context
from fibinet.flows.stages import TRAINING_PREFIX, Pipeline

TRAINING_DEPLOYMENT = "train-models/gpu"
_POLL_INTERVAL_SECONDS = 1.0


@task(name="train", task_run_name="train", cache_policy=NO_CACHE)
def train_on_gpu_pool(
    pipeline: Pipeline, stages: list[str], models: list[str] | None, worker_minutes: float
) -> None:
    """Submit the outdated training stages to the gpu pool, and wait for their results.

    Args:
        pipeline: The nightly run's pipeline.
        stages: Every training stage.
        models: The models to train; all of them if None or empty.
        worker_minutes: How long to wait for a worker to start the run.
    """
    if models:
        for name in models:
            pipeline.project.params.get_model(name)  # Raises for an unknown name.
        stages = [stage for stage in stages if stage.removeprefix(TRAINING_PREFIX) in models]
    if not (outdated_stages := pipeline.list_outdated_stages(stages)):
        get_run_logger().info("No new data and no new settings, so nothing is trained.")
        return
    pipeline.push("collect", "dataset")
    parameters = {"stages": outdated_stages, "job": asdict(remote_training.create_job(pipeline))}
    run: Any = run_deployment(TRAINING_DEPLOYMENT, parameters=parameters, timeout=0)
    _wait_for_run(run, worker_minutes, len(outdated_stages) * pipeline.stage_minutes)
    remote_training.fetch_results(pipeline, run.id)


@flow(name="train-models")
def train_models(stages: list[str], job: TrainingJob) -> None:
    """Run each training stage. If one fails, log its error and continue with the others."""
    with (
        enter_run_context() as project,
        remote_training.open_workspace(project, job, stages) as pipeline,
    ):
        for stage in stages:
            try:
                pipeline.run_stages([stage])
            except FibinetError as error:
                get_run_logger().error("%s failed; the other models continue. %s", stage, error)


def _wait_for_run(run: FlowRun, worker_minutes: float, training_minutes: float) -> None:
    # `run_deployment` would wait forever without a worker, and returns normally on a failure.
    start_time = time.monotonic()
    with get_client(sync_client=True) as client:
        while not (state := client.read_flow_run(run.id).state) or not state.is_final():
            is_queued = not state or state.is_scheduled() or state.is_pending()
            timeout_minutes = worker_minutes if is_queued else worker_minutes + training_minutes
            if time.monotonic() - start_time > 60 * timeout_minutes:
                client.set_flow_run_state(run.id, Cancelled(), force=True)
                raise FibinetError(
                    "No worker of the gpu pool started training within worker_minutes "
                    f"({worker_minutes:g}). Start one with `fibinet up --pools gpu`."
                    if is_queued
                    else f"Training exceeded {training_minutes:g} minutes (stage_minutes each)."
                )
            time.sleep(_POLL_INTERVAL_SECONDS)
    if not state.is_completed():
        raise FibinetError(f"The training run ended as {state.name}: {state.message}")
