"""`fibinet init`."""

import io
import logging
from pathlib import Path

from ruamel.yaml import YAML

from fibinet.config.loading import parse_params
from fibinet.config.schema import Schema
from fibinet.errors import FibinetError
from fibinet.ingestion.sources import list_source
from fibinet.project import Project
from fibinet.resources import Resources
from fibinet.scaffold.creation import (
    create_project,
    read_preset_schema,
    render_params,
    require_empty_directory,
    validate_model_names,
)
from fibinet.scaffold.options import SchemaOptions

logger = logging.getLogger(__name__)


def init_project(
    directory: Path,
    logs: str | None,
    preset: str | None,
    options: SchemaOptions,
    models: list[str] | None,
) -> None:
    """Create a project. Nothing is written unless all arguments are valid.

    Args:
        directory: The new project's root.
        logs: The source of the logs. Without a preset, the schema is inferred from it.
        preset: The name of a bundled schema. With neither this nor `logs`, it is the demo's.
        options: What the user states about the logs.
        models: The candidate models; None for the default ones.
    """
    require_empty_directory(directory)
    validate_model_names(models)
    simulate = not logs and preset in (None, "demo")
    if logs and not preset:
        params = _infer_params(directory, logs, options, models)
    else:
        if logs:
            list_source(logs, Path.cwd())
        elif not preset and options != SchemaOptions(None, None, options.time_format, options.zone):
            raise FibinetError("These options describe logs. Give their location with --logs.")
        schema = _override_preset(read_preset_schema(preset or "demo"), options)
        params = render_params(schema, logs, simulate, models)
        _parse_schema(params, directory)
    create_project(directory, params)
    first_step = "" if logs or simulate else "put the logs into its data/ and "
    logger.info("Created %s. Next, %srun `dvc repro` in it.", directory, first_step)


def _infer_params(
    directory: Path, logs: str, options: SchemaOptions, models: list[str] | None
) -> str:
    """Return the text of `params.yaml` for the source `logs`."""
    from fibinet.scaffold.inference import infer_schema
    from fibinet.scaffold.verification import verify_files

    files = list_source(logs, Path.cwd())
    # There is no project yet, and so no setting that limits memory.
    inferred = infer_schema(files, options, Resources())
    logger.info("%s", inferred.text)
    params = render_params(inferred.text, logs, False, models, inferred.excluded_files)
    schema = _parse_schema(params, directory)
    for names in inferred.sampled_files:
        verify_files(files, names, schema)
    return params


def _parse_schema(params: str, directory: Path) -> Schema:
    return parse_params(YAML().load(params), Project(directory).params_path).schema


def _override_preset(schema: str, options: SchemaOptions) -> str:
    """Return a preset's YAML with the settings that `options` state."""
    if options == SchemaOptions():
        return schema
    document, output = YAML().load(schema), io.StringIO()
    section = document["schema"]
    if options.columns:
        section["columns"] = list(options.columns)
    elif options.label and "columns" in section:
        section["columns"][section["columns"].index(section["label"])] = options.label
    section["label"] = options.label or section["label"]
    time = {"column": options.time_column, "format": options.time_format, "zone": options.zone}
    if time_overrides := {key: value for key, value in time.items() if value}:
        section["time"] = dict(section.get("time", {})) | time_overrides
    for role, column in options.roles.items():
        section[role] = column
        if role != "position":
            section["fields"].pop(column, None)
    if options.events:
        if not options.events.keys:
            raise FibinetError("With a preset nothing is inferred, so events need --join-keys.")
        section["events"] = options.events.format_section({})
    YAML().dump(document, output)
    return output.getvalue()
