"""Groups files by the pattern of their names."""

import re


def get_file_family(name: str) -> str:
    """Return `name` without its dates and sequence numbers, which similar files have in common."""
    return re.sub(r"[0-9a-f-]*\d[0-9a-f-]*", "", name)
