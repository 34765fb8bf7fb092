"""Reports progress to the context's listener and recorder. Each report is also a cancellation point."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bochner.context import AdvanceCallback, get_context


def log_message(text: str) -> None:
    """Add a line to the log of the running job, if there is one."""
    if recorder := get_context().recorder:
        recorder.log_message(text)


def show_status(text: str) -> None:
    """Show `text` beside the current progress bar, if there is one."""
    if (context := get_context()).listener and context.status_listener:
        context.status_listener(text)


@contextmanager
def track_progress(title: str | None, total: float | None, unit: str = "rows") -> Iterator[AdvanceCallback]:
    """Begin a stage of work, and yield the function that advances it. Untitled stages are silent."""
    context = get_context()
    listeners = [context.listener, context.recorder.track_progress if context.recorder else None]
    context.raise_if_cancelled()
    with ExitStack() as stack:
        steps = [stack.enter_context(listener(title, total, unit)) for listener in listeners if listener and title]

        def advance(amount: float, total: float | None = None) -> None:
            for step in steps:
                step(amount, total)
            context.raise_if_cancelled()

        yield advance
