"""Submitted jobs on real `dask scheduler` and `dask worker` processes, some of which are killed."""

import os
import random
import re
import signal
import sys
from pathlib import Path

import pytest
from daemons import DaskProcesses, wait_until
from distributed import Client
from helpers import read_store_contents
from job_helpers import (
    CG_STEP,
    GRAM_STEP,
    PAUSING_PRELOAD,
    build_network_step,
    is_in_progress,
    read_latest_record,
    read_model_arrays,
    run_command,
    write_job,
)

import bochner
from bochner.datasets.generate import write_susy_like
from bochner.engine import cluster as clusters
from bochner.engine import connect
from bochner.engine.cluster import ClusterExecutor
from bochner.jobs import run_directory

IS_LONG_RUN = bool(os.environ.get("BOCHNER_LONG"))
STAGES = ["Reading", "Shuffling", "Writing", "Summing ΦᵀΦ", "Refining", "Training"]
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.fixture
def watchable(tmp_path):
    (preload := tmp_path / "watchable.py").write_text(PAUSING_PRELOAD, "utf-8")
    return "--preload", preload


def get_driver_name(record):
    return re.search(r"\((.*)\)", record["driver"])[1]


def assert_same_outputs(status, directory, source, steps):
    assert status["state"] == "finished", status["error"]
    reference = bochner.run(write_job(directory / "calm", source, *steps))
    assert read_store_contents(bochner.open_dataset(directory / "job.zarr")) == read_store_contents(
        bochner.open_dataset(directory / "calm/job.zarr")
    )
    for disturbed, undisturbed in zip(status["models"], reference["models"], strict=True):
        assert read_model_arrays(disturbed["out"]) == read_model_arrays(undisturbed["out"])


def build_kill_plan():
    """Each entry is a stage, and whether the victim is the worker that drives the job."""
    if not IS_LONG_RUN:
        return [
            ("Reading", True),
            ("Shuffling", False),
            ("Summing ΦᵀΦ", False),
            ("Refining", True),
            *[("Training", True)] * 2,
            ("Training", False),
        ]
    rng = random.Random(0)
    drivers = [(title, True) for title in STAGES + rng.choices(STAGES, k=8)]
    return sorted(drivers + [(title, False) for title in STAGES], key=lambda kill: (STAGES.index(kill[0]), not kill[1]))


def test_killed_workers_lose_nothing(tmp_path, susy_csv, watchable):
    source, steps = susy_csv, [GRAM_STEP, CG_STEP, build_network_step(epochs=25)]
    if IS_LONG_RUN:
        write_susy_like(source := tmp_path / "large.csv", 600_000, 0, False)
        steps[2] = build_network_step(epochs=3)
    with DaskProcesses(tmp_path / "dask", 3, *watchable) as dask, Client(dask.address, set_as_default=False) as client:
        for title, _ in (plan := build_kill_plan()):
            (dask.directory / title).touch()
        job_id = run_command(
            "submit", write_job(tmp_path, source, *steps), "--scheduler-file", dask.scheduler_file
        ).strip()
        killed_count = 0
        for number, (title, kill_driver) in enumerate(plan, 1):

            def has_reached_stage():
                record = read_latest_record(tmp_path / "runs", job_id)
                assert record["state"] == "running" or record["attempt"] <= killed_count, record  # noqa: B023
                return record["attempt"] > killed_count and is_in_progress(record, title) and record  # noqa: B023

            record = wait_until(has_reached_stage)
            joined = [worker["name"] for worker in client.scheduler_info(n_workers=-1)["workers"].values()]
            others = [
                name for name in [*joined, *dask.workers] if name != get_driver_name(record) and name in dask.workers
            ]
            dask.workers.pop(get_driver_name(record) if kill_driver else others[0]).kill()
            killed_count = record["attempt"] if kill_driver else killed_count
            dask.add_worker()
            if title not in dict(plan[number:]):
                (dask.directory / title).unlink()
        status = bochner.wait(job_id, scheduler=dask.address, timeout=200)
    assert status["attempt"] == 1 + sum(kill_driver for _, kill_driver in build_kill_plan()) > 4
    assert_same_outputs(status, tmp_path, source, steps)
    assert sorted(path.name for path in (tmp_path / "job.zarr").iterdir()) == ["segments", "zarr.json"]


def test_after_the_scheduler_is_killed_submitting_again_resumes(tmp_path, susy_csv, watchable, monkeypatch):
    monkeypatch.setattr(run_directory, "LEASE_TIMEOUT_SECONDS", 1)
    file, runs = (
        write_job(tmp_path, susy_csv, *(steps := [GRAM_STEP, build_network_step(epochs=40)])),
        tmp_path / "runs",
    )
    with DaskProcesses(tmp_path / "dask", 1, *watchable) as dask:
        (dask.directory / "Training").touch()
        job_id = bochner.submit(file, scheduler=dask.address)
        wait_until(
            lambda: (
                read_latest_record(runs, job_id)
                and any(" epoch 2," in line for line in bochner.logs(job_id, runs=runs))
                and list(runs.rglob("*.checkpoint"))
            )
        )
        dask.scheduler.kill()
        assert bochner.wait(job_id, runs=runs, timeout=60)["state"] == "interrupted"
        (dask.directory / "Training").unlink()
        dask.start_scheduler()
        dask.add_worker()
        assert bochner.submit(file, scheduler=dask.address) == job_id
        log = "\n".join(bochner.logs(job_id, follow=True, scheduler=dask.address))
    assert (log.count("Up to date"), log.count(" epoch 1,")) == (2, 1)
    assert_same_outputs(bochner.status(job_id, runs=runs), tmp_path, susy_csv, steps)


