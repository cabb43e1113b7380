"""Formats values as YAML that reads back as the same values."""

import re
from collections.abc import Mapping, Sequence

type YamlValue = str | int | Sequence[YamlValue] | Mapping[str, YamlValue]

_YAML_KEYWORDS = {"true", "false", "null", "yes", "no", "on", "off", "y", "n"}


def quote_scalar(text: str) -> str:
    """Quote `text` unless YAML reads it as the same string without quotes."""
    is_plain = re.fullmatch(r"[A-Za-z][\w/.]*|\d+[smhd]", text, re.ASCII)
    if is_plain and text.lower() not in _YAML_KEYWORDS:
        return text
    return '"' + escape_unprintable(re.sub(r'["\\]', r"\\\g<0>", text)) + '"'


def escape_unprintable(text: str) -> str:
    """Replace each unprintable character by its escape, which YAML and Python share."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_value(value: YamlValue) -> str:
    """Return `value` in YAML's flow style."""
    if isinstance(value, str):
        return quote_scalar(value)
    if isinstance(value, int):
        return str(value).lower()
    if isinstance(value, Mapping):
        pairs = (f"{quote_scalar(key)}: {format_value(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    return "[" + ", ".join(map(format_value, value)) + "]"
