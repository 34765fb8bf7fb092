"""The executor on a Dask cluster whose workers may die, join or fall behind."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import cloudpickle
from dask.highlevelgraph import HighLevelGraph
from distributed import KilledWorker, as_completed
from distributed.comm import CommClosedError

from bochner.engine.executors import DoneCallback, Executor, ParallelExecutor, TaskArguments, discard_value
from bochner.engine.resources import get_memory_limit
from bochner.engine.task_graph import Call, build_dask_graph, build_merge_call, run_step
from bochner.engine.versions import check_versions
from bochner.errors import BochnerError, InterruptedJobError

MAX_WORKER_FAILURES = 40  # under one piece of work; Dask alone gives up at the fourth
_MAX_INLINE_BYTES = 6 << 20  # anything larger goes to a worker directly, not inside the graph
_MAX_TOTAL_INLINE_BYTES = 64 << 20  # the scheduler sends an inline step anew with each task
_RESPONSE_TIMEOUT_SECONDS = 120


@dataclass(eq=False)
class _ScatteredValue:
    """A value that lives on the workers, and is sent again if they lose it."""

    value: Any
    future: Any = None


def _scatter_missing_values(client: Any, values: Iterable[Any]) -> None:
    """One call for all values, which Dask then distributes among the workers."""
    scattered = dict.fromkeys(value for value in values if isinstance(value, _ScatteredValue))
    if missing := [value for value in scattered if value.future is None or value.future.status != "finished"]:
        try:
            futures = client.scatter([value.value for value in missing], hash=False)
        except OSError as error:  # the receiver died, or there is none for now
            raise CommClosedError(str(error)) from error
        for value, future in zip(missing, futures, strict=True):
            value.future = future


def _measure_pickled_size(value: Any) -> int:
    buffers: list[Any] = []
    return len(cloudpickle.dumps(value, 5, buffers.append)) + sum(buffer.raw().nbytes for buffer in buffers)


def _scatter_if_large(value: Any, copies: int, max_total_bytes: int = _MAX_TOTAL_INLINE_BYTES) -> Any:
    return (
        _ScatteredValue(value)
        if _measure_pickled_size(value) > min(_MAX_INLINE_BYTES, max_total_bytes / copies)
        else value
    )


@dataclass
class _RetryingFuture:
    cluster: "ClusterExecutor"
    call: Any
    future: Any
    prefetched: list[Any] = field(default_factory=list)  # the result, if it is here already

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self.future.add_done_callback(callback)

    def result(self) -> Any:
        if self.prefetched:
            return self.prefetched.pop()
        earlier = [self.future]
        return self.cluster.retry_on_worker_failure(
            lambda: (earlier or self.cluster.submit_calls([self.call])).pop().result()
        )


async def _run_in_thread[T](function: Callable[[], T]) -> tuple[T | None, Exception | None]:
    """A worker's event loop must stay free, and its log clear of users' mistakes."""
    try:
        return await asyncio.to_thread(function), None
    except Exception as error:
        return None, error


class ClusterExecutor(ParallelExecutor):
    """The workers of a `distributed` client."""

    is_remote = True
    min_task_flops = 2e11
    _batching_seconds = 0.005  # a message to the scheduler costs more than drawing a small item

    def __init__(self, client: Any, resources: dict[str, int] | None = None) -> None:
        self.client, self.resources, self._thread_count_cache = client, resources, (-1e9, 1)

    def restrict_to_gpu_workers(self) -> "ClusterExecutor":
        """Those with the resource `GPU`, one task at a time on each. If none declares it, all workers."""
        restricted = ClusterExecutor(self.client, {"GPU": 1})
        return restricted if restricted.get_thread_counts() else self

    def get_thread_counts(self) -> dict[str, int]:
        """By address, of the workers that have `resources`."""
        if not self.resources:
            return self.retry_on_worker_failure(self.client.nthreads)
        workers = self.retry_on_worker_failure(partial(self.client.scheduler_info, n_workers=-1))["workers"]
        return {
            address: worker["nthreads"]
            for address, worker in workers.items()
            if all(worker["resources"].get(name, 0) >= amount for name, amount in self.resources.items())
        }

    def get_total_threads(self) -> int:
        if time.monotonic() - self._thread_count_cache[0] > 2:
            self._thread_count_cache = (time.monotonic(), max(1, sum(self.get_thread_counts().values())))
        return self._thread_count_cache[1]

    def get_worker_resources(self) -> tuple[int, int]:
        workers = self.client.scheduler_info(n_workers=-1)["workers"].values()
        sizes = [(worker["memory_limit"], worker["nthreads"]) for worker in workers if worker["memory_limit"]]
        memory, threads = min(sizes, default=(get_memory_limit(), 1))
        return int(memory), threads

    @cached_property
    def cache_bytes(self) -> int:
        return min(Executor().cache_bytes, self.retry_on_worker_failure(self.get_worker_resources)[0] // 16)

    def resolve_argument(self, argument: Any) -> Any:
        _scatter_missing_values(self.client, [argument])
        return argument.future if isinstance(argument, _ScatteredValue) else argument

    def retry_on_worker_failure[T](self, attempt: Callable[[], T]) -> T:
        failure_count = 0
        while True:
            try:
                check_versions(self.client)
                return attempt()
            except Exception as error:
                if self.client.status != "running":
                    raise InterruptedJobError("The connection to the Dask scheduler was lost.") from error
                if not isinstance(error, KilledWorker | CancelledError | CommClosedError):
                    raise
                failure_count += error.allowed_failures + 1 if isinstance(error, KilledWorker) else 1
                if failure_count > MAX_WORKER_FAILURES:
                    raise BochnerError(
                        f"Workers died {failure_count} times under the same work. Look in their logs; "
                        "if they ran out of memory, raise their --memory-limit or give each fewer threads."
                    ) from error
                time.sleep(0.1)

    def _get_prefetch_count(self) -> int:
        return 2 * self.get_total_threads() + 1

    def submit_calls(self, calls: list[Any]) -> list[Any]:
        arguments = [self.resolve_argument(call) for call in calls]
        futures: list[Any] = self.client.map(run_step, arguments, pure=False, resources=self.resources)
        check_versions(self.client).track_futures(futures)
        return futures

    def _start[T](self, step: Callable[[Any], T], items: list[Any]) -> list[_RetryingFuture]:
        calls: list[Any] = [partial(step, item) for item in items]
        if _measure_pickled_size(calls) > _MAX_INLINE_BYTES:
            calls = [_scatter_if_large(call, len(calls), _MAX_INLINE_BYTES) for call in calls]
        futures = self.retry_on_worker_failure(partial(self.submit_calls, calls))
        return [_RetryingFuture(self, call, future) for call, future in zip(calls, futures, strict=True)]

    def _prefetch_results(self, finished: list[_RetryingFuture]) -> None:
        if len(finished) > 1:
            with suppress(Exception):  # `result` then retries each call, or raises its error
                for call, value in zip(finished, self.client.gather([call.future for call in finished]), strict=True):
                    call.prefetched.append(value)

    def _cancel_and_wait(self, started: list[Any]) -> None:
        for call in started:  # cancelling would not stop a task that has begun
            with suppress(Exception):
                call.future.exception()

    def reduce[T](
        self,
        step: Callable[..., T],
        merge: Callable[[T, T], T],
        tasks: TaskArguments,
        done: DoneCallback = discard_value,
    ) -> T:
        shared_step = _scatter_if_large(step, len(tasks))
        leaves = [Call(shared_step, *task) for task in tasks]
        root, unreported = build_merge_call(merge, leaves), {leaf: index for index, leaf in enumerate(leaves)}
        # The futures of the largest finished subtrees, which a retry reuses, and of everything unfinished.
        futures: dict[Call, Any] = {}

        def resolve_value(value: Any) -> Any:
            return futures.get(value, value) if isinstance(value, Call) else self.resolve_argument(value)

        def run_reduction() -> T:
            for call in [call for call, future in futures.items() if future.status != "finished"]:
                del futures[call]
            _scatter_missing_values(self.client, (argument for task in tasks for argument in task))
            graph, keys = build_dask_graph([root], resolve_value)
            futures.update(zip(keys, self._submit_graph(graph, list(keys.values())), strict=True))
            calls = {key: call for call, key in keys.items()}
            for future in as_completed([futures[call] for call in keys], loop=self.client.loop):
                if future.status in ("error", "cancelled"):
                    future.result()
                if (call := calls[future.key]) in unreported:
                    done(unreported.pop(call))
                for argument in call.arguments:
                    if isinstance(argument, Call):
                        futures.pop(argument, None)  # the workers free a result when its last future is deleted
            result: T = futures[root].result()
            for index in unreported.values():  # they finished during a failure
                done(index)
            return result

        try:
            return self.retry_on_worker_failure(run_reduction)
        finally:
            futures.clear()

    def _submit_graph(self, graph: dict[Any, Any], keys: list[Any]) -> list[Any]:
        # Dask would hash every task of a plain dict, with its model, which takes longer than sending them.
        layered = HighLevelGraph({"bochner": graph}, {"bochner": set()}).cull(set(keys))
        futures: list[Any] = self.client.get(layered, keys, sync=False, resources=self.resources) if keys else []
        check_versions(self.client).track_futures(futures)
        return futures

    def run_calls(self, calls: Sequence[Call]) -> list[Any]:
        def run_graph() -> list[Any]:
            graph, keys = build_dask_graph(calls, self.resolve_argument)
            return list(self.client.gather(self._submit_graph(graph, [keys[call] for call in calls])))

        return self.retry_on_worker_failure(run_graph)

    def scatter_large_items(self, items: list[Any]) -> list[Any]:
        if _measure_pickled_size(items) <= _MAX_INLINE_BYTES:
            return items
        scattered = self.scatter_items(items)
        self.retry_on_worker_failure(partial(_scatter_missing_values, self.client, scattered))
        return scattered

    def scatter_items(self, items: list[Any]) -> list[Any]:
        return [item if isinstance(item, _ScatteredValue) else _ScatteredValue(item) for item in items]

    def run_on_all_workers[T](self, check: Callable[[], T], workers: list[str] | None = None) -> dict[str, T]:
        """Workers that die meanwhile are left out."""
        workers = list(self.get_thread_counts()) if workers is None and self.resources else workers
        ask = partial(self.client.run, workers=workers, on_error="ignore", callback_timeout=_RESPONSE_TIMEOUT_SECONDS)
        try:
            answers = self.retry_on_worker_failure(lambda: ask(_run_in_thread, check))
        except TimeoutError as error:
            raise InterruptedJobError(
                f"A worker did not answer in {_RESPONSE_TIMEOUT_SECONDS} seconds. Restart it."
            ) from error
        for _, failure in answers.values():
            if failure:
                raise failure
        return {worker: answer for worker, (answer, _) in answers.items()}

    def run_on_any_worker[T](self, function: Callable[[], T]) -> T:
        """Call `function` on one worker at once, however busy its threads are."""
        for worker in self.client.nthreads():
            for answer in self.run_on_all_workers(function, [worker]).values():
                return answer
        raise BochnerError(
            "No worker answers. Start one with `dask worker`, or name the run directory with `runs=...`."
        )