def test_a_frozen_driver_is_superseded_and_does_no_harm_on_waking(tmp_path, susy_csv, watchable, monkeypatch):
    monkeypatch.setattr(run_directory, "LEASE_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(run_directory, "HEARTBEAT_INTERVAL_SECONDS", 0.1)
    file = write_job(tmp_path, susy_csv, GRAM_STEP)
    with DaskProcesses(tmp_path / "dask", 1, *watchable) as dask:
        (dask.directory / "Shuffling").touch()
        job_id, (worker,) = bochner.submit(file, scheduler=dask.address), dask.workers.values()
        wait_until(lambda: is_in_progress(read_latest_record(tmp_path / "runs", job_id), "Shuffling"))
        worker.send_signal(signal.SIGSTOP)
        (dask.directory / "Shuffling").unlink()
        bochner.run(file)
        written = {path: path.read_bytes() for path in tmp_path.glob("[jr]*/**/*") if path.is_file()}
        worker.send_signal(signal.SIGCONT)
        with Client(dask.address, set_as_default=False) as client:
            wait_until(lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    assert {path: path.read_bytes() for path in written} == written
    assert_same_outputs(bochner.status(job_id, runs=tmp_path / "runs"), tmp_path, susy_csv, [GRAM_STEP])


def test_one_thread_carries_two_jobs_without_a_warning(tmp_path, susy_csv):
    endless, short = (
        write_job(tmp_path, susy_csv, build_network_step(9999), name="a"),
        write_job(tmp_path, susy_csv, CG_STEP, name="b"),
    )
    with DaskProcesses(tmp_path / "dask", 1) as dask:
        where = "--scheduler", dask.address
        first, second = (bochner.submit(file, scheduler=dask.address) for file in (endless, short))
        assert run_command("logs", second, "--follow", *where).endswith("Finished\n")
        states = {job["id"]: job["state"] for job in run_command("status", *where, "--json")["jobs"]}
        assert states == {first: "running", second: "finished"}
        assert bochner.submit(endless, scheduler=dask.address) == first
        cancelled = run_command("cancel", first, *where, "--json")
        assert (cancelled["state"], cancelled["attempt"]) == ("cancelled", 1)
        # Dask remarks on a busy machine whatever runs on it.
        assert not re.findall(r".*(?:WARNING|Warning|ERROR)(?!.*(?:garbage coll|unresponsive)).*", dask.read_output())


def kill_first_attempts(count, directory):
    if len(list(Path(directory).glob("death-*"))) < count:
        Path(directory, f"death-{os.getpid()}").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return count


def test_worker_failures_are_retried_beyond_the_dask_limit_up_to_a_maximum(tmp_path, monkeypatch):
    with connect.start_local_cluster(2) as local, Client(local, set_as_default=False) as client:
        assert ClusterExecutor(client).reduce(kill_first_attempts, max, [[5, tmp_path]]) == 5
        monkeypatch.setattr(clusters, "MAX_WORKER_FAILURES", 3)
        with pytest.raises(bochner.BochnerError, match="Workers died 4 times"):
            list(ClusterExecutor(client).map(lambda count: kill_first_attempts(count, tmp_path), [99]))


def test_an_unfit_cluster_is_refused_with_the_remedy(tmp_path, susy_csv, cli, monkeypatch):
    file = write_job(tmp_path, susy_csv, GRAM_STEP)
    (older := tmp_path / "older" / "bochner-0.0.1.dist-info").mkdir(parents=True)
    (older / "METADATA").write_text("Name: bochner\nVersion: 0.0.1\n")
    with DaskProcesses(tmp_path / "dask", 0) as dask, Client(dask.address, set_as_default=False) as client:
        with monkeypatch.context() as patch:
            patch.setattr(connect, "WORKER_TIMEOUT_SECONDS", 0.2)
            assert "has no workers. Start one" in cli("submit", file, "--scheduler", dask.address).error

        def get_submit_error(file, *flags, env=None):
            worker = dask.add_worker(*flags, env=env)
            message = cli("submit", file, "--scheduler", dask.address).error
            worker.kill()
            wait_until(lambda: not client.nthreads())
            return message

        assert "has Bochner 0.0.1. Install version" in get_submit_error(file, env={"PYTHONPATH": str(older.parent)})
        assert "Raise its --memory-limit" in get_submit_error(file, "--memory-limit", "400MB")
        bochner.ingest(susy_csv, "s.zarr", target="first")
        Path("wide.yaml").write_text("store: s.zarr\ntrain: {model: lssvm, params: {n_basis: 8192}}")
        assert "there are 1.0. The largest that fits" in get_submit_error("wide.yaml", "--memory-limit", "1GB")
    assert not list(tmp_path.glob("runs/*"))
