"""Runs Great Expectations (GX) suites. An expectation that raises, or does not run, has failed."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import great_expectations as gx
import pandas as pd
from great_expectations.data_context.types.base import ProgressBarsConfig
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

from fibinet.errors import FibinetError
from fibinet.filesystem import read_json

type SuiteResult = dict[str, Any]
"""A suite's validation result, in GX's JSON format."""


@dataclass(frozen=True)
class FailedExpectation:
    """An expectation that the data does not meet, or that could not run.

    Attributes:
        title: Its description, or else its type and arguments.
        is_critical: Whether its severity is `critical`.
        has_raised: Whether it could not run.
        column: The column that it checks, if any.
        message_template: Its `meta.message`, if any.
        row_indices: The first rows that fail it.
        summary: What GX observed.
    """

    title: str
    is_critical: bool
    has_raised: bool
    column: str | None
    message_template: str | None
    row_indices: list[int]
    summary: str


class SuiteRunner:
    """Runs the suites in a project's `great_expectations` directory.

    Attributes:
        documents: The JSON of each suite, by name.
    """

    def __init__(self, directory: Path) -> None:
        suites_directory = directory / "expectations"
        self.documents = {
            path.relative_to(suites_directory).with_suffix("").as_posix(): read_json(path)
            for path in sorted(suites_directory.rglob("*.json"))
        }
        # A file context would rewrite tracked files on every run.
        context = gx.get_context(mode="ephemeral")
        context.variables.progress_bars = ProgressBarsConfig(globally=False)
        asset = context.data_sources.add_pandas("fibinet").add_dataframe_asset("logs")
        self._batch_definition = asset.add_batch_definition_whole_dataframe("all")

    def run_suite(self, name: str, frame: pd.DataFrame, max_failed_rows: int) -> SuiteResult:
        """Run the suite `name` on `frame`, and list up to `max_failed_rows` rows per failure."""
        suite = self._load_suite(name)
        result_format = {"result_format": "SUMMARY", "partial_unexpected_count": max_failed_rows}
        batch = self._batch_definition.get_batch({"dataframe": frame})
        result = batch.validate(suite, result_format=result_format).to_json_dict()
        if (run_count := len(result["results"])) != len(suite.expectations):
            raise FibinetError(
                f"The suite {name} declares {len(suite.expectations)} checks, but {run_count} ran."
            )
        # JSON has no infinity, so an observed one becomes the string "Infinity".
        return json.loads(json.dumps(result), parse_constant=str)

    def _load_suite(self, name: str) -> gx.ExpectationSuite:
        try:  # Given the documents themselves, a suite would silently drop what it cannot read.
            expectations = [
                ExpectationConfiguration(**document | {"id": None}).to_domain_obj()
                for document in self.documents[name]["expectations"]
            ]
            return gx.ExpectationSuite(name, expectations=expectations)
        except Exception as error:  # GX has many error types for an invalid suite.
            raise FibinetError(
                f"great_expectations/expectations/{name}.json is not a valid suite: {error!r}"
            ) from error


def list_failures(result: SuiteResult) -> list[FailedExpectation]:
    """Return the expectations of `result` that failed or raised."""
    failures = []
    for check in result["results"]:
        config, observation = check["expectation_config"], check["result"]
        if error := _get_exception_message(check):
            summary = f"the check could not run: {error}"
        elif check["success"]:
            continue
        elif "unexpected_count" in observation:
            summary = (
                f"{observation['unexpected_count']:,} of {observation['element_count']:,} rows fail"
            )
        else:
            summary = f"the observed value is {observation.get('observed_value')}"
        arguments = (f"{k}={v!r}" for k, v in config["kwargs"].items() if k != "batch_id")
        failures.append(
            FailedExpectation(
                title=config.get("description") or f"{config['type']}({', '.join(arguments)})",
                is_critical=config.get("severity", "critical") == "critical",
                has_raised=bool(error),
                column=config["kwargs"].get("column"),
                message_template=(config.get("meta") or {}).get("message"),
                row_indices=observation.get("partial_unexpected_index_list") or [],
                summary=summary,
            )
        )
    return failures


def _get_exception_message(check: dict[str, Any]) -> str | None:
    exception_info = check.get("exception_info") or {}
    entries = [exception_info] if "raised_exception" in exception_info else exception_info.values()
    messages = (str(entry["exception_message"]) for entry in entries if entry["raised_exception"])
    return next(messages, None)
