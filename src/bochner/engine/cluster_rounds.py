"""Rounds on a Dask cluster. The state stays on the workers, and task k of every round runs on the same worker."""

import random
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from itertools import cycle, islice
from typing import Any

from bochner.context import get_context
from bochner.engine.executors import TaskArguments
from bochner.engine.rounds import RoundProgram
from bochner.engine.task_graph import reduce_tree, run_step
from bochner.engine.thread_team import count_team_threads
from bochner.engine.versions import check_versions

_MAX_MERGE_INPUTS = 8
_WORKER_CHECK_SECONDS = 1
_QUEUED_ROUNDS = 2  # submitted while an earlier one runs, which hides the driver's latency


def _run_task(program: RoundProgram[Any, Any], *arguments: Any) -> Any:
    return run_step(program.run_task, *arguments)


def _merge_results(program: RoundProgram[Any, Any], *results: Any) -> Any:
    return reduce_tree(results.__getitem__, program.merge_results, 0, len(results))


def _finish_round(program: RoundProgram[Any, Any], state: Any, *results: Any) -> Any:
    return run_step(program.finish_round, state, _merge_results(program, *results))


class ClusterRoundRunner[State]:
    def __init__(self, program: RoundProgram[State, Any], cluster: Any, worker_offset: int | None = None) -> None:
        """Task 0 runs on the worker with index `worker_offset`. A random one spreads concurrent fits."""
        self._cluster, (self._program,) = cluster, cluster.scatter_items([program])
        self._worker_offset = random.SystemRandom().randrange(1 << 16) if worker_offset is None else worker_offset

    def run_rounds(self, state: State, rounds: Iterable[TaskArguments]) -> State:
        """Only the first and the last state pass through the driver. If Dask loses all copies of one, it restarts."""
        (start,), remaining, drawn = self._cluster.scatter_items([state]), iter(rounds), list[TaskArguments]()

        def iter_from_start() -> Iterator[TaskArguments]:
            yield from drawn
            for tasks in remaining:
                drawn.append(tasks)
                yield tasks

        def run_attempt() -> State:
            get_context().raise_if_cancelled()
            thread_counts = self._cluster.get_thread_counts()
            # The previous state is on every worker that ran a task, so holding it bounds what Dask must recompute.
            states = deque([self._cluster.resolve_argument(start)], maxlen=_QUEUED_ROUNDS + 2)
            for tasks in iter_from_start():
                states.append(self._submit_round(states[-1], tasks, thread_counts))
                if len(states) > _QUEUED_ROUNDS:
                    self._wait_for_round(states[-_QUEUED_ROUNDS], thread_counts)
            self._wait_for_round(states[-1], thread_counts)
            return states[-1].result()

        return self._cluster.retry_on_worker_failure(run_attempt)

    def _wait_for_round(self, state: Any, workers: Iterable[str]) -> None:
        while not state.done():
            get_context().raise_if_cancelled()
            try:
                state.exception(_WORKER_CHECK_SECONDS)  # it waits without fetching the state
            except TimeoutError:
                if self._cluster.resources and not self._cluster.get_thread_counts().keys() >= set(workers):
                    raise CancelledError("A worker that tasks are restricted to has left.") from None
        if state.status in ("error", "cancelled"):
            state.result()

    def _submit(self, worker: str | None, function: Any, *arguments: Any) -> Any:
        resolved = map(self._cluster.resolve_argument, (self._program, *arguments))
        # With allow_other_workers, Dask would ignore the resources too, and the task could wait forever.
        resources = self._cluster.resources
        options = {"workers": [worker], "allow_other_workers": not resources} if worker else {}
        future = self._cluster.client.submit(function, *resolved, pure=False, resources=resources, **options)
        check_versions(self._cluster.client).track_futures([future])
        return future

    def _submit_round(self, state: Any, tasks: TaskArguments, thread_counts: dict[str, int]) -> Any:
        first = self._worker_offset % max(1, len(thread_counts))
        workers: list[Any] = list(islice(cycle(sorted(thread_counts) or [None]), first, first + len(tasks)))
        team_sizes = {w: count_team_threads(thread_counts.get(w, 1), count) for w, count in Counter(workers).items()}
        results = [
            self._submit(worker, _run_task, state, team_sizes[worker], *task)
            for worker, task in zip(workers, tasks, strict=True)
        ]

        def collect_merge_inputs(start: int, stop: int) -> list[Any]:
            """The halves are those of `reduce_tree`, so the sums equal those of any other executor."""
            if stop - start <= _MAX_MERGE_INPUTS:
                return results[start:stop]
            halves = [(start, middle := (start + stop) // 2), (middle, stop)]
            return [self._submit(workers[a], _merge_results, *collect_merge_inputs(a, b)) for a, b in halves]

        return self._submit(workers[0], _finish_round, state, *collect_merge_inputs(0, len(results)))
