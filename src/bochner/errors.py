"""Errors that a user can correct. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable

from bochner.redaction import redact_credentials


class BochnerError(ValueError):
    """The input or a setting is wrong. URLs in the message lose their credentials."""

    def __init__(self, message: str = "", *details: object) -> None:
        super().__init__(redact_credentials(message), *details)


class DamagedError(BochnerError):
    """A store, model or checkpoint is not as it was written."""


class DivergedError(BochnerError):
    """Training could not be kept finite."""


class InterruptedJobError(BochnerError):
    """Work stopped through no fault of its own, and can be resumed."""


class CancelledJobError(InterruptedJobError):
    """Someone cancelled the job."""


class SupersededError(BochnerError):
    """A later driver has taken over the job, so this one may write nothing more."""


def format_names(names: Iterable[object], most: int = 8) -> str:
    """Quote the first few names for a message."""
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if len(quoted) > most else "")


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence offering the closest known name, or else the choices."""
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {format_names(known)}."
