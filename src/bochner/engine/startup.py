"""Starting processes that run only Bochner: a command, or a worker."""

import atexit
import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def freeze_imported_objects() -> None:
    """Keep the garbage collector off the libraries' own objects, where it would spend a third of a short command.

    All that survives a collection while modules are still being imported is exempt, as is all that is left at exit.
    """
    modules = 0

    def freeze_after_collection(phase: str, _: Any) -> None:
        nonlocal modules
        if phase == "stop" and modules < len(sys.modules):
            modules = len(sys.modules)
            gc.freeze()

    gc.callbacks.append(freeze_after_collection)
    atexit.register(gc.freeze)


class _PandasBlocker:
    def find_spec(self, name: str, *_: Any) -> None:
        if name == "pandas":
            raise ImportError(name)


def defer_pandas_import() -> None:
    """Arrow imports pandas at its first conversion, only to check types. If that fails, it imports it on demand."""
    import pyarrow as pa

    sys.meta_path.insert(0, blocker := _PandasBlocker())
    try:
        pa.array([0])
    finally:
        sys.meta_path.remove(blocker)


@contextmanager
def mask_interrupts() -> Iterator[None]:
    """Threads and processes started in the block inherit a blocked SIGINT, so Ctrl-C reaches only the client."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
