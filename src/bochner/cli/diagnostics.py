"""Errors, warnings and notices on standard error, without credentials and without tracebacks."""

import logging
import os
import sys
import traceback
import warnings
from types import TracebackType
from typing import Any

from cyclopts import CycloptsError, CycloptsPanel

from bochner.cli.display import format_message

TRACEBACK_VARIABLE = "BOCHNER_TRACEBACK"


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return format_message(super().format(record))


def print_error(message: str) -> None:
    print(f"Error: {format_message(message)}", file=sys.stderr)


def format_usage_error(error: CycloptsError) -> Any:
    return CycloptsPanel(format_message(error))


def _print_uncaught(cls: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
    """Every storage library has exception classes of its own for a wrong password, host or bucket."""
    if os.environ.get(TRACEBACK_VARIABLE):
        print(format_message("".join(traceback.format_exception(error))), file=sys.stderr, end="")
    elif not isinstance(error, KeyboardInterrupt):
        print_error(f"{cls.__name__}: {error}\nSet {TRACEBACK_VARIABLE}=1 to print the traceback.")


def configure_diagnostics() -> None:
    """Set up the standard streams, logging and warnings of a process that runs one command."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.excepthook = _print_uncaught
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {format_message(message)}\n"
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter())
    logging.lastResort.setFormatter(handler.formatter)  # type: ignore[union-attr]
    logger = logging.getLogger("bochner")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
