"""The execution context: where work runs, who observes it, what can stop it, and where it is checkpointed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from bochner.engine.executors import Executor
    from bochner.files import FsPath

AdvanceCallback = Callable[..., None]  # takes the amount done, and optionally a new estimate of the total
ProgressListener = Callable[[str, float | None, str], AbstractContextManager[AdvanceCallback]]  # title, total, unit


class JobRecorder(Protocol):
    def track_progress(self, title: str, total: float | None, unit: str) -> AbstractContextManager[AdvanceCallback]: ...

    def log_message(self, text: str) -> None: ...


@dataclass(frozen=True)
class ExecutionContext:
    """The only ambient state. `fit`, `ingest` and a job's driver set it once, for everything that they call."""

    executor: "Executor | None" = None  # None until an entry point has resolved it
    listener: ProgressListener | None = None
    status_listener: Callable[[str], None] | None = None  # gets the latest figures of the current stage
    recorder: JobRecorder | None = None
    cancellation_checks: tuple[Callable[[], None], ...] = ()  # each raises to stop the work
    commit_hooks: tuple[Callable[[str], None], ...] = ()  # each gets a path before it is published, and may raise
    checkpoint_directory: "FsPath | None" = None  # for the results of long reductions

    def raise_if_cancelled(self) -> None:
        for check in self.cancellation_checks:
            check()


_DEFAULT_CONTEXT = ExecutionContext()
_current_context = ContextVar("bochner", default=_DEFAULT_CONTEXT)


def get_context() -> ExecutionContext:
    return _current_context.get()


@contextmanager
def use_context(**changes: Any) -> Iterator[None]:
    """Replace fields of the calling thread's context inside the block."""
    token = _current_context.set(replace(get_context(), **changes))
    try:
        yield
    finally:
        _current_context.reset(token)


def register_cancellation_check(check: Callable[[], None]) -> AbstractContextManager[None]:
    return use_context(cancellation_checks=(*get_context().cancellation_checks, check))
