"""Runs the stages of an ingestion, and checkpoints the result of every task in the scratch directory.

The driver is deterministic, so a resumed ingestion starts the same stages in the same order. Its finished tasks return
their checkpointed results. For this to hold, only tasks may read the scratch files of other tasks.
"""

import json
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from math import ceil
from typing import Any

from bochner.engine.executors import Executor
from bochner.errors import DamagedError
from bochner.files import FsPath, open_without_truncating, run_commit_hooks
from bochner.ingestion.scratch_files import TaskOutput, compute_file_checksum, read_value

_TASK_BYTES, _MAX_TASK_BYTES = 32 << 20, 256 << 20
MIN_TASK_BYTES = 2 << 20
_TASKS_PER_THREAD = 4  # beyond this, tasks grow to _MAX_TASK_BYTES before their number does
_MERGE_FAN_IN = 8
_REMOVALS_PER_TASK = 12  # tasks whose files one task removes; fewer take less time than a round trip to a worker
SCRATCH_SPACE_REMEDY = "Pass `scratch=...` with a directory that has more space."

type Step[T] = Callable[[Any, TaskOutput], T]


class TaskRunner:
    def __init__(self, directory: FsPath, executor: Executor, is_resumed: bool) -> None:
        self.directory, self.executor, self._is_resumed = directory, executor, is_resumed
        self._stages: list[_Stage] = []
        self._removed_count = 0  # of the first stages, whose files this process has removed
        markers = [name for name in directory.list_names() if name.startswith("released-")] if is_resumed else []
        self._released_count = max((int(name.partition("-")[2]) for name in markers), default=0)
        # Tasks are sized for the threads of the first attempt, so that they keep their meaning on another cluster.
        self.thread_count: int = self.compute_once("threads", executor.get_total_threads)

    def compute_once[T](self, name: str, compute: Callable[[], T]) -> T:
        """Return `compute()`, which runs on the driver, or its result in an earlier attempt."""
        return self._add_stage(name).run_task(lambda *_: compute(), (0, None))

    def map[T](
        self, name: str, step: Step[T], items: Iterable[Any], is_inline: bool = False
    ) -> Generator[T, None, None]:
        """Yield `step(item, output)` in order. The step writes its scratch files through `output`.

        `is_inline` is for work that takes less time than a round trip to a worker.
        """
        stage = self._add_stage(name)

        def enumerate_items() -> Generator[tuple[int, Any], None, None]:
            for index, item in enumerate(items):
                stage.task_count = index + 1
                yield index, item

        return (Executor() if is_inline else self.executor).map(partial(stage.run_task, step), enumerate_items())

    def merge_files[T](self, name: str, merge: Callable[[T, T], T], files: list[FsPath]) -> T:
        """Merge the values in `files` on the workers, so that only the result reaches the driver."""
        while len(files) > _MERGE_FAN_IN:
            groups = [files[start : start + _MERGE_FAN_IN] for start in range(0, len(files), _MERGE_FAN_IN)]
            files = list(self.map(name, partial(_write_merged_value, merge), groups))
        (result,) = self.map(name, partial(_merge_values, merge), [files], is_inline=len(files) == 1)
        return result

    def broadcast(self, value: Any) -> FsPath:
        """Write a value that many tasks read, instead of sending it with each."""
        output = TaskOutput(self.directory, self._add_stage("broadcast").name)
        return output.write_value(output.get_file("value"), value)

    def remove_files(self, kept_stage_count: int = 0) -> None:
        """Remove the scratch files of all stages but the last `kept_stage_count`. Their results remain."""
        stop = len(self._stages) - kept_stage_count
        run_commit_hooks("")  # the files of a superseded driver belong to its successor
        self.directory.filesystem.pipe_file((self.directory / f"released-{stop}").path, b"")
        stages, self._removed_count = self._stages[self._removed_count : stop], stop
        per_task = _REMOVALS_PER_TASK if self.executor.is_remote else 2
        count = min(self.executor.get_total_threads(), ceil(sum(stage.task_count for stage in stages) / per_task))
        tasks = ([(stage, range(first, stage.task_count, count)) for stage in stages] for first in range(count))
        deque((self.executor if count > 1 else Executor()).map(_remove_outputs, tasks), maxlen=0)

    def require_space(self, directory: FsPath, nbytes: float, remedy: str) -> None:
        """A resumed ingestion is not checked, since an unknown part of `nbytes` is already written."""
        if not self._is_resumed:
            directory.require_space(nbytes, remedy)

    def choose_task_count(self, nbytes: float) -> int:
        """Return a number of equal tasks for streaming `nbytes`, which is a multiple of the threads if it can be."""
        share = nbytes / self.thread_count
        per_thread = max(min(_TASKS_PER_THREAD, ceil(share / _TASK_BYTES)), ceil(share / _MAX_TASK_BYTES))
        return max(1, min(self.thread_count * per_thread, int(nbytes / MIN_TASK_BYTES)))

    def group_items[T](self, items: Sequence[T], sizes: Sequence[float]) -> list[list[T]]:
        """Divide `items`, which have `sizes` in bytes, into consecutive groups for `choose_task_count` tasks."""
        total = max(1, sum(sizes))
        groups: dict[int, list[T]] = {}
        count, start = self.choose_task_count(total), 0.0
        for item, size in zip(items, sizes, strict=True):
            groups.setdefault(int((start + size / 2) * count / total), []).append(item)
            start += size
        return list(groups.values())

    def _add_stage(self, name: str) -> "_Stage":
        index = len(self._stages)
        self._stages.append(_Stage(self.directory, f"{index}-{name}", self._is_resumed, index < self._released_count))
        return self._stages[-1]


