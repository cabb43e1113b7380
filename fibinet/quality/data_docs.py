"""Renders Great Expectations' Data Docs so that they are safe to open.

GX's pages do not escape values, and load scripts, styles and a logo from other hosts. Values are
therefore rendered with placeholders for HTML's special characters, and only the content is kept.
"""

import html
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from great_expectations.core.expectation_validation_result import (
    expectationSuiteValidationResultSchema,
)
from great_expectations.render.renderer import ValidationResultsPageRenderer
from great_expectations.render.view import DefaultJinjaPageView
from markupsafe import Markup

from fibinet.console import escape_control_characters
from fibinet.quality.suites import SuiteResult
from fibinet.reporting import write_page

_PLACEHOLDERS = {ord(character): 0x10FF00 + index for index, character in enumerate("<>&\"'$")}
"""Maps each special character to a private-use code point."""
_ENTITIES = {placeholder: html.escape(chr(code)) for code, placeholder in _PLACEHOLDERS.items()}


def write_data_docs(directory: Path, results: Mapping[str, SuiteResult]) -> None:
    """Write an index, and a page for each of `results`, whose keys are the titles."""
    view, pages = DefaultJinjaPageView(), []  # The view compiles its templates once.
    for number, (title, result) in enumerate(results.items(), 1):
        file_name, content = f"{number}.html", _render_content(result, view)
        write_page(directory / file_name, "data-doc.html", title=title, content=content)
        pages.append((title, file_name, result["statistics"]))
    write_page(directory / "index.html", "data-docs.html", pages=pages)


def _render_content(result: SuiteResult, view: DefaultJinjaPageView) -> Markup:
    result = _insert_placeholders(result)
    result["meta"]["run_id"] = {"run_name": "validate", "run_time": datetime.now(UTC).isoformat()}
    document = ValidationResultsPageRenderer().render(
        expectationSuiteValidationResultSchema.load(result)
    )
    page = view.render(document)
    content = page[page.index('<div id="section-1"') :].partition("<footer")[0]
    content = re.sub(r"(?s)<(script|style)\b.*?</\1>|</?(a|img|body|html)\b[^>]*>", "", content)
    return Markup(content.translate(_ENTITIES))


def _insert_placeholders(value: Any) -> Any:
    if isinstance(value, dict):
        return {_insert_placeholders(key): _insert_placeholders(v) for key, v in value.items()}
    if isinstance(value, list):
        return [_insert_placeholders(item) for item in value]
    if isinstance(value, str):
        return escape_control_characters(value).translate(_PLACEHOLDERS)
    return value
