"""Jobs and fits on real `dask scheduler` and `dask worker` processes, each worker with one thread."""

import json
import os
import shutil
import subprocess
import time
from collections import defaultdict
from contextlib import contextmanager

import dask
import dask.array as da
import numpy as np
import psutil
import yaml
from daemons import DaskProcesses
from distributed import Client
from harness import (
    BOCHNER_COMMAND,
    DATA_DIRECTORY,
    PLAIN_LSSVM,
    PLAIN_NETWORK,
    WORK_DIRECTORY,
    get_generated_store,
    print_row,
    run_parts,
    time_call,
)
from public import TABLES

import bochner
from bochner import LSSVMClassifier
from bochner.engine.connect import LOW_OVERHEAD_DASK_CONFIG

FIXED_LSSVM_PARAMS = {"n_basis": 2048, "gamma": 0.01, "alpha": 0.1}
NETWORK_STEP = {"model": "hybrid", "params": {"layers": [[300, 400]], "epochs": 1}}


@contextmanager
def _start_cluster(workers, *flags, settings=LOW_OVERHEAD_DASK_CONFIG):
    for name in LOW_OVERHEAD_DASK_CONFIG:  # as Dask spells its settings in the environment
        os.environ[f"DASK_{name.upper().replace('.', '__').replace('-', '_')}"] = repr(
            settings.get(name, dask.config.get(name))
        )
    with (
        dask.config.set(settings),
        DaskProcesses(WORK_DIRECTORY.resolve() / "dask", workers, *flags) as processes,
        Client(processes.address) as client,
    ):
        client.wait_for_workers(workers)
        yield processes, client


def _submit_and_wait(processes, job):
    """Submit from a process that then exits. Returns the status, and the peak megabytes of any worker."""
    runs, file = WORK_DIRECTORY.resolve() / "runs", WORK_DIRECTORY / "submitted.yaml"
    shutil.rmtree(runs, ignore_errors=True)
    file.write_text(yaml.safe_dump(job | {"runs": str(runs)}))
    command = [*BOCHNER_COMMAND, "submit", file, "--scheduler", processes.address, "--overwrite", "--json"]
    job_id, peak = json.loads(subprocess.check_output(command))["id"], 0
    workers, record = [psutil.Process(worker.pid) for worker in processes.workers.values()], {"state": "running"}
    stages, began = {}, time.perf_counter()
    while record["state"] == "running":
        time.sleep(0.1)
        peak = max(peak, *(worker.memory_info().rss for worker in workers))
        if (file := runs / job_id / "attempts/0001.json").exists():
            record = json.loads(file.read_text())
            stages[record["stage"]] = time.perf_counter() - began
    status = bochner.status(job_id, runs=runs)
    assert (status["state"], status["attempt"]) == ("finished", 1), status
    assert all(worker.poll() is None for worker in processes.workers.values())
    warnings = [line for line in processes.read_output().splitlines() if "WARNING" in line or "Warning" in line]
    return status | {"ingest": stages.get("ingest"), "peak": peak / 1e6, "warnings": warnings}


def measure_covertype():
    """a submitted job with both default models, after its submitter has gone"""
    ingest = {"source": str(DATA_DIRECTORY / TABLES["covertype"][0]), "target": "last"}
    job = {
        "store": str(WORK_DIRECTORY / "submitted.zarr"),
        "ingest": ingest,
        "train": [{"model": "lssvm", "params": PLAIN_LSSVM}, {"model": "hybrid", "params": PLAIN_NETWORK}],
    }
    with _start_cluster(2) as (processes, _):
        status = _submit_and_wait(processes, job)
    for model in status["models"]:
        print_row(model["model"], model["seconds"], model["test"]["accuracy"], status["warnings"])


def measure_scaling():
    """an LS-SVM on 4M generated rows with 2,048 features: one worker, two workers, two threads"""
    data, seconds = get_generated_store(4_000_000), defaultdict(list)

    def measure(name):
        LSSVMClassifier(**FIXED_LSSVM_PARAMS).fit(data.test)
        seconds[name].append(time_call(LSSVMClassifier(**FIXED_LSSVM_PARAMS).fit, data.train, repeats=2)[0])

    for _ in range(2):
        for name, workers, settings in [
            ("one worker", 1, LOW_OVERHEAD_DASK_CONFIG),
            ("two", 2, LOW_OVERHEAD_DASK_CONFIG),
            ("two, Dask's defaults", 2, {}),
        ]:
            with _start_cluster(workers, settings=settings):
                measure(name)
        with dask.config.set(num_workers=2):
            measure("two threads")
    for name, times in seconds.items():
        print_row(
            name,
            min(times),
            "speed-up",
            min(seconds["one worker"]) / min(times),
            "over threads",
            min(times) / min(seconds["two threads"]),
        )


def _generate_block(block_id, seed, rows):
    X, y = bochner.susy_like(rows, seed=1000 * seed + block_id[0])
    return np.column_stack([y, X]).astype(np.float32)


def measure_beyond_memory():
    """a generated store larger than the machine's memory, read cold by two workers of 1 GB each"""
    store, size, rows = WORK_DIRECTORY / "beyond.zarr", 0, 250_000
    shutil.rmtree(store, ignore_errors=True)
    while size < 1.05 * psutil.virtual_memory().total:
        chunks, seed = ((rows,) * 160, (19,)), len(list(store.glob("segments/*")))
        table = da.map_blocks(_generate_block, seed=seed, rows=rows, chunks=chunks, meta=np.empty((0, 0), np.float32))
        bochner.ingest(table, store, **{"append": True} if size else {"target": "first", "test_fraction": 0.01})
        size = sum(path.stat().st_size for path in store.rglob("*"))
    for path in (path for path in store.rglob("*") if path.is_file()):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with _start_cluster(2, "--memory-limit", "1GB") as (processes, _):
        train = [{"model": "lssvm", "params": {"n_basis": 256}}, NETWORK_STEP]
        status = _submit_and_wait(processes, {"store": str(store), "train": train})
    print_row("GB", size / 1e9, "rows", status["store"]["rows"], "peak MB", status["peak"], status["warnings"][:3])
    for model in status["models"]:
        print_row(model["model"], model["seconds"], model["test"]["accuracy"])
    shutil.rmtree(store)


if __name__ == "__main__":
    run_parts(__doc__, measure_covertype, measure_scaling, measure_beyond_memory)
