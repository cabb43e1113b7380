"""Finds the columns that are no features: the weight, request, position and baseline score.

A wrong role changes what a model learns, so each needs evidence in the data besides its name.
"""

import re
from collections.abc import Callable, Mapping
from datetime import timedelta

import numpy as np
import polars as pl

from fibinet.config.schema import TIME
from fibinet.ingestion import values
from fibinet.scaffold.integer_evidence import Floats
from fibinet.scaffold.labels import LabelledSample, Setting
from fibinet.scaffold.names import get_entity_role, split_words
from fibinet.scaffold.options import get_option_name
from fibinet.scaffold.time_inference import is_time_column

_WEIGHT_NAMES = re.compile(r"(\w+_)?(weights?|wt|wgt|ipw)|w|weight_\w+")
_SAMPLE_WEIGHT_NAMES = re.compile(r"(\w+_)?\w*(sampl(e|ing)|importance|row|example)_?weight")
_SAMPLING_RATE_NAMES = re.compile(r"\w*(sampl(e|ing)|keep)_?(rate|ratio|prob\w*|fraction)")
_REQUEST_NAMES = re.compile(
    r"(\w+_)?(request|req|query|search|srch|auction|page_?view|pv|slate|serp|ranking)_?(id|uuid|key)?"
    r"|[rq]id"
)
_POSITION_NAMES = re.compile(
    r"((ad|item|display|result|list|feed|slot|search|serp|shown|rank)_?)?"
    r"(position|pos|rank|slot)(_?(index|idx|number|no|in_\w+))?"
)
_BASELINE_NAMES = re.compile(
    r"(\w+_)?(p_?ctr|p_?click|prediction|pred|(predicted|pred|estimated)_(ctr|click\w*|prob\w*|score)"
    r"|(model|prod|production|baseline|ranker|ranking|current|serving)_(score|ctr|prob\w*))"
)
_MAX_REQUEST_DURATION = timedelta(minutes=30)
_MIN_CONSISTENT_FRACTION = 0.95
_MIN_Z_SCORE = 4
_MAX_POSITION = 10_000


