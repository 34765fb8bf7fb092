"""Keeping tasks off processes whose Python or Bochner version differs from the client's.

Tasks contain bytecode, which crashes another Python, and name Bochner's internals, which change between releases.
"""

import asyncio
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from distributed import Client, Future, Scheduler, SchedulerPlugin, Status
from distributed.protocol.pickle import dumps

from bochner.engine.resources import tune_worker_allocator
from bochner.errors import BochnerError

_EVENT_TOPIC = "bochner-version-mismatch"


def describe_mismatch(process_name: str, packages: dict[str, str | None]) -> str | None:
    """Compare the package versions that Dask reports for a process with this process's. None if they match."""
    expected_python = f"{sys.version_info.major}.{sys.version_info.minor}"
    actual_python = ".".join(str(packages["python"]).split(".")[:2])
    if actual_python != expected_python:
        return f"{process_name} runs Python {actual_python}. Restart it with Python {expected_python}."
    if (actual := packages["bochner"]) != (expected := version("bochner")):
        installed = f"Bochner {actual}" if actual else "no Bochner"
        return f"{process_name} has {installed}. Install version {expected} there, and restart it."
    return None


class _WorkerVersionPlugin(SchedulerPlugin):
    """While one client is connected, sets up each joining worker, or closes and reports it if its versions differ."""

    def __init__(self, client_id: str) -> None:
        self.name, self._client_id = f"{_EVENT_TOPIC}-{client_id}", client_id
        self._pending_checks: set[asyncio.Task[None]] = set()

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def log_event(self, topic: str, msg: Any) -> None:
        """Pause a worker that has just started. The scheduler logs this event before it assigns any task."""
        if isinstance(msg, dict) and (msg.get("prev-status"), msg.get("status")) == ("init", "running"):
            self._scheduler.workers[topic].status = Status.paused
            self._pending_checks.add(check := asyncio.create_task(self._verify_joining_worker(topic)))
            check.add_done_callback(self._pending_checks.discard)

    async def _verify_joining_worker(self, address: str) -> None:
        scheduler = self._scheduler
        with suppress(OSError):  # the worker has already exited
            versions = await scheduler.rpc(address).versions(packages=["bochner"])
            if message := describe_mismatch(f"Worker {address}", versions["packages"]):
                scheduler.log_event(_EVENT_TOPIC, message)
                await scheduler.remove_worker(address, stimulus_id=self.name, expected=True)
            else:
                await scheduler.rpc(address).run(function=dumps(tune_worker_allocator), args=dumps(()))
        scheduler.handle_worker_status_change(Status.running, address, stimulus_id=self.name)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client_id:
            scheduler.remove_plugin(self.name)


@dataclass
class VersionMonitor:
    """Reports the workers that were closed on joining. A report cancels futures, which may have no worker left."""

    _futures: WeakSet[Future] = field(default_factory=WeakSet)
    _message: str | None = None

    async def handle_event(self, event: tuple[float, str]) -> None:
        self._message = event[1]
        if futures := list(self._futures):
            await futures[0].client.cancel(futures, asynchronous=True)

    def track_futures(self, futures: list[Future]) -> None:
        self._futures.update(futures)
        self.raise_if_mismatched()

    def raise_if_mismatched(self) -> None:
        message, self._message = self._message, None
        if message:
            raise BochnerError(message)


_monitors: WeakKeyDictionary[Client, VersionMonitor] = WeakKeyDictionary()


def check_versions(client: Client) -> VersionMonitor:
    """Raise `BochnerError` for a mismatched process. The first call also starts monitoring the joining workers."""
    if (monitor := _monitors.get(client)) is None:
        # The plugin is unpickled on the scheduler, so the scheduler is checked first.
        _check_connected_processes(client)
        client.subscribe_topic(_EVENT_TOPIC, (monitor := VersionMonitor()).handle_event)
        client.register_plugin(_WorkerVersionPlugin(client.id))
        _check_connected_processes(client)
        client.run(tune_worker_allocator, on_error="ignore")
        _monitors[client] = monitor
    monitor.raise_if_mismatched()
    return monitor


def _check_connected_processes(client: Client) -> None:
    versions = client.get_versions(packages=["bochner"])
    processes = {"The scheduler": versions["scheduler"]}
    processes |= {f"Worker {address}": worker for address, worker in versions["workers"].items()}
    for name, process in processes.items():
        if message := describe_mismatch(name, process["packages"]):
            raise BochnerError(message)
