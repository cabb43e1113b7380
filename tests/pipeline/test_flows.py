"""The parts of the flows that need no Prefect server."""

import html
import logging
import shutil

import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fibinet.config.loading import edit_yaml
from fibinet.errors import FibinetError, TransientError
from fibinet.flows import notifications
from fibinet.flows.dvc_process import run_dvc
from fibinet.flows.stages import Pipeline, StagePlan
from fibinet.flows.webhook import WEBHOOK_VARIABLE, escape_chat_markup, post_event
from fibinet.ingestion.quarantine import QuarantinedItem, write_quarantine
from fibinet.project import Project

BAD_FILE = QuarantinedItem("file", "a.csv", "It is truncated.")
BAD_DAY = QuarantinedItem("day", "2025-03-02", "It has no clicks.")


def test_the_store_is_refreshed_before_training_whatever_the_order_of_dvc_yaml(tmp_path):
    project = support.create_test_project(tmp_path / "project")
    with edit_yaml(project.root / "dvc.yaml") as pipeline:
        stages = pipeline["stages"]
        stages["materialize"] = stages.pop("materialize")
        stages["summary"] = {"cmd": "true", "deps": ["reports/leaderboard.json"]}
    assert Pipeline(project, stage_minutes=1).plan_stages() == StagePlan(
        features=["collect", "ingest", "validate", "features"],
        materialization=["materialize"],
        dataset=["dataset"],
        training=["train@lr", "train@fm"],
        evaluation=["compare", "summary"],
        promotion=["promote"],
    )


def run_fake_dvc(directory, script, timeout_minutes=1):
    (executable := directory / "dvc").write_text(f"#!/bin/sh\n{script}")
    executable.chmod(0o700)
    environment, logger = {"PATH": str(directory)}, logging.getLogger("test")
    return run_dvc(["repro"], directory, environment, timeout_minutes, logger)


def test_stage_output_keeps_its_level_and_loses_hints_and_control_characters(tmp_path, caplog):
    lines = ["Running stage 'ingest':", "Read 5 rows.", "Warning: \x1b[2J", "\tgit add dvc.lock"]
    with caplog.at_level(logging.INFO, "test"):
        run_fake_dvc(tmp_path, "\n".join(f'echo "{line}"' for line in lines))
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("INFO", "Read 5 rows."),
        ("WARNING", r"\x1b[2J"),
    ]


@pytest.mark.parametrize(("exit_code", "error_type"), [(1, FibinetError), (75, TransientError)])
def test_only_a_transient_exit_code_is_retryable(tmp_path, exit_code, error_type):
    with pytest.raises(FibinetError) as raised:
        run_fake_dvc(tmp_path, f"echo 'ERROR: failed, exited with {exit_code}'; exit 255")
    assert raised.type is error_type


def test_a_stage_is_killed_at_its_timeout(tmp_path):
    with pytest.raises(FibinetError, match="stage_minutes"):
        run_fake_dvc(tmp_path, f"{shutil.which('sleep')} 600 & wait", timeout_minutes=0.001)


def test_the_webhook_is_called_through_the_proxy_with_literal_text(webhook, monkeypatch):
    target_url = f"http://127.0.0.1:{support.find_free_port()}/hook"
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", webhook.url)
    monkeypatch.setenv(WEBHOOK_VARIABLE, target_url)
    assert post_event("failed", 'site is "<!channel> \x1b[2J"')
    assert webhook.paths == [target_url]
    assert webhook.messages == [{"event": "failed", "text": r'site is "&lt;!channel&gt; \x1b[2J"'}]


MARKUP = st.lists(st.sampled_from([*"`<>&*[]()|!#\n\r\x1b a", "@here", "<b>", "www.a.org"])).map(
    "".join
)


@given(MARKUP)
def test_chat_text_has_no_markup(text):
    escaped = escape_chat_markup(text)
    assert not any(markup in escaped for markup in ("<", ">", "\x1b", "@here"))
    assert html.unescape(escaped).count("<") == text.count("<")


@given(st.lists(MARKUP, min_size=1, max_size=3))
def test_artifact_text_renders_as_code_only(paragraphs):
    tokens = MarkdownIt().parse(notifications.format_literal_markdown(paragraphs))
    inline_types = [child.type for token in tokens for child in token.children or []]
    assert inline_types == ["code_inline"] * len(paragraphs)


@pytest.fixture
def webhook(webhook, monkeypatch):
    """The configured webhook. Artifacts, which need a server, are discarded."""
    monkeypatch.setenv(WEBHOOK_VARIABLE, webhook.url)
    monkeypatch.setattr(notifications, "create_markdown_artifact", lambda text, key: None)
    return webhook


def test_stale_logs_are_notified_once(tmp_path, webhook):
    project = support.create_test_project(tmp_path / "project", schema=support.FLAT_SCHEMA)
    support.simulate_flat_day(0).write_csv(project.data_directory / "day.csv")
    message_counts = []
    for _ in range(3):
        with notifications.report_stage(project, "ingest"):
            support.run_stages(project, "collect", "ingest")
        message_counts.append(len(webhook.messages))
    assert message_counts == [0, 1, 1]
    assert webhook.messages[0]["event"] == "stale_logs"


@pytest.fixture
def notify_quarantine(tmp_path, webhook):
    """Simulate a failed validation that quarantined `items`; return the names that were posted."""

    def notify(*items):
        webhook.messages.clear()
        write_quarantine(project := Project(tmp_path), items)
        with pytest.raises(FibinetError), notifications.report_stage(project, "validate"):
            raise FibinetError
        return [item["name"] for message in webhook.messages for item in message["items"]]

    return notify


def test_each_quarantined_item_is_notified_once(notify_quarantine):
    assert notify_quarantine(BAD_FILE) == [BAD_FILE.name]
    assert notify_quarantine(BAD_FILE) == []
    assert notify_quarantine(BAD_FILE, BAD_DAY) == [BAD_DAY.name]


def test_an_item_that_was_released_and_quarantined_again_is_notified_again(notify_quarantine):
    notify_quarantine(BAD_FILE)
    notify_quarantine()
    assert notify_quarantine(BAD_FILE) == [BAD_FILE.name]


def test_a_notification_that_the_webhook_refused_is_repeated(notify_quarantine, webhook):
    webhook.status = 404
    notify_quarantine(BAD_FILE)
    webhook.status = 204
    assert notify_quarantine(BAD_FILE) == [BAD_FILE.name]
