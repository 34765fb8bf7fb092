"""Every job, through every interface, on every kind of input, beside its fastest peer. Updates docs/scoreboard.csv."""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from board.cases import CASES, CASES_BY_NAME, READ_STEP, Case
from board.contest import measure_bochner_timings, measure_store_peer_timings
from board.inputs import SHAPES, BenchmarkInput
from harness import BOCHNER_COMMAND, WORK_DIRECTORY, measure_command, print_row, time_call, track_peak_memory

INTERFACES = ("numpy", "store", "command", "cluster")
_FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
_FORKSERVER_CONTEXT.set_forkserver_preload(
    ["__main__", "bochner.models.lssvm", "bochner.models.networks", "bochner.inputs.lazy"]
)
_STORE_PEER_PROCESS = ProcessPoolExecutor(1, _FORKSERVER_CONTEXT)  # shared, so its imports are not repeated


def run_in_subprocess(function, *arguments):
    """Call `function` in a fresh process."""
    with ProcessPoolExecutor(1, _FORKSERVER_CONTEXT) as pool:
        return pool.submit(function, *arguments).result()


def _prepare(name, data):
    for each in {data, replace(data, name="small")}:
        if not each.directory.exists():
            each.generate()
        CASES_BY_NAME[name].prepare(each)


@cache
def measure_blas_rate() -> float:
    """Float32 operations a second in one large product, on all the cores."""
    A = np.ones((4096, 4096), np.float32)
    return 2 * len(A) ** 3 / time_call(np.matmul, A, A.copy(), repeats=3)[0]


def measure_peer(case, peer, data) -> dict:
    """`cold` runs from the start of its process to the end of its first call."""
    command = [sys.executable, "-m", "board.contest", case.name, peer, data.name, str(data.seed), data.root]
    paths, started = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])], time.time()
    found = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}))
    return found | {"name": peer, "cold": found["ended"] - started}


def measure_cli(case, data) -> dict | None:
    if not (words := case.build_command(data)):
        return None
    with tempfile.TemporaryFile() as messages:
        seconds, megabytes = measure_command(*BOCHNER_COMMAND, *words, stderr=messages)
        messages.seek(0)
        if b"Compiling" in messages.read():
            seconds, megabytes = measure_command(*BOCHNER_COMMAND, *words, stderr=messages)
    return {"seconds": seconds, "megabytes": megabytes}


def measure_store_peers(case, data, memory_peers, scheduler) -> list[dict]:
    """The peers that read the store themselves, and the in-memory ones with the time to read it added."""
    if not scheduler and case.get_store_peers() == case.peers:
        return memory_peers
    timings = {
        name: _STORE_PEER_PROCESS.submit(measure_store_peer_timings, case.name, name, data, scheduler).result()
        for name in case.get_store_peers()
    }
    if not (read := timings.pop(READ_STEP, None)):
        return list(timings.values())
    return [*timings.values(), *(peer | {"seconds": peer["seconds"] + read["seconds"]} for peer in memory_peers)]


def measure_on_cluster(case, data, cluster) -> dict | None:
    """The memory is that of the client and both workers."""
    with track_peak_memory(*(psutil.Process(worker.pid) for worker in cluster.workers.values())) as peak:
        timings = run_in_subprocess(
            measure_bochner_timings, case.name, "build_store_call", data, cluster.scheduler_address
        )
    return timings and timings | {"megabytes": timings["megabytes"] + peak[0]}


@dataclass
class ScoreboardRow:
    """A job on an input."""

    case: Case
    data: BenchmarkInput
    memory_peers: list[dict] = field(default_factory=list)

    def build_cell(self, interface: str, timings: dict, peers: list[dict]) -> dict:
        peer = min(peers, key=lambda peer: peer["seconds"], default={})
        memory_peer = min(self.memory_peers, key=lambda peer: peer["seconds"], default={})
        cell = {"job": self.case.name, "input": self.data.name, "interface": interface, "seed": self.data.seed}
        cell |= {name: timings.get(name) for name in ("seconds", "megabytes", "score")}
        cell |= {"peer": peer.get("name"), "peer_seconds": peer.get("seconds"), "peer_megabytes": peer.get("megabytes")}
        blas_seconds = self.case.flops and self.case.flops(self.data) / measure_blas_rate()
        return cell | {"peer_score": memory_peer.get("score"), "blas_seconds": blas_seconds or None}

    def iter_local_cells(self, interfaces) -> Iterator[dict]:
        case, data = self.case, self.data
        run_in_subprocess(_prepare, case.name, data)
        self.memory_peers = [measure_peer(case, peer, data) for peer in case.peers]
        measure_call = partial(run_in_subprocess, measure_bochner_timings, case.name)
        if "numpy" in interfaces and (timings := measure_call("build_array_call", data, None)):
            yield self.build_cell("numpy", timings, self.memory_peers)
        if "store" in interfaces and (timings := measure_call("build_store_call", data, None)):
            yield self.build_cell("store", timings, self._measure_store_peers(None))
        if "command" in interfaces and (timings := measure_cli(case, data)):
            yield self.build_cell("command", timings, [peer | {"seconds": peer["cold"]} for peer in self.memory_peers])

    def iter_cluster_cells(self, cluster) -> Iterator[dict]:
        if timings := measure_on_cluster(self.case, self.data, cluster):
            yield self.build_cell("cluster", timings, self._measure_store_peers(cluster.scheduler_address))

    def _measure_store_peers(self, scheduler: str | None) -> list[dict]:
        return measure_store_peers(self.case, self.data, self.memory_peers, scheduler) if self.memory_peers else []


def iter_cells(rows: list[ScoreboardRow], interfaces) -> Iterator[dict]:
    import dask

    from bochner.engine.connect import LOW_OVERHEAD_DASK_CONFIG, start_local_cluster

    for row in rows:
        yield from row.iter_local_cells(interfaces)
    if "cluster" in interfaces:  # last, so that idle workers disturb no other measurement
        with dask.config.set(LOW_OVERHEAD_DASK_CONFIG), start_local_cluster(2) as cluster:
            with cluster.get_client() as client:
                # As in the other columns, importing and starting Numba are not timed.
                client.run(exec, "from bochner import *; LSSVMClassifier().fit(*susy_like(300))", {})
            for row in rows:
                yield from row.iter_cluster_cells(cluster)


def save_cell(cell: dict, path: Path) -> None:
    """Add the cell to the file, in place of an earlier one for the same job, input and interface."""
    cells = pd.concat([*([pd.read_csv(path)] if path.exists() else []), pd.DataFrame([cell]).dropna(axis=1)])
    cells = cells.drop_duplicates(key := ["job", "input", "interface"], keep="last").sort_values(key)
    cells.reindex(columns=list(cell)).to_csv(path, index=False, float_format="%.4g")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="?", default="", help="a regular expression for the jobs' names")
    parser.add_argument("--inputs", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--interfaces", nargs="+", default=INTERFACES, choices=INTERFACES)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "scoreboard.csv")
    arguments, root = parser.parse_args(), (WORK_DIRECTORY / "scoreboard").resolve()
    rows = [
        ScoreboardRow(case, BenchmarkInput(name, arguments.seed, root))
        for case in CASES
        for name in case.inputs
        if re.search(arguments.jobs, case.name) and name in arguments.inputs
    ]
    for cell in iter_cells(rows, arguments.interfaces):
        save_cell(cell, arguments.out)
        speedup = cell["peer_seconds"] and cell["peer_seconds"] / cell["seconds"]
        print_row(*(cell[name] for name in ("job", "input", "interface", "seconds", "score", "peer_score")), speedup)
