"""Starting a local Dask cluster, or connecting to a running one and checking that it can do the work."""

import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from bochner.engine.options import ClusterOptions, SchedulerOptions
from bochner.engine.resources import get_memory_limit, get_thread_count
from bochner.engine.startup import mask_interrupts
from bochner.errors import BochnerError, format_suggestion

CONNECT_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 60
_BYTES_PER_WORKER, _BYTES_PER_THREAD = 500e6, 150e6  # the libraries; and a task's blocks
# Dask's profiler and its watch on the event loop take about a twentieth of a core in each process.
LOW_OVERHEAD_DASK_CONFIG = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.gil.enabled": False,
}
_DEFAULT_SCHEDULER_OPTIONS = SchedulerOptions()


@contextmanager
def connect(options: ClusterOptions) -> Iterator[Any]:
    """Make a client of a checked cluster active inside the block. If none is named, work stays on threads."""
    if options.workers is None:
        with open_client(options) as client:
            if client:
                check_cluster(client)
            yield client
        return
    if options.workers < 1:
        raise BochnerError("`workers=...` must be at least 1.")
    if options.scheduler:
        raise BochnerError("Give `workers=...` (a local cluster) or `scheduler=...` (a running one), not both.")
    import dask
    from distributed import Client

    with (
        dask.config.set(LOW_OVERHEAD_DASK_CONFIG),
        start_local_cluster(options.workers, options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def start_local_cluster(workers: int, options: SchedulerOptions = _DEFAULT_SCHEDULER_OPTIONS) -> Any:
    """Worker processes that share the thread and memory budgets. They listen on loopback unless told otherwise."""
    import psutil
    from distributed import LocalCluster

    if options.interface and options.interface not in (known := psutil.net_if_addrs()):
        raise BochnerError(
            f"There is no network interface {options.interface!r}. {format_suggestion(options.interface, known)}"
        )
    if (file := options.scheduler_file) and os.path.exists(file) and not _is_stale_scheduler_file(file):
        raise FileExistsError(
            f"{file} already exists. Leave out `workers=...` to use its scheduler, or delete the file."
        )
    listening: dict[str, Any] = {"interface": options.interface} if options.interface else {"host": "127.0.0.1"}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0", "scheduler_file": options.scheduler_file}
    with ExitStack() as on_interrupt:
        with mask_interrupts():
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=max(1, get_thread_count() // workers),
                memory_limit=get_memory_limit() // workers,
                security=_build_security(options),
                dashboard_address=None,
                worker_dashboard_address="127.0.0.1:0" if options.interface else None,  # else it follows the worker's
                scheduler_kwargs=scheduler,
                silence_logs=logging.CRITICAL,
                preload=["bochner.engine.tls"] if options.tls_ca_file else None,
                **listening,
            )
            on_interrupt.callback(cluster.close)
        on_interrupt.pop_all()
    return cluster


def _is_stale_scheduler_file(file: str) -> bool:
    """Whether a scheduler wrote the file, and its port now refuses connections."""
    try:
        address = urlsplit(json.loads(Path(file).read_bytes())["address"])
        socket.create_connection((address.hostname, address.port or 0), CONNECT_TIMEOUT_SECONDS).close()
    except ConnectionRefusedError:
        return True
    except (KeyError, OSError, TypeError, ValueError):
        return False
    return False


def _build_security(options: SchedulerOptions) -> Any:
    """None leaves it to Dask's configuration."""
    from distributed import Security

    from bochner.engine.tls import isolate_tls_errors

    isolate_tls_errors()
    if not any(files := [options.tls_ca_file, options.tls_cert, options.tls_key]):
        return None
    if not (options.tls_ca_file and options.tls_cert):
        raise BochnerError(
            "TLS needs `tls_ca_file=...` and `tls_cert=...`, and `tls_key=...` unless the certificate holds it."
        )
    if absent := [file for file in files if file and not os.path.isfile(file)]:
        raise FileNotFoundError(f"There is no file at {absent[0]}.")
    pair = {"cert": options.tls_cert, "key": options.tls_key}
    roles = {f"tls_{role}_{name}": file for role in ("client", "scheduler", "worker") for name, file in pair.items()}
    return Security(require_encryption=True, tls_ca_file=options.tls_ca_file, **roles)


@contextmanager
def open_client(options: SchedulerOptions) -> Iterator[Any]:
    """A client of the running scheduler that `options` name, or None if they name none."""
    if options.scheduler and options.scheduler_file:
        raise BochnerError("Give `scheduler=...` or `scheduler_file=...`, not both.")
    if not (
        address := _read_scheduler_address(options.scheduler_file) if options.scheduler_file else options.scheduler
    ):
        if options.interface or options.tls_ca_file or options.tls_cert:
            raise BochnerError(
                "`interface=...` and the TLS options need `workers=...`, `scheduler=...` or `scheduler_file=...`."
            )
        yield None
        return
    from distributed import Client

    security = _build_security(options)
    with ExitStack() as stack:
        try:
            client = stack.enter_context(Client(address, timeout=CONNECT_TIMEOUT_SECONDS, security=security))
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            remedy = "Check the address, or start one with `dask scheduler`."
            if security or address.startswith("tls"):
                options_text = "`tls_ca_file=...`, `tls_cert=...` and `tls_key=...`"
                remedy = f"Check it, and {options_text}. {error.__cause__ or error}".strip()
            raise BochnerError(f"No Dask scheduler answers at {address}. {remedy}") from error
        yield client


def _read_scheduler_address(file: str) -> str:
    """A scheduler that was started just now may not have written its file yet."""
    deadline = time.monotonic() + CONNECT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError, KeyError, TypeError, ValueError):
            return str(json.loads(Path(file).read_bytes())["address"])
        time.sleep(0.1)
    raise BochnerError(f"{file} names no scheduler. Start one with `dask scheduler --scheduler-file {file}`.")


def check_cluster(client: Any) -> None:
    from bochner.engine.versions import check_versions

    try:
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
    except TimeoutError as error:
        address = client.scheduler.address
        raise BochnerError(f"The cluster has no workers. Start one with `dask worker {address}`.") from error
    check_versions(client)
    for name, worker in client.scheduler_info(n_workers=-1)["workers"].items():
        needed = _BYTES_PER_WORKER + _BYTES_PER_THREAD * worker["nthreads"]
        if 0 < (worker["memory_limit"] or 0) < needed:
            raise BochnerError(
                f"Worker {name} has {worker['memory_limit'] / 1e6:,.0f} MB of memory for {worker['nthreads']} "
                f"thread(s), but needs {needed / 1e6:,.0f}. Raise its --memory-limit, or lower --nthreads."
            )
