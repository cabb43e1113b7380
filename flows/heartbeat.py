"""Detects flow runs whose process has died: each run sends heartbeats, which the server monitors.

The flows send their own heartbeat events. The interval of Prefect's is a setting of each worker,
180 s by default, so no one timeout would suit every way of starting a worker.
"""

import contextvars
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from prefect.blocks.webhook import Webhook
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import StateType
from prefect.events import emit_event
from prefect.events.actions import CallWebhook, ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.runtime import flow_run
from prefect.states import Crashed

from fibinet.flows.webhook import WEBHOOK_VARIABLE, post_event

FLOW_NAMES = ["train-fibinet", "train-models"]
HEARTBEAT_INTERVAL_SECONDS = 20
HEARTBEAT_TIMEOUT_SECONDS = 180

_HEARTBEAT_EVENT = "fibinet.flow-run.heartbeat"
_FINISHED_EVENT = "fibinet.flow-run.finished"
_FINAL_STATES = ("Completed", "Failed", "Crashed", "Cancelled", "TimedOut")
_AUTOMATION_NAME = "fibinet-dead-runs"
_TIMEOUT_MESSAGE = f"The run's worker has been silent for {HEARTBEAT_TIMEOUT_SECONDS} seconds."


@contextmanager
def send_heartbeats() -> Iterator[None]:
    """Emit heartbeat events for the current flow run from a background thread."""
    resource = {"prefect.resource.id": f"prefect.flow-run.{flow_run.id}"}
    stop_requested = threading.Event()

    def emit_until_stopped() -> None:
        emit_event(_HEARTBEAT_EVENT, resource)
        while not stop_requested.wait(HEARTBEAT_INTERVAL_SECONDS):
            emit_event(_HEARTBEAT_EVENT, resource)
        # Events are queued, so the last heartbeat may reach the server after the final state.
        emit_event(_FINISHED_EVENT, resource)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[emit_until_stopped])
    thread.start()
    try:
        yield
    finally:
        stop_requested.set()
        thread.join()


def register_heartbeat_monitor(client: SyncPrefectClient) -> None:
    """Create or update the automation that marks a run as crashed when its heartbeats stop."""
    final_events = [f"prefect.flow-run.{state}" for state in _FINAL_STATES]
    trigger = EventTrigger(
        match={"prefect.resource.id": "prefect.flow-run.*"},
        after={_HEARTBEAT_EVENT},
        expect={_HEARTBEAT_EVENT, _FINISHED_EVENT, *final_events},
        for_each={"prefect.resource.id"},
        posture=Posture.Proactive,
        threshold=1,
        within=timedelta(seconds=HEARTBEAT_TIMEOUT_SECONDS),
    )
    actions: list[Any] = [
        ChangeFlowRunState(
            name=None, state=StateType.CRASHED, message=_TIMEOUT_MESSAGE, force=False
        )
    ]
    description = f"Marks a run as crashed after {HEARTBEAT_TIMEOUT_SECONDS} s without a heartbeat."
    if url := os.environ.get(WEBHOOK_VARIABLE):  # A dead run cannot call the webhook itself.
        block: Any = Webhook(url=url, headers={"Content-Type": "application/json"})  # type: ignore[arg-type]
        block_id = block.save(_AUTOMATION_NAME, overwrite=True)
        payload = json.dumps({"event": "failed", "text": _TIMEOUT_MESSAGE})
        actions.append(CallWebhook(block_document_id=block_id, payload=payload))
        description += " Calls the webhook."
    automation = AutomationCore(
        name=_AUTOMATION_NAME, description=description, trigger=trigger, actions=actions
    )
    if not (existing := client.read_automations_by_name(_AUTOMATION_NAME)):
        client.create_automation(automation)
    elif existing[0].description != description:  # An update resets the timers of active runs.
        client.update_automation(existing[0].id, automation)


def mark_orphaned_runs(client: SyncPrefectClient) -> None:
    """Mark every active run as crashed. Call it only if all workers stopped with the server."""
    active_states: Any = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}
    flow_names: Any = {"any_": FLOW_NAMES}
    runs = client.read_flow_runs(
        flow_filter=FlowFilter(name=flow_names), flow_run_filter=FlowRunFilter(state=active_states)
    )
    for run in runs:
        message = f"The run {run.name} was interrupted when its server stopped."
        client.set_flow_run_state(run.id, Crashed(message=message), force=True)
        if not run.parent_task_run_id:
            post_event("failed", message)
