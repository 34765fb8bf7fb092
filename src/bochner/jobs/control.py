"""Running, submitting, watching and cancelling jobs.

Each call takes `runs`, the directory of run directories, and the options of `SchedulerOptions`, such as `scheduler`.
With no scheduler named, the active Dask client is used if there is one.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from bochner.docstrings import document
from bochner.engine.connect import check_cluster, connect, open_client
from bochner.engine.options import ClusterOptions, SchedulerOptions
from bochner.engine.selection import get_active_client, use_executor
from bochner.errors import BochnerError, format_suggestion
from bochner.jobs import driver
from bochner.jobs.run_directory import HEARTBEAT_INTERVAL_SECONDS, RunDirectory, list_job_ids
from bochner.jobs.spec import DEFAULT_RUNS, Job, read_job, to_absolute_location
from bochner.redaction import redact_credentials
from bochner.types import Location
from bochner.validation import validate_options

Status = dict[str, Any]
_REGISTRY_KEY = "bochner-jobs"  # the scheduler's metadata: the runs directory of each job
_ACTIVE_STATES = ("queued", "running")
_CANCEL_TIMEOUT_SECONDS = 60


@document(
    "dict: Its `id`, `store` and `models`.",
    source="list of str, default=None: Files to ingest in place of the job's.",
    cluster="dict: `workers` for a local cluster, or the options of a running one.",
)
def run(
    job: Location | Mapping[str, Any],
    *,
    source: list[str] | None = None,
    runs: Location | None = None,
    overwrite: bool = False,
    **cluster: Any,
) -> dict[str, Any]:
    """Run a job from this process, continuing where an earlier run stopped.

    Examples
    --------
    >>> X, y = bochner.susy_like(500)
    >>> data = bochner.ingest(pd.DataFrame(X).add_prefix("x").assign(y=y), "rows.zarr", target="y")
    >>> job = bochner.run({"store": "rows.zarr", "train": {"model": "lssvm", "params": {"n_basis": 32}}})
    >>> len(job["models"])
    1
    """
    return _run_job(_load_validated_job(job, source, runs), overwrite, validate_options(ClusterOptions, cluster))


@document("str: Its id.", source="list of str, default=None: Files to ingest in place of the job's.")
def submit(
    job: Location | Mapping[str, Any],
    *,
    source: list[str] | None = None,
    runs: Location | None = None,
    overwrite: bool = False,
    **scheduler: Any,
) -> str:
    """Submit a job to a cluster. It continues after this process exits.

    Examples
    --------
    >>> job_id = bochner.submit("job.yaml", scheduler="tcp://head:8786")  # doctest: +SKIP
    """
    checked = _load_validated_job(job, source, runs)
    with _connect_client(scheduler) as client:
        return _submit_job(checked, overwrite, client)


@document("str: Its id.")
def resume(job_id: str, *, runs: Location | None = None, overwrite: bool = False, **scheduler: Any) -> str:
    """Continue a job that stopped: on the cluster if there is one, else in this process.

    `overwrite` applies to this call only, whatever the job was started with.

    Examples
    --------
    >>> job_id = bochner.submit("job.yaml", scheduler="tcp://head:8786")  # doctest: +SKIP
    >>> bochner.resume(job_id)  # doctest: +SKIP
    """
    with _connect_client(scheduler) as client:
        remote = _RunDirectoryProxy.find(job_id, runs, client)
        job = remote.call(driver.read_recorded_job)
        return _submit_job(job, overwrite, client) if client else str(_run_job(job, overwrite, ClusterOptions())["id"])


@document(
    "dict or list of dict: `state`, `stage`, `progress`, `error` and the results so far.",
    job_id="str, default=None: A job's id. Without one, all jobs are listed.",
)
def status(job_id: str | None = None, *, runs: Location | None = None, **scheduler: Any) -> Any:
    """Read the status of a job.

    Examples
    --------
    >>> X, y = bochner.susy_like(500)
    >>> data = bochner.ingest(pd.DataFrame(X).add_prefix("x").assign(y=y), "rows.zarr", target="y")
    >>> job = bochner.run({"store": "rows.zarr", "train": {"model": "lssvm", "params": {"n_basis": 32}}})
    >>> bochner.status(job["id"])["state"]
    'finished'
    """
    with _connect_client(scheduler) as client:
        if job_id is not None:
            return _RunDirectoryProxy.find(job_id, runs, client).get_status()
        ids = (
            list(_get_registered_jobs(client))
            if client and not runs
            else list_job_ids(to_absolute_location(str(runs or DEFAULT_RUNS)))
        )
        with ThreadPoolExecutor(16) as pool:  # each waits for a heartbeat
            jobs = list(pool.map(lambda job_id: _RunDirectoryProxy.find(job_id, runs, client).get_status(), ids))
        return sorted(jobs, key=lambda job: job["updated"])


@document(
    "iterator of str: Its lines.", follow="bool, default=False: Whether to keep yielding lines until the job stops."
)
def logs(job_id: str, *, follow: bool = False, runs: Location | None = None, **scheduler: Any) -> Iterator[str]:
    """Read the log of a job.

    Examples
    --------
    >>> X, y = bochner.susy_like(500)
    >>> data = bochner.ingest(pd.DataFrame(X).add_prefix("x").assign(y=y), "rows.zarr", target="y")
    >>> job = bochner.run({"store": "rows.zarr", "train": {"model": "lssvm", "params": {"n_basis": 32}}})
    >>> list(bochner.logs(job["id"]))[-1].split()[-1]
    'Finished'
    """
    with _connect_client(scheduler) as client:
        remote, going = _RunDirectoryProxy.find(job_id, runs, client), follow
        remote.call(RunDirectory.require_exists)
        lines, seen = remote.call(RunDirectory.read_log, {})
        yield from lines
        while going:
            going = remote.wait_until_stopped(HEARTBEAT_INTERVAL_SECONDS / 4)["state"] in _ACTIVE_STATES
            lines, seen = remote.call(RunDirectory.read_log, seen)
            yield from lines


@document("dict: Its status.", timeout="float, default=None: The most seconds to wait.")
def wait(job_id: str, *, timeout: float | None = None, runs: Location | None = None, **scheduler: Any) -> Status:
    """Wait until a job stops.

    Examples
    --------
    >>> X, y = bochner.susy_like(500)
    >>> data = bochner.ingest(pd.DataFrame(X).add_prefix("x").assign(y=y), "rows.zarr", target="y")
    >>> job = bochner.run({"store": "rows.zarr", "train": {"model": "lssvm", "params": {"n_basis": 32}}})
    >>> bochner.wait(job["id"])["state"]
    'finished'
    """
    with _connect_client(scheduler) as client:
        return _RunDirectoryProxy.find(job_id, runs, client).wait_until_stopped(timeout)


@document("dict: Its status.")
def cancel(job_id: str, *, runs: Location | None = None, **scheduler: Any) -> Status:
    """Stop a job, which keeps its checkpoint.

    Examples
    --------
    >>> job_id = bochner.submit("job.yaml", scheduler="tcp://head:8786")  # doctest: +SKIP
    >>> bochner.cancel(job_id)  # doctest: +SKIP
    """
    with _connect_client(scheduler) as client:
        remote = _RunDirectoryProxy.find(job_id, runs, client)
        remote.call(RunDirectory.require_exists)
        remote.call(RunDirectory.cancel)
        return remote.wait_until_stopped(_CANCEL_TIMEOUT_SECONDS)


def _load_validated_job(given: Location | Mapping[str, Any], source: list[str] | None, runs: Location | None) -> Job:
    job = read_job(given, source, str(runs) if runs else None)
    from bochner.jobs.checks import check_job_file, check_settings

    check_settings(job)
    if not isinstance(given, Mapping):
        check_job_file(job, os.fspath(given))
    return job


def _run_job(job: Job, overwrite: bool, options: ClusterOptions) -> dict[str, Any]:
    from bochner.jobs import checks
    from bochner.jobs.stages import JobPipeline

    stages = JobPipeline(job, overwrite)
    sizes = checks.check_files(stages)
    with connect(options) as connected:
        if not options.workers and (client := connected or get_active_client()):
            if not connected:
                check_cluster(client)
            checks.check_shared_storage(stages, _create_cluster_executor(client), driven_here=True)
            client.set_metadata([_REGISTRY_KEY, job.id], redact_credentials(job.runs))
        checks.check_memory(job, sizes)
        number = driver.prepare_attempt(job, overwrite)
        if number is None or not stages.run_directory.acquire_lease(number, "here"):
            raise BochnerError(f"{job.id} is running already. Follow it with `bochner logs`, or cancel it first.")
        return driver.run_attempt(job, number)


def _submit_job(job: Job, overwrite: bool, client: Any) -> str:
    if client is None:
        raise BochnerError("Give `scheduler=...` or `scheduler_file=...`. To run the job here, use `bochner run`.")
    from bochner.jobs import checks
    from bochner.jobs.stages import JobPipeline

    check_cluster(client)
    cluster, stages = _create_cluster_executor(client), JobPipeline(job, overwrite)
    checks.check_shared_storage(stages, cluster, driven_here=False)
    with use_executor(cluster):
        checks.check_memory(job, cluster.run_on_any_worker(partial(checks.check_files, stages)))
    client.set_metadata([_REGISTRY_KEY, job.id], redact_credentials(job.runs))
    if number := cluster.run_on_any_worker(partial(driver.prepare_attempt, job, overwrite)):
        driver.launch_attempt(client, job, number)
    return job.id


@contextmanager
def _connect_client(scheduler: dict[str, Any]) -> Iterator[Any]:
    with open_client(validate_options(SchedulerOptions, scheduler)) as client:
        yield client or get_active_client()


def _create_cluster_executor(client: Any) -> Any:
    from bochner.engine.cluster import ClusterExecutor

    return ClusterExecutor(client)


def _get_registered_jobs(client: Any) -> dict[str, str]:
    return dict(client.get_metadata(_REGISTRY_KEY, {}))


@dataclass(frozen=True)
class _RunDirectoryProxy:
    """A run directory, read here if this machine can see it, and else through a worker."""

    run_directory: RunDirectory
    client: Any
    is_local: bool

    @classmethod
    def find(cls, job_id: str, runs: Location | None, client: Any) -> "_RunDirectoryProxy":
        known = _get_registered_jobs(client) if client and not runs else {}
        directory = RunDirectory(known.get(job_id) or to_absolute_location(str(runs or DEFAULT_RUNS)), job_id)
        is_here = client is None
        with suppress(Exception):  # this machine may lack the credentials, or the library
            is_here = is_here or directory.exists()
        if not (is_here or runs or job_id in known):
            others = (
                format_suggestion(job_id, known)
                if known
                else "If it was restarted, name the run directories with `runs=...`."
            )
            raise BochnerError(f"The scheduler knows no job {job_id!r}. {others}")
        return cls(directory, client, is_here)

    def call[T](self, method: Callable[..., T], *arguments: Any) -> T:
        if self.is_local:
            return method(self.run_directory, *arguments)
        return _create_cluster_executor(self.client).run_on_any_worker(partial(method, self.run_directory, *arguments))

    def get_status(self) -> Status:
        """The scheduler can tell a driver that waits for a worker from one that is gone."""
        held, found = self._is_scheduled(), self.call(RunDirectory.get_status)
        if held:
            return found | {"state": "queued", "error": None} if found["state"] == "interrupted" else found
        if self.client and found["state"] == "queued" and not self._is_scheduled():
            found = self.call(RunDirectory.get_status)  # it may have come and gone meanwhile
            if found["state"] == "queued":
                return found | {"state": "interrupted", "error": "The scheduler does not hold it."}
        return found

    def _is_scheduled(self) -> bool:
        return self.client is not None and self.run_directory.id in driver.get_scheduled_job_ids(self.client)

    def wait_until_stopped(self, timeout: float | None) -> Status:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while (found := self.get_status())["state"] in _ACTIVE_STATES and time.monotonic() < deadline:
            time.sleep(HEARTBEAT_INTERVAL_SECONDS / 10)
        return found
