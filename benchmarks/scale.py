"""How the default jobs respond to ten times the rows, and to a slow network."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing import get_context

import psutil
from daemons import DASK, NO_DASHBOARD, ONE_THREAD, Daemons, DaskProcesses
from delayed_network import create_delayed_hosts
from harness import BOCHNER_COMMAND, WORK_DIRECTORY, print_row, run_parts, track_peak_memory
from public import get_public_store
from tornado.iostream import IOStream

from bochner.cli.main import main

NETWORK_FLAGS = ["--model=hybrid", "--set=layers=[[300, 400]]", "--set=epochs=1"]
TIMED_FIT_PROGRAM = """
import sys, time, bochner, distributed
data = bochner.open_dataset(sys.argv[2])
with distributed.Client(sys.argv[1], timeout=120) as client:
    client.wait_for_workers(2)
    model = bochner.HybridClassifier(n_members=1, batch_size=3072, n_replicas=4, round_steps=9, learning_rate=0.022)
    model.set_params(embeddings=True, epochs=1).fit(data.test)
    start = time.perf_counter()
    model.set_params(epochs=5).fit(data.train)
    print([time.perf_counter() - start, model.score(data.test)])
"""


def _run_driver(arguments):
    """Run a command in this fresh process. Returns its seconds, peak megabytes and megabytes of socket traffic."""
    traffic = [0]

    def count_bytes(method):
        def transfer(stream, buffer):
            traffic[0] += (size := method(stream, buffer)) or 0
            return size

        return transfer

    IOStream.read_from_fd, IOStream.write_to_fd = map(count_bytes, (IOStream.read_from_fd, IOStream.write_to_fd))
    start = time.perf_counter()
    with open(os.devnull, "w") as sys.stdout, suppress(SystemExit):
        main([str(argument) for argument in arguments])
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3, traffic[0] / 1e6


def measure_tenfold():
    """10M and 100M generated rows from Parquet, on two workers of 1 GB; the network is (300, 400), for one epoch"""
    print_row("rows", "command", "µs per row", "driver MB", "driver traffic MB", "peak MB of a worker")
    for row_count in (10_000_000, 100_000_000):
        shutil.rmtree(directory := WORK_DIRECTORY.resolve() / "tenfold", ignore_errors=True)
        directory.mkdir()
        source, store, out = (directory / name for name in ("rows.parquet", "rows.zarr", "predictions.parquet"))
        subprocess.run([*BOCHNER_COMMAND, "generate", source, f"--rows={row_count}"], check=True)
        commands = {
            "ingest": (["ingest", source, store, "--target", "first"], store),
            "LS-SVM": (["train", store, "--out", lssvm := directory / "lssvm.model"], lssvm),
            "network": (["train", store, *NETWORK_FLAGS, "--out", net := directory / "net.model"], net),
            "predict": (["predict", lssvm, store, "--out", out], out),
        }
        with DaskProcesses(directory / "dask", 2, "--memory-limit", "1GB") as cluster:
            for name, (arguments, output) in commands.items():
                with ExitStack() as stack:
                    workers = [psutil.Process(worker.pid) for worker in cluster.workers.values()]
                    peaks = [stack.enter_context(track_peak_memory(worker)) for worker in workers]
                    pool = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
                    seconds, *driver = pool.submit(_run_driver, [*arguments, "--scheduler", cluster.address]).result()
                assert output.exists(), f"{name} failed"
                print_row(row_count, name, 1e6 * seconds / row_count, *driver, max(peak for (peak,) in peaks))
            print_row("Dask's warnings", [line for line in cluster.read_output().splitlines() if "WARNING" in line][:3])
    shutil.rmtree(directory)


def _time_network_fit(store, hosts):
    """The scheduler, two workers and the driver each run on one of `hosts`."""
    (head, on_head), *workers, (_, on_driver) = hosts
    with Daemons(WORK_DIRECTORY.resolve() / "latency") as daemons:
        daemons.start(*on_head, *DASK, "scheduler", "--host", head, "--port", 8786, *NO_DASHBOARD)
        for host, prefix in workers:
            flags = ["--host", host, "--nthreads", 1, "--no-nanny", *NO_DASHBOARD]
            daemons.start(*prefix, *DASK, "worker", f"tcp://{head}:8786", *flags, env=ONE_THREAD)
        command = [*on_driver, sys.executable, "-c", TIMED_FIT_PROGRAM, f"tcp://{head}:8786", store]
        return json.loads(subprocess.check_output(command))


def measure_latency():
    """five epochs of Covertype's default plan on two workers: on loopback, and 2 ms apart in network namespaces"""
    store = get_public_store("covertype").root
    with create_delayed_hosts(4, 0.002) as hosts:
        print_row("loopback", *(near := _time_network_fit(store, [("127.0.0.1", hosts[0][1])] * 4)))
        print_row("2 ms each way", *(far := _time_network_fit(store, hosts)), "ratio", far[0] / near[0])


if __name__ == "__main__":
    run_parts(__doc__, measure_tenfold, measure_latency)
