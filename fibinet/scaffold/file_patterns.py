"""Finds a glob for some files that also matches the files that will follow them."""

import calendar
import glob
import re
from collections.abc import Collection, Iterator, Sequence
from os.path import commonprefix
from pathlib import PurePosixPath

from fibinet.config.schema import matches_glob

_CALENDAR_WORDS = "|".join(
    filter(
        None, [*calendar.month_name, *calendar.month_abbr, *calendar.day_name, *calendar.day_abbr]
    )
)
_VARIABLE_PART = re.compile(
    rf"(?<![a-z])(?:[a-f]+\d|(?:{_CALENDAR_WORDS})(?![a-z]))|\d|(?<==)|[\[*?]", re.IGNORECASE
)
"""The start of a number, a hexadecimal id, a date, a partition's value, or a wildcard."""


def find_pattern(names: Sequence[str], other_names: Collection[str]) -> str | None:
    """Return the widest glob that matches all `names`, and none of `other_names`."""
    for pattern in dict.fromkeys(_list_patterns(names)):
        if all(matches_glob(name, pattern) for name in names) and not any(
            matches_glob(name, pattern) for name in other_names
        ):
            return pattern
    return None


def _list_patterns(names: Sequence[str]) -> Iterator[str]:
    """Yield globs from the widest to the narrowest. Each allows for a later compression."""
    paths = [PurePosixPath(re.sub(r"\.(gz|zst)$", "", name)) for name in names]
    prefixes = [_find_prefix(names), _find_prefix([path.name for path in paths])]
    first_words = [
        prefix[: word.end()] for prefix in prefixes for word in re.finditer(r"[^\W_]+/?", prefix)
    ]
    for prefix in filter(None, [*first_words, *prefixes]):
        yield f"{prefix}*"
        yield f"{prefix}*{glob.escape(paths[0].suffix)}*"
    yield f"*{glob.escape(paths[0].suffix)}*"
    suffix = commonprefix([str(path)[::-1] for path in paths])[::-1]
    suffix = re.sub(r"^[^\W_]+", "", _VARIABLE_PART.split(suffix)[-1])
    yield f"{prefixes[0]}*{glob.escape(suffix)}*"
    yield f"{prefixes[0]}[0-9]*"
    if len(names) == 1:
        yield glob.escape(names[0])


def _find_prefix(names: Sequence[str]) -> str:
    """Return the whole words with which all `names` start, up to the first part that will vary."""
    prefix = commonprefix(names)
    if any(name[len(prefix) :][:1].isalpha() for name in names):
        prefix = re.sub(r"[^\W_]+$", "", prefix)
    match = _VARIABLE_PART.search(prefix)
    return prefix[: match.start()] if match else prefix
