"""Reads some files with an inferred schema, as ingest will, to refuse what validation would."""

import logging
from collections.abc import Mapping, Sequence

from fibinet.config.schema import LABEL, LINE, Schema
from fibinet.errors import FibinetError
from fibinet.ingestion.attribution.reading import EventBlock, EventReader
from fibinet.ingestion.blocks import REASON
from fibinet.ingestion.reader import Reader
from fibinet.ingestion.row_ids import get_line_number
from fibinet.ingestion.sources import RawFile
from fibinet.scaffold.sampling import open_file

logger = logging.getLogger(__name__)

_CHECKED_FILE_COUNT = 3
_MAX_REJECTED_FRACTION = 0.01
_TOLERATED_LINE_COUNT = 5
"""These two are the limits of the suite `files`."""


def verify_files(files: Mapping[str, RawFile], names: Sequence[str], schema: Schema) -> None:
    """Read the first block of the newest of `names`, which are files of one kind.

    Raises:
        FibinetError: If validation would quarantine most of them. If fewer, this only warns.
    """
    names = names[-_CHECKED_FILE_COUNT:]
    problems = list(filter(None, (_find_problem(files[name], name, schema) for name in names)))
    if len(problems) > len(names) / 2:
        raise FibinetError(f"Validation would refuse these files. {problems[-1]}")
    for problem in problems:
        logger.warning("Validation will quarantine a file. %s", problem)


def _create_reader(name: str, schema: Schema) -> Reader:
    if table := schema.find_table(name):
        return Reader.for_table(schema, table)
    if schema.events:
        return EventReader.for_file(schema, schema.events, schema.find_event_stream(name))
    return Reader.for_logs(schema)


def _find_problem(file: RawFile, name: str, schema: Schema) -> str | None:
    try:
        with open_file(file, name) as path:
            block = next(_create_reader(name, schema).read(path, name), None)
    except FibinetError as error:
        return str(error)
    if block is None:
        return None
    if LABEL in block.rows and (block.rows[LABEL] == -1).any() and (block.rows[LABEL] == 0).any():
        return f"{name}: its labels have both 0 and -1, so one of them may not mean a non-click."
    event_count = sum(map(len, block.events.values())) if isinstance(block, EventBlock) else 0
    rejected_count = len(block.rejected)
    line_count = len(block.rows) + event_count + rejected_count
    if rejected_count <= max(_TOLERATED_LINE_COUNT, _MAX_REJECTED_FRACTION * line_count):
        return None
    row_id, reason = block.rejected.select(LINE, REASON).row(0)
    return (
        f"{name}: {rejected_count:,} of {line_count:,} lines are invalid, and the limit is "
        f"{_MAX_REJECTED_FRACTION:.0%}. Line {get_line_number(row_id):,}: {reason}."
    )
