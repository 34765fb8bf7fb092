"""Run a job from inside a Slurm allocation, on workers that dask-jobqueue submits.

SIGTERM saves a checkpoint and ends the job. SIGUSR1, the warning before the wall time, also requeues it.
"""

import argparse
import os
import signal
import subprocess
import tempfile
from types import FrameType

from dask_jobqueue import SLURMCluster
from distributed import Client

from bochner.cli.main import main as bochner
from bochner.engine.tls import isolate_tls_errors


def run(options: argparse.Namespace) -> None:
    isolate_tls_errors()
    preloads = ["--preload", "bochner.engine.tls", "--preload-nanny", "bochner.engine.tls"]
    # The throwaway TLS keys pass to the workers through a directory that only this user can read.
    with (
        tempfile.TemporaryDirectory(prefix=".bochner-keys-", dir=".") as keys,
        SLURMCluster(
            cores=options.cores,
            memory=options.memory,
            processes=max(1, options.cores // 4),
            walltime=options.walltime,
            queue=options.partition,
            interface=options.interface,
            security=True,
            shared_temp_directory=os.path.abspath(keys),
            scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0", *preloads],
        ) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=options.jobs)
        client.wait_for_workers(1)
        bochner(["run", options.job])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("--jobs", type=int, default=2, help="worker allocations")
    parser.add_argument("--cores", type=int, default=8, help="in each")
    parser.add_argument("--memory", default="16GB", help="in each")
    parser.add_argument("--walltime", default="12:00:00", help="of each; no less than the driver's")
    parser.add_argument("--partition")
    parser.add_argument("--interface", help="the network that the nodes share, such as ib0")
    received = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        raise SystemExit(128 + number)

    signal.signal(signal.SIGUSR1, stop)
    signal.signal(signal.SIGTERM, stop)
    try:
        run(parser.parse_args())
    finally:
        if signal.SIGUSR1 in received:
            subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=True)


if __name__ == "__main__":
    main()
