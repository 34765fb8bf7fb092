"""Commands that run, submit and watch jobs."""

import json as json_module
import threading
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from cyclopts import Parameter

from bochner.cli import display
from bochner.cli.app import DEFAULT_COMMON_OPTIONS, FLATTENED, CommonOptions, Flag, app
from bochner.engine.options import ClusterOptions, SchedulerOptions
from bochner.errors import BochnerError


@dataclass(frozen=True, kw_only=True)
class JobLocationOptions(SchedulerOptions):
    runs: str | None = None
    """The path or URL of run directories. By default the job's own, the one that the scheduler knows, or ./runs."""


_DEFAULT_LOCATION_OPTIONS, _DEFAULT_CLUSTER_OPTIONS = JobLocationOptions(), ClusterOptions()


@app.command
def run(
    job: str,
    /,
    *,
    source: list[str] | None = None,
    runs: str | None = None,
    overwrite: Flag = False,
    common: Annotated[CommonOptions, FLATTENED] = DEFAULT_COMMON_OPTIONS,
) -> None:
    """Ingest, train, evaluate and predict as a YAML job file says. Run again, it goes on where it stopped.

    Parameters
    ----------
    source
        Ingest this instead of the job's own source.
    runs
        The directory or URL of run directories, instead of the job's own.
    overwrite
        Replace outputs that are not up to date.
    """
    from bochner.engine.progress_bars import show_progress_bars
    from bochner.jobs import control

    cluster: dict[str, Any] = {name: value for name, value in asdict(common).items() if name != "json"}
    with show_progress_bars():
        result = control.run(job, source=source, runs=runs, overwrite=overwrite, **cluster)
    display.print_result(result, common.json, display.format_job)


@app.command
def submit(
    job: str,
    /,
    *,
    source: list[str] | None = None,
    overwrite: Flag = False,
    json: Flag = False,
    where: Annotated[JobLocationOptions, FLATTENED] = _DEFAULT_LOCATION_OPTIONS,
) -> None:
    """Submit a job to a running cluster and print its id. The job continues after this command exits.

    Parameters
    ----------
    source
        Ingest this instead of the job's own source.
    overwrite
        Replace outputs that are not up to date.
    """
    from bochner.jobs import control

    job_id = control.submit(job, source=source, overwrite=overwrite, **asdict(where))
    display.print_result({"id": job_id}, json, lambda _: [job_id])


@app.command
def resume(
    job_id: str,
    /,
    *,
    overwrite: Flag = False,
    json: Flag = False,
    where: Annotated[JobLocationOptions, FLATTENED] = _DEFAULT_LOCATION_OPTIONS,
) -> None:
    """Go on with a job that stopped: on the cluster if one is named, else here.

    Parameters
    ----------
    overwrite
        Replace outputs that are not up to date. The flag of an earlier command does not carry over.
    """
    from bochner.engine.progress_bars import show_progress_bars
    from bochner.jobs import control

    with show_progress_bars():
        control.resume(job_id, overwrite=overwrite, **asdict(where))
    display.print_result({"id": job_id}, json, lambda _: [job_id])


@app.command
def status(
    job_id: str | None = None,
    /,
    *,
    json: Flag = False,
    where: Annotated[JobLocationOptions, FLATTENED] = _DEFAULT_LOCATION_OPTIONS,
) -> None:
    """Show how one job stands, or list them all."""
    from bochner.jobs import control

    found = control.status(job_id, **asdict(where))
    if job_id is None:
        display.print_result({"jobs": found}, json, display.format_job_list)
    else:
        display.print_result(found, json, display.format_status)


@app.command
def logs(
    job_id: str,
    /,
    *,
    follow: Annotated[Flag, Parameter(alias="-f")] = False,
    where: Annotated[JobLocationOptions, FLATTENED] = _DEFAULT_LOCATION_OPTIONS,
) -> None:
    """Print a job's log.

    Parameters
    ----------
    follow
        Keep printing until the job stops, and fail unless it finished.
    """
    from bochner.jobs import control

    for line in control.logs(job_id, follow=follow, **asdict(where)):
        display.print_output(display.format_message(line))
    if follow and (state := control.status(job_id, **asdict(where))["state"]) != "finished":
        raise BochnerError(f"{job_id} did not finish: it is {state}.")


@app.command
def cancel(
    job_id: str, /, *, json: Flag = False, where: Annotated[JobLocationOptions, FLATTENED] = _DEFAULT_LOCATION_OPTIONS
) -> None:
    """Stop a job. It keeps its finished stages and its checkpoint."""
    from bochner.jobs import control

    display.print_result(control.cancel(job_id, **asdict(where)), json, display.format_status)


@app.command
def cluster(*, options: Annotated[ClusterOptions, FLATTENED] = _DEFAULT_CLUSTER_OPTIONS) -> None:
    """Keep a cluster of --workers running on this machine, for jobs that name its --scheduler-file."""
    from bochner.engine.connect import connect

    if not (options.workers and options.scheduler_file):
        raise BochnerError("Give both, as in: bochner cluster --workers 2 --scheduler-file cluster.json")
    with connect(options) as client:
        print(f"{options.workers} workers at {client.scheduler.address}. Ctrl-C stops them.", flush=True)
        threading.Event().wait()


@app.command
def schema() -> None:
    """Print the JSON Schema of job files, for editors."""
    from bochner.jobs.schema import build_job_schema

    display.print_output(json_module.dumps(build_job_schema(), indent=1))
