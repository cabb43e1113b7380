"""Log messages and progress bars. Both go to standard error, so data can go to standard output."""

import logging
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm

LOG_LEVEL_VARIABLE = "FIBINET_LOG_LEVEL"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class _ConsoleHandler(logging.Handler):
    """Writes each message above any active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + escape_control_characters(self.format(record)), file=sys.stderr)


class _LineWriter:
    """Writes each update of a progress bar as a separate line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def configure_logging(level: str = "INFO") -> None:
    """Send fibinet's messages of at least `level` to standard error. Only commands call this."""
    logger = logging.getLogger("fibinet")
    logger.handlers = [_ConsoleHandler()]
    logger.setLevel(level)
    logger.propagate = False  # Some libraries add a handler to the root logger on import.


def escape_control_characters(text: str) -> str:
    """Escape the characters that a terminal would interpret, except for tabs and newlines."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def track_progress(
    items: Iterable[Any] | None, description: str, unit: str, **options: Any
) -> tqdm[Any]:
    """Return a progress bar that appears after a second, or every ten seconds in a log file.

    Args:
        items: What to iterate over, or None for a bar that is updated manually.
        description: The text before the bar.
        unit: The plural name of what is counted.
        options: Further arguments of `tqdm`.
    """
    if sys.stderr.isatty():
        options |= {"delay": 1}
    else:
        options |= {"file": _LineWriter(), "delay": 10, "mininterval": 10, "maxinterval": 60}
    return tqdm(items, description, unit=f" {unit}", leave=False, **options)


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format a Markdown table, with the first column aligned left and the others right."""
    from tabulate import tabulate

    alignments = ["left", *["right"] * (len(header) - 1)] if rows else None
    return tabulate(rows, header, "pipe", colalign=alignments, disable_numparse=True)


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
