"""Local worker processes, for tasks that take the GIL too often to scale on threads.

Each is a new interpreter that serves calls over its standard streams. `multiprocessing` would either fork a threaded
process or run the user's main module again, and its workers would outlive a killed driver.
"""

import importlib
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from bochner.engine.executors import ThreadExecutor
from bochner.engine.resources import tune_allocator
from bochner.engine.startup import defer_pandas_import, freeze_imported_objects, mask_interrupts
from bochner.engine.task_graph import run_step
from bochner.errors import InterruptedJobError

# On a main thread Blosc would compress in parallel, and order its blocks differently in each run.
_THREAD_VARIABLES = ("BLOSC_NTHREADS", "DASK_NUM_WORKERS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class ProcessExecutor(ThreadExecutor):
    """The threads of `map` pass their tasks to the processes, which import `module_name` as they start."""

    def __init__(self, process_count: int, module_name: str) -> None:
        super().__init__()
        command = [sys.executable, "-P", "-m", __name__, module_name]
        environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, "1")
        environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
        start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        with mask_interrupts():
            self._processes: list[Any] = [start() for _ in range(process_count)]
        self._idle_processes: SimpleQueue[Any] = SimpleQueue()
        for process in self._processes:
            self._idle_processes.put(process)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with suppress(OSError), process:  # closes its pipes, and waits for it
                pass

    def get_total_threads(self) -> int:
        return len(self._processes)

    def _start[T](self, step: Callable[[Any], T], items: list[Any]) -> list[Any]:
        return [self._pool.submit(self._run_in_process, partial(run_step, step, item)) for item in items]

    def _run_in_process(self, call: Callable[[], Any]) -> Any:
        import cloudpickle

        request, process = cloudpickle.dumps(call), self._idle_processes.get()
        try:
            _send_message(process.stdin, request)
            reply = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise InterruptedJobError(
                f"A worker process ended with status {process.wait()}. If it lacked memory, set the environment "
                f"variable DASK_NUM_WORKERS to less than {len(self._processes)}."
            ) from None
        finally:
            self._idle_processes.put(process)
        result, error = pickle.loads(reply)
        if error:
            raise error
        return result


def _send_message(stream: Any, message: bytes) -> None:
    """The outer pickle frames the message, so that the stream stays readable if its content cannot be loaded."""
    pickle.dump(message, stream)
    stream.flush()


def _run_request(request: bytes) -> bytes:
    try:
        return pickle.dumps((pickle.loads(request)(), None))
    except Exception as error:
        error.add_note("In a worker process:\n" + "".join(traceback.format_tb(error.__traceback__)))
        return pickle.dumps((None, error))


def _serve_requests(module_name: str) -> None:
    """Run until the driver closes the pipes, as the system does for it if it is killed."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints is not a reply
    tune_allocator()
    freeze_imported_objects()
    defer_pandas_import()
    importlib.import_module(module_name)
    with suppress(EOFError, OSError, pickle.UnpicklingError), replies:
        while True:
            _send_message(replies, _run_request(pickle.load(sys.stdin.buffer)))


if __name__ == "__main__":
    _serve_requests(sys.argv[1])
