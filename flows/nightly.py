"""The nightly flow, and the backfill flow that replays it for past days."""

from datetime import date, timedelta

from prefect import flow

from fibinet.errors import FibinetError
from fibinet.filesystem import acquire_lock
from fibinet.flows import notifications
from fibinet.flows.ownership import check_run_ownership
from fibinet.flows.run_context import enter_run_context
from fibinet.flows.stages import Pipeline
from fibinet.flows.training import train_on_gpu_pool
from fibinet.promotion.decision import read_decision

DEFAULT_STAGE_MINUTES = 720.0
DEFAULT_WORKER_MINUTES = 10.0


@flow(
    name="train-fibinet",
    on_failure=[notifications.notify_failure],
    on_crashed=[notifications.notify_failure],
)
def nightly(
    models: list[str] | None = None,
    as_of: date | None = None,
    stage_minutes: float = DEFAULT_STAGE_MINUTES,
    worker_minutes: float = DEFAULT_WORKER_MINUTES,
    publish: bool = False,
) -> str:
    """Run the pipeline from raw logs to a promotion decision, and return that decision.

    Args:
        models: Train only these candidate models.
        as_of: Ignore the logs after this day.
        stage_minutes: The timeout of each stage.
        worker_minutes: How long to wait for a worker of the gpu pool.
        publish: Let a run with as_of change the online store and the champion.
    """
    with enter_run_context() as project, acquire_lock(project.get_lock_path("nightly")):
        check_run_ownership(project)
        pipeline = Pipeline(project, stage_minutes, as_of, publish)
        plan = pipeline.plan_stages()

        pipeline.run_stages(plan.features)
        postponed_stages = pipeline.try_stages(plan.materialization)
        pipeline.run_stages(plan.dataset)
        train_on_gpu_pool(pipeline, plan.training, models, worker_minutes)
        pipeline.run_stages(plan.evaluation)
        pipeline.run_stages(postponed_stages)
        pipeline.run_stages(plan.promotion)
        pipeline.push()
        return read_decision(project).summary


@flow(name="train-fibinet")
def backfill(
    start: date, end: date, models: list[str] | None = None, publish: bool = False
) -> list[str]:
    """Run the nightly flow as of each day from start to end, and return the decisions.

    Args:
        start: The first day.
        end: The last day.
        models: Train only these candidate models.
        publish: Let each run change the online store and the champion.
    """
    if end < start:
        raise FibinetError(f"end ({end}) is before start ({start}).")
    days = [start + timedelta(offset) for offset in range((end - start).days + 1)]
    with enter_run_context():
        return [nightly(models, as_of=day, publish=publish) for day in days]
