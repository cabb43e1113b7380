"""The errors that commands report as a message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_LISTED_CHOICES = 20


class FibinetError(Exception):
    """An error that the user can fix. Its message gives the location, the cause and the fix."""

    exit_code = 1


class TransientError(FibinetError):
    """An error that a retry may resolve, such as an unreachable store."""

    exit_code = 75  # EX_TEMPFAIL. The flows retry a stage that exits with it.


class ResourceError(FibinetError):
    """This machine lacks a resource, such as memory or a GPU. Such a failure is never cached."""


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice closest to `value`, or else lists the choices."""
    names = sorted(choices)
    if closest := get_close_matches(value.casefold(), names, n=1):
        return f'Did you mean "{closest[0]}"?'
    ending = ", …" if len(names) > _MAX_LISTED_CHOICES else "."
    return f"Choose from: {', '.join(names[:_MAX_LISTED_CHOICES])}{ending}"
