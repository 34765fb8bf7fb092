"""The `bochner` command. Each subcommand imports what it needs, so that help and errors come at once."""

import signal
import sys

from bochner import process
from bochner.cli import inspection, jobs, models, stores  # noqa: F401  importing adds their commands
from bochner.cli.app import app
from bochner.cli.diagnostics import configure_diagnostics, format_usage_error, print_error
from bochner.engine.resources import tune_allocator
from bochner.engine.startup import freeze_imported_objects
from bochner.errors import BochnerError


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # the process is ours
        process.is_command = True
        tune_allocator()
        freeze_imported_objects()
        configure_diagnostics()
    # Being told to stop is handled like Ctrl-C: scratch files go, and a network saves its checkpoint.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        app(arguments, error_formatter=format_usage_error)
    except (BochnerError, OSError, MemoryError) as error:
        print_error(str(error) or "Out of memory.")
        sys.exit(1)
