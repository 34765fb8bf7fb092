"""Iterative algorithms as rounds: tasks read a state, and their merged result gives the next state."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from bochner.engine.executors import Executor, TaskArguments, get_local_executor
from bochner.engine.thread_team import count_team_threads


class RoundProgram[State, Result](Protocol):
    """What is the same in all rounds. No method may change its arguments."""

    def run_task(self, state: State, thread_count: int, /, *arguments: Any) -> Result:
        """The task may use the team of `thread_count` threads, on which its result must not depend."""

    def merge_results(self, left: Result, right: Result, /) -> Result: ...

    def finish_round(self, state: State, result: Result, /) -> State: ...


@dataclass(frozen=True)
class Reduction[Result]:
    """A `RoundProgram` whose state is only the last round's result. `step` takes the thread count first."""

    step: Callable[..., Result]
    merge: Callable[[Result, Result], Result]

    def run_task(self, _: Any, thread_count: int, /, *arguments: Any) -> Result:
        return self.step(thread_count, *arguments)

    def merge_results(self, left: Result, right: Result, /) -> Result:
        return self.merge(left, right)

    def finish_round(self, _: Any, result: Result, /) -> Result:
        return result


class RoundRunner[State](Protocol):
    def run_rounds(self, state: State, rounds: Iterable[TaskArguments]) -> State: ...


class LocalRoundRunner[State]:
    """Runs rounds in this process, whose `thread_count` threads the concurrent tasks share."""

    def __init__(self, program: RoundProgram[State, Any], executor: Executor, thread_count: int) -> None:
        self._program, self._executor, self._thread_count = program, executor, thread_count

    def run_rounds(self, state: State, rounds: Iterable[TaskArguments]) -> State:
        for tasks in rounds:
            concurrent_count = min(len(tasks), self._executor.get_total_threads())
            step = partial(self._program.run_task, state, count_team_threads(self._thread_count, concurrent_count))
            result = (
                self._executor.reduce(step, self._program.merge_results, tasks) if len(tasks) > 1 else step(*tasks[0])
            )
            state = self._program.finish_round(state, result)
        return state


def create_round_runner[State](
    program: RoundProgram[State, Any], executor: Executor, thread_count: int | None = None
) -> RoundRunner[State]:
    """Without a cluster, the tasks share `thread_count` threads, by default those of this process."""
    if executor.is_remote:
        from bochner.engine.cluster_rounds import ClusterRoundRunner

        return ClusterRoundRunner(program, executor)
    return LocalRoundRunner(program, executor, thread_count or get_local_executor().get_total_threads())
