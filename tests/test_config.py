import pytest
import support

from fibinet.config.loading import load_params
from fibinet.errors import FibinetError
from fibinet.project import Project
from fibinet.scaffold.creation import read_preset_schema, render_params

DEMO = render_params(read_preset_schema("demo"), None, True, None)


def load_text(directory, text):
    (directory / "params.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_params(directory / "params.yaml")


def test_the_checkout_is_the_demo():
    assert (support.CHECKOUT / "params.yaml").read_text() == DEMO


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + DEMO.replace("\n", "\r\n"),
        "---\n" + DEMO.replace("\n", "  \n\n"),
        DEMO.replace("seed: 0\n", 'seed: "0"\n').replace("blend: true", "blend: Yes"),
        DEMO.replace("lr: {}", "lr:"),
    ],
    ids=["windows", "spaced", "typed", "bare"],
)
def test_formatting_does_not_change_the_settings(tmp_path, text):
    assert load_text(tmp_path, text) == load_text(tmp_path, DEMO)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  seed: 0\n", "  lerning_rate: 1\n", r'line \d+: training.lerning_rate.*"learning_rate"'),
        ("  seed: 0\n", "  learning_rate: 0,01\n", "learning_rate.*valid number.*0,01"),
        ("  seed: 0\n", "\tseed: 0\n", r"line \d+ is not valid YAML"),
        ("  seed: 0\n", "  seed: 0\n  seed: 1\n", "duplicate key"),
        ("  fm: {}", "  deep_fm: {}", '"deepfm"'),
        ("  fm: {}", "  fm: {dims: {}, dimm: 3}", 'models.fm.dimm.*"dim'),
        ("  fm: {}", "  fm: {dim: 0}", "dim is 0; it must be at least 1"),
        ("site: categorical", "site: categorial", "schema.fields.site"),
        ("site: categorical", "click: categorical", "is the label"),
        ("zone: UTC", "zone: Europe/Pariss", "Europe/Paris"),
        ("keys: [ad_id]", "keys: [adid]", 'history.ad.keys.*"ad_id"'),
        ("comparison:", "comparisons:", '"comparison"'),
    ],
)
def test_an_invalid_setting_is_reported_with_its_location(tmp_path, old, new, message):
    with pytest.raises(FibinetError, match=message):
        load_text(tmp_path, DEMO.replace(old, new))


def test_a_file_that_is_not_utf8_is_refused(tmp_path):
    with pytest.raises(FibinetError, match="not UTF-8"):
        load_text(tmp_path, DEMO.encode("utf-16"))


def test_an_unquoted_combination_keeps_its_zero(tmp_path):
    params = load_text(tmp_path, DEMO.replace("fibinet: {}", "fibinet: {combination: 01}"))
    assert params.models["fibinet"].settings.combination == "01"


def test_a_misspelled_setting_stops_a_command_before_any_work(tmp_path):
    (tmp_path / "params.yaml").write_text(DEMO.replace("  seed: 0\n", "  sede: 0\n"))
    assert '"seed"' in support.run_command(Project(tmp_path), "fibinet", "collect", ok=False).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["params.yaml"]


def test_help_imports_no_large_library(tmp_path):
    result = support.run_command(
        Project(tmp_path), "python", "-X", "importtime", "-m", "fibinet", "--help"
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "polars", "feast", "prefect", "dvc", "pydantic"}


def test_a_program_may_fork_after_importing(tmp_path):
    """Polars hangs in a forked process if it has run anything before the fork."""
    program = """
import os, signal, polars, fibinet.ingestion.ingest
from fibinet import Ranker
if os.fork() == 0:
    signal.alarm(30)
    polars.DataFrame({"a": [1]}).write_csv()
else:
    assert os.wait()[1] == 0
"""
    support.run_command(Project(tmp_path), "python", "-c", program)
