"""The HTML reports. Each is a self-contained file that makes no network request."""

import math
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fibinet.console import escape_control_characters
from fibinet.filesystem import write_text


def write_page(path: Path, template: str, **values: object) -> None:
    """Render a Jinja template of this package with `values`, and write it to `path`.

    Values are escaped as HTML, and their control characters are shown as escape sequences.
    """
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_number"] = format_number
    write_text(path, escape_control_characters(environment.get_template(template).render(values)))


def format_number(number: float | None, pattern: str = ",") -> str:
    """Apply the format specification `pattern`, or return a dash for None and NaN."""
    return "–" if number is None or math.isnan(number) else format(number, pattern)
