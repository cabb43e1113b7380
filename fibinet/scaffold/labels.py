"""Samples logs that have a label column, and parses their labels or counts of clicks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import polars as pl

from fibinet.config.schema import DAY, TIME, TimeConfig
from fibinet.errors import FibinetError
from fibinet.ingestion import values
from fibinet.ingestion.selection import ColumnSelection, format_names
from fibinet.ingestion.sources import RawFile
from fibinet.ingestion.times import UNDATED_TIMESTAMP
from fibinet.ingestion.weights import parse_counts
from fibinet.scaffold.file_groups import (
    FileGroup,
    SourceFiles,
    explain_missing_label,
    group_files,
    list_group_files,
    select_similar_groups,
)
from fibinet.scaffold.integer_evidence import Floats
from fibinet.scaffold.names import split_words
from fibinet.scaffold.options import SchemaOptions
from fibinet.scaffold.sampling import Sample, read_sample
from fibinet.scaffold.time_inference import infer_time, parse_sampled_times
from fibinet.scaffold.yaml_syntax import YamlValue

ROW_COUNT, CLICK_COUNT = "_row_count", "_click_count"
_IMPRESSION_WORDS = {
    "impressions", "impression", "imps", "imp", "impr", "views", "shows", "show", "exposures",
    "displays", "trials", "pv",
}  # fmt: skip
_COUNT_WORDS = {"count", "cnt", "n", "num", "total", "rows"}
_MIN_VALID_FRACTION = 0.99
_MAX_MISSING_CLICK_COUNT = 15
_MAX_LAG_DAYS = 365


class Setting(NamedTuple):
    """The value of a key of the schema, and the reason for it."""

    value: YamlValue
    reason: str = ""


@dataclass(frozen=True)
class LabelledSample:
    """Sampled impressions whose labels and times are valid.

    Attributes:
        source: All files, grouped by their columns.
        log_names: The log files.
        sample: The rows.
        labels: Each row's `TIME`, `DAY`, `ROW_COUNT` of impressions and `CLICK_COUNT`.
        time: How the time is read, if there is one.
        settings: The keys of the schema that say where the labels come from.
        used_columns: The columns that those keys, or the time, read.
        click_names: The files with only click events.
        notes: Comments on what is not read.
    """

    source: SourceFiles
    log_names: list[str]
    sample: Sample
    labels: pl.DataFrame
    time: TimeConfig | None
    settings: dict[str, Setting]
    used_columns: set[str]
    click_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def get_click_rates(self) -> Floats:
        """Return each row's label, or for a row of counts its click rate."""
        return (self.labels[CLICK_COUNT] / self.labels[ROW_COUNT]).to_numpy()

    def add_weights(self, weights: pl.Series) -> LabelledSample:
        """Return this sample with the `WEIGHT_COLUMNS` that the leakage tests take."""
        labels = self.labels.with_columns(
            _row_weight=weights.fill_null(0),
            _click_weight=weights.fill_null(0) * pl.col(CLICK_COUNT),
        )
        return replace(self, labels=labels)


def sample_labelled_logs(files: Mapping[str, RawFile], options: SchemaOptions) -> LabelledSample:
    """Sample those of `files` that have the label column.

    Raises:
        FibinetError: If no file has it, or if its values cannot train a model.
    """
    label = options.label
    if label and options.columns and label.casefold() not in map(str.casefold, options.columns):
        raise FibinetError(f'--columns does not list the label "{label}".')
    selection = ColumnSelection([label] if label else [], order=options.columns, survey=True)
    source = group_files(files, selection)
    groups = [group for group in source.groups if label and _has_label(group, label)]
    if not (label and groups):
        raise explain_missing_label(source, label)
    log_names = list_group_files(select_similar_groups(groups))
    sample = read_sample(files, log_names, selection)
    label = sample.require_column(label, "--label")
    time, settings = infer_time(sample, options), {"label": Setting(label)}
    used_columns = {label, *([time.column] if time else [])}

    if impressions := _find_impressions(sample, label, options):
        settings["impressions"] = Setting(impressions, f"{label} counts the clicks among these.")
        used_columns.add(impressions)
        row_counts, click_counts = (_parse_counts(sample.columns[n]) for n in (impressions, label))
        labels = create_labels(sample, time, row_counts, click_counts)
    else:
        labels = create_labels(
            sample, time, 1, values.parse_labels(sample.columns[label]).values.clip(0, 1)
        )
    is_valid = labels.select(
        pl.col(TIME).is_not_null()
        & (pl.col(CLICK_COUNT) <= pl.col(ROW_COUNT)).fill_null(False)
        & (pl.col(ROW_COUNT) > 0)
    ).to_series()
    if is_valid.sum() <= len(is_valid) / 2:
        examples = ", ".join(
            map(repr, sample.columns[label].unique(maintain_order=True)[:4].to_list())
        )
        rule = f"it must count the clicks among {impressions}" if impressions else values.LABEL_RULE
        raise FibinetError(f"{label} holds {examples}; {rule}.")
    sample, labels = sample.filter_rows(is_valid), labels.filter(is_valid)
    _require_both_classes(labels, label)
    if lag_days := _infer_label_lag(labels):
        reason = "Inferred: that many of the newest days have no clicks yet."
        settings["label_lag_days"] = Setting(lag_days, reason)
    return LabelledSample(source, log_names, sample, labels, time, settings, used_columns)