class RoleFinder:
    """Assigns the roles of one sample's columns.

    Attributes:
        roles: The column of each role that was stated or found so far, by its key in the schema.
    """

    def __init__(self, logs: LabelledSample, decimal_mark: str) -> None:
        self.roles: dict[str, Setting] = {}
        self._logs, self._decimal_mark = logs, decimal_mark
        self._click_rates = logs.get_click_rates()

    def assign_roles(self, stated_roles: Mapping[str, str]) -> None:
        """Take `stated_roles` as they are, and infer the others."""
        finders: dict[str, Callable[[str], str | None]] = {
            "weight": self._test_weight,
            "request": self._test_request,
            "position": self._test_position,
            "baseline_score": self._test_baseline_score,
        }
        if "impressions" in self._logs.settings:
            del finders["weight"]
        for role in (role for role in finders if role in stated_roles):
            column = self._logs.sample.require_column(stated_roles[role], get_option_name(role))
            self.roles[role] = Setting(column)
        for role, test_column in finders.items():
            for name in [] if role in self.roles else self._list_candidates():
                if reason := test_column(name):
                    self.roles[role] = Setting(name, f"Inferred: {reason}.")
                    break

    def get_column(self, role: str) -> str | None:
        """Return the column that has `role`, if any."""
        return str(self.roles[role].value) if role in self.roles else None

    def _list_candidates(self) -> list[str]:
        """Return the columns without a role that every file has; those named as one come first."""
        sample = self._logs.sample
        used_columns = self._logs.used_columns | {str(role.value) for role in self.roles.values()}
        names = [
            name
            for name, cells in sample.columns.items()
            if name not in used_columns
            and cells.dtype == pl.String
            and all(name in sample.file_columns[file] for file in sample.count_rows_by_file())
        ]
        patterns = (_WEIGHT_NAMES, _REQUEST_NAMES, _POSITION_NAMES)
        return sorted(names, key=lambda name: not any(_matches_name(p, name) for p in patterns))

    def _parse_numbers(self, name: str) -> Floats:
        cells = self._logs.sample.columns[name]
        return values.parse_numbers(cells, self._decimal_mark).values.to_numpy()

    def _test_weight(self, name: str) -> str | None:
        weights = self._parse_numbers(name)
        if not (np.isfinite(weights) & (weights > 0)).all() or weights.min() == weights.max():
            return None
        if _matches_name(_SAMPLE_WEIGHT_NAMES, name):
            return "it is named like a sample weight, and is always positive"
        is_click = self._click_rates > 0
        click_weights, other_weights = weights[is_click], weights[~is_click]
        if min(len(click_weights), len(other_weights)) < 20:
            return None
        # Sampling keeps every click. A feature would have its larger values on some clicks too.
        if _matches_name(_WEIGHT_NAMES, name):
            is_weight = np.mean(other_weights > click_weights.max()) > 0.2
        else:
            is_weight = (click_weights == 1).all() and (weights >= 1).all()
            is_weight &= np.mean(other_weights > 1) > 0.5 and len(np.unique(weights)) <= 3
        return "only non-clicks have its larger values, so they were sampled" if is_weight else None

    def _test_request(self, name: str) -> str | None:
        has_name, cells = _matches_name(_REQUEST_NAMES, name), self._logs.sample.columns[name]
        request_count = cells.n_unique()
        if get_entity_role(name) or cells.count() < _MIN_CONSISTENT_FRACTION * len(cells):
            return None
        if (
            not max(20, len(cells) / 1000)
            <= request_count
            <= len(cells) / (1.02 if has_name else 2)
        ):
            return None
        rows = pl.DataFrame({"key": cells, "time": self._logs.labels[TIME]})
        groups = rows.group_by("key").agg(
            pl.len(), span=pl.col("time").max() - pl.col("time").min()
        )
        spans = groups.filter(pl.col("len") > 1)["span"]
        max_span = _MAX_REQUEST_DURATION if has_name else timedelta(seconds=1)
        # With coarse times, or none, any id may seem to be short-lived.
        has_fine_times = rows["time"].n_unique() >= request_count / 2
        is_contiguous = cells.rle_id().n_unique() <= 1.2 * request_count
        is_short_lived = (spans <= max_span).sum() >= _MIN_CONSISTENT_FRACTION * len(spans)
        if not has_name and not (has_fine_times and self._is_id(name)):
            return None
        if is_short_lived and (self._logs.time or is_contiguous or "req" in name.casefold()):
            return f"each value has {len(cells) / request_count:.1f} impressions, shown together"
        return None

    def _is_id(self, name: str) -> bool:
        """Return whether the column is text or named like an id, unlike a measurement."""
        numbers = self._parse_numbers(name)
        if np.isnan(numbers).mean() > 0.5:
            return not is_time_column(name, self._logs.sample.columns[name])
        return "id" in split_words(name)

    def _test_position(self, name: str) -> str | None:
        has_name, request = _matches_name(_POSITION_NAMES, name), self.get_column("request")
        if not (has_name or request) or get_entity_role(name):
            return None
        numbers = self._parse_numbers(name)
        is_valid = (numbers >= 0) & (numbers <= _MAX_POSITION) & (numbers == np.round(numbers))
        is_missing = values.strip_missing(self._logs.sample.columns[name]).is_null().to_numpy()
        if not (is_valid | is_missing).all() or is_valid.mean() < _MIN_CONSISTENT_FRACTION:
            return None
        if len(np.unique(numbers[is_valid])) < 2:
            return None
        has_decline = self._compute_z_score(np.log1p(numbers)) < -_MIN_Z_SCORE
        if request:
            rows = pl.DataFrame({"key": self._logs.sample.columns[request], "value": numbers})
            value = pl.col("value")
            groups = rows.group_by("key").agg(
                is_distinct=value.n_unique() == pl.len(),
                is_consecutive=(value.max() - value.min() < pl.len()) & (value.min() <= 1),
            )
            is_distinct, is_consecutive = groups.drop("key").mean().row(0)
            is_numbering = is_distinct > 0.9 and (
                has_name or (is_consecutive > 0.7 and has_decline)
            )
            if is_numbering:
                return "it numbers the impressions of each request"
        if has_name and has_decline and numbers[is_valid].min() <= 1:
            return "it is named like a position, and the click rate falls with it"
        return "it is a small integer named position" if name.casefold() == "position" else None

    def _test_baseline_score(self, name: str) -> str | None:
        if not _matches_name(_BASELINE_NAMES, name):
            return None
        scores = self._parse_numbers(name)
        known_scores = scores[np.isfinite(scores)]
        is_probability = ((known_scores >= 0) & (known_scores <= 1)).all()
        if (
            is_probability
            and len(np.unique(known_scores)) > 10
            and self._compute_z_score(scores) > 2
        ):
            return "it is named like a model's score, and is a probability that predicts clicks"
        return None

    def _compute_z_score(self, numbers: Floats) -> float:
        """Return the correlation of `numbers` with the clicks, in standard errors."""
        is_known = np.isfinite(numbers)
        numbers, click_rates = numbers[is_known], self._click_rates[is_known]
        if not (len(numbers) and numbers.std() and click_rates.std()):
            return 0
        return float(np.corrcoef(numbers, click_rates)[0, 1] * np.sqrt(len(numbers)))


def suggest_role(name: str) -> str | None:
    """Return advice for a numeric column that is named like a role, but was not given it."""
    if _matches_name(_WEIGHT_NAMES, name):
        return "if it is a sample weight, use --weight"
    if _matches_name(_BASELINE_NAMES, name):
        return "if it is the production model's score, use --baseline-score"
    return None


def is_sampling_rate(name: str) -> bool:
    """Return whether `name` is that of the probability with which a row was logged."""
    return _matches_name(_SAMPLING_RATE_NAMES, name)


def _matches_name(pattern: re.Pattern[str], name: str) -> bool:
    """Match the words of `name`, or of the last key of its path."""
    candidates = (name, name.rpartition(".")[2])
    return any(pattern.fullmatch("_".join(split_words(text))) for text in candidates)
