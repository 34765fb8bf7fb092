"""Reductions on a device. On a cluster, task k of each runs on the same GPU, which may still hold its rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bochner.engine.executors import DoneCallback, Executor, TaskArguments, discard_value, get_local_executor
from bochner.engine.rounds import Reduction


class DeviceExecutor(Executor):
    """The first argument of a step is the number of host threads that it may use."""

    def __init__(self, executor: Executor, can_pin: bool = True) -> None:
        """Tasks whose arguments are Dask `Delayed` objects cannot be pinned."""
        self._executor, self._can_pin = executor, can_pin

    def get_total_threads(self) -> int:
        return self._executor.get_total_threads()

    def reduce[T](
        self,
        step: Callable[..., T],
        merge: Callable[[T, T], T],
        tasks: TaskArguments,
        done: DoneCallback = discard_value,
    ) -> T:
        if not (self._executor.is_remote and self._can_pin):
            thread_count = 1 if self._executor.is_remote else get_local_executor().get_total_threads()
            return self._executor.reduce(partial(step, thread_count), merge, tasks, done)
        from bochner.engine.cluster_rounds import ClusterRoundRunner

        result = ClusterRoundRunner[Any](Reduction(step, merge), self._executor, worker_offset=0).run_rounds(
            (), [tasks]
        )
        for index in range(len(tasks)):
            done(index)
        return result
