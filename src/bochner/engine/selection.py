"""Selects the executor for the calling thread."""

import sys
import threading
from contextlib import AbstractContextManager, suppress
from typing import Any

from bochner.context import get_context, use_context
from bochner.engine.executors import THREAD_NAME_PREFIX, Executor, ThreadExecutor, get_local_executor


def use_executor(executor: Executor) -> AbstractContextManager[None]:
    """Make `executor` the active one inside this block, even within a worker's task."""
    return use_context(executor=executor)


def get_active_client() -> Any:
    """Dask's default client, or None. Only a program that has imported `distributed` can have one."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.default_client()
    return None


def get_active_executor() -> Executor:
    """The one set by `use_executor`, else the active Dask client if there is one, else the local executor."""
    if (chosen := get_context().executor) and not threading.current_thread().name.startswith(THREAD_NAME_PREFIX):
        return chosen
    if isinstance(local := get_local_executor(), ThreadExecutor) and (client := get_active_client()):
        from bochner.engine.cluster import ClusterExecutor

        return ClusterExecutor(client)
    return local
