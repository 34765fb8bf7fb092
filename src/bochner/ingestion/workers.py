"""Whether an ingestion without a cluster runs on threads or on worker processes. The store is the same."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager

from bochner.engine.executors import Executor, ThreadExecutor
from bochner.engine.process_pool import ProcessExecutor
from bochner.engine.resources import get_memory_limit
from bochner.files import FsPath, is_local
from bochner.readers.source import Source

_MIN_PROCESS_COUNT, _MAX_PROCESS_COUNT = 4, 64  # fewer threads seldom wait for the GIL; more wait for the disk
_MIN_BYTES_PER_PROCESS = 16 << 20
_MIN_BYTES_TIMES_PROCESSES = 4 << 30  # below this, the processes take longer to start than they save
_MEMORY_BYTES_PER_PROCESS = 500 << 20
_MAX_COLUMN_COUNT = 10_000  # the schema is pickled with each task


def count_worker_processes(executor: Executor, sources: list[Source], directories: list[FsPath]) -> int:
    """0 if the threads of `executor` should run the tasks, which write to `directories`."""
    import dask

    files = [file for source in sources for file in source.files]
    nbytes = sum(file.nbytes for file in files)
    count = min(executor.get_total_threads(), _MAX_PROCESS_COUNT, nbytes // _MIN_BYTES_PER_PROCESS)
    is_faster = (
        count >= _MIN_PROCESS_COUNT
        and nbytes * count >= _MIN_BYTES_TIMES_PROCESSES
        and all(source.files and len(source.names) <= _MAX_COLUMN_COUNT for source in sources)
    )
    is_allowed = (
        isinstance(executor, ThreadExecutor)
        and not (dask.config.get("scheduler", None) or getattr(sys, "frozen", False))
        and all(is_local(path.filesystem) for path in directories)
        and all(is_local(own.file.filesystem) for own in files)
    )
    return count if is_faster and is_allowed and count * _MEMORY_BYTES_PER_PROCESS <= get_memory_limit() else 0


@contextmanager
def start_workers(executor: Executor, sources: list[Source], directories: list[FsPath]) -> Iterator[Executor]:
    """Yield the executor for the tasks. Any processes have exited when the block ends."""
    if count := count_worker_processes(executor, sources, directories):
        with closing(ProcessExecutor(count, "bochner.ingestion.parse_task")) as processes:
            yield processes
    else:
        yield executor
