"""A job whose run directory is on a loopback SeaweedFS server outlives its driver."""

from daemons import DaskProcesses, wait_until
from job_helpers import GRAM_STEP, PAUSING_PRELOAD, is_in_progress, read_latest_record

import bochner
from bochner.jobs.run_directory import RunDirectory


def test_another_worker_takes_over_after_the_driver_is_killed(s3_bucket, susy_store, tmp_path):
    (preload := tmp_path / "watchable.py").write_text(PAUSING_PRELOAD, "utf-8")
    runs, stage_title = f"{s3_bucket}/runs", "Summing ΦᵀΦ"
    with DaskProcesses(tmp_path / "dask", 1, "--preload", preload) as dask:
        (dask.directory / stage_title).touch()
        job_id = bochner.submit({"runs": runs, "store": susy_store.root, "train": GRAM_STEP}, scheduler=dask.address)
        wait_until(lambda: is_in_progress(read_latest_record(runs, job_id), stage_title))
        assert not RunDirectory(runs, job_id).acquire_lease(1, "another driver")
        dask.workers.popitem()[1].kill()
        (dask.directory / stage_title).unlink()
        dask.add_worker()
        status = bochner.wait(job_id, scheduler=dask.address, timeout=200)
    assert (status["state"], status["attempt"]) == ("finished", 2)