@dataclass
class _Stage:
    directory: FsPath
    name: str
    is_resumed: bool
    is_released: bool  # whether later stages no longer need its files, which may be removed
    task_count: int = 0

    def run_task[T](self, step: Step[T], task: tuple[int, Any]) -> T:
        index, item = task
        if self.is_resumed and self._is_finished(index):
            return read_value(self.get_file(index, "result"))
        output = TaskOutput(self.directory, f"{self.name}-{index}")
        try:
            result = step(item, output)
        except FileNotFoundError as error:
            if not (self.is_resumed and self.directory.path in str(error)):
                raise
            raise DamagedError(
                f"Scratch files in {self.directory.path} were lost, so this ingestion cannot be resumed. Run it again."
            ) from error
        checksums = dict(output.checksums)
        result_file = output.write_value(output.get_file("result"), result)
        summary = {"result": output.checksums[result_file.name], "files": checksums}
        with open_without_truncating(self.directory.filesystem, output.get_file("done").path) as marker:
            marker.write(json.dumps(summary).encode())
        return result

    def get_file(self, index: int, suffix: str) -> FsPath:
        return TaskOutput(self.directory, f"{self.name}-{index}").get_file(suffix)

    def read_checksums(self, index: int) -> dict[str, Any] | None:
        """Return the checksums of the result and the files of a task, or None if it has not finished."""
        try:
            return dict(json.loads(self.get_file(index, "done").read() or b""))
        except ValueError:
            return None

    def _is_finished(self, index: int) -> bool:
        """Scratch files are not flushed, so after a power failure a finished task may have to run again."""
        if (checksums := self.read_checksums(index)) is None:
            return False
        expected = {self.get_file(index, "result").name: checksums["result"]}
        expected |= {} if self.is_released else checksums["files"]
        return all(compute_file_checksum(self.directory / name) == checksum for name, checksum in expected.items())


def _remove_outputs(tasks: list[tuple[_Stage, range]]) -> None:
    for stage, indices in tasks:
        for checksums in filter(None, map(stage.read_checksums, indices)):
            for name in checksums["files"]:
                with suppress(FileNotFoundError):
                    stage.directory.filesystem.rm_file((stage.directory / name).path)


def _merge_values[T](merge: Callable[[T, T], T], files: list[FsPath], _: TaskOutput) -> T:
    return reduce(merge, map(read_value, files))


def _write_merged_value[T](merge: Callable[[T, T], T], files: list[FsPath], output: TaskOutput) -> FsPath:
    return output.write_value(output.get_file("merged"), _merge_values(merge, files, output))
