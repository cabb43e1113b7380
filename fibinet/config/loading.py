"""Reads `params.yaml`, and reports each invalid setting with its line number."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ruamel.yaml import YAML, YAMLError

from fibinet.config.custom_models import hash_model_code
from fibinet.config.params import (
    BLEND,
    ComparisonConfig,
    DatasetConfig,
    LogsConfig,
    ModelConfig,
    Params,
    PromotionConfig,
    ResourcesConfig,
)
from fibinet.config.schema import Schema
from fibinet.errors import FibinetError, suggest_choice
from fibinet.filesystem import replace_atomically
from fibinet.hashing import compute_fingerprint
from fibinet.model.settings import ARCHITECTURES, TrainingConfig

KeyPath = tuple[str | int, ...]


class _InvalidSettingError(Exception):
    """An error at `key_path`, to which `parse_params` adds the file name and the line."""

    def __init__(self, key_path: KeyPath, message: str) -> None:
        self.key_path, self.message = key_path, message


def read_yaml(path: Path) -> Any:
    """Parse a YAML file, keeping its comments and line numbers."""
    try:
        return YAML().load(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise FibinetError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from error
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or error
        raise FibinetError(f"{path.name}{line} is not valid YAML: {problem}.") from error


@contextmanager
def edit_yaml(path: Path) -> Iterator[Any]:
    """Yield the parsed document, and write it back with its comments."""
    document = read_yaml(path)
    yield document
    yaml = YAML()
    yaml.width = 100
    with replace_atomically(path) as temp_path:
        yaml.dump(document, temp_path)


def load_params(path: Path) -> Params:
    """Read and validate the `params.yaml` at `path`."""
    return parse_params(read_yaml(path), path)


def parse_params(document: Any, path: Path) -> Params:
    """Validate a parsed document. `path` names it in errors, and locates its custom models."""
    try:
        return _parse_sections(document, path.parent)
    except _InvalidSettingError as error:
        location = path.name + _format_line_number(document, error.key_path)
        setting = ".".join(str(key) for key in error.key_path if key != "[key]")
        message = error.message if error.message.endswith((".", "?")) else f"{error.message}."
        raise FibinetError(": ".join(filter(None, [location, setting, message]))) from None


def load_settings_class(kind: str, root: Path) -> type[Any]:
    """Return the settings class of a built-in model, or of a custom `module:Class` under `root`."""
    if kind in ARCHITECTURES:
        return ARCHITECTURES[kind].settings
    if ":" not in kind:
        raise FibinetError(f'"{kind}" is not a known model. {suggest_choice(kind, ARCHITECTURES)}')
    if str(root) not in sys.path:
        sys.path.append(str(root))
    module_name, _, class_name = kind.partition(":")
    try:
        settings_class = getattr(import_module(module_name), class_name).Settings
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise FibinetError(f'"{kind}" cannot be loaded: {error}.') from error
    if not (isinstance(settings_class, type) and is_dataclass(settings_class)):
        raise FibinetError(f"{kind}.Settings must be a dataclass.")
    return settings_class


def hash_custom_models(params: Params) -> str:
    """Hash the code of all the user's custom models."""
    return compute_fingerprint(sorted({m.code_hash for m in params.models.values() if m.code_hash}))


def _parse_sections(document: Any, root: Path) -> Params:
    section_names = [section.name for section in fields(Params)]
    document = _require_mapping(document, ())
    _reject_unknown_keys(document, section_names, ())
    document = {"resources": {}, **document}
    # DVC tracks each stage's sections, and fails on a missing one.
    if missing := [name for name in section_names if name not in document]:
        message = f"the section `{missing[0]}` is missing; `{{}}` selects its defaults"
        raise _InvalidSettingError((), message)

    def parse_section[T](name: str, config_class: type[T]) -> T:
        return _validate_settings(config_class, _require_mapping(document[name], (name,)), (name,))

    training = parse_section("training", TrainingConfig)
    if not (models := _require_mapping(document["models"], ("models",))):
        raise _InvalidSettingError(("models",), "list at least one model")
    return Params(
        logs=parse_section("logs", LogsConfig),
        schema=parse_section("schema", Schema),
        dataset=parse_section("dataset", DatasetConfig),
        training=training,
        models={name: _parse_model(name, models[name], training, root) for name in models},
        comparison=parse_section("comparison", ComparisonConfig),
        promotion=parse_section("promotion", PromotionConfig),
        resources=parse_section("resources", ResourcesConfig),
    )


def _parse_model(name: str, values: Any, shared: TrainingConfig, root: Path) -> ModelConfig:
    key_path = ("models", name)
    if name == BLEND:
        raise _InvalidSettingError(key_path, "the blend is enabled by comparison.blend")
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        message = "a model's name consists of lower-case letters, digits, - and _"
        raise _InvalidSettingError(key_path, message)
    values = _require_mapping(values, key_path)
    kind = str(values.pop("kind", name))
    overrides = _require_mapping(values.pop("training", None), (*key_path, "training"))
    try:
        settings_class = load_settings_class(kind, root)
    except FibinetError as error:
        raise _InvalidSettingError(key_path, str(error)) from None
    setting_names = [setting.name for setting in fields(settings_class)]
    _reject_unknown_keys(values, [*setting_names, "kind", "training"], key_path)
    if isinstance(values.get("combination"), int):  # YAML reads an unquoted 01 as the number 1.
        values["combination"] = f"{values['combination']:02d}"
    training = _validate_settings(
        TrainingConfig, asdict(shared) | overrides, (*key_path, "training")
    )
    settings = _validate_settings(settings_class, values, key_path)
    return ModelConfig(kind, settings, training, hash_model_code(kind))


def _require_mapping(value: Any, key_path: KeyPath) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise _InvalidSettingError(key_path, "expected `name: value` lines")
    return dict(value or {})


def _reject_unknown_keys(values: dict[str, Any], known_keys: list[str], key_path: KeyPath) -> None:
    for key in values:
        if key not in known_keys:
            message = f"no such setting. {suggest_choice(str(key), known_keys)}"
            raise _InvalidSettingError((*key_path, key), message)


def _validate_settings[T](config_class: type[T], values: dict[str, Any], key_path: KeyPath) -> T:
    adapter = TypeAdapter(config_class)
    try:
        return adapter.validate_python(values)
    except ValidationError as error:
        # A misspelled key also makes the correct key missing. Report the misspelling first.
        detail = min(error.errors(), key=lambda e: e["type"] != "unexpected_keyword_argument")
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "unexpected_keyword_argument":
            schema = adapter.json_schema()
            definitions = schema.get("$defs", {}).values() if len(detail["loc"]) > 1 else [schema]
            known_keys = {key for item in definitions for key in item.get("properties", {})}
            message = f"no such setting. {suggest_choice(str(detail['loc'][-1]), known_keys)}"
        elif detail["type"] not in ("value_error", "missing"):
            message += f", not {detail['input']!r}"
        raise _InvalidSettingError((*key_path, *detail["loc"]), message) from None


def _format_line_number(document: Any, key_path: KeyPath) -> str:
    """Return ", line N" for the deepest key of `key_path` that the document has."""
    line = ""
    for key in key_path:
        if not isinstance(document, dict) or key not in document:
            break
        if position := (getattr(getattr(document, "lc", None), "data", None) or {}).get(key):
            line = f", line {position[0] + 1}"
        document = document[key]
    return line
