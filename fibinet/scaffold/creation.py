"""Writes a new project. Its template is the files at the root of fibinet's own checkout."""

import glob
import json
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ruamel.yaml import YAML

from fibinet import s3
from fibinet.errors import FibinetError, suggest_choice
from fibinet.filesystem import write_text
from fibinet.model.settings import ARCHITECTURES
from fibinet.project import Project
from fibinet.scaffold.yaml_syntax import quote_scalar

DEFAULT_MODELS = ("fibinet", "fibinetpp", "fm", "ffm", "deepfm", "xdeepfm", "lr")
_PACKAGE_DIRECTORY = Path(__file__).parent
_DVC_FILES = {
    ".dvc/config": "[core]\n    analytics = false\n    check_update = false\n",
    ".dvc/.gitignore": "/cache\n/config.local\n/tmp\n",
}
_GITIGNORE = "/data\n/dvc_plots/\n/registry/\n/reports/\n/work/\n__pycache__/\nuncommitted/\n"


def read_preset_schema(name: str) -> str:
    """Return the `schema` section of the preset `name`, as YAML."""
    presets = {path.stem: path for path in (_PACKAGE_DIRECTORY / "presets").glob("*.yaml")}
    if name not in presets:
        raise FibinetError(f'"{name}" is not a preset. {suggest_choice(name, presets)}')
    return presets[name].read_text("utf-8")


def validate_model_names(models: list[str] | None) -> None:
    """Raise `FibinetError` unless each of `models` is a built-in architecture."""
    for name in sorted(set(models or ()) - ARCHITECTURES.keys()):
        raise FibinetError(f'"{name}" is not a model. {suggest_choice(name, ARCHITECTURES)}')


def render_params(
    schema: str,
    logs: str | None,
    simulate: bool,
    models: list[str] | None,
    excluded_files: Sequence[str] = (),
) -> str:
    """Return the text of a new `params.yaml`.

    Args:
        schema: The `schema` section, as YAML.
        logs: The value of `logs.path`; None for `data`.
        simulate: Whether the logs are simulated.
        models: The candidate models; None for `DEFAULT_MODELS` and a blend of them.
        excluded_files: The files to list in `logs.exclude`.
    """
    if logs and not s3.is_url(logs):
        logs = str(Path(logs).expanduser().absolute())
    model_lines = "\n".join(f"  {name}: {{}}" for name in dict.fromkeys(models or DEFAULT_MODELS))
    simulation = "\n  simulate: {days: 10, rows_per_day: 10000, seed: 0}" if simulate else ""
    patterns = ", ".join(quote_scalar(glob.escape(name)) for name in excluded_files)
    exclusion = f"\n  exclude: [{patterns}]  # The schema gives the reasons." if patterns else ""
    return f"""\
# Every setting and its default is listed in fibinet's docs/settings.md.

logs:
  # A file, a directory, a glob or s3://bucket/prefix. With `data`, put the files there yourself.
  path: {json.dumps(logs, ensure_ascii=False) if logs else "data"}{simulation}{exclusion}

{schema}
dataset:
  split: auto  # The newest complete days validate and test; without a time, the last rows.

# For all models. A model may have its own `training` section.
training:
  seed: 0

# The candidate models. The winner is chosen on the validation rows.
models:
{model_lines}

comparison:
  blend: {"false" if models else "true"}

promotion:
  registry: registry  # A directory, or s3://bucket/prefix.
"""


def require_empty_directory(directory: Path) -> None:
    """Raise `FibinetError` if creating a project in `directory` would overwrite a file."""
    for name in ["params.yaml", ".dvc/config", *_list_template_files()]:
        if (directory / name).exists():
            raise FibinetError(f"{directory / name} already exists. Choose a new directory.")


def create_project(directory: Path, params: str) -> Project:
    """Write the template to `directory`, with `params` as the text of `params.yaml`."""
    require_empty_directory(directory)
    if not shutil.which("git"):
        raise FibinetError("DVC keeps its versions in git, which is not installed.")
    project = Project(directory.resolve())
    files = {name: path.read_text("utf-8") for name, path in _list_template_files().items()}
    deployments_name = project.deployments_path.name
    files[deployments_name] = files[deployments_name].replace(
        "timezone: UTC", f"timezone: {_get_zone(params)}"
    )
    for name, text in (files | _DVC_FILES).items():
        write_text(directory / name, text)
    with (directory / ".gitignore").open("a", encoding="utf-8") as gitignore:
        gitignore.write(f"\n{_GITIGNORE}" if gitignore.tell() else _GITIGNORE)
    # Exit code 1 means that the directory is in a repository that does not ignore it.
    command = ["git", "check-ignore", "--quiet", "params.yaml"]
    if subprocess.run(command, cwd=directory, capture_output=True, check=False).returncode != 1:
        subprocess.run(["git", "init", "--quiet"], cwd=directory, capture_output=True, check=True)
    write_text(project.params_path, params)
    return project


def _get_zone(params: str) -> str:
    """Return `schema.time.zone`. The nightly run must start after a day ends in that zone."""
    time = YAML(typ="safe").load(params)["schema"].get("time")
    return time.get("zone", "UTC") if isinstance(time, dict) else "UTC"


def _list_template_files() -> dict[str, Path]:
    from fibinet.ingestion.sources import list_data_files

    return list_data_files(_PACKAGE_DIRECTORY / "template")
