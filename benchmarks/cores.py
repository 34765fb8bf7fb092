"""The speed-up of each default job on all cores of this machine, as threads and as a cluster on loopback."""

import os
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context

import dask
import distributed
from daemons import DaskProcesses
from harness import BOCHNER_COMMAND, WORK_DIRECTORY, print_row, run_parts, time_call
from public import get_public_store

import bochner
from bochner.commands.scoring import predict
from bochner.data.options import PredictOptions

CORES = sorted(os.sched_getaffinity(0))
ROW_COUNT = 5_000_000
DIRECTORY = WORK_DIRECTORY.resolve() / "cores"


def get_source(suffix):
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    if not (path := DIRECTORY / f"rows.{suffix}").exists():
        subprocess.run([*BOCHNER_COMMAND, "generate", path, f"--rows={ROW_COUNT}"], check=True, capture_output=True)
    return path


def get_store():
    path = DIRECTORY / "rows.zarr"
    return bochner.open_dataset(path) if path.exists() else bochner.ingest(get_source("parquet"), path, target="first")


def time_ingestion(source):
    times = []
    for _ in range(2):
        times.append(time_call(bochner.ingest, source, output := DIRECTORY / "output.zarr", target="first")[0])
        shutil.rmtree(output)
    return times[1], None


def time_lssvm(store_path):
    data = bochner.open_dataset(store_path)
    bochner.LSSVMClassifier().fit(data.test)
    seconds, model = time_call(bochner.LSSVMClassifier().fit, data.train)
    return seconds, model.score(data.test)


def time_prediction(store_path, model_path):
    run = partial(predict, bochner.load(model_path), [str(store_path)], str(DIRECTORY / "predictions.parquet"))
    run(PredictOptions(overwrite=True, split="test"))
    return time_call(run, PredictOptions(overwrite=True, split="all"))[0], None


def time_network(store_path):
    data = bochner.open_dataset(store_path)
    bochner.HybridClassifier(n_members=1, embeddings=True, epochs=1, batch_size=3072, n_replicas=4).fit(data.test)
    seconds, model = time_call(bochner.HybridClassifier().fit, data.train)
    return seconds, model.score(data.test)


def _run_job(job, worker_count, thread_count):
    os.sched_setaffinity(0, CORES[: max(worker_count, 1) * thread_count])
    with ExitStack() as stack:
        if worker_count:
            cluster = stack.enter_context(DaskProcesses(DIRECTORY / "dask", worker_count, "--nthreads", thread_count))
            stack.enter_context(distributed.Client(cluster.address)).wait_for_workers(worker_count)
        else:
            stack.enter_context(dask.config.set(num_workers=thread_count))
        return job()


def time_layout(job, worker_count, thread_count):
    """The seconds and the score of `job` in a new process, after a warm-up. `worker_count=0` uses no cluster."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_run_job, job, worker_count, thread_count).result()


def _compare_layouts(job, threads_per_worker=1):
    print_row("workers", "threads", "seconds", "speed-up", "score")
    baseline = None
    for layout in ((0, 1), (0, len(CORES)), (len(CORES) // threads_per_worker, threads_per_worker)):
        seconds, score = time_layout(job, *layout)
        baseline = baseline or seconds
        print_row(*layout, seconds, baseline / seconds, score)


def measure_csv():
    """ingestion of 5M generated rows from CSV"""
    _compare_layouts(partial(time_ingestion, get_source("csv")))


def measure_parquet():
    """ingestion of the same rows from Parquet"""
    _compare_layouts(partial(time_ingestion, get_source("parquet")))


def measure_lssvm():
    """the default LS-SVM on those rows"""
    _compare_layouts(partial(time_lssvm, get_store().root))


def measure_prediction():
    """prediction of those rows from the store to Parquet"""
    bochner.LSSVMClassifier().fit(get_store().test).save(model_path := DIRECTORY / "lssvm.model", overwrite=True)
    _compare_layouts(partial(time_prediction, get_store().root, model_path))


def measure_network():
    """the default network on Covertype"""
    _compare_layouts(partial(time_network, get_public_store("covertype").root), min(4, len(CORES)))


if __name__ == "__main__":
    run_parts(__doc__, measure_csv, measure_parquet, measure_lssvm, measure_prediction, measure_network)