def create_labels(
    sample: Sample, time: TimeConfig | None, row_counts: pl.Series | int, click_counts: pl.Series
) -> pl.DataFrame:
    """Return `LabelledSample.labels`, with nulls for invalid cells."""
    if time:
        times = parse_sampled_times(sample.columns[time.column], time)
        if times.count() <= len(times) / 2:
            example = sample.columns[time.column].filter(times.is_null())[0]
            raise FibinetError(
                f"{time.column} holds values such as {example!r}, which are not times from 1990 "
                f"until now in the format {time.format}. Correct --time or --time-format."
            )
    else:
        times = pl.repeat(UNDATED_TIMESTAMP, len(sample), eager=True)
    columns = {TIME: times, DAY: times.dt.date(), ROW_COUNT: row_counts, CLICK_COUNT: click_counts}
    return pl.DataFrame(columns).cast({ROW_COUNT: pl.Int64, CLICK_COUNT: pl.Int64})


def _has_label(group: FileGroup, label: str) -> bool:
    return group.preview.find_column(label) is not None


def _parse_counts(cells: pl.Series) -> pl.Series:
    parsed = parse_counts(cells, ".")
    return parsed.values if parsed.bad is None else parsed.values.set(parsed.bad, None)


def _find_impressions(sample: Sample, label: str, options: SchemaOptions) -> str | None:
    """Return the column that counts impressions, if the label counts clicks."""
    if name := options.roles.get("impressions"):
        return sample.require_column(name, "--impressions")
    clicks = _parse_counts(sample.columns[label])
    is_count = clicks.count() >= _MIN_VALID_FRACTION * len(clicks)
    if not is_count or not (clicks > 1).any() or "weight" in options.roles:
        return None
    ranks = {}
    for name, cells in sample.columns.items():
        counts = _parse_counts(cells)
        if name != label and (counts >= clicks).sum() >= _MIN_VALID_FRACTION * len(clicks):
            words = set(split_words(name))
            # A count of impressions is often reached by its clicks, and rises with them.
            correlation = pl.select(pl.corr(counts, clicks, method="spearman")).item() or 0
            if words & _IMPRESSION_WORDS or (words <= _COUNT_WORDS and correlation > 0):
                ranks[name] = (bool(words & _IMPRESSION_WORDS), correlation > 0, -len(words))
            elif correlation > 0.1 and (counts == clicks).filter(clicks > 0).any():
                ranks[name] = (False, False, 0)
    best = [name for name, rank in ranks.items() if rank == max(ranks.values())]
    # A few stray values do not make a label a count.
    if not any(ranks[name][0] for name in best) and (clicks > 1).sum() <= (clicks > 0).sum() / 100:
        return None
    if len(best) != 1:
        choices = f", which may be one of {format_names(best)}" if best else ""
        raise FibinetError(
            f"{label} holds integers up to {clicks.cast(pl.Int64).max()!r}, but "
            f"{values.LABEL_RULE}. If it counts clicks, use --impressions to name the count of "
            f"impressions{choices}."
        )
    return best[0]


def _infer_label_lag(labels: pl.DataFrame) -> int:
    """Return how many of the newest days lack clicks, if validation would refuse them for it."""
    last_click_day = labels.filter(pl.col(CLICK_COUNT) > 0).select(pl.max(DAY)).item()
    earlier, later = (
        labels.filter(mask)
        for mask in (pl.col(DAY) <= last_click_day, pl.col(DAY) > last_click_day)
    )
    click_rate = int(earlier[CLICK_COUNT].sum()) / int(earlier[ROW_COUNT].sum())
    if click_rate * int(later[ROW_COUNT].sum()) <= _MAX_MISSING_CLICK_COUNT:
        return 0
    return min(_MAX_LAG_DAYS, (later.select(pl.max(DAY)).item() - last_click_day).days)


def _require_both_classes(labels: pl.DataFrame, label: str) -> None:
    click_count, row_count = labels[CLICK_COUNT].sum(), labels[ROW_COUNT].sum()
    if not click_count:
        raise FibinetError(
            f"There are no clicks: {label} is 0 in all {len(labels):,} sampled rows."
        )
    if click_count == row_count:
        raise FibinetError(
            f"There are only clicks: {label} marks all {len(labels):,} sampled rows. If the "
            "impressions are in other files, select these ones with --click-files."
        )
