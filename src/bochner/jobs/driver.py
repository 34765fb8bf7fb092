"""Driving a job, in this process or as a task on a worker."""

import socket
import uuid
from typing import Any

from bochner.errors import BochnerError, InterruptedJobError
from bochner.jobs.attempt import Attempt
from bochner.jobs.credentials import redact_urls
from bochner.jobs.run_directory import TERMINAL_STATES, RunDirectory
from bochner.jobs.spec import Job, read_job, to_yaml
from bochner.validation import dump_options

MAX_RESTARTS = 25  # in a row, within one stage
_TASK_NAME = "bochner_driver"


def prepare_attempt(job: Job, overwrite: bool) -> int | None:
    """Set up the run directory and return the number of the attempt to make, or None if the job is running."""
    directory = RunDirectory(job.runs, job.id)
    if directory.exists() and directory.get_status()["state"] == "running":
        return None
    (directory / "job.yaml").write(to_yaml(redact_urls(dump_options(job))))
    settings = job.get_settings()
    return directory.write_request(overwrite, is_redacted=redact_urls(settings) != settings)


def read_recorded_job(directory: RunDirectory) -> Job:
    directory.require_exists()
    if directory.latest_request.get("is_redacted"):
        raise BochnerError(
            f"{directory.id} has URLs with credentials or a query string, which its run directory does not record. "
            "Give the job file to `bochner run` or `bochner submit` again: the job continues where it stopped."
        )
    job = read_job((directory / "job.yaml").url, runs=directory.runs)
    if job.id != directory.id:
        raise BochnerError(f"{(directory / 'job.yaml').url} was edited. Submit it as a new job.")
    return job


def run_attempt(job: Job, number: int, location: str = "") -> dict[str, Any]:
    """Run the stages under a lease that has been claimed."""
    directory = RunDirectory(job.runs, job.id)
    attempt = Attempt(directory, number, location or socket.gethostname())
    with attempt.use_lease():
        from bochner.jobs.stages import JobPipeline  # slow to import, so the heart beats first

        earlier = [
            directory.read_attempt_record(k) for k in range(max(1, directory.latest_request["attempt"] - 1), number)
        ]
        stuck = [record for record in earlier if record.get("stage") == earlier[-1].get("stage")]
        if len(stuck) > MAX_RESTARTS:
            raise BochnerError(
                f"The job's driver died {len(stuck)} times in one stage. Look in the workers' logs; "
                "if they ran out of memory, raise their --memory-limit."
            )
        taking_over = any(record["state"] == "running" for record in earlier)
        result = JobPipeline(job, directory.latest_request["overwrite"]).run(attempt, taking_over)
        return {"id": directory.id} | dict(redact_urls(result))


def launch_attempt(client: Any, job: Job, number: int) -> None:
    """Submit attempt `number` to the cluster, which keeps it whatever becomes of `client`.

    The task carries the job, because job.yaml lacks its credentials.
    """
    from distributed import fire_and_forget

    key = f"{_TASK_NAME}-{job.id}-{uuid.uuid4().hex}"
    fire_and_forget(future := client.submit(_run_driver_task, job, number, key, key=key, priority=100))
    # Submitting is a message that may still be on its way when the client closes.
    while not (future.done() or client.run_on_scheduler(_is_fire_and_forget, key)):
        pass


def _is_fire_and_forget(key: str, dask_scheduler: Any) -> bool:
    task = dask_scheduler.tasks.get(key)
    return task is not None and any(wanting.client_key == "fire-and-forget" for wanting in task.who_wants or ())


def get_scheduled_job_ids(client: Any) -> set[str]:
    """The ids of the jobs whose drivers are running or waiting for a worker."""
    return set(client.run_on_scheduler(_list_driver_job_ids))


def _list_driver_job_ids(dask_scheduler: Any) -> list[str]:
    keys = (key for key, task in dask_scheduler.tasks.items() if task.state not in ("memory", "erred", "released"))
    return [key[len(_TASK_NAME) + 1 : -33] for key in keys if isinstance(key, str) and key.startswith(_TASK_NAME)]


def _run_driver_task(job: Job, number: int, key: str) -> None:
    from distributed import Reschedule, get_worker, worker_client

    from bochner.engine.cluster import ClusterExecutor
    from bochner.engine.selection import use_executor

    directory = RunDirectory(job.runs, job.id)
    with worker_client() as client:  # gives the thread's place back, so one thread can drive and work
        if directory.is_cancelled:
            return
        if directory.acquire_lease(number, key):
            try:
                with use_executor(ClusterExecutor(client)):
                    run_attempt(job, number, f"{socket.gethostname()} ({get_worker().name})")
            except Exception as error:  # it is in the run directory, where users look
                if type(error) is InterruptedJobError:
                    raise Reschedule from error
        elif _is_interrupted_attempt(directory, number, key):
            # Dask runs a task again when its worker dies, but only three times. A new task starts from none.
            launch_attempt(client, job, number + 1)


def _is_interrupted_attempt(directory: RunDirectory, number: int, key: str) -> bool:
    owns_lease = directory.get_attempt_path(number, "lease").read() in (key.encode(), b"")
    return (
        owns_lease
        and directory.get_latest_attempt() == number
        and directory.read_attempt_record(number)["state"] not in TERMINAL_STATES
    )
