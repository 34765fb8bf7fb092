"""Fork-join parallelism inside tasks, for jobs of a few milliseconds."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import Context, copy_context
from functools import cache
from queue import SimpleQueue
from typing import Any

from bochner.engine.executors import THREAD_NAME_PREFIX
from bochner.engine.resources import limit_thread_blas


class ThreadTeam:
    """A job costs one queue operation, where a future would hold the GIL several times as long.

    Jobs see the caller's context variables, such as NumPy's error state, and must not use the team themselves.
    """

    def __init__(self, thread_count: int = 1) -> None:
        self.thread_count = thread_count
        self._jobs: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        for index in range(thread_count if thread_count > 1 else 0):
            threading.Thread(target=self._serve_jobs, name=f"{THREAD_NAME_PREFIX}-team-{index}", daemon=True).start()

    def _serve_jobs(self) -> None:
        with limit_thread_blas(1):
            while True:
                _JobGroup.run_job(*self._jobs.get())

    def start_map[T](self, function: Callable[[Any], T], items: Sequence[Any]) -> Callable[[], list[T]]:
        """Return the function that waits for the results. With one thread, that function computes them."""
        if self.thread_count == 1:
            return lambda: [function(item) for item in items]
        group = _JobGroup(function, len(items))
        for index, item in enumerate(items):
            self._jobs.put((group, copy_context(), index, item))
        return group.collect_results

    def iter_results[T](self, function: Callable[[Any], T], items: Iterable[Any], prefetch_count: int) -> Iterator[T]:
        """Yield the results in order, while the team computes up to `prefetch_count` later ones."""
        pending: deque[Callable[[], list[T]]] = deque()
        for item in items:
            pending.append(self.start_map(function, [item]))
            if len(pending) > min(prefetch_count, self.thread_count):
                yield pending.popleft()().pop()
        while pending:
            yield pending.popleft()().pop()

    def map[T](self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """The caller computes the first item itself."""
        if self.thread_count == 1 or len(items) <= 1:
            return [function(item) for item in items]
        collect_results = self.start_map(function, items[1:])
        return [function(items[0]), *collect_results()]


class _JobGroup[T]:
    """Only the last job to finish wakes the waiting thread."""

    def __init__(self, function: Callable[[Any], T], job_count: int) -> None:
        self._function, self._job_count = function, job_count
        self._outcomes: list[tuple[int, Any, BaseException | None]] = []
        self._finished: SimpleQueue[None] = SimpleQueue()

    def run_job(self, context: Context, index: int, item: Any) -> None:
        try:
            self._outcomes.append((index, context.run(self._function, item), None))
        except BaseException as error:
            self._outcomes.append((index, None, error))
        if len(self._outcomes) == self._job_count:
            self._finished.put(None)

    def collect_results(self) -> list[T]:
        if self._job_count:
            self._finished.get()
        outcomes, self._outcomes = sorted(self._outcomes), []
        for *_, error in outcomes:
            if error:
                raise error
        return [result for _, result, _ in outcomes]


_creation_lock = threading.Lock()


@cache
def _create_team(thread_count: int, process_id: int) -> ThreadTeam:
    return ThreadTeam(thread_count)


def get_thread_team(thread_count: int) -> ThreadTeam:
    """The concurrent tasks of a process share it, so one can use the threads that another's serial part leaves idle."""
    with _creation_lock:
        return _create_team(thread_count, os.getpid())


def count_team_threads(thread_count: int, task_count: int) -> int:
    """A process whose tasks already occupy its threads gains nothing from a team."""
    return thread_count if thread_count > task_count else 1
