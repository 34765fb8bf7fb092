"""Where block functions run. Results never depend on the choice: merges follow one fixed tree."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, cached_property, partial
from math import ceil
from queue import SimpleQueue
from typing import Any

from bochner.engine.resources import get_memory_limit, get_thread_count, use_single_threaded_blas
from bochner.engine.sizes import estimate_bytes
from bochner.engine.task_graph import Call, build_dask_graph, build_merge_call, reduce_tree, run_step

THREAD_NAME_PREFIX = "bochner"
DoneCallback = Callable[[int], None]
TaskArguments = Sequence[Sequence[Any]]
_MIN_UTILIZATION = 0.85
_MAX_BUFFERED_BYTES = 64 << 20  # of the results that `map` holds while an earlier task is running
_MAX_BUFFERED_RESULTS_PER_THREAD = 32


def discard_value(_: Any) -> None:
    pass


class Executor:
    """Runs everything inline. Subclasses run the same steps elsewhere."""

    is_remote = False  # whether tasks may run on another machine
    min_task_flops = 1.0  # tasks much shorter than this are worth joining
    resources: dict[str, int] | None = None  # the Dask resources that each task takes

    def map[T](self, step: Callable[[Any], T], items: Iterable[Any]) -> Generator[T, None, None]:
        """Yield `step(item)` in order, drawing a bounded number of items ahead of the consumer."""
        return (run_step(step, item) for item in items)

    def run_for_each(self, step: Callable[[Any], None], items: Sequence[Any]) -> None:
        """Run `step` on every item, for what it writes."""
        with use_single_threaded_blas():
            deque(self.map(step, items) if len(items) > 1 else map(step, items), maxlen=0)

    def reduce[T](
        self,
        step: Callable[..., T],
        merge: Callable[[T, T], T],
        tasks: TaskArguments,
        done: DoneCallback = discard_value,
    ) -> T:
        """Merge `step(*task)` over all tasks in a binary tree, calling `done(index)` after each step.

        A task's arguments may be Dask `Delayed` objects, or what `scatter_items` returned. A lost result is recovered
        by running its task again, so neither function may change its arguments.
        """

        def run_leaf(index: int) -> T:
            result = run_step(step, *tasks[index])
            done(index)
            return result

        return reduce_tree(run_leaf, merge, 0, len(tasks))

    def run_calls(self, calls: Sequence[Call]) -> list[Any]:
        """The result of each of `calls`. A call that several depend on runs once, unless its result is lost."""
        from dask.local import get_sync

        graph, keys = build_dask_graph(calls)
        return list(get_sync(graph, [keys[call] for call in calls]))

    def scatter_large_items(self, items: list[Any]) -> list[Any]:
        """`scatter_items`, unless they are small enough to travel with each task, which can then run anywhere."""
        return items

    def scatter_items(self, items: list[Any]) -> list[Any]:
        """Send in-memory items to where the tasks run, once, for use in many reductions."""
        return items

    def run_on_all_workers[T](self, check: Callable[[], T]) -> dict[str, T]:
        """Call `check` once in each process that runs tasks. The keys name the processes."""
        return {"this process": check()}

    def get_total_threads(self) -> int:
        """How many tasks run at once."""
        return 1

    def count_balanced_tasks(self, job_count: int = 1) -> int:
        """The smallest power of two of equal tasks for each of `job_count` jobs that leaves few threads idle."""
        thread_count, task_count = self.get_total_threads(), 1
        while (waves := job_count * task_count / thread_count) < _MIN_UTILIZATION * ceil(waves):
            task_count *= 2
        return task_count

    @cached_property
    def cache_bytes(self) -> int:
        """How much a process that runs tasks may keep for later ones."""
        return 160 << 20

    def restrict_to_gpu_workers(self) -> "Executor | None":
        """The executor for a device's tasks on a cluster. None without a cluster."""
        return None

    def get_worker_resources(self) -> tuple[int, int]:
        """The bytes that one process may use, and the threads that share them."""
        return get_memory_limit(), get_thread_count()


