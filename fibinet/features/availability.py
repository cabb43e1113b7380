"""Availability time: the instant from which a server had each feature value.

A *refresh* is an update of the online store. An impression gets the features of the last refresh
before it. The refreshes are the recorded deliveries where those exist, and the ticks of the
nightly schedule where they do not: in a backlog, and in a replay of old logs.
"""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import accumulate, takewhile
from pathlib import Path

import polars as pl
from cronsim import CronSim, CronSimError

from fibinet.errors import FibinetError
from fibinet.ingestion.days import convert_local_to_utc, convert_to_local
from fibinet.ingestion.manifest import IngestedFile
from fibinet.ingestion.partitions import UNDATED, Partitions, Schedule
from fibinet.ingestion.times import UNDATED_TIMESTAMP

MAX_DELIVERY_LAG = timedelta(days=3)
"""Logs that end this long before their first delivery are a replay. The period that starts this
long after a delivery, and lasts until the next one, is a backlog."""

_CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


@dataclass(frozen=True, order=True)
class Refresh:
    """An update of the online store, with side tables as of `time` and history to `watermark`."""

    time: datetime
    watermark: datetime


@dataclass(frozen=True)
class Snapshot:
    """The files of one side table that arrived in one delivery."""

    available_at: datetime
    """For a table's first snapshot, an instant before all impressions."""
    previous_delivery_at: datetime
    parts: tuple[Path, ...]
    checksums: tuple[int, ...] = ()
    """Of each part's rows. Unlike its path, this is unchanged when the raw file is superseded."""


def list_delivery_times(partitions: Partitions) -> list[datetime]:
    """Return the instant of each delivery on the logs' time axis, in non-decreasing order.

    In a replay that is the delivery's watermark. Without `schema.time`, all instants are equal.
    """
    is_replay = _is_replay(partitions)
    times = []
    for delivery in partitions.deliveries:
        # A delivery never precedes its watermark, even if the logs' clock is ahead of ours.
        instants = [delivery.watermark, None if is_replay else delivery.received_at]
        times.append(max(filter(None, instants), default=UNDATED_TIMESTAMP))
    return list(accumulate(times, max))


def list_snapshots(partitions: Partitions, table: str) -> list[Snapshot]:
    """Return the snapshots of the side table `table`, oldest first."""
    entries_by_delivery = defaultdict[int, list[IngestedFile]](list)
    for entry in partitions.list_files(table).values():
        if entry.rows:
            entries_by_delivery[entry.delivery].append(entry)
    delivery_times = list_delivery_times(partitions)
    snapshots: list[Snapshot] = []
    for index, entries in sorted(entries_by_delivery.items()):
        if snapshots:
            previous_delivery_at, available_at = delivery_times[index - 1 : index + 1]
        else:
            previous_delivery_at = available_at = UNDATED_TIMESTAMP
        parts = tuple(partitions.get_part_path(entry, UNDATED) for entry in entries)
        checksums = tuple(sorted(entry.content for entry in entries))
        snapshots.append(Snapshot(available_at, previous_delivery_at, parts, checksums))
    return snapshots


def list_refreshes(partitions: Partitions, start: datetime, end: datetime) -> list[Refresh]:
    """Return the refreshes that impressions from `start` to `end` can get, oldest first."""
    watermarks: dict[datetime, datetime] = {}
    if not _is_replay(partitions):
        delivery_times = list_delivery_times(partitions)
        for time, delivery in zip(delivery_times, partitions.deliveries, strict=True):
            if delivery.received_at and (watermark := partitions.get_label_watermark(delivery)):
                watermarks[time] = watermark
    recorded_times = list(watermarks)
    for schedule in partitions.schedule:
        for tick in _list_ticks(schedule, start, end):
            index = bisect_right(recorded_times, tick)
            if not index or tick - recorded_times[index - 1] > MAX_DELIVERY_LAG:
                watermarks[tick] = partitions.predict_label_watermark(tick)
    return sorted(Refresh(*item) for item in watermarks.items() if item[0] <= end)


def _is_replay(partitions: Partitions) -> bool:
    """Return whether the deliveries' wall-clock times are unrelated to the logs' times."""
    receipt_times = [item.received_at for item in partitions.deliveries if item.received_at]
    watermarks = [item.watermark for item in partitions.deliveries if item.watermark]
    if not (receipt_times and watermarks):
        return True
    return min(receipt_times) - max(watermarks) > MAX_DELIVERY_LAG


def _list_ticks(schedule: Schedule, start: datetime, end: datetime) -> list[datetime]:
    """Return the schedule's last tick before `start`, and all of its ticks until `end`."""
    expression = _CRON_ALIASES.get(schedule.cron.lower(), schedule.cron)
    local_start, local_end = (convert_to_local(time, schedule.zone) for time in (start, end))
    try:
        first_tick = next(CronSim(expression, local_start, reverse=True), local_start)
        ticks = CronSim(expression, first_tick - timedelta(seconds=1))
    except CronSimError as error:
        raise FibinetError(
            f'prefect.yaml: the cron expression "{schedule.cron}" is not supported ({error}).'
        ) from error
    local_ticks = list(takewhile(lambda tick: tick <= local_end, ticks))
    return convert_local_to_utc(pl.Series(local_ticks, dtype=pl.Datetime), schedule.zone).to_list()
