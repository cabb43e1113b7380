"""Converts measures to the columns that a suite can name."""

from typing import Any

_RELEASED_NAMES = {
    "row_count": "rows",
    "click_count": "clicks",
    "non_click_count": "non_clicks",
    "line_count": "lines",
    "record_count": "records",
    "rejected_count": "set_aside",
    "skipped_count": "skipped",
    "rejected_fraction": "set_aside_share",
    "biasing_label_count": "bad_labels",
    "non_click_encoding_count": "non_click_spellings",
    "missing_click_count": "absent_clicks",
    "missing_non_click_count": "absent_non_clicks",
    "missing_day_count": "days_missing",
    "missing_hour_count": "hours_missing",
    "excess_duplicate_fraction": "duplicate_share",
    "missing_fraction": "missing_share",
    "missing_increase": "missing_rise",
    "empty_row_count": "empty_rows",
    "unseen_fraction": "unseen_share",
    "unseen_increase": "unseen_rise",
    "distinct_count": "distinct",
    "minimum": "least",
    "maximum": "greatest",
    "out_of_range_fraction": "out_of_range_share",
    "leak_count": "leaks",
    "conflicting_key_count": "conflicting_keys",
    "coverage_decrease": "coverage_fall",
}
"""Each project has its own copy of the suites, and those of the first release use these names."""

_RELEASED_CONSTANTS = {"redelivered_share": 0.0, "redelivered": ""}
"""Measures of the first release that no longer vary, because ingest removes repeated rows."""


def convert_to_columns(measures: object) -> dict[str, Any]:
    """Return the attributes of a measures dataclass, under their current and released names."""
    columns = vars(measures)
    aliases = {alias: columns[name] for name, alias in _RELEASED_NAMES.items() if name in columns}
    return columns | aliases | _RELEASED_CONSTANTS