class ParallelExecutor(Executor):
    _batching_seconds = 0.0  # how long `map` draws items before it starts them together

    def _start[T](self, step: Callable[[Any], T], items: list[Any]) -> list[Any]:
        """For each item, an object with the `result` and `add_done_callback` methods of a future."""
        raise NotImplementedError

    def _prefetch_results(self, finished: list[Any]) -> None:
        """Prepare the `result` of several finished calls at once."""

    def _cancel_and_wait(self, started: list[Any]) -> None:
        """Return once none of the calls can still write anything."""
        raise NotImplementedError

    def _get_prefetch_count(self) -> int:
        return self.get_total_threads() + 1

    def map[T](self, step: Callable[[Any], T], items: Iterable[Any]) -> Generator[T, None, None]:
        """Tasks keep starting while the earliest is unfinished, until the results behind it fill a buffer."""
        remaining, finished = enumerate(items), SimpleQueue[int]()
        running: dict[int, Any] = {}
        results: dict[int, tuple[T, int]] = {}  # each with its size in bytes
        errors: dict[int, Exception] = {}
        next_index = buffered_bytes = 0

        def can_start_task(drawn_count: int) -> bool:
            max_results = _MAX_BUFFERED_RESULTS_PER_THREAD * self.get_total_threads()
            is_buffer_full = buffered_bytes > _MAX_BUFFERED_BYTES or len(results) > max_results
            return len(running) + drawn_count <= self._get_prefetch_count() and not (is_buffer_full or errors)

        def start_batch() -> bool:
            batch, deadline = dict[int, Any](), time.monotonic() + self._batching_seconds
            while can_start_task(len(batch)) and (entry := next(remaining, None)):
                batch[entry[0]] = entry[1]
                if time.monotonic() >= deadline:
                    break
            running.update(zip(batch, self._start(step, list(batch.values())) if batch else [], strict=True))
            for index in batch:
                running[index].add_done_callback(partial(report_finished, index))
            return bool(batch)

        def report_finished(index: int, _: Any) -> None:
            finished.put(index)

        try:
            while True:
                while next_index in results:
                    buffered_bytes -= results[next_index][1]
                    yield results.pop(next_index)[0]
                    next_index += 1
                if next_index in errors:  # the earliest item's error, whichever task failed first
                    raise errors[next_index]
                while start_batch():
                    pass
                if not running:
                    return
                indices = [finished.get() for _ in range(max(1, finished.qsize()))]
                self._prefetch_results([running[index] for index in indices])
                for index in indices:
                    try:
                        result = running[index].result()
                    except Exception as error:
                        errors[index] = error
                    else:
                        results[index] = result, 0 if index == next_index else estimate_bytes(result)
                        buffered_bytes += results[index][1]
                        del result
                    del running[index]
        finally:
            self._cancel_and_wait(list(running.values()))


@cache
def _get_thread_pool(threads: int, process: int) -> ThreadPoolExecutor:
    """One pool per process: a forked child does not inherit its parent's threads."""
    return ThreadPoolExecutor(threads, thread_name_prefix=THREAD_NAME_PREFIX)


class ThreadExecutor(ParallelExecutor):
    """Dask's threaded scheduler on all the cores allowed."""

    def __init__(self) -> None:
        self._thread_count = get_thread_count()
        self._pool = _get_thread_pool(self._thread_count, os.getpid())

    def get_total_threads(self) -> int:
        return self._thread_count

    def _start[T](self, step: Callable[[Any], T], items: list[Any]) -> list[Any]:
        return [self._pool.submit(run_step, step, item) for item in items]

    def _cancel_and_wait(self, started: list[Any]) -> None:
        wait([future for future in started if not future.cancel()])

    def reduce[T](
        self,
        step: Callable[..., T],
        merge: Callable[[T, T], T],
        tasks: TaskArguments,
        done: DoneCallback = discard_value,
    ) -> T:
        def run_leaf(index: int, *arguments: Any) -> T:
            result = step(*arguments)
            done(index)
            return result

        leaves = [Call(run_leaf, index, *task) for index, task in enumerate(tasks)]
        result: T = self.run_calls([build_merge_call(merge, leaves)])[0]
        return result

    def run_calls(self, calls: Sequence[Call]) -> list[Any]:
        from dask import threaded

        graph, keys = build_dask_graph(calls)
        with use_single_threaded_blas():
            return list(threaded.get(graph, [keys[call] for call in calls], pool=self._pool))


def get_local_executor() -> Executor:
    """Threads. Inside someone else's task (a dask-ml search, say) the cores are taken, so work stays inline."""
    distributed = sys.modules.get("distributed")
    in_task = distributed and getattr(distributed.worker.thread_state, "key", None) is not None
    return Executor() if in_task or threading.current_thread().name.startswith(THREAD_NAME_PREFIX) else ThreadExecutor()
